"""float64, complex and integer data, for which no kernels exist: one product for each filter tap.

It uses only the indexing and arithmetic that NumPy, CuPy and PyTorch share, so autograd can follow it.
"""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from itertools import product
from math import prod

from algosel.backends.arrays import common_library
from algosel.backends.arrays.library import Array, Library
from algosel.dispatch.call import extended, zeros
from algosel.dispatch.layouts import dense_strides
from algosel.dispatch.request import Request
from algosel.errors import warn
from algosel.problem import Sides, ranks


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

    def run(
        self,
        first: Array,
        second: Array,
        bias: Array | None,
        out: Array | None = None,
        residual: Array | None = None,
    ) -> Array:
        library, request, shape = self._library, self.request, self.request.result_shape
        for name, array in zip(request.names, (first, second, bias, residual), strict=True):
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
            images = (each.reshape(ranks.narrowed(each.shape, request.problem.rank)) for each in batches)
            y = sums[request.problem.direction](*images).reshape(shape)
            if bias is not None:
                y = y + bias[:, *[None] * request.rank]
            if residual is not None:
                y = y + residual
            library.copy(out, self._activated(y))
        return out

    def _output(self, x: Array, w: Array) -> Array:
        problem = self.request.problem
        padded, inside = self._canvas(x)
        inside[...] = x
        y = self._by_group(zeros(self._library, x, (len(x), *problem.output_shape[1:])))
        for tap, seen in self._windows(padded):
            y += self._product(self._tap(w, tap), self._by_group(seen))
        return y

    def _input(self, dy: Array, w: Array) -> Array:
        problem = self.request.problem
        padded, inside = self._canvas(dy)
        dy = self._by_group(extended(self._library, dy, problem.output_shape[2:], "nchw"))
        for tap, seen in self._windows(padded):
            seen += self._product(self._tap(w, tap).swapaxes(2, 3), dy).reshape(seen.shape)
        return inside

    def _weight(self, x: Array, dy: Array) -> Array:
        problem = self.request.problem
        padded, inside = self._canvas(x)
        inside[...] = x
        dy, dw = self._by_group(dy), zeros(self._library, x, problem.weight_shape)
        for tap, window in self._windows(padded):
            seen = self._by_group(window)
            if self.request.x.gpu is None:
                dw[:, :, *tap] = (dy @ seen.swapaxes(2, 3)).sum(0).reshape(problem.k, problem.group_c)
                continue
            for c in range(problem.group_c):
                dw[:, c, *tap] = (dy * seen[:, :, c : c + 1]).sum((0, 3)).reshape(problem.k)
        return dw

    def _canvas(self, batch: Array) -> tuple[Array, Array]:
        """Zeros in the shape of the padded input, and the view of them without the padding."""
        problem = self.request.problem
        axes = list(zip(problem.pad, problem.input_shape[2:], problem.pad_after, strict=True))
        padded = zeros(self._library, batch, (len(batch), problem.c, *map(sum, axes)))
        return padded, padded[..., *(slice(pad, pad + size) for pad, size, _ in axes)]

    def _windows(self, padded: Array) -> Iterator[tuple[Sides, Array]]:
        """Each tap, with a view of the pixels that it meets."""
        problem = self.request.problem
        for tap in product(*map(range, problem.weight_shape[2:])):
            axes = zip(tap, problem.dilation, problem.stride, strict=True)
            seen = padded[..., *(slice(at * gap, None, step) for at, gap, step in axes)]
            yield tap, seen[..., *map(slice, problem.output_shape[2:])]

    def _by_group(self, images: Array) -> Array:
        (n, channels, *sides), groups = images.shape, self.request.problem.groups
        return images.reshape(n, groups, channels // groups, prod(sides))

    def _tap(self, w: Array, tap: Sides) -> Array:
        """The copy is dense, which NumPy needs if it is to use BLAS."""
        problem = self.request.problem
        weights = zeros(self._library, w, (1, problem.groups, problem.group_k, problem.group_c))
        weights[...] = w[..., *tap].reshape(weights.shape)
        return weights

    def _product(self, tap: Array, pixels: Array) -> Array:
        if self.request.x.gpu is None and tap.shape[3] > 1:
            return tap @ pixels
        # cuBLAS may be absent, has no integer products, and may round complex64 to TF32.
        total = tap[..., :1] * pixels[:, :, :1]
        for c in range(1, tap.shape[3]):
            total += tap[..., c : c + 1] * pixels[:, :, c : c + 1]
        return total

    def _activated(self, y: Array) -> Array:
        activation = self.request.problem.activation_kind
        if activation is None:
            return y
        if activation in ("relu", "relu6"):
            return y.clip(0, 6 if activation == "relu6" else None)
        if activation == "hardswish":
            return y * (y + 3).clip(0, 6) / 6
        if activation == "leaky_relu":
            positive = zeros(self._library, y, y.shape)
            positive[...] = y > 0
            return y * (positive + self.request.problem.slope * (1 - positive))
        special = import_module(self._library.special_functions)
        return y * (special.expit(y) if activation == "silu" else special.ndtr(y))
