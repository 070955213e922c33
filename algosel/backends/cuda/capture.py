"""Getting along with CUDA graph capture: a graph records addresses, and owns nothing they point at."""

import ctypes
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

from algosel.backends.cuda import driver
from algosel.errors import BackendError

DEFAULT_STREAM, PER_THREAD_STREAM = 1, 2  # CUDA's fixed handles; 0 is the first as well
_RESUMING_DRIVER = 12030  # the first that can capture into an existing graph

# Each kept object, with a flag that the driver sets once the last graph that needs it is destroyed.
_kept: deque[tuple[ctypes.c_int64, object]] = deque()


class InTheWayError(BackendError):
    """The default stream is needed while a blocking stream, one that waits for it, is being captured."""


def is_capturing(stream: int) -> bool:
    if not stream:  # the default stream cannot be captured
        return False
    failed, status = driver.api().cuStreamIsCapturing(stream)
    return not failed and bool(status)


def runs_work(stream: int) -> bool:
    """Not if it is being captured, nor if it is the default stream and a blocking stream is."""
    failed, status = driver.api().cuStreamIsCapturing(stream)
    return not (failed or status)


@contextmanager
def paused(stream: int) -> Iterator[None]:
    """Ends a capture of `stream`, and afterwards goes on with it: into the same graph, behind the same nodes.

    The driver does not tell a capture's mode. It goes on as a relaxed one, which is CuPy's default.
    """
    api = driver.api()
    if not is_capturing(stream) or driver.check(api.cuDriverGetVersion(), "pausing") < _RESUMING_DRIVER:
        yield
        return
    _, _, _, last, *_ = driver.check(api.cuStreamGetCaptureInfo(stream), "reading a capture")
    nodes = [api.CUgraphNode(int(each)) for each in last]  # the driver's own list ends with the capture
    graph = driver.check(api.cuStreamEndCapture(stream), "pausing a capture")
    try:
        yield
    finally:
        edges, mode = [api.CUgraphEdgeData() for _ in nodes], api.CUstreamCaptureMode
        resumed = api.cuStreamBeginCaptureToGraph(
            stream, graph, nodes, edges, len(nodes), mode.CU_STREAM_CAPTURE_MODE_RELAXED
        )
        driver.check(resumed, "resuming a capture")


@contextmanager
def relaxed() -> Iterator[None]:
    """Lets this thread load modules and make library plans, which a strict capture would forbid."""
    api = driver.api()
    exchange = api.cuThreadExchangeStreamCaptureMode
    failed, previous = exchange(api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        if not failed:
            exchange(previous)


@contextmanager
def graph_of(enqueue: Callable[[], None], stream: Any) -> Iterator[Any]:
    """What `enqueue` puts on `stream`, none of which runs. The graph lasts as long as the context."""
    api = driver.api()
    mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED  # cuFFT loads kernels on first use
    driver.check(api.cuStreamBeginCapture(stream, mode), "starting a graph")
    with ExitStack() as stack:
        try:
            enqueue()
        finally:
            ended = api.cuStreamEndCapture(stream)
            if not ended[0]:
                stack.callback(api.cuGraphDestroy, ended[1])
        yield driver.check(ended, "capturing a graph")


def keep(stream: int, resource: object) -> None:
    """If `stream` is being captured, keeps `resource` alive for as long as the graph can be replayed."""
    if _kept:
        _release_finished()
    if is_capturing(stream):
        _kept.append((_flag_on_destruction(stream), resource))


def _release_finished() -> None:
    """Stops at the first live entry and moves it to the back, so that many graphs make no call slow."""
    with suppress(IndexError):
        while (entry := _kept.popleft())[0].value:
            _libc().free(ctypes.byref(entry[0]))
            with relaxed():  # it may be memory that goes back to the driver
                del entry
        _kept.append(entry)


def _flag_on_destruction(stream: int) -> ctypes.c_int64:
    """If the driver declines any step, the flag is never set: a leak is better than a dangling graph.

    The driver calls back from a thread of its own, perhaps while the interpreter exits, so neither the
    callback nor the flag is Python's: C's `time` takes one pointer and stores a nonzero value there.
    """
    api, libc = driver.api(), _libc()
    address = libc.calloc(1, ctypes.sizeof(ctypes.c_int64))
    failed, _, _, graph, *_ = api.cuStreamGetCaptureInfo(stream)
    if not failed:
        callback = api.CUhostFn(ctypes.cast(libc.time, ctypes.c_void_p).value)
        no_sync = int(api.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        failed, token = api.cuUserObjectCreate(address, callback, 1, no_sync)
    if not failed:
        api.cuGraphRetainUserObject(
            graph, token, 1, int(api.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        )
    return ctypes.c_int64.from_address(address)


@cache
def _libc() -> Any:
    libc = ctypes.CDLL("msvcrt" if os.name == "nt" else None)
    libc.calloc.restype = ctypes.c_void_p
    libc.calloc.argtypes = ctypes.c_size_t, ctypes.c_size_t
    return libc
