"""The emulator computes what the hardware's manuals say, and catches what is planted for it."""

import numpy as np
import pytest

from algosel.backends.cuda.program import INPUT, OUTPUT, Kernel, Launch, Slot, TensorMap
from tests.support.emulator import EmulationError, build, machine


def launch(body, data=(), *, threads=64, outputs=128):
    text = f"""#include "common/element.cuh"
    extern "C" __global__ void probe(float* x, float* y, int one) {{
      const int t = threadIdx.x;
      {body}
    }}"""
    library = build.compile_text("probe", text, "probe", [("PRECISION", 0), ("ACTIVATION", 0)])
    data = np.asarray(data).reshape(-1).view(np.uint8)
    memory = {Slot.INPUT: machine.allocate(data.size), Slot.OUTPUT: machine.allocate(4 * outputs)}
    memory[Slot.INPUT][:] = data
    machine.execute(library, Launch(Kernel.of("probe"), (1, 1, 1), threads, (INPUT, OUTPUT, 1), 1024), memory)
    return memory[Slot.OUTPUT].view(np.float32)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[t] = 0; wait_for_inputs();", "before wait_for_inputs"),
        ("if (t) wait_for_inputs();", "without calling wait_for_inputs"),
        ("wait_for_inputs(); y[t] = x[t + one];", "reads 4 bytes out of bounds, at offset 256 of INPUT"),
        ("wait_for_inputs(); y[t - one] = 0;", "writes 4 bytes out of bounds, at offset -4 of OUTPUT"),
        ("wait_for_inputs(); x[t] = 0;", "writes to INPUT"),
        ("wait_for_inputs(); *(float4*)y = *(float4*)(x + one);", "misaligned"),
        ("wait_for_inputs(); *(Vector<float, 2>*)(y + one) = {};", "misaligned"),
        ("wait_for_inputs(); ((float*)dynamic_shared())[256 * one] = 0;", "of dynamic shared memory"),
        ("wait_for_inputs(); __shared__ float s[64]; s[t + one] = 0;", "index 64 out of bounds"),
        ("wait_for_inputs(); copy_async<16>(shared_address(dynamic_shared()), x + 1, true);", "misaligned"),
        ("wait_for_inputs(); if (t % 2) __syncwarp(); __syncthreads();", "lanes that never come"),
        ("wait_for_inputs(); u32 a[4] = {}; if (t) mma_fp16(y, a, a);", "all 32 lanes"),
    ],
)
def test_planted_fault_is_caught(body, message):
    with pytest.raises(EmulationError, match=message):
        launch(body, np.zeros(64, np.float32))


@pytest.mark.parametrize("barrier", ["__syncthreads();", ""])
def test_shared_memory_needs_its_barrier(barrier):
    body = f"""wait_for_inputs(); __shared__ float s[48]; if (t >= 48) return;
    s[t] = t; {barrier} y[t] = s[47 - t];"""
    assert np.array_equal(launch(body)[:48], np.arange(48)[::-1]) == bool(barrier)


def test_a_copy_arrives_at_its_wait():
    body = """wait_for_inputs(); __shared__ float s[2];
    copy_async<4>(shared_address(s), x, true); commit_copies();
    copy_async<4>(shared_address(s + 1), nullptr, false); commit_copies();
    y[0] = s[0]; wait_for_copies<1>(); y[1] = s[0]; y[2] = s[1]; wait_for_copies<0>(); y[3] = s[1];"""
    np.testing.assert_array_equal(launch(body, np.float32([7]), threads=1)[:4], [np.nan, 7, np.nan, 0])


def test_shuffles():
    body = """wait_for_inputs();
    y[t] = __shfl_xor_sync(~0u, t, 5); y[32 + t] = __shfl_down_sync(~0u, t, 2, 8);
    y[64 + t] = __shfl_sync(~0u, t, 3, 16); y[96 + t] = __ballot_sync(~0u, t < 3);"""
    t = np.arange(32)
    expected = t ^ 5, np.where(t % 8 < 6, t + 2, t), t // 16 * 16 + 3, np.full(32, 7)
    np.testing.assert_array_equal(launch(body, threads=32), np.concatenate(expected))


