"""CuPy arrays."""

import math
import weakref
from collections import deque
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import cupy

from algosel.backends.arrays.library import Array, Library, Shape, View, view_of_ndarray
from algosel.backends.cuda import capture
from algosel.backends.cuda.capture import PER_THREAD_STREAM


@dataclass(slots=True)
class _Shared:
    """An array that work on a stream may still read. CuPy's pool would reuse its memory regardless."""

    array: Array
    stream: Any
    finished: Any = None  # an event behind that work

    def is_finished(self) -> bool:
        if self.finished is None:
            # Another thread may be asking. The default stream waits for each thread's own.
            stream = cupy.cuda.Stream.null if self.stream.ptr == PER_THREAD_STREAM else self.stream
            if not capture.runs_work(stream.ptr):
                return False
            self.finished = stream.record()
        return bool(self.finished.done)


class _Claim:
    """Stands for the owner of a `_Shared`."""


_abandoned: deque[_Shared] = deque()


def _release_finished() -> None:
    """Not done by a finaliser, which may run in the middle of any other CUDA call."""
    with suppress(IndexError):  # another thread took the rest
        for _ in range(len(_abandoned)):
            shared = _abandoned.popleft()
            with shared.array.device, capture.relaxed():
                if not shared.is_finished():
                    _abandoned.append(shared)


class CuPyLibrary(Library):
    noun = "a CuPy array"
    special_functions = "cupyx.scipy.special"
    can_pause_capture = True
    address = staticmethod(attrgetter("data.ptr"))  # type: ignore[assignment]

    def signature(self, x: Array, w: Array, bias: Array | None) -> tuple[Any, ...]:
        return (
            (type(x), x.shape, x.strides, x.dtype, x.data.device_id),
            (type(w), w.shape, w.strides, w.dtype, w.data.device_id),
            None if bias is None else (type(bias), bias.shape, bias.strides, bias.dtype, bias.data.device_id),
        )

    plain_signature = signature

    def view(self, name: str, array: Array) -> View:
        return view_of_ndarray(array, array.data.device_id)

    def empty(self, like: Array, shape: Shape, strides: tuple[int, ...]) -> Array:
        if _abandoned:
            _release_finished()
        gpu, size = like.data.device_id, like.itemsize
        with cupy.cuda.Device(gpu):
            memory = cupy.cuda.alloc(math.prod(shape) * size)
            # Unlike PyTorch's, CuPy's pool would hand out or free a block that a captured graph still uses.
            capture.keep(self.stream(gpu), memory)
            return cupy.ndarray(shape, like.dtype, memory, tuple(stride * size for stride in strides))

    def copy(self, target: Array, source: Array) -> None:
        with target.device:
            cupy.copyto(target, source)

    def share_with_stream(self, array: Array) -> object:
        claim = _Claim()
        shared = _Shared(array, cupy.cuda.get_current_stream(array.data.device_id))
        weakref.finalize(claim, _abandoned.append, shared)
        return claim

    def computing(self, like: Array) -> AbstractContextManager[object]:
        device: AbstractContextManager[object] = like.device
        return device

    def stream(self, gpu: int) -> int:
        return int(cupy.cuda.get_current_stream(gpu).ptr)


LIBRARY = CuPyLibrary()
