"""What a volume adds to the depthwise kernels: its planes are 2-D problems, which threads take in runs."""

from collections import namedtuple
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from algosel.algorithms.contract import ceil_div
from algosel.algorithms.cuda.common import INT32_MAX
from algosel.backends.cuda.structs import Struct, divisor
from algosel.device import Device
from algosel.problem import Problem

_MOST_FILTER_DEPTH = 64

_Depth = namedtuple("_Depth", "inputs outputs stride pad dilation run runs")


class Fit:
    cache_bytes_per_cycle: float = 22  # that a multiprocessor reads from L2


class Runs(NamedTuple):
    """A thread slides through a run of several planes, and has `slots` planes of the filter at hand."""

    number: int
    length: int
    taps: int  # the filter's depth
    slots: int
    steps: int  # of a run, for each chunk of `slots` taps

    @property
    def slides(self) -> bool:
        return self.length > 1

    @property
    def defines(self) -> dict[str, int]:
        return {"TAPS_D": self.taps, "SLIDING": self.slides}


FLAT = Runs(1, 1, 1, 1, 1)  # of a 2-D problem


def plane_of(problem: Problem) -> Problem:
    return problem if problem.rank == 2 else _plane_of(problem)


@lru_cache(maxsize=16)
def _plane_of(volume: Problem) -> Problem:
    padding = "same" if volume.padding == "same" else volume.pad[1:]
    return replace(volume, d=1, t=1, stride=volume.stride[1:], padding=padding, dilation=volume.dilation[1:])


def refusal(problem: Problem) -> str | None:
    if problem.t > _MOST_FILTER_DEPTH:
        return f"takes filters of up to {_MOST_FILTER_DEPTH} planes"
    reach = problem.d + 2 * (problem.pad_after[0] + problem.span[0]) + problem.stride[0] + problem.dilation[0]
    if max(reach, problem.k * (problem.t * problem.r * problem.s + 1)) > INT32_MAX:
        return "its depth or its filters are too large for 32-bit steps"
    return None


def _outputs(problem: Problem) -> int:
    return problem.d if problem.direction == "input_grad" else problem.output_shape[2]


def runs_of(problem: Problem, planes: int) -> Runs:
    """The fewest of at most so many planes, as even as can be."""
    number = ceil_div(_outputs(problem), planes)
    length = ceil_div(_outputs(problem), number)
    slots = problem.t if length > 1 else 1
    return Runs(number, length, problem.t, slots, length + slots - 1)


def choices(problem: Problem, lengths: tuple[int, ...]) -> list[tuple[int, Runs]]:
    """Single planes, and where a thread can slide, each different cut that these longest runs give."""
    is_dense = problem.stride[0] == 1 and problem.span[0] == problem.t
    found: dict[Runs, int] = {}
    for planes in (1, *lengths) if is_dense else (1,):
        found.setdefault(runs_of(problem, planes), planes)
    return [(planes, runs) for runs, planes in found.items()]


def argument(problem: Problem, runs: Runs) -> Struct:
    """For an input gradient the kernel reads the output, as `tiling.Walk` does."""
    inputs, stride, pad = problem.d, problem.stride[0], problem.pad[0]
    if problem.direction == "input_grad":
        inputs, stride, pad = problem.output_shape[2], 1, problem.span[0] - 1 - pad
    return _Depth(
        inputs=inputs,
        outputs=_outputs(problem),
        stride=stride,
        pad=pad,
        dilation=problem.dilation[0] if problem.t > 1 else 1,
        run=runs.length,
        runs=divisor(runs.number),
    )


def cache_us(read_bytes: float, device: Device) -> float:
    """A plane that several runs read comes from L2 each time, since other blocks have those."""
    return read_bytes / (Fit.cache_bytes_per_cycle * device.processors * device.clock_mhz)
