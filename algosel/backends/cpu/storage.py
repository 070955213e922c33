"""How each precision lies in a NumPy array. NumPy has no bfloat16, so that travels as uint16 bits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

_DTYPES = {"fp32": np.float32, "tf32": np.float32, "fp16": np.float16, "bf16": np.uint16}
_BF16_NAN = 0x7FC0


def dtype_of(precision: str) -> np.dtype[Any]:
    return np.dtype(_DTYPES[precision])


def empty(shape: Sequence[int], layout: str, precision: str) -> Array:
    """An uninitialised array, dense in `layout`."""
    if layout == "nchw":
        return np.empty(shape, _DTYPES[precision])
    return np.moveaxis(np.empty((shape[0], *shape[2:], shape[1]), _DTYPES[precision]), -1, 1)


def to_storage(values: ArrayLike, precision: str) -> Array:
    """`values` rounded to the nearest of `precision`, in the same memory order; no copy if they are."""
    if precision != "bf16":
        return np.asarray(values, _DTYPES[precision])
    floats = np.asarray(values, np.float32)
    bits = floats.view(np.uint32)
    rounded = np.right_shift(bits, 16, out=np.empty_like(bits))
    rounded &= 1  # ties go to the even neighbour
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    stored = rounded.astype(np.uint16)
    np.copyto(stored, _BF16_NAN, where=np.isnan(floats))  # the carry could turn a NaN into a number
    return stored


def to_float32(array: Array, precision: str) -> NDArray[np.float32]:
    """The stored values, exactly, in the same memory order; no copy if they are float32."""
    if precision != "bf16":
        return np.asarray(array, np.float32)
    floats = np.empty_like(array, np.float32)
    widen(array, floats)
    return floats


def widen(stored: Array, floats: Array) -> None:
    """Copy an array of any precision into a float32 one."""
    if stored.dtype == np.uint16:
        bits = floats.view(np.uint32)
        bits[...] = stored
        bits <<= 16
    else:
        floats[...] = stored
