"""The float64 convolution that every candidate is judged against, and the error bounds.

It shares no code with the algorithms, so that one mistake cannot hide in both.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from algosel.errors import ArgumentError, RefusedError
from algosel.problem import Problem, check_choice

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


def check_supported(problem: Problem) -> None:
    """The sums that outputs are checked against, here and in kernels/timer.cu, are the forward 2-D ones."""
    if problem.direction != "forward" or problem.rank != 2 or problem.residual:
        raise RefusedError(f"cannot check {problem}: the reference is forward and 2-D, with no residual")


def convolve(
    problem: Problem, x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None
) -> NDArray[np.float64]:
    """The NCHW result for values of NCHW and KCRS shape, with `bias` and the problem's activation."""
    check_supported(problem)
    groups, p, q = problem.groups, problem.p, problem.q
    padding = (0, 0), (0, 0), *zip(problem.pad, problem.pad_after, strict=True)
    images = np.pad(_checked("input", x, problem.input_shape), padding)
    filters = _checked("weight", w, problem.weight_shape)
    y = np.zeros((problem.n, groups, problem.group_k, p * q))
    for r, s in np.ndindex(problem.r, problem.s):
        top, left = r * problem.dilation[0], s * problem.dilation[1]
        seen = images[:, :, top :: problem.stride[0], left :: problem.stride[1]][:, :, :p, :q]
        seen = seen.reshape(problem.n, groups, problem.group_c, p * q)
        tap = np.ascontiguousarray(filters[:, :, r, s]).reshape(groups, problem.group_k, problem.group_c)
        y += tap * seen if problem.group_c == 1 else tap @ seen  # matmul is slow on sums of one term
    y = y.reshape(problem.output_shape)
    if bias is not None:
        y += _checked("bias", bias, (problem.k,))[:, None, None]
    return activate(y, problem.activation)


def activate(y: NDArray[np.float64], activation: str | None) -> NDArray[np.float64]:
    if activation is None:
        return y
    if activation in ("relu", "relu6"):
        return np.clip(y, 0.0, 6.0 if activation == "relu6" else None)
    from scipy import special  # slow to import, and seldom needed

    gate: NDArray[np.float64] = special.expit(y) if activation == "silu" else special.ndtr(y)
    return y * gate


def _checked(name: str, values: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.float64]:
    array = np.asarray(values, np.float64)
    if array.shape != shape:
        raise ArgumentError(f"{name} must have shape {shape}, got {array.shape}")
    return array


def _ratio(error: float, scale: float) -> float:
    if scale == 0:
        return 0.0 if error == 0 else math.inf
    return float(error / scale)
