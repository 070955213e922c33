"""What only a GPU shows of being safe to leave on: TF32, autograd's thread, freed memory and streams."""

import gc

import numpy as np
import pytest

import algosel
from algosel import dispatch, reference
from algosel.backends.cuda import transforms
from algosel.dispatch import taps

cupy = pytest.importorskip("cupy")

RANDOM = np.random.default_rng(0)
X, W, BIAS = (RANDOM.standard_normal(shape, np.float32) for shape in ((2, 32, 14, 14), (32, 32, 3, 3), (32,)))
PROBLEM = algosel.Problem(n=2, c=32, h=14, w=14, k=32, r=3, s=3, padding=1, bias=True)
WAIT_CYCLES = 400_000_000  # about 0.2 s
WAIT = """extern "C" __global__ void hold_up(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}"""


@pytest.fixture(autouse=True)
def first_calls():
    dispatch._shared.calls.clear()
    yield
    dispatch._shared.calls.clear()


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch


@pytest.fixture
def tensors(torch):
    return [torch.from_numpy(each).cuda() for each in (X, W, BIAS)]


def assert_full_float32(y, x=X, family="implicit_gemm"):
    errors = reference.errors(y, reference.convolve(PROBLEM, x, W, BIAS))
    assert errors.within(reference.error_bound(PROBLEM, family)), errors


def test_a_large_routed_filter_keeps_zeros_and_signs(torch):
    x = torch.zeros(1, 1, 256, 256, device="cuda")
    x[0, 0, 100, 100] = 1
    with algosel.torch.enable() as routing:
        y = torch.nn.functional.conv2d(x, torch.ones(1, 1, 31, 31, device="cuda"), padding=15)
    assert routing.routes[0].chosen, str(routing)
    assert (int((y == 1).sum()), int((y != 0).sum())) == (961, 961)


@pytest.mark.parametrize("way", ["override", "no cudnn"])
def test_no_tf32_where_pytorch_uses_none(torch, tensors, monkeypatch, way):
    if way == "override":
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    else:
        monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    with algosel.torch.enable() as routing:
        y = torch.nn.functional.conv2d(*tensors, padding=1)
    (route,) = routing.routes
    assert route.chosen and route.problem.precision == "fp32", str(routing)
    assert_full_float32(y.cpu().numpy())
    assert algosel.explain(*tensors, padding=1).problem.precision == "fp32"


def test_a_device_that_is_not_named_stays_with_pytorch(torch, tensors):
    layer = torch.nn.Conv2d(32, 32, 3).cuda().requires_grad_(False)
    expected = layer(tensors[0])
    with algosel.torch.enable(devices="cpu") as routing:
        for _ in range(2):
            torch.testing.assert_close(layer(tensors[0]), expected)
    assert [(each.calls, each.reason) for each in routing.routes] == [(2, "`devices` leaves out cuda")]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_under_the_forward_options(torch, tensors, reentrant):
    from torch.utils.checkpoint import checkpoint

    (x, w, bias), results = tensors, []

    def block(x):
        results.append(torch.nn.functional.conv2d(x, w, bias, padding=1))
        return results[-1].square()

    with algosel.torch.enable() as routing:
        with algosel.options(precision="fp32"):
            y = checkpoint(block, x.requires_grad_(), use_reentrant=reentrant)
        y.sum().backward()
    found = [(each.calls, each.problem.direction, each.problem.precision) for each in routing.routes]
    assert found == [(2, "forward", "fp32"), (1, "input_grad", "fp32")]
    assert torch.equal(*results)


def test_a_freed_weight_raises_and_the_gpu_lives_on(torch, tensors):
    x, w, bias = tensors
    freed = w.clone()
    with algosel.torch.enable(), algosel.options(precision="fp32"):
        torch.nn.functional.conv2d(x, freed, bias, padding=1)
        freed.untyped_storage().resize_(0)
        for convolve in (torch.nn.functional.conv2d, algosel.conv2d):
            with pytest.raises(RuntimeError):
                convolve(x, freed, bias, padding=1)
        assert_full_float32(torch.nn.functional.conv2d(x, w, bias, padding=1).cpu().numpy())


def test_a_deleted_functions_tensors_outlast_the_work_of_a_side_stream(torch, tensors):
    x, w, bias = tensors
    layer = algosel.prepare(w, bias, padding=1, precision="fp32", algorithm="direct")
    expected, stream = layer(x), torch.cuda.Stream()
    torch.full_like(w, torch.nan)  # loading a kernel later might wait for the stream
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(WAIT_CYCLES)
        y = layer(x)
    del layer
    gc.collect(1)
    poison = [torch.full_like(each, torch.nan) for each in (w, bias) * 32]
    torch.cuda.synchronize()
    assert torch.equal(y, expected)
    del poison


def test_a_deleted_functions_cupy_arrays_outlast_the_work_of_a_side_stream():
    x, w, bias = map(cupy.asarray, (X, W, BIAS))
    settings = {"padding": 1, "algorithm": "direct"}
    layer = algosel.prepare(w, bias, **settings)
    expected, stream = layer(x), cupy.cuda.Stream(non_blocking=True)
    cupy.full_like(w, np.nan)  # loading a kernel later might wait for the stream
    cupy.cuda.Device().synchronize()
    with stream:
        cupy.RawKernel(WAIT, "hold_up")((1,), (1,), (np.int64(WAIT_CYCLES),))
        y = layer(x)
    del layer
    gc.collect(1)
    algosel.conv2d(x, w, bias, **settings)  # any call may release what deleted functions held
    poison = [cupy.full_like(each, np.nan) for each in (w, bias) * 32]
    cupy.cuda.Device().synchronize()
    np.testing.assert_array_equal(y.get(), expected.get())
    del poison


def test_a_first_fft_call_may_be_captured_on_a_blocking_stream():
    x, w, bias = map(cupy.asarray, (X, W, BIAS))
    doubled, stream = x + x, cupy.cuda.Stream()
    transforms._shared_plan.cache_clear()
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        try:
            cupy.add(x, x, out=doubled)  # what was captured earlier must stay in the graph, and come first
            y = algosel.conv2d(doubled, w, bias, padding=1, algorithm="fft")
        finally:
            graph = stream.end_capture()
        x *= 2
        graph.launch(stream)
        stream.synchronize()
    assert_full_float32(y.get(), 4 * X, "fft")


def test_float64_warns_once(recwarn):
    taps._announce_slow_path.cache_clear()
    for side in (3, 4):
        y = algosel.conv2d(cupy.ones((1, 1, side, side)), cupy.ones((1, 1, 3, 3)))
        assert (y.get() == 9).all()
    assert sum("no GPU kernels for float64" in str(each.message) for each in recwarn) == 1
