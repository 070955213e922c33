"""Launches of kernels/add_weight_parts.cu, which ends a weight gradient that was summed in parts."""

from collections import namedtuple
from math import prod
from typing import NamedTuple

from algosel.algorithms.contract import ceil_div
from algosel.algorithms.cuda.common import cache_rate, cuda_core_defines
from algosel.algorithms.cuda.gemm.passes import Passes
from algosel.backends.cuda.program import BIAS, SCRATCH, WEIGHT, Kernel, Launch, Work, aligned
from algosel.backends.cuda.structs import divisors
from algosel.device import Device
from algosel.problem import Problem

_THREADS = 256
_PARTS_EACH = 8  # that one thread adds, where there are enough lanes

_Work = namedtuple(
    "_Work", "parts k columns pitch taps channels_last results lanes filter group_c group_k merged"
)


class Fit:
    launch_us: float = 1.3
    slowdown: float = 1.2  # beside L2's rate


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

    def passes(self, problem: Problem, device: Device) -> Passes:
        """The writing of the parts, and the launch that adds them."""
        stored = self.stored_bytes(problem)
        moved = 2 * stored + problem.weight_bytes
        return Passes(1, moved, Fit.slowdown * moved / cache_rate(device), Fit.launch_us, stored)

    def launch(self, problem: Problem) -> Launch:
        length = prod(problem.weight_shape[1:]) + problem.bias
        lanes = min(32, 1 << ((self.number - 1) // _PARTS_EACH).bit_length())
        work = _Work(
            parts=self.number,
            k=problem.k,
            columns=self.columns,
            pitch=self.pitch,
            taps=problem.r * problem.s,
            channels_last=int(problem.weight_layout == "nhwc"),
            results=problem.k * length,
            lanes=lanes,
            **divisors(filter=length, group_c=problem.group_c, group_k=problem.group_k, merged=self.merged),
        )
        return Launch(
            Kernel.of("add_weight_parts", **cuda_core_defines(problem), THREADS=_THREADS),
            grid=(ceil_div(work.results, _THREADS // lanes), 1, 1),
            threads=_THREADS,
            arguments=(SCRATCH, WEIGHT, BIAS, work),
            work=Work(self.number * work.results, work.results * (4 * self.number + problem.element_bytes)),
        )
