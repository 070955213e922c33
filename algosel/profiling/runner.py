"""Runs the chosen candidate of each layer, and gathers where its time goes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache

from algosel import backends, selection
from algosel.algorithms.contract import Candidate
from algosel.backends.cpu import storage
from algosel.backends.cuda import driver
from algosel.backends.timing import Timer
from algosel.decision import Decision
from algosel.device import Device
from algosel.errors import ArgumentError, BackendError
from algosel.explanation import measuring, roofline
from algosel.problem import Problem
from algosel.profiling.gpu import GpuCall
from algosel.profiling.results import LayerProfile, OneOffs, Profile, StepProfile
from algosel.sweep.meter import Meter
from algosel.workloads import Layer


class CpuCall:
    """A candidate, called once as a short program would. On the CPU a call is one step."""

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


def open_device(name: str | None, one_offs: OneOffs) -> Device:
    """None is the GPU if there is one. Call it before anything else uses the driver, to time its start."""
    with one_offs.timing("context"):
        device = selection.resolve_device(name)
        if not (is_host := backends.of(device).is_host):
            driver.check(driver.api().cuCtxSetCurrent(driver.primary_context(0)), "switching to GPU 0")
    if is_host:
        del one_offs.times_us["context"]
    return device


def run(
    layers: Sequence[Layer],
    device: Device,
    decide: Callable[[Problem], Decision],
    one_offs: OneOffs,
    advance: Callable[[], None] = lambda: None,
) -> Profile:
    """Layers with the same problem are run once. `advance` is called after each layer."""
    decisions: dict[Problem, Decision] = {}
    with one_offs.timing("choice"):  # all before any runs, so that a refusal comes at once
        for problem in dict.fromkeys(layer.problem for layer in layers):
            measuring.check_memory(problem, device)
            decisions[problem] = decide(problem)
    profiles, first_call = [], CpuCall if backends.of(device).is_host else GpuCall
    with ExitStack() as stack:

        @cache
        def meter() -> Meter:
            """Made late, or its own kernels would pay the costs of the first call."""
            made = Meter(device)
            stack.callback(made.timer.close)
            return made

        @cache
        def measure(problem: Problem) -> tuple[float, tuple[StepProfile, ...]]:
            candidate = decisions[problem].best
            try:
                call = first_call(problem, candidate, device, one_offs)
            except MemoryError as error:
                raise ArgumentError(f"{problem} does not fit the free memory: {error}") from error
            (result,) = meter().measure(problem, [candidate])
            if result.status != "ok":
                raise BackendError(f"{candidate.id} on {problem}: {result.status}: {result.note}")
            return result.time_us, call.steps(meter().timer, result.time_us)

        for layer in layers:
            floor_us = roofline.of_problem(layer.problem, device).floor_us
            profiles.append(LayerProfile(layer, decisions[layer.problem], floor_us, *measure(layer.problem)))
            advance()
    return Profile(device=device, layers=tuple(profiles), one_offs=one_offs)
