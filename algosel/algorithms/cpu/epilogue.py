"""From a block of float32 sums to the output: bias, residual, activation and rounding, while it is in cache.

A plan begins by putting the residual into the result, where each block then finds its own part.
"""

from collections.abc import Mapping

import numpy as np

from algosel.algorithms.cpu.blocks import copy
from algosel.backends.cpu import storage
from algosel.backends.cpu.storage import Array
from algosel.problem import Problem


def place_residual(problem: Problem, arrays: Mapping[str, Array]) -> None:
    if problem.residual:  # NumPy does nothing if the two are the same memory
        np.copyto(arrays[problem.operands[-1].role], arrays["residual"])


def can_sum_in_output(problem: Problem) -> bool:
    return problem.element_bytes == 4 and not problem.residual


def temporary_floats(problem: Problem, outputs: int) -> int:
    """What `finish` allocates for a block of so many outputs."""
    if problem.precision == "bf16":
        return 2 * outputs
    return 0 if problem.activation in (None, "relu", "relu6") else outputs


def finish(problem: Problem, sums: Array, bias: Array | None, filters: slice, out: Array) -> None:
    """`sums` is overwritten, and may be `out` where `can_sum_in_output`. `filters` are its channels."""
    if bias is not None:
        sums += storage.to_float32(bias[filters], problem.precision)[:, None, None]
    if problem.residual:
        sums += storage.to_float32(out, "bf16") if problem.precision == "bf16" else out
    if problem.activation_kind:
        _activate(sums, problem.activation_kind, problem.slope)
    if sums is out:
        return
    if problem.element_bytes == 4:
        copy(sums, out)
    else:
        out[...] = storage.to_storage(sums, "bf16") if problem.precision == "bf16" else sums


def _activate(sums: Array, activation: str, slope: float) -> None:
    if activation == "silu":
        divisor = np.negative(sums)
        np.exp(divisor, out=divisor)
        divisor += 1
        sums /= divisor
    elif activation == "gelu":
        from scipy.special import ndtr  # slow to import

        sums *= ndtr(sums)
    elif activation == "hardswish":
        gate = sums + 3
        gate.clip(0.0, 6.0, out=gate)
        gate /= 6
        sums *= gate
    elif activation == "leaky_relu":
        below = sums.clip(-np.inf, 0.0)
        below *= slope
        sums.clip(0.0, np.inf, out=sums)
        sums += below
    else:
        # Unlike `maximum`, `clip` has a vector loop for scalar bounds.
        sums.clip(0.0, 6.0 if activation == "relu6" else np.inf, out=sums)