STORE_PRODUCT = "for (int i = 0; i < 4; ++i) y[(t / 4 + i / 2 * 8) * 8 + t % 4 * 2 + i % 2] = d[i];"


def test_fp16_product_of_loaded_matrices():
    a, b = np.random.default_rng(0).integers(-8, 8, (2, 16, 16)).astype(np.float16)
    body = f"""wait_for_inputs(); float* s = (float*)dynamic_shared();
    for (int i = t; i < 256; i += 32) s[i] = x[i];
    __syncwarp();
    u32 a[4], b[4]; float d[4] = {{}};
    load_matrices(a, shared_address(s) + t % 16 * 32 + t / 16 * 16);
    load_matrices(b, shared_address(s) + 512 + (t % 8 + t / 16 * 8) * 32 + t / 8 % 2 * 16);
    mma_fp16(d, a, b); {STORE_PRODUCT}"""
    np.testing.assert_array_equal(launch(body, [a, b], threads=32).reshape(16, 8), a @ b[:8].T)


def test_tf32_product_truncates():
    whole = np.random.default_rng(0).integers(1, 8, (24, 8)).astype(np.float32)
    body = f"""wait_for_inputs(); const u32* m = (u32*)x + t / 4 * 8 + t % 4;
    u32 a[4] = {{m[0], m[64], m[4], m[68]}}, b[2] = {{m[128], m[132]}}; float d[4] = {{}};
    mma_tf32(d, a, b); {STORE_PRODUCT}"""
    result = launch(body, whole + np.float32(0.9 / 1024), threads=32)
    np.testing.assert_array_equal(result.reshape(16, 8), whole[:16] @ whole[16:].T)


def unroll_volume(volume, corners, stride, first_tap):
    """Channel 0 of 64 windows' tap, from the second window of the second row on."""
    text = f"""#include "common/hopper.cuh"
    extern "C" __global__ void probe(const TensorMap x, float* y) {{
      wait_for_inputs();
      const u32 rows = (shared_address(dynamic_shared()) + 1023) & ~1023u, barrier = rows + 2048;
      barrier_init(barrier, 1), barrier_expect(barrier, 2048);
      load_unrolled(rows, x, barrier, 0, {corners[0][0] + stride[2]}, {corners[0][1] + stride[1]},
                    {corners[0][2]}, 0, {first_tap}, 1, 2);
      barrier_wait(barrier, 0);
      for (int i = 0; i < 64; ++i) y[i] = __uint_as_float(load_shared(rows + 32 * i + i / 4 % 2 * 16));
    }}"""
    spec = TensorMap.unrolling(INPUT, "fp32", volume.shape[::-1], (8, 64), corners, stride)
    memory = {Slot.INPUT: machine.allocate(volume.nbytes), Slot.OUTPUT: machine.allocate(256)}
    memory[Slot.INPUT][:] = volume.reshape(-1).view(np.uint8)
    probe = Launch(Kernel.of("probe"), (1, 1, 1), 1, (spec, OUTPUT), 4096)
    machine.execute(build.compile_text("probe", text, "probe"), probe, memory)
    return memory[Slot.OUTPUT].view(np.float32)


def test_a_volume_unrolls_by_rows_then_planes_then_images():
    volume = np.random.default_rng(0).random((2, 5, 3, 4, 8), np.float32)
    corners, stride = ((-1, 0, -2), (-1, -1, 0)), (2, 1, 1)
    taps = np.pad(volume[..., 0], ((0, 1), (2, 2), (0, 0), (1, 0)))[:, 2::2, 1:, :4]
    np.testing.assert_array_equal(unroll_volume(volume, corners, stride, 0), taps.reshape(-1)[5:69])
    with pytest.raises(EmulationError, match="outside its map's corners"):
        unroll_volume(volume, corners, stride, 32)
