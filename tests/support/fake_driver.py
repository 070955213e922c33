"""A CUDA driver over host memory and a virtual clock, for the sweep's GPU timer.

Real kernels run in the emulator. A `Scripted` algorithm's kernel is Python: it takes as long as it is
told to, and makes the mistake that it is told to.
"""

import ctypes
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest

from algosel import reference
from algosel.algorithms.contract import Candidate, Cost
from algosel.backends.cpu import storage
from algosel.backends.cuda import compiler, driver, launcher
from algosel.backends.cuda.program import BIAS, INPUT, OUTPUT, RESIDUAL, WEIGHT, Kernel, Launch, Program, Slot
from algosel.device import H100
from algosel.problem import strides
from tests.support.emulator import build, machine

real = pytest.importorskip("cuda.bindings.driver")

DEVICE = replace(H100, processors=1)
OK, ILLEGAL_ADDRESS = real.CUresult.CUDA_SUCCESS, real.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
GRAPH_LAUNCH_NS, READING_NS = 7000, 900

# What only kernels/timer.cu uses.
_TIMER_PRELUDE = """
extern "C" float logf(float), cosf(float), sinf(float);
#define __cosf cosf
#define __sinf sinf
#define global_time_ns() 0
"""


@cache
def _library(kernel):
    if kernel.source != "timer":
        return build.compile_kernel(kernel, 90)
    sources = compiler.sources("timer.cu")
    text = sources["timer.cu"].replace("\nconstexpr", _TIMER_PRELUDE + "constexpr", 1)
    return build.compile_text("timer", text, kernel.entry, kernel.defines, 90, sources)


@dataclass(frozen=True)
class Script:
    time_us: float
    mistake: str = ""

    @property
    def id(self):
        return f"{self.time_us}{self.mistake}"


@dataclass(frozen=True)
class _SlowLoad:
    loads: list

    def load(self):
        self.loads.append(self)
        return lambda addresses, stream: None


@dataclass(frozen=True)
class Scripted:
    family: str
    loads: list | None = None  # if given, the plan has a library's step, whose loads are listed here
    name = "scripted"

    def plan(self, problem, config, device):
        launch = Launch(
            Kernel("scripted", "", (problem, config)), (1, 1, 1), 1, (INPUT, WEIGHT, BIAS, OUTPUT, RESIDUAL)
        )
        return Program(steps=(launch,) if self.loads is None else (_SlowLoad(self.loads), launch))


def scripted(time_us, mistake="", *, estimate_us=None, family="direct", loads=None):
    family = family if loads is None else "fft"
    counts = dict.fromkeys(Cost.__slots__, 0) | {"details": (), "time_us": estimate_us or time_us}
    return Candidate(Scripted(family, loads), Script(time_us, mistake), Cost(**counts))


def _view(address, shape, layout, precision):
    dtype = storage.dtype_of(precision)
    memory = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(address)
    return np.ndarray(
        shape, dtype, memory, strides=[each * dtype.itemsize for each in strides(shape, layout)]
    )


