"""The public functions on CuPy arrays and CUDA tensors."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import algosel
from algosel import dispatch, reference
from algosel.algorithms.contract import FAMILIES
from algosel.backends.cuda import capture

cupy = pytest.importorskip("cupy")

RANDOM = np.random.default_rng(0)
X, W, BIAS = (RANDOM.standard_normal(shape, np.float32) for shape in ((2, 32, 14, 14), (32, 32, 3, 3), (32,)))
STRICT = {"padding": 1, "precision": "fp32"}
PROBLEM = algosel.Problem(n=2, c=32, h=14, w=14, k=32, r=3, s=3, bias=True, **STRICT)


class CuPy:
    put = staticmethod(lambda array: cupy.asarray(array))
    get = staticmethod(lambda array: cupy.asnumpy(array))

    @contextmanager
    def side_stream(self):
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            yield
            stream.synchronize()

    def capture(self, work):
        with self.side_stream():
            stream = cupy.cuda.get_current_stream()
            stream.begin_capture()
            try:
                result = work()
            finally:
                graph = stream.end_capture()
        return graph.launch, result


class Torch:
    def __init__(self):
        self.torch = pytest.importorskip("torch")
        if not self.torch.cuda.is_available():
            pytest.skip("needs a CUDA build of PyTorch")

    def put(self, array):
        return self.torch.from_numpy(array).cuda()

    def get(self, tensor):
        return tensor.cpu().numpy()

    @contextmanager
    def side_stream(self):
        self.torch.cuda.synchronize()
        stream = self.torch.cuda.Stream()
        with self.torch.cuda.stream(stream):
            yield
            stream.synchronize()

    def capture(self, work):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            result = work()
        return graph.replay, result


@pytest.fixture(params=[CuPy, Torch])
def library(request):
    return request.param()


@pytest.fixture
def torch():
    return Torch().torch


def assert_right(y, x=X):
    expected = reference.convolve(PROBLEM, x, W, BIAS)
    assert reference.errors(y, expected).within(reference.error_bound(PROBLEM, "fft"))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_same_bits_twice_and_when_prepared(library, family):
    x, w, bias = map(library.put, (X, W, BIAS))
    first, second = (library.get(algosel.conv2d(x, w, bias, algorithm=family, **STRICT)) for _ in range(2))
    assert_right(first)
    layer = algosel.prepare(w, bias, algorithm=family, **STRICT)
    w *= 2
    bias *= 2
    for again in (second, library.get(layer(x)), library.get(layer(x))):
        np.testing.assert_array_equal(again, first)


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_graph_replays_after_every_cache_is_emptied(library, family, prepared):
    x, w, bias = map(library.put, (X, W, BIAS))
    layer = algosel.prepare(w, bias, algorithm=family, **STRICT)

    def work():
        return layer(x) if prepared else algosel.conv2d(x, w, bias, algorithm=family, **STRICT)

    work()
    replay, y = library.capture(work)
    dispatch._shared.calls.clear()
    cupy.fft.config.get_plan_cache().clear()
    gc.collect(0)
    cupy.get_default_memory_pool().free_all_blocks()
    bystanders = [cupy.full(1 << size, 7, cupy.float32) for size in range(10, 22)]
    x *= 2
    replay()
    assert_right(library.get(y), 2 * X)
    assert all((each == 7).all() for each in bystanders)


def test_the_first_call_may_be_the_captured_one(library):
    x, w, bias = map(library.put, (X, W, BIAS))
    dispatch._shared.calls.clear()
    replay, y = library.capture(lambda: algosel.conv2d(x, w, bias, activation="relu6", **STRICT))
    replay()
    expected = np.clip(reference.convolve(PROBLEM, X, W, BIAS), 0, 6)
    np.testing.assert_allclose(library.get(y), expected, atol=1e-3)


def test_a_destroyed_graph_lets_go_of_its_memory():
    library = CuPy()
    x, w = map(library.put, (X, W))
    algosel.conv2d(x, w, **STRICT)
    replay, _ = library.capture(lambda: algosel.conv2d(x, w, **STRICT))
    destroyed, _ = capture._kept[-1]
    assert not destroyed.value
    del replay
    for _ in range(500):  # the driver calls back from its own thread
        cupy.cuda.Device().synchronize()
        if destroyed.value:
            break
        time.sleep(0.01)
    assert destroyed.value


def test_eight_threads_on_streams_of_their_own(library):
    x, w, bias = map(library.put, (X, W, BIAS))
    layer = algosel.prepare(w, bias, algorithm="winograd", **STRICT)

    def work(scale):
        with library.side_stream():
            scaled = x * scale
            results = [algosel.conv2d(scaled, w, bias, algorithm=family, **STRICT) for family in FAMILIES * 4]
            return [library.get(y) for y in (*results[-len(FAMILIES) :], layer(scaled))]

    with ThreadPoolExecutor(8) as pool:
        for scale, results in enumerate(pool.map(work, range(1, 9)), 1):
            for y in results:
                assert_right(y, X * scale)


def test_misaligned_and_sliced_views_and_an_out_that_is_the_input(library):
    def misaligned(array):
        return library.put(np.pad(array.ravel(), (1, 0)))[1:].reshape(array.shape)

    x, w, bias = map(misaligned, (X, W, BIAS))
    assert_right(library.get(algosel.conv2d(x, w, bias, **STRICT)))
    sliced = library.put(np.repeat(X, 2, axis=3))[..., ::2]
    for each in (x, sliced, library.put(X)):
        assert_right(library.get(algosel.conv2d(each, w, bias, out=each, **STRICT)))
    assert tuple(algosel.conv2d(x[:0], w, bias, **STRICT).shape) == (0, 32, 14, 14)


def test_host_and_gpu_arrays_do_not_mix(torch):
    with pytest.raises(algosel.ArgumentError, match="input is on cuda:0 but weight is on cpu"):
        algosel.conv2d(torch.from_numpy(X).cuda(), torch.from_numpy(W))


def test_float32_tensors_follow_pytorchs_tf32_setting(torch, monkeypatch):
    x, w, bias = map(Torch().put, (X, W, BIAS))
    for allowed, precision in ((True, "tf32"), (False, "fp32")):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        assert algosel.explain(x, w, bias, padding=1).problem.precision == precision
        y = algosel.conv2d(x, w, bias, padding=1)
        assert torch.equal(y, algosel.conv2d(x, w, bias, padding=1, precision=precision))


def test_a_channels_last_layer_trains_under_autocast(torch):
    x, w, bias = (Torch().put(each).requires_grad_() for each in (X, W, BIAS))
    with torch.autocast("cuda"):
        actual, expected = (
            convolve(x, w.contiguous(memory_format=torch.channels_last), bias, padding=1)
            for convolve in (algosel.conv2d, torch.nn.functional.conv2d)
        )
    assert actual.stride() == expected.stride()
    torch.testing.assert_close(actual, expected, rtol=5e-3, atol=5e-2)
    gradients = (torch.autograd.grad(y, (x, w, bias), torch.ones_like(y)) for y in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=5e-3, atol=5e-2)
