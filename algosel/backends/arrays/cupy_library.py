"""CuPy arrays."""

import math
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import cupy

from algosel.backends.arrays.library import Array, Library, Shape, View, view_of_ndarray
from algosel.backends.cuda import capture


class CuPyLibrary(Library):
    noun = "a CuPy array"
    special_functions = "cupyx.scipy.special"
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
        gpu, size = like.data.device_id, like.itemsize
        with cupy.cuda.Device(gpu):
            memory = cupy.cuda.alloc(math.prod(shape) * size)
            # Unlike PyTorch's, CuPy's pool would hand out or free a block that a captured graph still uses.
            capture.keep(self.stream(gpu), memory)
            return cupy.ndarray(shape, like.dtype, memory, tuple(stride * size for stride in strides))

    def copy(self, target: Array, source: Array) -> None:
        with target.device:
            cupy.copyto(target, source)

    def computing(self, like: Array) -> AbstractContextManager[object]:
        device: AbstractContextManager[object] = like.device
        return device

    def stream(self, gpu: int) -> int:
        return int(cupy.cuda.get_current_stream(gpu).ptr)


LIBRARY = CuPyLibrary()
