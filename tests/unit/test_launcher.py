"""The launcher and the driver's set-up, against a driver with two GPUs that only takes notes."""

import ctypes
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

import algosel
from algosel import dispatch
from algosel.algorithms.registry import candidates
from algosel.backends.arrays import LIBRARY_BY_TYPE
from algosel.backends.cuda import compiler, driver, launcher, nvtx, tensor_maps, transforms
from algosel.backends.cuda.program import BIAS, INPUT, OUTPUT, Kernel, Launch, Program, TensorMap
from algosel.device import H100
from algosel.dispatch.dispatcher import Dispatcher
from tests.support import fake_dispatch

real = pytest.importorskip("cuda.bindings.driver")
OK = real.CUresult.CUDA_SUCCESS

MAP = TensorMap(INPUT + 32, "fp16", (8, 8), (16,), (8, 8), 0)
BIASED = algosel.Problem(n=1, c=1, h=1, w=1, k=1, r=1, s=1, bias=True)
PROGRAM = Program(steps=(Launch(Kernel.of("only"), (1, 1, 1), 32, (MAP, BIAS + 4, OUTPUT)),))

# As cuda.h declares them.
_INT, _U32, _VOID = ctypes.c_int, ctypes.c_uint32, ctypes.c_void_p
_INTS, _U32S, _U64S = map(ctypes.POINTER, (_INT, _U32, ctypes.c_uint64))
_FIRST, _LAST = (_VOID, _INT, _U32, _VOID, _U64S, _U64S), (_U32S, _INT, _INT, _INT, _INT)
ENCODE_TILED = ctypes.CFUNCTYPE(_INT, *_FIRST, _U32S, *_LAST)
ENCODE_IM2COL = ctypes.CFUNCTYPE(_INT, *_FIRST, _INTS, _INTS, _U32, _U32, *_LAST)


class Driver:
    """The context of GPU `index` is `index + 1`, and a tensor map is its address."""

    def __init__(self):
        self.thread, self.launches, self.words = threading.local(), [], 0
        self.status, self.version = OK, 13000
        self._encoders = {
            b"cuTensorMapEncodeTiled": ENCODE_TILED(self._tiled),
            b"cuTensorMapEncodeIm2col": ENCODE_IM2COL(self._im2col),
        }

    def __getattr__(self, name):
        assert not name.startswith("cu"), f"{name} is not faked"
        return getattr(real, name)

    @property
    def contexts(self):
        return vars(self.thread).setdefault("contexts", [0])

    def cuCtxGetCurrent(self):
        return OK, self.contexts[-1]

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return OK, mode

    def cuDriverGetVersion(self):
        return OK, self.version

    def cuGetProcAddress(self, name, version, flags):
        return OK, ctypes.cast(self._encoders[name], ctypes.c_void_p).value, 0

    def _tiled(self, target, dtype, rank, address, dims, strides, box, steps, *modes):
        sizes = dims[:rank], strides[: rank - 1], box[:rank], steps[:rank]
        return self._encode(target, dtype, address, *sizes, *modes)

    def _im2col(
        self, target, dtype, rank, address, dims, strides, low, high, channels, pixels, steps, *modes
    ):
        box = low[: rank - 2], high[: rank - 2], channels, pixels
        return self._encode(
            target, dtype, address, dims[:rank], strides[: rank - 1], box, steps[:rank], *modes
        )

    def _encode(self, target, dtype, address, *rest):
        self.encoded = dtype, address, *rest
        ctypes.c_uint64.from_address(target).value = address
        return int(real.CUresult.CUDA_ERROR_INVALID_VALUE if target % 64 or address % 16 else OK)

    def cuTensorMapReplaceAddress(self, encoded, address):
        ctypes.c_uint64.from_address(encoded.getPtr()).value = address
        return (OK,)

    def cuLaunchKernelEx(self, config, function, table, extra):
        self.config = config
        if self.words:
            locations = (ctypes.c_uint64 * self.words).from_address(table)
            words = [ctypes.c_uint64.from_address(each).value for each in locations]
            self.launches.append((self.contexts[-1], int(config.hStream), *words))
        return (self.status,)


@pytest.fixture
def api(monkeypatch):
    fake = Driver()
    for module in (driver, launcher, tensor_maps):
        monkeypatch.setattr(module, "api", lambda: fake)
    for module in (driver, launcher):
        monkeypatch.setattr(module, "describe", lambda index: H100)
        monkeypatch.setattr(module, "primary_context", lambda index: index + 1)
    monkeypatch.setattr(launcher, "_function", lambda kernel, index: kernel)
    return fake


