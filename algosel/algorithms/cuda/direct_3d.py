"""Every legal 3-D problem in each direction, with no workspace. They are fallbacks, and far from fast."""

from math import prod

from algosel.algorithms.contract import (
    FORWARD_3D,
    INPUT_GRAD_3D,
    WEIGHT_GRAD_3D,
    Algorithm,
    Candidate,
    ceil_div,
)
from algosel.algorithms.cuda.common import INT32_MAX, and_residual, cuda_core_defines
from algosel.algorithms.cuda.gradients.direct import THREADS, Plain, plain_cost
from algosel.backends.cuda.program import BIAS, INPUT, OUTPUT, WEIGHT, Kernel, Launch, Program
from algosel.backends.cuda.structs import volume_argument
from algosel.device import Device
from algosel.problem import Problem

_CHANNELS = 4  # of the result, that share each value which a thread loads


class Fallback3d(Algorithm[Plain, Program]):
    family = "direct"

    def _blocks(self, problem: Problem) -> int:
        n, channels, *sides = problem.operands[-1].shape
        channel_tiles = problem.groups * ceil_div(channels // problem.groups, _CHANNELS)
        return ceil_div(n * prod(sides), THREADS) * channel_tiles

    def _thread_terms(self, problem: Problem) -> float:
        """Finding a tap's voxel takes about as long as a term."""
        skipping = prod(problem.stride) if problem.direction == "input_grad" else 1
        return problem.terms / skipping + prod(problem.weight_shape[2:])

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return None

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        cost = plain_cost(problem, self._blocks(problem), self._thread_terms(problem), device)
        return [Candidate(self, Plain(), cost)]

    def plan(self, problem: Problem, config: Plain, device: Device) -> Program:
        defines = cuda_core_defines(problem)
        kernel = Kernel.of("direct_3d", self.name, **defines, THREADS=THREADS, CHANNELS=_CHANNELS)
        layouts = int(problem.layout == "nhwc"), int(problem.weight_layout == "nhwc")
        arguments = INPUT, WEIGHT, BIAS, OUTPUT, volume_argument(problem), *layouts
        grid = min(self._blocks(problem), INT32_MAX), 1, 1
        return Program(steps=(Launch(kernel, grid, THREADS, (*arguments, *and_residual(problem))),))


class Direct3d(Fallback3d):
    name = "direct_3d"
    scope = FORWARD_3D


class Direct3dDgrad(Fallback3d):
    name = "direct_3d_dgrad"
    scope = INPUT_GRAD_3D


class Direct3dWgrad(Fallback3d):
    name = "direct_3d_wgrad"
    scope = WEIGHT_GRAD_3D

    def _blocks(self, problem: Problem) -> int:
        return prod(problem.weight_shape) + problem.bias * problem.k

    def _thread_terms(self, problem: Problem) -> float:
        """Each voxel is found by divisions in 64 bits, and a tree adds the threads' sums."""
        return 6 * ceil_div(problem.terms, THREADS) + 8
