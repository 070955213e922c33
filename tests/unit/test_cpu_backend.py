import numpy as np
import pytest

from algosel.backends import cpu
from algosel.backends.cpu import blas, scratch, storage
from algosel.problem import LAYOUTS, PRECISIONS, strides


def test_bf16_rounds_as_torch_does():
    torch = pytest.importorskip("torch")
    bits = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32)
    bits[:1000] = bits[:1000] & 0xFFFF0000 | 0x8000  # ties
    bits[:4] = (
        0x7F800000,
        0x7F7FFFFF,
        0x7F800001,
        0xFFFFFFFF,
    )  # infinity, overflow, NaNs that a carry would spoil
    values = bits.view(np.float32)
    result = storage.to_float32(storage.to_storage(values, "bf16"), "bf16")
    np.testing.assert_array_equal(result, torch.from_numpy(values).bfloat16().float().numpy())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_conversions_keep_the_layout(precision, layout):
    shape = 2, 3, 4, 5
    values = storage.empty(shape, layout, "fp32")
    values[...] = np.arange(120).reshape(shape)
    stored = storage.to_storage(values, precision)
    restored = storage.to_float32(stored, precision)
    assert stored.dtype == storage.dtype_of(precision)
    assert np.array_equal(restored, values)
    for array in (stored, restored):
        assert tuple(step // array.itemsize for step in array.strides) == strides(shape, layout)


@pytest.mark.parametrize("sizes", [(5, 6, 7), (1, 6, 7), (5, 1, 7), (5, 6, 1), (1, 1, 1)])
def test_accumulate_takes_any_strides(sizes):
    rng = np.random.default_rng(0)

    def forms(rows, columns):
        memory = rng.integers(-4, 5, (2, 16, 16)).astype(np.float32)
        views = memory, memory.swapaxes(1, 2), memory[:, ::2, ::2], memory[::-1, ::-1]
        return [view[:, :rows, :columns] for view in views]

    m, n, k = sizes
    for a in forms(m, k):
        for b in forms(k, n):
            for out in forms(m, n):
                expected = out + a @ b
                blas.accumulate(a, b, out)
                assert np.array_equal(out, expected)


def test_scratch_is_aligned_reused_and_never_lent_twice():
    with scratch.Buffers([5, 0, 33]) as (a, empty, b), scratch.Buffers([5]) as (nested,):
        assert (a.size, empty.size, b.size) == (5, 0, 33)
        assert a.ctypes.data % 64 == b.ctypes.data % 64 == 0
        assert not np.shares_memory(a, b) and not np.shares_memory(a, nested)
    with scratch.Buffers([5]) as (again,):
        assert np.shares_memory(a, again)


def test_large_scratch_is_not_kept():
    with scratch.Buffers([scratch.KEPT_BYTES // 4 + 1]) as (large,):
        pass
    with scratch.Buffers([5]) as (small,):
        assert not np.shares_memory(large, small)


def test_the_device_follows_the_thread_setting(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    device = cpu.describe.__wrapped__()
    assert (device.key, device.kind, device.processors) == ("cpu", "cpu", 1)