@pytest.fixture
def gpu(api, monkeypatch):
    """Arrays that are only addresses, under the real algorithms and the real launcher."""
    with pytest.MonkeyPatch.context() as undone:
        library = fake_dispatch.Gpu(undone)
    monkeypatch.setitem(LIBRARY_BY_TYPE, fake_dispatch.Array, library)
    monkeypatch.setattr(dispatch, "_shared", Dispatcher(8))
    monkeypatch.setattr(transforms.Transforms, "load", lambda self: lambda addresses, stream: None)
    return library


@pytest.mark.parametrize("current", [0, 1, 2], ids=["none", "another", "its own"])
def test_a_launch_is_on_its_own_gpu_and_leaves_the_current_one(api, current):
    api.contexts[0], api.words = current, 3
    launcher.Executable(PROGRAM, 1, BIASED.operands)((1024, 0, 2048, 4096), 0, 7)
    launcher.Executable(PROGRAM, 1, replace(BIASED, bias=False).operands)((512, 0, 4096), 0, 0)
    assert api.launches == [(2, 7, 1056, 2052, 4096), (2, 0, 544, 0, 4096)]
    assert api.contexts == [current]


def test_a_failed_launch_is_named_and_restores_the_context(api):
    executable = launcher.Executable(PROGRAM, 1, BIASED.operands)
    api.status = real.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    with pytest.raises(algosel.BackendError, match="launching only: CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        executable((1024, 0, 0, 4096), 0, 0)
    assert api.contexts == [0]


def test_tensor_maps_are_encoded_where_they_lie_aligned(api):
    far = 1 << 40
    for each in [tensor_maps.EncodedMap(MAP) for _ in range(8)]:
        each.point_at(far)
    assert api.encoded == (6, far, [8, 8], [16], [8, 8], [1, 1], 0, 0, 2, 0)
    sizes = (32, 9, 7, 2), (128, 1152, far), (32, 64)
    unrolled = TensorMap(INPUT, "tf32", *sizes, 128, corners=((-1, -2), (0, -3)), steps=(1, 2, 3, 1))
    tensor_maps.EncodedMap(unrolled).point_at(64)
    box = [-1, -2], [0, -3], 32, 64
    assert api.encoded == (11, 64, [32, 9, 7, 2], [128, 1152, far], box, [1, 2, 3, 1], 0, 3, 2, 0)
    with pytest.raises(algosel.BackendError, match=r"encoding TensorMap.*CUDA_ERROR_INVALID_VALUE"):
        tensor_maps.EncodedMap(MAP).point_at(8)


@pytest.mark.parametrize(
    ("arch", "version", "overlaps"), [(90, 12030, 1), (120, 13000, 1), (90, 12020, 0), (89, 13000, 0)]
)
def test_launches_overlap_only_where_a_graph_could_hold_them(api, monkeypatch, arch, version, overlaps):
    monkeypatch.setattr(launcher, "describe", lambda index: replace(H100, arch=arch))
    api.version = version
    launcher.Executable(PROGRAM, 0, BIASED.operands)((1024, 0, 0, 4096), 0, 0)
    assert api.config.numAttrs == overlaps


@pytest.mark.parametrize(
    ("version", "message"),
    [(12080, "CUDA 12.8, too old.*`cuda12` extra"), (13000, "loading only: CUDA_ERROR")],
)
def test_a_driver_that_is_too_old_for_the_kernels_is_named(monkeypatch, version, message):
    fake = Driver()
    fake.version, fake.cuModuleLoadData = (
        version,
        lambda image: (real.CUresult.CUDA_ERROR_INVALID_IMAGE, None),
    )
    for module in (driver, launcher):
        monkeypatch.setattr(module, "api", lambda: fake)
    monkeypatch.setattr(launcher, "describe", lambda index: H100)
    monkeypatch.setattr(launcher, "compiler", SimpleNamespace(cubin=lambda *_: b"", version=lambda: "13.1"))
    with pytest.raises(algosel.BackendError, match=message):
        launcher._function(Kernel.of("only"), 0)


def test_two_cuda_stacks_get_one_warning_and_explain_what_does_not_load(api, monkeypatch):
    monkeypatch.setattr(sys.modules["cuda.bindings"], "__version__", "13.0.3")
    monkeypatch.setitem(sys.modules, "torch.version", SimpleNamespace(cuda="12.8"))
    message = "PyTorch is built for CUDA 12 but algosel's packages are for CUDA 13.*`cuda12` extra"
    with pytest.warns(RuntimeWarning, match=message) as warned:
        for _ in range(2):
            launcher.Executable(PROGRAM, 0, BIASED.operands)
    assert len(warned) == 1
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(algosel.BackendError, match=message):
        driver.require("cupy")


def test_eight_threads_never_mix_their_arguments(api, request):
    interval = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    sys.setswitchinterval(1e-6)
    api.words, executable = 3, launcher.Executable(PROGRAM, 0, BIASED.operands)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda at: executable((at, 0, at, at), 0, at), range(64, 64 * 1001, 64)))
    assert sorted(api.launches) == [(1, at, at + 32, at + 4, at) for at in range(64, 64 * 1001, 64)]


