"""Arrays of other libraries, such as JAX's: seen through DLPack as NumPy or CuPy arrays, without a copy."""

import sys

import numpy as np

from algosel.backends.arrays import known_library
from algosel.backends.arrays.library import Array
from algosel.backends.cuda import driver
from algosel.errors import ArgumentTypeError

_HOST_DEVICES = (1, 3)  # DLPack's kDLCPU and kDLCUDAHost
_CUDA_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged
_REFUSALS = (AttributeError, BufferError, RuntimeError, TypeError, ValueError)  # each library has its own


def is_foreign(array: Array) -> bool:
    return array is not None and known_library(array) is None and hasattr(type(array), "__dlpack__")


def borrow(name: str, array: Array) -> Array:
    """A NumPy or CuPy view of a foreign array. Anything else passes through."""
    if not is_foreign(array):
        return array
    try:
        kind, index = array.__dlpack_device__()
        if kind in _HOST_DEVICES:
            # NumPy takes no bfloat16 through DLPack, but can hold the library's own dtype.
            return np.asarray(array) if _is_bfloat16(array) else np.from_dlpack(array)
    except _REFUSALS as error:
        raise _unreadable(name, array, error) from error
    if kind not in _CUDA_DEVICES:
        raise ArgumentTypeError(f"{name} must be on the CPU or an NVIDIA GPU, not on DLPack device {kind!r}")
    cupy = driver.require("cupy")
    try:
        with cupy.cuda.Device(index):
            return cupy.from_dlpack(array)
    except _REFUSALS as error:
        raise _unreadable(name, array, error) from error


def finish(result: Array) -> None:
    """Waits for work on borrowed GPU memory: its owner knows nothing of CuPy's stream, and may reuse it."""
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(result, cupy.ndarray):
        cupy.cuda.get_current_stream(result.device.id).synchronize()


def hand_back(result: Array, like: Array) -> Array:
    """`result`, computed from borrowed arrays, in the library of `like` if that has an array namespace."""
    finish(result)
    if not (is_foreign(like) and hasattr(like, "__array_namespace__")):
        return result
    namespace = like.__array_namespace__()
    if isinstance(result, np.ndarray):
        return namespace.asarray(result, device=like.device)
    return namespace.from_dlpack(result)


def _is_bfloat16(array: Array) -> bool:
    return str(getattr(array, "dtype", None)) == "bfloat16"


def _unreadable(name: str, array: Array, error: Exception) -> ArgumentTypeError:
    return ArgumentTypeError(f"{name}, a {type(array).__name__}, cannot be read through DLPack: {error}")
