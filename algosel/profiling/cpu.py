"""Profiles a candidate on the CPU, where a call is one step."""

from algosel.algorithms.contract import Candidate
from algosel.backends.cpu import storage
from algosel.backends.timing import Timer
from algosel.device import Device
from algosel.problem import Problem
from algosel.profiling.results import OneOffs, StepProfile


class CpuCall:
    """A candidate, called once as a short program would."""

    def __init__(self, problem: Problem, candidate: Candidate, device: Device, one_offs: OneOffs) -> None:
        self._candidate, self._device = candidate, device
        arrays = {
            each.role: storage.empty(each.shape, each.layout, each.precision) for each in problem.operands
        }
        for each in problem.operands:
            if not each.written:
                arrays[each.role][...] = storage.to_storage([0.125], each.precision)
        with one_offs.timing("first_call"):
            candidate.plan(problem, device)(arrays)

    def steps(self, timer: Timer, call_us: float) -> tuple[StepProfile, ...]:
        step = StepProfile(
            name=self._candidate.algorithm.name,
            runs=1,
            time_us=call_us,
            flops=self._candidate.cost.flops,
            bytes=self._candidate.cost.bytes,
            peak_flops_per_us=self._device.flops_per_us,
            peak_bytes_per_us=self._device.bytes_per_us,
        )
        return (step,)
