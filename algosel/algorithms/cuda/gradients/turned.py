"""An input gradient of stride 1 as a forward convolution: of the output's gradient, with turned filters."""

from dataclasses import replace
from typing import Any

from algosel.algorithms.contract import INPUT_GRAD_2D, INPUT_GRAD_3D, Algorithm, Candidate, ConfigT
from algosel.algorithms.cuda.gemm.passes import with_passes
from algosel.algorithms.cuda.gradients import turning
from algosel.algorithms.cuda.gradients.turning import forward_view
from algosel.backends.cuda.program import (
    INPUT,
    OUTPUT,
    SCRATCH,
    Launch,
    Pointer,
    Program,
    Slot,
    Step,
    TensorMap,
    Work,
    aligned,
)
from algosel.device import Device
from algosel.problem import Problem


def _moved(argument: Any, places: dict[Slot, Pointer]) -> Any:
    if isinstance(argument, TensorMap):
        return replace(argument, pointer=_moved(argument.pointer, places))
    if isinstance(argument, Pointer) and argument.slot in places:
        return places[argument.slot] + argument.offset_bytes
    return argument


def _redirected(step: Step, places: dict[Slot, Pointer]) -> Step:
    """A library's steps use only the workspace."""
    if not isinstance(step, Launch):
        return step
    return replace(step, arguments=tuple(_moved(each, places) for each in step.arguments))


class Turned(Algorithm[ConfigT, Program]):
    """Offers what a forward algorithm offers for the view, after one launch that turns the filters."""

    scope = INPUT_GRAD_2D

    def __init__(self, forward: Algorithm[ConfigT, Program]) -> None:
        self._forward = forward
        self.name, self.family, self.revision = f"{forward.name}_dgrad", forward.family, forward.revision
        self.detail_names = "turning_share", *forward.detail_names

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if max(problem.stride) > 1:
            return "takes an input gradient only with stride 1"
        if not turning.keeps_padding(problem):
            return "takes an input gradient only with even padding that is smaller than the filter"
        return turning.refusal(problem) or self._forward.refusal(
            forward_view(problem), _rest(problem, device)
        )

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        passes = turning.passes(problem, device)
        return [
            Candidate(
                self,
                each.config,
                with_passes(replace(each.cost), 1, passes._replace(packing_blocks=each.cost.packing_blocks)),
            )
            for each in self._forward.candidates(forward_view(problem), _rest(problem, device))
        ]

    def plan(self, problem: Problem, config: ConfigT, device: Device) -> Program:
        view, rest = forward_view(problem), _rest(problem, device)
        program = self._forward.plan(view, config, rest)
        turned_at = aligned(program.scratch_bytes)
        places = {Slot.INPUT: OUTPUT, Slot.OUTPUT: INPUT, Slot.WEIGHT: SCRATCH + turned_at}
        steps = [_redirected(step, places) for step in program.all_steps]
        if isinstance(only := steps[0], Launch) and only.work is None:  # a lone launch leaves it to its cost
            cost = next(each.cost for each in self._forward.candidates(view, rest) if each.config == config)
            steps[0] = replace(only, work=Work(cost.flops, cost.bytes, self.family != "direct"))
        return Program(
            steps=(turning.launch(problem, SCRATCH + turned_at), *steps),
            scratch_bytes=turned_at + problem.weight_bytes,
            filter_bytes=program.filter_bytes,
        )


class Turned3d(Turned[ConfigT]):
    scope = INPUT_GRAD_3D


def _rest(problem: Problem, device: Device) -> Device:
    """With the workspace that the turned filters leave."""
    return replace(device, workspace_limit=max(0, device.workspace_limit - turning.workspace_bytes(problem)))
