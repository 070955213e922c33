"""The gradients of every legal problem, with no workspace. They are fallbacks, and far from fast."""

from dataclasses import dataclass
from math import hypot, prod

from algosel.algorithms.contract import INPUT_GRAD_2D, WEIGHT_GRAD_2D, Algorithm, Candidate, Cost, ceil_div
from algosel.algorithms.cuda.common import INT32_MAX, and_residual, cuda_core_defines, transfer_us
from algosel.backends.cuda.program import BIAS, INPUT, OUTPUT, WEIGHT, Kernel, Launch, Program
from algosel.backends.cuda.structs import shape_argument
from algosel.device import Device
from algosel.problem import Problem

THREADS = 256


class Fit:
    term_cycles: float = 94.2  # of a block, for two loads that are seldom neighbours
    load_cycles: float = 117
    launch_us: float = 1.58


@dataclass(frozen=True, slots=True)
class Plain:
    """There is nothing to choose."""

    @property
    def id(self) -> str:
        return "plain"


def plain_cost(problem: Problem, blocks: int, thread_terms: float, device: Device) -> Cost:
    turns, resident = ceil_div(blocks, device.processors), device.threads_per_processor // THREADS
    compute_us = turns * thread_terms * Fit.term_cycles / device.clock_mhz
    chain_us = max(1, turns / resident) * thread_terms * Fit.load_cycles / device.clock_mhz
    memory_us = transfer_us(problem.least_bytes, device)
    return Cost(
        flops=problem.flops,
        bytes=problem.least_bytes,
        tiles=blocks,
        waves=blocks / (resident * device.processors),
        fill=1.0,
        compute_us=compute_us,
        memory_us=memory_us,
        latency_us=Fit.launch_us + chain_us,
        time_us=Fit.launch_us + hypot(compute_us, memory_us, chain_us),
    )


def _program(problem: Problem, entry: str, blocks: int) -> Program:
    kernel = Kernel.of("direct_gradients", entry, **cuda_core_defines(problem), THREADS=THREADS)
    layouts = int(problem.layout == "nhwc"), int(problem.weight_layout == "nhwc")
    arguments = INPUT, WEIGHT, BIAS, OUTPUT, shape_argument(problem), *layouts
    grid = min(blocks, INT32_MAX), 1, 1
    return Program(steps=(Launch(kernel, grid, THREADS, (*arguments, *and_residual(problem))),))


class DirectDgrad(Algorithm[Plain, Program]):
    name = "direct_dgrad"
    family = "direct"
    scope = INPUT_GRAD_2D

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return None

    def _blocks(self, problem: Problem) -> int:
        return ceil_div(prod(problem.input_shape), THREADS)

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        terms = problem.terms / prod(problem.stride) + problem.r + problem.s
        return [Candidate(self, Plain(), plain_cost(problem, self._blocks(problem), terms, device))]

    def plan(self, problem: Problem, config: Plain, device: Device) -> Program:
        return _program(problem, self.name, self._blocks(problem))


class DirectWgrad(Algorithm[Plain, Program]):
    name = "direct_wgrad"
    family = "direct"
    scope = WEIGHT_GRAD_2D

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return None

    def _blocks(self, problem: Problem) -> int:
        return prod(problem.weight_shape) + problem.bias * problem.k

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        terms = 4 * ceil_div(problem.terms, THREADS) + 8  # each is looked up in 64 bits; then a tree
        return [Candidate(self, Plain(), plain_cost(problem, self._blocks(problem), terms, device))]

    def plan(self, problem: Problem, config: Plain, device: Device) -> Program:
        return _program(problem, self.name, self._blocks(problem))