@pytest.mark.parametrize("asked", ["1", "0"])
def test_nvtx_ranges_name_the_call_and_its_launches_on_request(gpu, monkeypatch, asked):
    marks = []
    recorder = SimpleNamespace(RangePush=marks.append, RangePop=lambda: marks.append("end"))
    monkeypatch.setattr(nvtx, "require", lambda name: recorder)
    monkeypatch.setenv("ALGOSEL_NVTX", asked)
    arrays = gpu.array(1, 8, 9, 9), gpu.array(8, 8, 3, 3)
    algosel.conv2d(*arrays, algorithm="winograd")
    decision = algosel.explain(*arrays, algorithm="winograd")
    steps = decision.candidates[0].candidate.plan(decision.problem, H100).all_steps
    inner = [mark for step in steps for mark in (step.kernel.entry, "end")]
    assert marks == [f"algosel {decision.chosen} {decision.problem}", *inner, "end"] * int(asked)


def test_ever_new_shapes_leave_nothing_behind_but_in_bounded_caches(gpu):
    families = ("direct", "unroll_gemm", "implicit_gemm", "winograd", "fft", None)

    def blocks_after(numbers):
        for number in numbers:
            x = gpu.array(
                1 + number % 5, 16, 9 + number % 23, 9 + number, layout=("nchw", "nhwc")[number % 2]
            )
            algosel.conv2d(x, gpu.array(16, 16, 3, 3), algorithm=families[number % 6])
        assert len(dispatch._shared.calls) == 8
        dispatch._shared.calls.clear()
        for each in gc.get_objects():
            is_cache = type(each) is type(compiler.sources)
            if is_cache and each.__module__.startswith("algosel") and each.cache_info().maxsize:
                each.cache_clear()
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(range(100))
    assert blocks_after(range(100, 500)) - before < 400  # less than one small object a shape


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(("side", "groups"), [(1, 1), (3, 1), (3, 4), (3, 32)])
def test_another_batch_and_image_size_need_no_other_kernels(side, groups, layout):
    """Beside the choice of tiles, only alignment may depend on the size, and these two sizes agree in it."""

    def own_kernels(candidate, problem):
        """A product borrowed from another algorithm has a tile that the candidate's id does not name."""
        borrows = candidate.family in ("unroll_gemm", "winograd")
        used = candidate.plan(problem, H100).kernels
        return {each for each in used if not (borrows and each.source.startswith("implicit_gemm"))}

    def kernels(n, h, w):
        sizes = {"n": n, "c": 32, "h": h, "w": w, "k": 32, "r": side, "s": side, "padding": side // 2}
        problem = algosel.Problem(**sizes, groups=groups, layout=layout, precision="fp16")
        return {each.id: own_kernels(each, problem) for each in candidates(problem, H100)[0]}

    first, second = kernels(8, 192, 256), kernels(9, 256, 384)
    both = [name for name in first if name in second]
    assert len(both) >= 3 and [name for name in both if first[name] != second[name]] == []


def absent(*_):
    raise RuntimeError("Failed to dlopen")


@pytest.mark.parametrize(
    ("module", "stand_in", "need", "advice"),
    [
        ("cuda.bindings.driver", None, driver.api, "install algosel's `cuda13` extra"),
        ("cuda.bindings.driver", SimpleNamespace(cuInit=absent), driver.api, "no NVIDIA driver.*install one"),
        ("cuda.bindings.nvrtc", None, compiler._nvrtc, "install algosel's `cuda13` extra"),
        ("cuda.bindings.nvrtc", SimpleNamespace(nvrtcVersion=absent), compiler._nvrtc, "NVRTC.*install"),
        ("cuda.pathfinder", None, transforms._cufft, "needs cuda.pathfinder.*install algosel's `cuda13`"),
    ],
)
def test_whatever_is_missing_comes_with_advice(monkeypatch, module, stand_in, need, advice):
    monkeypatch.setitem(sys.modules, module, stand_in)
    monkeypatch.setitem(sys.modules, "torch.version", SimpleNamespace(cuda=None))
    with pytest.raises(algosel.BackendError, match=advice):
        need.__wrapped__()
