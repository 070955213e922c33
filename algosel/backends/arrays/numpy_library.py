"""NumPy arrays."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from algosel.backends.arrays.library import Array, Library, Shape, View, view_of_ndarray
from algosel.errors import ArgumentError, ArgumentTypeError


class NumPyLibrary(Library):
    noun = "a NumPy array"
    special_functions = "scipy.special"

    def signature(self, x: Array, w: Array, bias: Array | None) -> tuple[Any, ...]:
        of_bias = None if bias is None else (type(bias), bias.shape, bias.strides, bias.dtype)
        return type(x), x.shape, x.strides, x.dtype, type(w), w.shape, w.strides, w.dtype, of_bias

    def view(self, name: str, array: Array) -> View:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise ArgumentTypeError(f"{name} is a masked array, whose mask would be ignored; pass .filled()")
        return view_of_ndarray(array, None)

    def empty(self, like: Array, shape: Shape, strides: tuple[int, ...]) -> Array:
        return np.ndarray(shape, like.dtype, strides=[stride * like.itemsize for stride in strides])

    def copy(self, target: Array, source: Array) -> None:
        np.copyto(target, source)

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def computing(self, like: Array) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")  # infinity and NaN are results like any other

    def claim(self, out: Array) -> None:
        if not out.flags.writeable:
            raise ArgumentError(f"out, of shape {out.shape}, is read-only")


LIBRARY = NumPyLibrary()
