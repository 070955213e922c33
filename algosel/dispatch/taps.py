"""float64, complex and integer data, for which no kernels exist: one product for each filter tap.

It uses only the indexing and arithmetic that NumPy, CuPy and PyTorch share, so autograd can follow it.
"""

from functools import cache
from importlib import import_module
from itertools import product

from algosel.backends.arrays import common_library
from algosel.backends.arrays.library import Array, Library, Shape
from algosel.dispatch.layouts import dense_strides
from algosel.dispatch.request import Request
from algosel.errors import warn


@cache
def _announce_slow_path(dtype: str) -> None:
    warn(
        f"algosel has no GPU kernels for {dtype} data, and computes it very slowly, with one product for "
        "each filter tap and channel. The kernels take float32, float16 and bfloat16"
    )


class TapCall:
    """Stands in for a Call. Of the request's problem, only the precision is not the data's."""

    def __init__(self, library: Library, request: Request) -> None:
        self.request = request
        self._library = library
        if request.x.gpu is not None:
            _announce_slow_path(request.x.dtype)

    def run(self, x: Array, w: Array, bias: Array | None, out: Array | None = None) -> Array:
        library, request, shape = self._library, self.request, self.request.result_shape
        for name, array in (("input", x), ("weight", w), ("bias", bias)):
            if array is not None:
                library.check_memory(name, array)
        if out is None:
            out = library.empty(x, shape, dense_strides(shape, request.problem.layout))
        else:
            request.check_out(common_library(input=x, out=out), out)
            library.claim(out)
        with library.computing(x):
            y = self._sums(x if x.ndim == 4 else x[None], w).reshape(shape)
            if bias is not None:
                y = y + bias[:, None, None]
            library.copy(out, self._activated(y))
        return out

    def _sums(self, x: Array, w: Array) -> Array:
        problem, n = self.request.problem, x.shape[0]
        (top, left), (bottom, right) = problem.pad, problem.pad_after
        padded = self._zeros(x, (n, problem.c, top + problem.h + bottom, left + problem.w + right))
        padded[:, :, top : top + problem.h, left : left + problem.w] = x
        groups, p, q = problem.groups, problem.p, problem.q
        (stride_h, stride_w), (dilation_h, dilation_w) = problem.stride, problem.dilation
        y = self._zeros(x, (n, groups, problem.group_k, p * q))
        for r, s in product(range(problem.r), range(problem.s)):
            seen = padded[:, :, r * dilation_h :: stride_h, s * dilation_w :: stride_w][:, :, :p, :q]
            seen = seen.reshape(n, groups, problem.group_c, p * q)
            # The copy is dense, which NumPy needs if it is to use BLAS.
            tap = self._zeros(x, (1, groups, problem.group_k, problem.group_c))
            tap[...] = w[:, :, r, s].reshape(tap.shape)
            if self.request.x.gpu is None and problem.group_c > 1:
                y += tap @ seen
                continue
            # cuBLAS may be absent, has no integer products, and may round complex64 to TF32.
            for c in range(problem.group_c):
                y += tap[..., c : c + 1] * seen[:, :, c : c + 1]
        return y

    def _zeros(self, like: Array, shape: Shape) -> Array:
        array = self._library.empty(like, shape, dense_strides(shape, "nchw"))
        array[...] = 0
        return array

    def _activated(self, y: Array) -> Array:
        activation = self.request.problem.activation
        if activation is None:
            return y
        if activation in ("relu", "relu6"):
            return y.clip(0, 6 if activation == "relu6" else None)
        special = import_module(self._library.special_functions)
        return y * (special.expit(y) if activation == "silu" else special.ndtr(y))
