"""Dispatch in awkward circumstances, against a fake GPU: failed loads, side streams and captures."""

import sys
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import algosel
from algosel.backends.cuda import capture
from algosel.dispatch import taps
from tests.support import fake_dispatch


@pytest.fixture
def gpu(monkeypatch):
    yield fake_dispatch.Gpu(monkeypatch)
    capture._kept.clear()


def operands(gpu, **form):
    return gpu.array(1, 2, 6, 6, **form), gpu.array(4, 2, 3, 3, **form)


def break_loading(gpu, *prefixes):
    def load(candidate_id):
        if candidate_id.startswith(prefixes):
            raise algosel.BackendError(f"{candidate_id} does not compile")

    gpu.before_loading = load


def test_the_next_candidate_runs_when_one_cannot_be_loaded_and_stays_the_choice(gpu):
    break_loading(gpu, "winograd", "fft")
    with pytest.warns(RuntimeWarning, match="winograd:f2 could not be loaded, so direct_tiled:large runs"):
        algosel.conv2d(*operands(gpu))
    algosel.conv2d(*operands(gpu))
    assert [launch.id for launch in gpu.launches] == ["direct_tiled:large"] * 2
    assert len(gpu.loads) == 3


def test_when_nothing_that_is_allowed_loads_the_first_error_is_raised(gpu):
    break_loading(gpu, "winograd", "fft")
    with pytest.raises(algosel.BackendError, match="winograd:f2 does not compile"):
        algosel.conv2d(*operands(gpu), algorithm=["fft", "winograd"])
    assert not gpu.launches


def test_running_out_of_memory_passes_over_a_candidate_that_cannot_be_loaded(gpu):
    gpu.largest_bytes = 2000
    break_loading(gpu, "direct_tiled")
    with pytest.warns(RuntimeWarning, match="out of memory"):
        algosel.conv2d(*operands(gpu))
    assert [launch.id for launch in gpu.launches] == ["direct:plain"]


def test_prepared_weights_are_shared_once_with_each_other_stream(gpu):
    x, w = operands(gpu)
    layer = algosel.prepare(w, gpu.array(4))
    for gpu.streams[0] in (0, 5, 5, 0, capture.PER_THREAD_STREAM, capture.PER_THREAD_STREAM):
        layer(x)
    copies = gpu.launches[0].w, gpu.launches[0].bias
    assert gpu.shared == [(copy, stream) for stream in (5, capture.PER_THREAD_STREAM) for copy in copies]


def test_a_deleted_functions_cupy_weights_outlast_the_work_of_a_side_stream(gpu, monkeypatch):
    cupy = pytest.importorskip("cupy")
    event = SimpleNamespace(done=False)
    stream = SimpleNamespace(ptr=0, record=lambda: event)

    def alloc(size_bytes):
        block = gpu.array(size_bytes)
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.address, size_bytes, block, 0), 0)

    class Array(cupy.ndarray):
        device = nullcontext()

    monkeypatch.setattr(cupy, "ndarray", Array)
    monkeypatch.setattr(cupy, "copyto", lambda target, source: None)
    monkeypatch.setattr(cupy.cuda, "alloc", alloc)
    monkeypatch.setattr(cupy.cuda, "Device", nullcontext)
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda index: stream)
    x, w = (Array(shape, "float32", alloc(288)) for shape in ((1, 2, 6, 6), (4, 2, 3, 3)))
    layer = algosel.prepare(w, algorithm="direct")
    stream.ptr = 5
    layer(x)
    del layer
    for event.done in (False, False, True):
        algosel.conv2d(x, w)
        assert (gpu.launches[0].w in gpu.live) != event.done


@pytest.fixture
def blocking_capture(gpu):
    """Stream 5 is being captured, and rules out FFT plans meanwhile. Gives the arguments of resumptions."""
    real, fake, resumed = pytest.importorskip("cuda.bindings.driver"), gpu.driver, []

    def end(stream):
        fake.capturing.remove(stream)
        return 0, real.CUgraph(70)

    def resume(stream, graph, nodes, edges, count, mode):
        fake.capturing.add(stream)
        resumed.append((int(graph), list(map(int, nodes)), len(edges), count))
        return (0,)

    def load(candidate_id):
        if candidate_id.startswith("fft") and fake.capturing:
            raise capture.InTheWayError("in the way")

    fake.CUgraphNode, fake.CUgraphEdgeData = real.CUgraphNode, real.CUgraphEdgeData
    fake.cuStreamEndCapture, fake.cuStreamBeginCaptureToGraph = end, resume
    fake.cuStreamGetCaptureInfo = lambda stream: (0, 1, 7, "graph", [real.CUgraphNode(71)], [], 1)
    fake.cuDriverGetVersion = lambda: (0, 12030)
    gpu.streams[0], fake.capturing, gpu.before_loading, gpu.can_pause_capture = 5, {5}, load, True
    return resumed


def test_a_first_fft_call_pauses_the_capture_and_goes_on_behind_the_same_nodes(gpu, blocking_capture):
    algosel.conv2d(*operands(gpu), algorithm="fft")
    assert blocking_capture == [(70, [71], 1, 1)] and gpu.driver.capturing == {5}
    assert [(launch.id, launch.stream) for launch in gpu.launches] == [("fft:whole", 5)]


def test_the_capture_goes_on_even_if_loading_fails_during_the_pause(gpu, blocking_capture):
    with pytest.raises(KeyError), capture.paused(5):
        raise KeyError
    assert gpu.driver.capturing == {5}


@pytest.mark.parametrize("obstacle", ["driver", "library"])
def test_a_capture_that_cannot_pause_gets_another_candidate(gpu, blocking_capture, obstacle):
    if obstacle == "driver":
        gpu.driver.cuDriverGetVersion = lambda: (0, 12020)
    else:
        gpu.can_pause_capture = False
    with pytest.warns(RuntimeWarning, match="in the way"):
        algosel.conv2d(*operands(gpu), algorithm=["fft", "direct"])
    assert not blocking_capture and [launch.id for launch in gpu.launches] == ["direct_tiled:large"]


def test_float64_on_a_gpu_warns_once_and_on_the_cpu_never(gpu, monkeypatch):
    taps._announce_slow_path.cache_clear()
    monkeypatch.setattr(taps.TapCall, "run", lambda *arrays: None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        algosel.conv2d(np.ones((1, 1, 3, 3)), np.ones((1, 1, 3, 3)))
        assert not caught
        for padding in (0, 0, 1):
            algosel.conv2d(*operands(gpu, dtype="float64"), padding=padding)
    (warning,) = caught
    assert "no GPU kernels for float64" in str(warning.message) and warning.filename == __file__


def test_a_traced_jax_array_is_told_that_tracing_is_unsupported(monkeypatch):
    class Tracer:
        def __dlpack__(self):
            raise AssertionError("it has no memory")

    monkeypatch.setitem(sys.modules, "jax.core", SimpleNamespace(Tracer=Tracer))
    plain = np.ones((1, 1, 3, 3), np.float32)
    for function in (algosel.conv2d, algosel.explain, lambda x, w: algosel.prepare(w)(x)):
        for arrays in ((Tracer(), plain), (plain, Tracer())):
            with pytest.raises(algosel.ArgumentTypeError, match="tracing is unsupported"):
                function(*arrays)
