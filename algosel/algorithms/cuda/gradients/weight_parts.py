"""Launches of kernels/add_weight_parts.cu, which ends a weight gradient that was summed in parts."""

from collections import namedtuple
from math import prod
from typing import NamedTuple

from algosel.algorithms.contract import ceil_div
from algosel.algorithms.cuda.common import cache_rate, cuda_core_defines
from algosel.algorithms.cuda.gemm import parts
from algosel.algorithms.cuda.gemm.job import Gemm, even_chunk, filter_taps
from algosel.algorithms.cuda.gemm.passes import Passes
from algosel.backends.cuda.program import BIAS, NULL, SCRATCH, WEIGHT, Kernel, Launch, Work, aligned
from algosel.backends.cuda.structs import divisors
from algosel.device import Device
from algosel.problem import Problem

_THREADS = 256
_PARTS_EACH = 8  # that one thread adds, where there are enough lanes
_LEAST_DOWN = 6  # vectors of a patch, so that it reads whole sectors

_Work = namedtuple(
    "_Work",
    "parts k columns pitch taps lanes weight_blocks vectors down across patches tap_vectors row_taps "
    "group_k merged",
)


class Fit:
    launch_us: float = 1.79
    part_us: float = 0.156  # of those that one thread adds
    slowdown: float = 1.27  # beside L2's rate


class Parts(NamedTuple):
    """float32 sums at the start of the scratch, as [part][filter][column]: see the kernel."""

    number: int
    columns: int
    pitch: int  # columns from one tap to the next
    merged: int = 1  # groups whose channels share those columns

    def part_bytes(self, problem: Problem) -> int:
        return 4 * problem.k * self.columns

    def stored_bytes(self, problem: Problem) -> int:
        return aligned(self.number * self.part_bytes(problem))

    def passes(self, problem: Problem, device: Device, chunks: int = 1) -> Passes:
        """The launches that add them, one after each chunk."""
        stored = self.stored_bytes(problem)
        moved = stored // self.merged + problem.weight_bytes
        busy_us = Fit.slowdown * moved / cache_rate(device) + Fit.part_us * min(self.number, _PARTS_EACH)
        return Passes(chunks, chunks * (stored + moved), chunks * busy_us, chunks * Fit.launch_us, stored)

    def folding(self, problem: Problem) -> Launch:
        """Adds the others to the first, which makes room for another chunk's."""
        sums = Gemm(precision="fp32", w=1, q=1, groups=1, group_c=1, group_k=problem.k * self.columns)
        return parts.launch(sums, self.number, SCRATCH, SCRATCH, NULL)

    def launch(self, problem: Problem) -> Launch:
        taps, vector = filter_taps(problem), 1 if problem.group_c % 4 else 4
        row_taps = taps if problem.weight_layout == "nhwc" or problem.group_c == 1 else 1
        vectors, columns = problem.k * row_taps * problem.group_c // vector, taps // row_taps
        lanes = min(32, 1 << ((self.number - 1) // _PARTS_EACH).bit_length())
        across = even_chunk(columns, _THREADS // lanes // _LEAST_DOWN)
        down, patches = _THREADS // lanes // across, ceil_div(columns, across)
        work = _Work(
            parts=self.number,
            k=problem.k,
            columns=self.columns,
            pitch=self.pitch,
            taps=taps,
            lanes=lanes,
            weight_blocks=ceil_div(vectors, down) * patches,
            vectors=vectors,
            **divisors(down=down, across=across, patches=patches, tap_vectors=problem.group_c // vector),
            **divisors(row_taps=row_taps, group_k=problem.group_k, merged=self.merged),
        )
        results = prod(problem.weight_shape)
        return Launch(
            Kernel.of("add_weight_parts", **cuda_core_defines(problem), THREADS=_THREADS, VECTOR=vector),
            grid=(work.weight_blocks + problem.bias * ceil_div(problem.k, _THREADS // 32), 1, 1),
            threads=_THREADS,
            arguments=(SCRATCH, WEIGHT, BIAS, work),
            work=Work(self.number * results, results * (4 * self.number + problem.element_bytes)),
        )
