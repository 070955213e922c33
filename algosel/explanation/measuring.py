"""Real times for the candidates of a decision, and what its choice costs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from algosel import backends
from algosel.backends import cpu
from algosel.decision import Decision
from algosel.device import Device
from algosel.dispatch import warmup
from algosel.errors import AlgoselError, ArgumentError, BackendError, warn
from algosel.problem import Problem
from algosel.sweep.meter import Meter, Result


@dataclass(frozen=True)
class Measurement:
    chosen: str
    results: Mapping[str, Result]  # by candidate id

    def time_us(self, candidate_id: str) -> float | None:
        result = self.results[candidate_id]
        return result.time_us if result.status == "ok" else None

    @property
    def times_us(self) -> dict[str, float]:
        return {name: result.time_us for name, result in self.results.items() if result.status == "ok"}

    @property
    def fastest(self) -> str:
        times_us = self.times_us
        return min(times_us, key=times_us.__getitem__)

    @property
    def fastest_us(self) -> float:
        return self.results[self.fastest].time_us

    @property
    def chosen_us(self) -> float:
        return self.results[self.chosen].time_us

    def to_dict(self) -> dict[str, Any]:
        return {
            "chosen_us": self.chosen_us,
            "fastest": self.fastest,
            "fastest_us": self.fastest_us,
            "cost_of_choice": self.chosen_us / self.fastest_us,
            "candidates": [
                {"id": name, "status": result.status, "measured_us": self.time_us(name), "note": result.note}
                for name, result in self.results.items()
            ],
        }


def check_present(device: Device) -> None:
    try:
        present = backends.of(device).describe()
    except BackendError as error:
        raise BackendError(
            f"--measure needs the {device.key} itself, and no GPU can be used: {error}"
        ) from None
    if present.key != device.key:
        raise BackendError(
            f"--measure needs the {device.key} itself, but the GPU here is {present.name}; use --device cuda"
        )


def check_memory(problem: Problem, device: Device) -> None:
    """A system that overcommits would grant the arrays, and kill the process as it fills them."""
    if (needed_bytes := backends.of(device).host_bytes(problem)) > cpu.memory_bytes():
        raise ArgumentError(f"{problem} needs {needed_bytes:,} bytes of memory, more than this machine has")


def measure(
    decisions: Sequence[Decision], device: Device, note: Callable[[str], None]
) -> Iterator[Measurement]:
    """One for each decision. Every output is checked, as in a sweep."""
    for decision in decisions:
        check_memory(decision.problem, device)
    _compile_ahead(decisions, device, note)
    meter, done = Meter(device), {}
    with closing(meter.timer):
        for decision in decisions:
            if decision.problem not in done:
                done[decision.problem] = _measurement(meter, decision)
            yield done[decision.problem]


def _measurement(meter: Meter, decision: Decision) -> Measurement:
    problem, ranked = decision.problem, decision.candidates
    results = meter.measure(problem, [each.candidate for each in ranked])
    if results[0].status == "cut":  # the meter goes by the bare estimates, which may rate the choice hopeless
        results[0] = meter.measure(problem, [decision.best])[0]
    if results[0].status != "ok":
        raise BackendError(f"cannot measure {decision.chosen} on {problem}: {results[0].note}")
    for each, result in zip(ranked, results, strict=True):
        if result.status in ("wrong", "failed"):
            warn(f"{result.status}: {each.id} on {problem}: {result.note}")
    return Measurement(
        decision.chosen, {each.id: result for each, result in zip(ranked, results, strict=True)}
    )


def _compile_ahead(decisions: Sequence[Decision], device: Device, note: Callable[[str], None]) -> None:
    """On all cores, where the meter would compile one kernel at a time."""
    # The meter needs no cache, and pins a failure on the candidate that has it.
    with suppress(AlgoselError):
        kernels = {
            kernel
            for decision in decisions
            for each in decision.candidates
            for kernel in warmup.kernels_of(each.candidate, decision.problem, device, prepared=False)
        }
        if kernels:
            note(f"compiling what the cache lacks of {len(kernels):,} kernels")
            list(warmup.fill_cache(kernels, device))
