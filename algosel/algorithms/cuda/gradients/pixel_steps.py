"""The host side of kernels/common/pixel_steps.cuh, which the weight gradients on mma.sync share."""

from math import gcd

from algosel.algorithms.contract import ceil_div
from algosel.algorithms.cuda.gemm.job import output_pixels
from algosel.algorithms.cuda.gradients import weight_job
from algosel.algorithms.cuda.gradients.weight_job import (
    LEAST_PART_STEPS,
    MOST_PLANE_PIXELS,
    STEP_BYTES,
    Job,
    Source,
)
from algosel.problem import Problem

STAGES = 3
MOST_PART_PIXELS = 32768  # tensor cores truncate as they add


def piece(problem: Problem) -> int:
    """The pixels that one copy takes from an NCHW plane as it lies, or 0 if it must be packed."""
    pixels = output_pixels(problem)
    count = gcd(pixels, 16 // problem.element_bytes)
    has_planes = problem.layout == "nchw" and 1 < pixels <= MOST_PLANE_PIXELS
    return count if has_planes and count * problem.element_bytes >= 4 else 0


def source(problem: Problem, channels: int, merged: int) -> Source:
    """An operand with the output's pixels."""
    pixels = output_pixels(problem)
    if piece(problem):
        return weight_job.planes(problem, pixels, channels, merged)
    return weight_job.rows(problem, pixels, channels, merged)


def stage_bytes(operand: Source, width: int) -> int:
    """A plane is padded by 16 bytes, and a row by 8 elements."""
    return STEP_BYTES * (width + (width // 8 if operand.planar else 8))


def part_pixels(problem: Problem, job: Job, wanted_parts: int) -> int:
    step, parts = STEP_BYTES // problem.element_bytes, max(1, min(wanted_parts, job.most_parts))
    waves = ceil_div(job.pixels, parts * MOST_PART_PIXELS)
    steps = ceil_div(job.pixels, step * min(waves * parts, job.most_parts))
    return min(MOST_PART_PIXELS, step * max(LEAST_PART_STEPS, steps))
