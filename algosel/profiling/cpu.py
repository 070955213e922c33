"""Profiles a candidate on the CPU, where a call is one step."""

from algosel import backends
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
        arrays = [storage.empty(each.shape, each.layout, each.precision) for each in problem.operands]
        for array, operand in zip(arrays, problem.operands, strict=True):
            if not operand.written:
                array[...] = storage.to_storage([0.125], operand.precision)
        with one_offs.timing("first_call"):
            loaded = backends.of(device).load(candidate.plan(problem, device), problem)
            loaded([array.ctypes.data for array in arrays], 0, 0)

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
