"""Random operands, and how far one result is from another."""

from itertools import accumulate

import torch

from algosel import reference
from algosel.algorithms.contract import round_up
from algosel.backends.arrays.library import Shape
from algosel.problem import Operand, Problem, ranks

MOST_COPIES = 16
_ROTATION_BYTES = 512 << 20  # many times a GPU's L2 cache, so that more would change nothing
_ALIGNMENT_BYTES = 512  # as PyTorch allocates; cuDNN's choice depends on it
_DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

Tensors = tuple[torch.Tensor, ...]  # the operands that a problem reads, in their order


def rank_of(problem: Problem) -> int:
    """Of the call that is timed. PyTorch's 1-D one would first copy a channels-last input."""
    return ranks.least_rank(problem) if problem.layout == "nchw" else problem.rank


def form_of(problem: Problem, operand: Operand) -> tuple[Shape, Shape]:
    """The operand's shape and strides in that call."""
    rank = rank_of(problem)
    return ranks.narrowed(operand.shape, rank), ranks.narrowed(operand.strides, rank)


class Operands:
    """Carves operands out of one pool of normal random numbers for each dtype."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._pools: dict[torch.dtype, torch.Tensor] = {}

    def copies(self, problem: Problem, most: int = MOST_COPIES) -> list[Tensors]:
        """Operands to rotate over: two copies at least, unless `most` is one. None overlap."""
        read = [each for each in problem.operands if not each.written]
        sizes = (round_up(each.size_bytes, _ALIGNMENT_BYTES) // problem.element_bytes for each in read)
        *offsets, copy_size = accumulate(sizes, initial=0)
        count = min(most, max(2, _ROTATION_BYTES // (copy_size * problem.element_bytes)))
        pool = self._pool(_DTYPES[problem.precision], count * copy_size)
        placed = list(zip(read, offsets, strict=True))
        return [
            tuple(pool.as_strided(*form_of(problem, each), start + offset) for each, offset in placed)
            for start in range(0, count * copy_size, copy_size)
        ]

    def _pool(self, dtype: torch.dtype, size: int) -> torch.Tensor:
        if dtype not in self._pools or len(self._pools[dtype]) < size:
            self._pools.pop(dtype, None)
            self._pools[dtype] = torch.randn(size + size // 2, dtype=dtype, device=self._device)
        return self._pools[dtype]


def spoil_free_memory(problem: Problem, like: torch.Tensor) -> None:
    """Fills with NaN the block that the next output is likely to get, which may hold a right answer."""
    like.new_full(problem.operands[-1].shape, torch.nan)


def differences(result: torch.Tensor, expected: torch.Tensor) -> reference.Errors:
    """As `reference.errors`, on the tensors' own device."""
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return reference.Errors(l2=torch.inf, peak=torch.inf)
    expected = expected.float()
    difference = result.float() - expected
    norm = torch.linalg.vector_norm
    l2, peak = (
        float(norm(difference, order) / norm(expected, order).clamp_min(1e-30)) for order in (2, torch.inf)
    )
    return reference.Errors(l2=l2, peak=peak)


def tolerance(problem: Problem) -> float:
    """algosel's widest bound, and three times that for the peer, which promises none."""
    return 4 * reference.error_bound(problem, "fft")
