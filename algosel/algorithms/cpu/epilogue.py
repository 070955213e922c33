"""From a block of float32 sums to the output: bias, activation and rounding, while it is in cache."""

import numpy as np

from algosel.algorithms.cpu.blocks import copy
from algosel.backends.cpu import storage
from algosel.backends.cpu.storage import Array
from algosel.problem import Problem


def temporary_floats(problem: Problem, outputs: int) -> int:
    """What `finish` allocates for a block of so many outputs."""
    if problem.precision == "bf16":
        return 2 * outputs
    return outputs if problem.activation in ("silu", "gelu") else 0


def finish(problem: Problem, sums: Array, bias: Array | None, filters: slice, out: Array) -> None:
    """`sums` is overwritten, and may be `out` itself. `filters` are the block's channels."""
    if bias is not None:
        sums += storage.to_float32(bias[filters], problem.precision)[:, None, None]
    if problem.activation:
        _activate(sums, problem.activation)
    if sums is out:
        return
    if problem.element_bytes == 4:
        copy(sums, out)
    else:
        out[...] = storage.to_storage(sums, "bf16") if problem.precision == "bf16" else sums


def _activate(sums: Array, activation: str) -> None:
    if activation == "silu":
        divisor = np.negative(sums)
        np.exp(divisor, out=divisor)
        divisor += 1
        sums /= divisor
    elif activation == "gelu":
        from scipy.special import ndtr  # slow to import

        sums *= ndtr(sums)
    else:
        # Unlike `maximum`, `clip` has a vector loop for scalar bounds.
        sums.clip(0.0, 6.0 if activation == "relu6" else np.inf, out=sums)
