"""float64, complex and integer data, for which no kernels exist: one product for each filter tap.

It uses only the indexing and arithmetic that NumPy, CuPy and PyTorch share, so autograd can follow it.
"""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from itertools import product

from algosel.backends.arrays import common_library
from algosel.backends.arrays.library import Array, Library
from algosel.dispatch.call import extended, zeros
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

    def run(self, first: Array, second: Array, bias: Array | None, out: Array | None = None) -> Array:
        library, request, shape = self._library, self.request, self.request.result_shape
        for name, array in zip(request.names, (first, second, bias), strict=True):
            if array is not None:
                library.check_memory(name, array)
        if out is None:
            out = library.empty(first, shape, dense_strides(shape, request.problem.layout, request.rank))
        else:
            request.check_out(common_library(**{request.names[0]: first}, out=out), out)
            library.claim(out)
        sums = {"forward": self._output, "input_grad": self._input, "weight_grad": self._weight}
        with library.computing(first):
            batches = (each if each.ndim == request.rank + 2 else each[None] for each in (first, second))
            images = (each if request.rank == 2 else each[:, :, None] for each in batches)
            y = sums[request.problem.direction](*images).reshape(shape)
            if bias is not None:
                y = y + bias[:, *[None] * request.rank]
            library.copy(out, self._activated(y))
        return out

    def _output(self, x: Array, w: Array) -> Array:
        problem = self.request.problem
        padded, inside = self._canvas(x)
        inside[...] = x
        y = self._by_group(zeros(self._library, x, (len(x), *problem.output_shape[1:])))
        for r, s, seen in self._windows(padded):
            y += self._product(self._tap(w, r, s), self._by_group(seen))
        return y

    def _input(self, dy: Array, w: Array) -> Array:
        problem = self.request.problem
        padded, inside = self._canvas(dy)
        dy = self._by_group(extended(self._library, dy, (problem.p, problem.q), "nchw"))
        for r, s, seen in self._windows(padded):
            seen += self._product(self._tap(w, r, s).swapaxes(2, 3), dy).reshape(seen.shape)
        return inside

    def _weight(self, x: Array, dy: Array) -> Array:
        problem = self.request.problem
        padded, inside = self._canvas(x)
        inside[...] = x
        dy, dw = self._by_group(dy), zeros(self._library, x, problem.weight_shape)
        for r, s, window in self._windows(padded):
            seen = self._by_group(window)
            if self.request.x.gpu is None:
                dw[:, :, r, s] = (dy @ seen.swapaxes(2, 3)).sum(0).reshape(problem.k, problem.group_c)
                continue
            for c in range(problem.group_c):
                dw[:, c, r, s] = (dy * seen[:, :, c : c + 1]).sum((0, 3)).reshape(problem.k)
        return dw

    def _canvas(self, batch: Array) -> tuple[Array, Array]:
        """Zeros in the shape of the padded input, and the view of them without the padding."""
        problem = self.request.problem
        (top, left), (bottom, right) = problem.pad, problem.pad_after
        shape = len(batch), problem.c, top + problem.h + bottom, left + problem.w + right
        padded = zeros(self._library, batch, shape)
        return padded, padded[:, :, top : top + problem.h, left : left + problem.w]

    def _windows(self, padded: Array) -> Iterator[tuple[int, int, Array]]:
        """Each tap, with a view of the pixels that it meets."""
        problem = self.request.problem
        (stride_h, stride_w), (dilation_h, dilation_w) = problem.stride, problem.dilation
        for r, s in product(range(problem.r), range(problem.s)):
            seen = padded[:, :, r * dilation_h :: stride_h, s * dilation_w :: stride_w]
            yield r, s, seen[:, :, : problem.p, : problem.q]

    def _by_group(self, images: Array) -> Array:
        (n, channels, p, q), groups = images.shape, self.request.problem.groups
        return images.reshape(n, groups, channels // groups, p * q)

    def _tap(self, w: Array, r: int, s: int) -> Array:
        """The copy is dense, which NumPy needs if it is to use BLAS."""
        problem = self.request.problem
        tap = zeros(self._library, w, (1, problem.groups, problem.group_k, problem.group_c))
        tap[...] = w[:, :, r, s].reshape(tap.shape)
        return tap

    def _product(self, tap: Array, pixels: Array) -> Array:
        if self.request.x.gpu is None and tap.shape[3] > 1:
            return tap @ pixels
        # cuBLAS may be absent, has no integer products, and may round complex64 to TF32.
        total = tap[..., :1] * pixels[:, :, :1]
        for c in range(1, tap.shape[3]):
            total += tap[..., c : c + 1] * pixels[:, :, c : c + 1]
        return total

    def _activated(self, y: Array) -> Array:
        activation = self.request.problem.activation
        if activation is None:
            return y
        if activation in ("relu", "relu6"):
            return y.clip(0, 6 if activation == "relu6" else None)
        special = import_module(self._library.special_functions)
        return y * (special.expit(y) if activation == "silu" else special.ndtr(y))
