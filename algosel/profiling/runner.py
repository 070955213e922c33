"""Runs the chosen candidate of each layer, and gathers where its time goes."""

from collections.abc import Callable, Sequence
from functools import cached_property

from algosel import backends, selection
from algosel.backends.cuda import driver
from algosel.decision import Decision
from algosel.device import Device
from algosel.errors import ArgumentError, BackendError
from algosel.explanation import measuring, roofline
from algosel.problem import Problem, check_choice
from algosel.profiling.cpu import CpuCall
from algosel.profiling.gpu import GpuCall
from algosel.profiling.results import LayerProfile, OneOffs, Profile, StepProfile
from algosel.sweep.meter import Meter
from algosel.workloads import Layer

_FIRST_CALLS: dict[str, type[CpuCall | GpuCall]] = {"cpu": CpuCall, "cuda": GpuCall}


def open_device(name: str | None, one_offs: OneOffs) -> Device:
    """None is the GPU if there is one. Call it before anything else uses the driver, to time its start."""
    if name is not None:
        check_choice("device", name, backends.BY_KIND)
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
    measured: dict[Problem, tuple[float, tuple[StepProfile, ...]]] = {}
    profiles, profiler = [], _Profiler(device, one_offs)
    try:
        for layer in layers:
            decision = decisions[layer.problem]
            if layer.problem not in measured:
                measured[layer.problem] = profiler.measure(decision)
            time_us, steps = measured[layer.problem]
            floor_us = roofline.of_problem(layer.problem, device).floor_us
            profiles.append(
                LayerProfile(layer=layer, decision=decision, time_us=time_us, floor_us=floor_us, steps=steps)
            )
            advance()
    finally:
        profiler.close()
    return Profile(device=device, layers=tuple(profiles), one_offs=one_offs)


class _Profiler:
    def __init__(self, device: Device, one_offs: OneOffs) -> None:
        self._device, self._one_offs = device, one_offs

    @cached_property
    def _meter(self) -> Meter:
        """Made late, or its own kernels would pay the costs of the first call."""
        return Meter(self._device)

    def measure(self, decision: Decision) -> tuple[float, tuple[StepProfile, ...]]:
        problem, candidate = decision.problem, decision.best
        try:
            call = _FIRST_CALLS[self._device.kind](problem, candidate, self._device, self._one_offs)
        except MemoryError as error:
            raise ArgumentError(f"{problem} does not fit the free memory: {error}") from error
        (result,) = self._meter.measure(problem, [candidate])
        if result.status != "ok":
            raise BackendError(f"{candidate.id} on {problem}: {result.status}: {result.note}")
        return result.time_us, call.steps(self._meter.timer, result.time_us)

    def close(self) -> None:
        if "_meter" in vars(self):
            self._meter.timer.close()
