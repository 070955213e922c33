"""The float64 convolution that every candidate is judged against, and the error bounds.

It shares no code with the algorithms, so that one mistake cannot hide in both.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from algosel.errors import ArgumentError, RefusedError
from algosel.problem import Problem, Sides, check_choice
from algosel.problem.activations import kind_and_slope

Values = NDArray[np.float64]

_BOUNDS = {"fp32": 5e-6, "tf32": 5e-4, "fp16": 5e-4, "bf16": 4e-3}
_FAMILY_FACTORS = {"direct": 1, "unroll_gemm": 1, "implicit_gemm": 1, "winograd": 2, "fft": 2}
_LONG_SUM_TERMS = 16_384  # beyond this, rounding errors add up like a random walk
_PEAK_FACTOR = 4


@dataclass(frozen=True, slots=True)
class Errors:
    l2: float  # relative to the L2 norm of the expected values
    peak: float  # the largest error over the largest expected magnitude

    def within(self, bound: float) -> bool:
        """Whether both meet `bound`. NaN never does."""
        return self.l2 < bound and self.peak <= _PEAK_FACTOR * bound


def error_bound(problem: Problem, family: str) -> float:
    """The relative L2 error that a candidate must stay under, over 1,024 outputs or more."""
    check_choice("family", family, _FAMILY_FACTORS)
    growth = math.sqrt(max(1.0, problem.terms / _LONG_SUM_TERMS))
    return _BOUNDS[problem.precision] * _FAMILY_FACTORS[family] * growth


def errors(result: ArrayLike, expected: ArrayLike) -> Errors:
    """How far `result` is from `expected`. Where that is all zeros, any difference is infinite."""
    expected = np.asarray(expected, np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        difference = np.abs(_checked("result", result, expected.shape) - expected)
        return Errors(
            l2=math.sqrt(_ratio(np.square(difference).sum(), np.square(expected).sum())),
            peak=_ratio(difference.max(initial=0.0), np.abs(expected).max(initial=0.0)),
        )


def compute(problem: Problem, *arrays: ArrayLike) -> tuple[Values, ...]:
    """The operands that the problem writes, from those that it reads: both in the order of `operands`.

    All are indexed with the channels second, whatever the problem's layouts.
    """
    read = [each for each in problem.operands if not each.written]
    first, second, *added = (
        _checked(each.role, values, each.shape) for each, values in zip(read, arrays, strict=True)
    )
    if problem.direction == "weight_grad":
        per_filter = second.sum((0, *range(2, second.ndim)))
        return *[per_filter] * problem.bias, _weight_gradient(problem, first, second)
    result = (_output if problem.direction == "forward" else _input_gradient)(problem, first, second)
    if problem.bias:
        result = result + added[0].reshape(-1, *[1] * problem.rank)
    if problem.residual:
        result = result + added[-1]
    return (activate(result, problem.activation),)


def convolve(problem: Problem, x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None) -> Values:
    """A forward problem's result. `bias` is added whatever the problem says of one."""
    if problem.direction != "forward":
        raise RefusedError(f"cannot check {problem} as a forward convolution; use `compute`")
    return compute(replace(problem, bias=bias is not None), x, w, *([] if bias is None else [bias]))[0]


def _padded(problem: Problem, x: Values) -> Values:
    return np.pad(x, ((0, 0), (0, 0), *zip(problem.pad, problem.pad_after, strict=True)))


def _at(array: Values, sides: Iterable[int | slice]) -> Values:
    index: tuple[Any, ...] = ..., *sides
    view: Values = array[index]
    return view


def _under(problem: Problem, padded: Values, tap: Sides) -> Values:
    """A view of the pixels that one tap meets."""
    axes = zip(tap, problem.dilation, problem.stride, problem.output_shape[2:], strict=True)
    return _at(padded, (slice(at * gap, at * gap + count * step, step) for at, gap, step, count in axes))


def _by_group(problem: Problem, images: Values) -> Values:
    return images.reshape(problem.n, problem.groups, -1, math.prod(problem.output_shape[2:]))


def _tap(problem: Problem, w: Values, tap: Sides) -> Values:
    return np.ascontiguousarray(_at(w, tap)).reshape(problem.groups, problem.group_k, problem.group_c)


def _product(left: Values, right: Values) -> Values:
    return left * right if left.shape[-1] == 1 else left @ right  # matmul is slow on sums of one term


def _output(problem: Problem, x: Values, w: Values) -> Values:
    padded, y = _padded(problem, x), _by_group(problem, np.zeros(problem.output_shape))
    for tap in np.ndindex(problem.weight_shape[2:]):
        y += _product(_tap(problem, w, tap), _by_group(problem, _under(problem, padded, tap)))
    return y.reshape(problem.output_shape)


def _input_gradient(problem: Problem, dy: Values, w: Values) -> Values:
    padded, dy = _padded(problem, np.zeros(problem.input_shape)), _by_group(problem, dy)
    for tap in np.ndindex(problem.weight_shape[2:]):
        met = _under(problem, padded, tap)
        met += _product(_tap(problem, w, tap).swapaxes(1, 2), dy).reshape(met.shape)
    sides = zip(problem.pad, problem.input_shape[2:], strict=True)
    return _at(padded, (slice(pad, pad + size) for pad, size in sides))


def _weight_gradient(problem: Problem, x: Values, dy: Values) -> Values:
    padded, dy, dw = _padded(problem, x), _by_group(problem, dy), np.zeros(problem.weight_shape)
    for tap in np.ndindex(problem.weight_shape[2:]):
        met = _by_group(problem, _under(problem, padded, tap))
        for n in range(problem.n):
            dw[..., *tap] += _product(dy[n], met[n].swapaxes(1, 2)).reshape(problem.k, -1)
    return dw


def activate(y: Values, activation: str | None) -> Values:
    activation, slope = kind_and_slope(activation)
    if activation is None:
        return y
    if activation in ("relu", "relu6"):
        return np.clip(y, 0.0, 6.0 if activation == "relu6" else None)
    if activation == "leaky_relu":
        return np.where(y > 0, y, slope * y)
    if activation == "hardswish":
        return y * np.clip(y / 6 + 0.5, 0.0, 1.0)
    from scipy import special  # slow to import, and seldom needed

    gate: Values = special.expit(y) if activation == "silu" else special.ndtr(y)
    return y * gate


def _checked(name: str, values: ArrayLike, shape: tuple[int, ...]) -> Values:
    array = np.asarray(values, np.float64)
    if array.shape != shape:
        raise ArgumentError(f"{name} must have shape {shape}, got {array.shape}")
    return array


def _ratio(error: float, scale: float) -> float:
    if scale == 0:
        return 0.0 if error == 0 else math.inf
    return float(error / scale)
