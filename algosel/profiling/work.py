"""The name, arithmetic and traffic of each step of a GPU program."""

import math
from collections.abc import Hashable

from algosel.algorithms.contract import Candidate
from algosel.backends.cuda.program import Launch, Program, Step, Work
from algosel.backends.cuda.transforms import Transforms
from algosel.device import Device
from algosel.explanation import roofline
from algosel.problem import Problem


def name_of(step: Step) -> str:
    if isinstance(step, Transforms):
        direction = "inverse" if step.inverse else "forward"
        return f"cuFFT {direction}"
    return step.kernel.entry if isinstance(step, Launch) else type(step).__name__


def repeat_key(step: Step) -> Hashable:
    """The same for the steps that repeat for each chunk of a large problem."""
    if isinstance(step, Launch):
        return step.kernel, step.grid, step.threads, step.shared_bytes
    return (step.shape, step.count, step.inverse) if isinstance(step, Transforms) else name_of(step)


def work_of(step: Step, program: Program, candidate: Candidate) -> Work | None:
    """None if the plan does not say: a cost is never shared out by guess."""
    if isinstance(step, Transforms):
        # cuFFT tells neither, so these are the customary count and the least traffic.
        points = math.prod(step.shape)
        return Work(5 * step.count * points * math.log2(points), 2 * step.data_bytes)
    if isinstance(step, Launch) and step.work:
        return step.work
    if len(program.all_steps) == 1:
        return Work(candidate.cost.flops, candidate.cost.bytes, candidate.family != "direct")
    return None


def peak_flops_per_us(work: Work | None, problem: Problem, device: Device) -> float:
    family = "implicit_gemm" if work and work.tensor_cores else "direct"
    return roofline.peak_flops_per_us(device, problem.precision, family)
