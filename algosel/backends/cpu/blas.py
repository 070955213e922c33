"""Products of stacks of float32 matrices, all through the BLAS that NumPy itself uses.

NumPy cannot add a product to an array in one pass. SciPy can, but copies strided operands and brings
a second OpenBLAS, whose idle threads spin on the cores that NumPy's need. So `accumulate` calls the
`sgemm` that NumPy has loaded, and falls back on two passes where that cannot be found.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache

import numpy as np

from algosel.backends.cpu.storage import Array

_SYMBOLS = ("scipy_cblas_sgemm64_", "cblas_sgemm64_")  # only these names say how wide their integers are
_ROW_MAJOR, _PLAIN, _TRANSPOSED = 101, 111, 112


def multiply(a: Array, b: Array, out: Array) -> None:
    """`out = a @ b`."""
    if a.shape[-1] == 1:
        np.multiply(a, b, out=out)  # matmul has only a scalar loop for sums of one term
    else:
        np.matmul(a, b, out=out)


def accumulates_in_place() -> bool:
    """If not, `accumulate` allocates a temporary of the size of `out`."""
    return _sgemm() is not None


def accumulate(a: Array, b: Array, out: Array) -> None:
    """`out += a @ b`, for three-dimensional stacks of equal length."""
    if out.strides[2] != out.itemsize:
        a, b, out = b.swapaxes(1, 2), a.swapaxes(1, 2), out.swapaxes(1, 2)
    sgemm, form_a, form_b, form_out = _sgemm(), _form(a), _form(b), _form(out)
    count, m, n = out.shape
    k = a.shape[2]
    fits = a.shape == (count, m, k) and b.shape == (count, k, n) and out.flags.writeable
    if not (sgemm and fits and form_a and form_b and form_out and form_out[0] == _PLAIN):
        out += a @ b
        return
    head = _ROW_MAJOR, form_a[0], form_b[0], m, n, k
    starts = a.ctypes.data, b.ctypes.data, out.ctypes.data
    for i in range(count):
        at_a, at_b = starts[0] + i * a.strides[0], starts[1] + i * b.strides[0]
        sgemm(*head, 1.0, at_a, form_a[1], at_b, form_b[1], 1.0, starts[2] + i * out.strides[0], form_out[1])


def _form(stack: Array) -> tuple[int, int] | None:
    """BLAS's transposition flag and leading dimension, or None if it cannot address the matrices."""
    if stack.dtype != np.float32 or not stack.flags.aligned:
        return None
    for flag, outer, inner in ((_PLAIN, 1, 2), (_TRANSPOSED, 2, 1)):
        length = stack.shape[inner]
        leading = stack.strides[outer] // 4 if stack.shape[outer] > 1 else length
        if (length == 1 or stack.strides[inner] == 4) and leading >= length:
            return flag, leading
    return None


@cache
def _sgemm() -> Callable[..., None] | None:
    try:
        # Looking a symbol up in an extension also searches the libraries that it links.
        library = ctypes.CDLL(sys.modules["numpy._core._multiarray_umath"].__file__)
    except (KeyError, OSError):
        return None
    flag, size, scalar, pointer = ctypes.c_int, ctypes.c_int64, ctypes.c_float, ctypes.c_void_p
    operands = scalar, pointer, size, pointer, size, scalar, pointer, size
    prototype = ctypes.CFUNCTYPE(None, flag, flag, flag, size, size, size, *operands)
    return next((prototype((name, library)) for name in _SYMBOLS if hasattr(library, name)), None)