class FakeDriver:
    def __init__(self, free_bytes=16 << 20):
        self.free_bytes, self.pool = free_bytes, None
        self.clock_ns, self.status = 10**18, OK
        self.queue, self.capture = [], None
        self.graphs, self.executables, self._handles = {}, {}, iter(range(100, 10**9))
        self.calls = []  # of scripted kernels: the script, the input and the weights
        self.allocations = 0

    def install(self, monkeypatch):
        checked = self if driver.missing() is None else _TypeChecked(self)
        for module in (driver, launcher):
            monkeypatch.setattr(module, "api", lambda: checked)
            monkeypatch.setattr(module, "describe", lambda index: DEVICE)
            monkeypatch.setattr(module, "primary_context", lambda index: real.CUcontext(1))
        monkeypatch.setattr(launcher, "_function", lambda kernel, index: kernel)
        return self

    def __getattr__(self, name):
        if name in ("cuCtxSetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuStreamDestroy"):
            return lambda *_: (OK,)
        assert name.startswith("CU"), f"{name} is not faked"
        return getattr(real, name)

    def cuDriverGetVersion(self):
        return OK, 13000

    def cuCtxGetCurrent(self):
        return OK, real.CUcontext(1)

    def cuStreamCreate(self, flags):
        return OK, real.CUstream(7)

    def cuMemGetInfo(self):
        return OK, self.free_bytes, self.free_bytes

    def cuMemAlloc(self, size_bytes):
        assert self.pool is None
        if size_bytes > self.free_bytes:
            return real.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        self.pool, self.allocations = machine.allocate(size_bytes + 256), self.allocations + 1
        self.pool = self.pool[-self.pool.ctypes.data % 256 :][:size_bytes]
        return OK, real.CUdeviceptr(self.pool.ctypes.data)

    def cuMemFree(self, address):
        assert address == self.pool.ctypes.data
        self.pool = None
        return (OK,)

    def cuMemsetD8Async(self, address, value, size_bytes, stream):
        assert self.capture is None
        return self._enqueue(stream, lambda: self._bytes(address, size_bytes).fill(value))

    def cuMemcpyHtoDAsync(self, address, source, size_bytes, stream):
        staged = np.frombuffer(ctypes.string_at(source, size_bytes), np.uint8)
        return self._enqueue(stream, lambda: np.copyto(self._bytes(address, size_bytes), staged))

    def cuMemcpyDtoH(self, target, address, size_bytes):
        ctypes.memmove(target, self._bytes(address, size_bytes).ctypes.data, size_bytes)
        return (self.status,)

    def cuStreamSynchronize(self, stream):
        assert self.capture is None
        while self.queue and not self.status:
            self.queue.pop(0)()
        return (self.status,)

    def cuStreamBeginCapture(self, stream, mode):
        assert self.capture is None
        self.capture = []
        return (OK,)

    def cuStreamEndCapture(self, stream):
        handle = next(self._handles)
        self.graphs[handle], self.capture = self.capture, None
        return OK, real.CUgraph(handle)

    def cuGraphInstantiate(self, graph, flags):
        handle = next(self._handles)
        self.executables[handle] = self.graphs[int(graph)]
        return OK, real.CUgraphExec(handle)

    def cuGraphDestroy(self, graph):
        del self.graphs[int(graph)]
        return (OK,)

    def cuGraphExecDestroy(self, executable):
        del self.executables[int(executable)]
        return (OK,)

    def cuGraphLaunch(self, executable, stream):
        return self._enqueue(stream, lambda: self._pass(GRAPH_LAUNCH_NS), *self.executables[int(executable)])

    def cuLaunchKernelEx(self, config, kernel, table, extra):
        is_scripted = kernel.source == "scripted"
        if is_scripted and kernel.defines[1].mistake == "launch":
            return (real.CUresult.CUDA_ERROR_INVALID_VALUE,)
        sizes = [8, 8, 8, 8, 8, 0] if is_scripted else _library(kernel).parameter_bytes()
        words = []
        while size := sizes[len(words)]:
            location = ctypes.c_uint64.from_address(table + 8 * len(words)).value
            words.append(tuple((ctypes.c_uint32 * (size // 4)).from_address(location)))
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        launch = Launch(kernel, grid, config.blockDimX, tuple(words), config.sharedMemBytes)
        return self._enqueue(config.hStream, lambda: (self._act if is_scripted else self._emulate)(launch))

    def _enqueue(self, stream, *work):
        assert int(stream) == 7
        (self.queue if self.capture is None else self.capture).extend(work)
        return (self.status,)

    def _bytes(self, address, size_bytes):
        start = address - self.pool.ctypes.data
        assert 0 <= start <= start + size_bytes <= self.pool.size
        return self.pool[start : start + size_bytes]

    def _pass(self, time_ns):
        self.clock_ns += round(time_ns)

    def _emulate(self, launch):
        machine.execute(_library(launch.kernel), launch, {Slot.SCRATCH: self.pool})
        if launch.kernel.entry == "read_clock":
            log = self.pool[:128].view(np.uint64)
            log[log[0]] = self.clock_ns
        self._pass(READING_NS)

    def _act(self, launch):
        problem, script = launch.kernel.defines
        addresses = (low | high << 32 for low, high in launch.arguments)
        at = dict(zip(("input", "weight", "bias", "output", "residual"), addresses, strict=True))
        self.calls.append((script, at["input"], at["weight"]))
        self._pass(1000 * script.time_us)

        arrays = {
            each: _view(at[each.role], each.shape, each.layout, each.precision) for each in problem.operands
        }
        read = (storage.to_float32(arrays[each], each.precision) for each in arrays if not each.written)
        written = [each for each in arrays if each.written]
        results = reference.compute(problem, *read)
        # The mistake is made in the first: a bias's gradient, where there is one.
        spoiled, gap = written[0], (0, 1, 2, 3)[-len(written[0].shape) :]
        kept = arrays[spoiled][gap].copy() if script.mistake == "gap" else None
        is_repeat = sum(call[0] == script for call in self.calls) > 2
        if script.mistake == "corner" or (script.mistake == "race" and is_repeat):
            results[0].flat[-1] += 1
        for each, result in zip(written, results, strict=True):
            scale = 1.002 if script.mistake == "scale" else 1
            arrays[each][...] = storage.to_storage(result * scale, problem.precision)
        if kept is not None:
            arrays[spoiled][gap] = kept
        if script.mistake in ("underrun", "overrun"):
            self._bytes(at[spoiled.role] + (-1 if script.mistake == "underrun" else spoiled.size_bytes), 1)[
                0
            ] = 0
        if script.mistake == "fault":
            self.status = ILLEGAL_ADDRESS


class _TypeChecked:
    """Offers each call to the real bindings, which convert its arguments before they miss the driver."""

    def __init__(self, fake):
        self._fake = fake

    def __getattr__(self, name):
        faked = getattr(self._fake, name)
        if not name.startswith("cu") or name == "cuLaunchKernelEx":
            return faked

        def call(*arguments):
            with suppress(RuntimeError):
                getattr(real, name)(*arguments)
            return faked(*arguments)

        return call
