"""Runs one candidate on the addresses of dense, aligned arrays, and finds it the memory that it needs."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from algosel import backends
from algosel.algorithms.contract import Candidate, ceil_div
from algosel.backends.arrays.library import Allocator, Array, Library
from algosel.backends.cuda import capture, driver, launcher, nvtx
from algosel.backends.cuda.program import Program
from algosel.bounded import Bounded
from algosel.dispatch.request import Request

_STREAMS = 16  # how many keep a copy of one set of transformed filters
_NO_PLAN = Program(steps=())

# Takes an array to allocate like, then the addresses of the problem's operands.
Runner = Callable[[Array, Sequence[int]], None]
# Transformed filters, by transform and then by stream. Image sizes with the same transform share them.
FilterStore = WeakValueDictionary[Hashable, Bounded[Array]]


def load(
    library: Library, request: Request, filters: FilterStore | None, candidate: Candidate, plan: Any
) -> Runner:
    """With `filters`, the weights are promised never to change."""
    problem, gpu = request.problem, request.x.gpu
    if gpu is None:
        loaded = backends.of(request.device).load(plan, problem)
        return lambda like, addresses: loaded(addresses, 0, 0)
    if filters is not None and plan.filter_steps:
        transform = candidate.algorithm.name, problem.precision, plan.filter_steps, plan.filter_bytes, gpu
        by_stream = filters.setdefault(transform, Bounded(_STREAMS))
        runner: _GpuRunner = _PreparedRunner(library, plan, request, gpu, by_stream)
    else:
        runner = _GpuRunner(library, plan, request, gpu)
        runner.drop_plan()
    return nvtx.ranged(f"algosel {candidate.id} {problem}", runner.run)


class _GpuRunner:
    """Workspace is freed once the work is queued: both libraries' allocators reuse it in stream order.

    A graph may outlive it: a capture copies the arguments, and neither kernels nor cuFFT's plans ever go.
    """

    def __init__(self, library: Library, program: Program, request: Request, gpu: int) -> None:
        self._executable = _executable(library, program, request, gpu)
        self._run_whole = self._executable.__call__  # a bound method is quicker to call than its object
        self._gpu = gpu
        self._address, self._stream = library.address, library.stream
        self._new_workspace = _allocator(library, request, program.workspace_bytes)

    def drop_plan(self) -> None:
        """Only prepared steps load later, and the plan is a third of what a remembered call would hold."""
        self._executable.program = _NO_PLAN

    def run(self, like: Array, addresses: Sequence[int]) -> None:
        stream = self._stream(self._gpu)
        if self._new_workspace is None:
            self._run_whole(addresses, 0, stream)
        else:
            workspace = self._new_workspace(like)
            self._run_whole(addresses, self._address(workspace), stream)


class _PreparedRunner(_GpuRunner):
    """Each stream transforms the filters for itself, so none ever waits for another."""

    def __init__(
        self, library: Library, program: Program, request: Request, gpu: int, by_stream: Bounded[Array]
    ) -> None:
        super().__init__(library, program, request, gpu)
        self._by_stream = by_stream
        self._new_scratch = _allocator(library, request, program.scratch_bytes)
        elements = ceil_div(program.filter_bytes, request.problem.element_bytes)
        self._new_filters = library.allocator(request.x, (elements,), (1,))

    def run(self, like: Array, addresses: Sequence[int]) -> None:
        stream = self._stream(self._gpu)
        if capture.is_capturing(stream):
            self._capture(like, addresses, stream)
        else:
            self._launch(like, addresses, stream, self._by_stream.get(queue_of(stream)))

    def _capture(self, like: Array, addresses: Sequence[int], stream: int) -> None:
        """A transform that is merely recorded fills nothing, so only an earlier one can be kept."""
        ready = dict(self._by_stream)
        if not ready:
            super().run(like, addresses)
            return
        filters = ready.get(queue_of(stream), next(iter(ready.values())))
        capture.keep(stream, filters)
        with capture.relaxed():  # the prepared steps load on first use
            self._launch(like, addresses, stream, filters)

    def _launch(self, like: Array, addresses: Sequence[int], stream: int, filters: Array | None) -> None:
        buffer = None if self._new_scratch is None else self._new_scratch(like)
        scratch = 0 if buffer is None else self._address(buffer)
        if filters is None:
            filters = self._new_filters(like)
            self._executable.transform_filters(addresses, scratch, self._address(filters), stream)
            self._by_stream.put(queue_of(stream), filters)
        self._executable.run_prepared(addresses, scratch, self._address(filters), stream)


def _executable(library: Library, program: Program, request: Request, gpu: int) -> launcher.Executable:
    loaded = partial(launcher.Executable, program, gpu, request.problem.operands)
    with driver.current(gpu), capture.relaxed():
        try:
            return loaded()
        except capture.InTheWayError:
            if not library.can_pause_capture:
                raise
        with capture.paused(library.stream(gpu)):
            return loaded()


def _allocator(library: Library, request: Request, size_bytes: int) -> Allocator | None:
    elements = ceil_div(size_bytes, request.problem.element_bytes)
    return library.allocator(request.x, (elements,), (1,)) if elements else None


def queue_of(stream: int) -> Hashable:
    """One handle stands for a different stream in each thread."""
    return (stream, threading.current_thread()) if stream == capture.PER_THREAD_STREAM else stream
