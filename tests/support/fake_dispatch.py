"""A GPU for dispatch to talk to: arrays that are only addresses, and a launcher that takes notes."""

import ctypes
import math
import weakref
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

from algosel import dispatch
from algosel.algorithms import registry
from algosel.algorithms.contract import FORWARD_2D, Algorithm, Candidate, Cost
from algosel.backends.arrays import LIBRARY_BY_TYPE
from algosel.backends.arrays.library import Library, View
from algosel.backends.cuda import driver, launcher
from algosel.backends.cuda.program import Kernel, Launch, Program
from algosel.device import H100
from algosel.dispatch.dispatcher import Dispatcher
from algosel.dispatch.layouts import dense_strides
from algosel.model.choice import lookup

GLOBAL, RELAXED = 0, 2


@dataclass(frozen=True)
class Size:
    id: str
    time_us: float
    scratch_bytes: int = 0
    filter_bytes: int = 0


class Transform:
    """A step that a library runs."""


class Scripted(Algorithm):
    scope = FORWARD_2D

    def __init__(self, name, family, *sizes, library_call=False):
        self.name, self.family, self.sizes, self.library_call = name, family, sizes, library_call

    def refusal(self, problem, device):
        return "needs a 3x3 filter" if self.family == "winograd" and problem.r != 3 else None

    def candidates(self, problem, device):
        return [Candidate(self, each, self.cost(problem, each, device)) for each in self.sizes]

    def cost(self, problem, config, device):
        unused = dict.fromkeys(("flops", "bytes", "launches", "tiles", "waves", "fill"), 1)
        times = dict.fromkeys(("compute_us", "memory_us", "latency_us", "time_us"), config.time_us)
        return Cost(workspace_bytes=config.scratch_bytes + config.filter_bytes, **unused, **times)

    def plan(self, problem, config, device):
        launch = Launch(Kernel.of(f"{self.name}:{config.id}"), (1, 1, 1), 32, ())
        return Program(
            steps=(launch, Transform()) if self.library_call else (launch,),
            filter_steps=(launch,) if config.filter_bytes else (),
            scratch_bytes=config.scratch_bytes,
            filter_bytes=config.filter_bytes,
        )


ALGORITHMS = (
    Scripted("direct", "direct", Size("plain", 9.0)),
    Scripted("direct_tiled", "direct", Size("small", 5.0, 1024), Size("large", 4.0, 4096)),
    Scripted("winograd", "winograd", Size("f2", 1.0, 8192, 2048)),
    Scripted("fft", "fft", Size("whole", 2.0, 65536), library_call=True),
)


@dataclass(eq=False)
class Array:
    view: View
    address: int


@dataclass
class Driver:
    """The calls of `cuda.bindings.driver` that concern capture."""

    capturing: set = field(default_factory=set)
    callbacks: list = field(default_factory=list)
    mode: int = GLOBAL
    CUstreamCaptureMode = SimpleNamespace(CU_STREAM_CAPTURE_MODE_RELAXED=RELAXED)
    CUuserObject_flags = SimpleNamespace(CU_USER_OBJECT_NO_DESTRUCTOR_SYNC=1)
    CUuserObjectRetain_flags = SimpleNamespace(CU_GRAPH_USER_OBJECT_MOVE=1)
    CUhostFn = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

    def cuStreamIsCapturing(self, stream):
        return 0, stream in self.capturing

    def cuStreamGetCaptureInfo(self, stream):
        return 0, 1, 7, "graph", [], [], 0

    def cuThreadExchangeStreamCaptureMode(self, mode):
        previous, self.mode = self.mode, mode
        return 0, previous

    def cuUserObjectCreate(self, pointer, callback, references, flags):
        return 0, (callback, pointer)

    def cuGraphRetainUserObject(self, graph, token, references, flags):
        self.callbacks.append(token)
        return (0,)

    def destroy_graphs(self):
        while self.callbacks:
            callback, pointer = self.callbacks.pop()
            callback(pointer)


class Gpu(Library):
    noun = "a fake array"

    def __init__(self, monkeypatch):
        self.driver = Driver()
        self.streams = {0: 0, 1: 0}
        self.largest_bytes = math.inf
        self.launches, self.copies, self.loads, self.shared = [], [], [], []
        self.before_loading = lambda candidate_id: None  # may raise
        self.live = weakref.WeakValueDictionary()
        self.executables = weakref.WeakSet()
        self._next_address = 0
        monkeypatch.setitem(LIBRARY_BY_TYPE, Array, self)
        monkeypatch.setitem(registry.ALGORITHMS, "cuda", ALGORITHMS)
        monkeypatch.setattr(lookup, "shipped", lambda device: (None, "none"))
        monkeypatch.setattr(driver, "api", lambda: self.driver)
        monkeypatch.setattr(driver, "describe", lambda index: H100)
        monkeypatch.setattr(driver, "current", lambda index: nullcontext())
        monkeypatch.setattr(launcher, "Executable", lambda *arguments: Executable(self, *arguments))
        monkeypatch.setattr(dispatch, "_shared", Dispatcher(8))

    def array(self, *shape, layout="nchw", gpu=0, offset=0, dtype="float32", strides=None):
        self._next_address += 1 << 24
        view = View(shape, strides or dense_strides(shape, layout), dtype, gpu)
        self.live[self._next_address] = array = Array(view, self._next_address + offset)
        return array

    def signature(self, x, w, bias):
        return x.view, w.view, bias and bias.view

    def view(self, name, array):
        return array.view

    def empty(self, like, shape, strides):
        if 4 * math.prod(shape) > self.largest_bytes:
            raise MemoryError("the fake GPU is full")
        return self.array(*shape, strides=strides, gpu=like.view.gpu, dtype=like.view.dtype)

    def copy(self, target, source):
        self.copies.append((target, source))

    def address(self, array):
        return array.address

    def stream(self, gpu):
        return self.streams[gpu]

    def share_with_stream(self, array):
        self.shared.append((array.address, self.streams[array.view.gpu]))


class Executable:
    def __init__(self, gpu, program, index, operands):
        self.roles = [each.role for each in operands]
        self.gpu, self.index, self.id = gpu, index, program.steps[0].kernel.source
        gpu.loads.append(gpu.driver.mode)
        gpu.before_loading(self.id)
        gpu.executables.add(self)

    def __call__(self, operands, workspace, stream):
        self._note("whole", stream, operands, workspace=workspace)

    def transform_filters(self, operands, scratch, filters, stream):
        self._note("filters", stream, operands, filters=filters, scratch=scratch)

    def run_prepared(self, operands, scratch, filters, stream):
        self._note("prepared", stream, operands, scratch=scratch, filters=filters)

    def _note(self, kind, stream, operands, **addresses):
        at = dict(zip(self.roles, operands, strict=True))
        addresses |= {"x": at["input"], "w": at["weight"], "bias": at.get("bias", 0), "y": at["output"]}
        addresses["residual"] = at.get("residual", 0)
        for address in filter(None, addresses.values()):
            assert address % 16 == 0
            assert self.gpu.live[address >> 24 << 24].view.gpu == self.index, "freed, or on another GPU"
        self.gpu.launches.append(SimpleNamespace(kind=kind, id=self.id, stream=stream, **addresses))
