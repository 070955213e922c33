"""Ranks the candidates for a problem on a device, and says where the ranking came from."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from algosel.algorithms import registry
from algosel.algorithms.contract import FAMILIES, Candidate, Refusal
from algosel.backends import cpu
from algosel.backends.cuda import driver
from algosel.device import KNOWN_GPUS, Device
from algosel.errors import ArgumentError, ArgumentTypeError, RefusedError, warn
from algosel.model import lookup
from algosel.problem import Problem, check_choice


@dataclass(frozen=True, slots=True)
class Ranked:
    """One of `Decision.candidates`."""

    id: str
    family: str
    predicted_us: float
    workspace_bytes: int
    candidate: Candidate = field(repr=False, compare=False)  # internal: the cost, and the way to a plan

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("id", "family", "predicted_us", "workspace_bytes")}


@dataclass(frozen=True, kw_only=True)
class Decision:
    """What runs `problem` on the device of this key, what else could, and why the rest cannot."""

    problem: Problem
    device: str
    source: str  # "measured", "model", "estimate" or "pinned"
    candidates: tuple[Ranked, ...]  # fastest first
    refused: tuple[Refusal, ...]

    @property
    def chosen(self) -> str:
        return self.candidates[0].id

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        return {
            "problem": self.problem.to_dict(),
            "device": self.device,
            "chosen": self.chosen,
            "source": self.source,
            "candidates": [each.to_dict() for each in self.candidates],
            "refused": [{"algorithm": each.algorithm, "reason": each.reason} for each in self.refused],
        }

    def __str__(self) -> str:
        width = max(len(each.id) for each in self.candidates)
        lines = [f"{self.problem} on {self.device}: {self.chosen} ({self.source})"]
        lines += [
            f"  {each.id:<{width}} {each.predicted_us:>12,.1f} us {each.workspace_bytes:>15,} bytes"
            for each in self.candidates
        ]
        lines += [f"  refused {each.algorithm}: {each.reason}" for each in self.refused]
        return "\n".join(lines)


def resolve_device(name: str | None) -> Device:
    """From "cpu", "cuda" or a known GPU, which need not be present. None is the GPU if there is one."""
    if name is None:
        name = "cpu" if driver.missing() else "cuda"
    check_choice("device", name, ("cpu", "cuda", *KNOWN_GPUS))
    if name == "cuda":
        return driver.describe(0)
    return cpu.describe() if name == "cpu" else KNOWN_GPUS[name]


def algorithm_names(algorithm: str | Sequence[str] | None) -> tuple[str, ...] | None:
    """The `algorithm` argument, checked, as families and candidate ids."""
    if algorithm is None:
        return None
    names = [algorithm] if isinstance(algorithm, str) else algorithm
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"algorithm must be a string or a list of strings, got {algorithm!r}")
    if not names:
        raise ArgumentError("algorithm is an empty list; pass None to allow all")
    for name in names:
        _family_of(name)
    return tuple(dict.fromkeys(map(str, names)))


def decide(
    problem: Problem,
    device: Device,
    *,
    algorithm: str | Sequence[str] | None = None,
    model: str | os.PathLike[str] | None = None,
) -> Decision:
    """Ranks by the model in the folder `model`, or else the first that the store finds, or the estimates."""
    names = algorithm_names(algorithm)
    accepted, refused = registry.candidates(problem, device)
    if names:
        accepted, refused = _restrict(names, accepted, refused, problem, device)
    if not accepted:
        raise _refused("no algorithm can run", problem, device, refused)

    predictor = lookup.find(device, None if model is None else Path(model))
    if predictor is None:
        source, times_us = "estimate", [each.cost.time_us for each in accepted]
    else:
        source, times_us = "model", predictor.predict_us(problem, device, accepted).tolist()
    ranked = [
        Ranked(each.id, each.family, float(time_us), int(each.cost.workspace_bytes), each)
        for each, time_us in zip(accepted, times_us, strict=True)
    ]
    return Decision(
        problem=problem,
        device=device.key,
        source="pinned" if names and len(ranked) == 1 else source,
        candidates=tuple(sorted(ranked, key=lambda each: each.predicted_us)),
        refused=tuple(refused),
    )


def _family_of(name: str) -> str:
    """An algorithm's name starts with its family, so even a retired id tells which that was."""
    stem, _, config = name.partition(":")
    for family in FAMILIES:
        if name == family or (config and (stem == family or stem.startswith(f"{family}_"))):
            return family
    raise ArgumentError(
        f"algorithm must be a family ({', '.join(FAMILIES)}) or a candidate id from explain; got {name!r}"
    )


def _restrict(
    names: Sequence[str], accepted: list[Candidate], refused: list[Refusal], problem: Problem, device: Device
) -> tuple[list[Candidate], list[Refusal]]:
    """Keeps what `names` ask for. A list may hold names that cannot run, as long as one can."""
    known = {each.id for each in accepted} | set(FAMILIES)
    wanted: set[str] = set()
    reasons: list[Refusal] = []
    for name in names:
        if name in known:
            wanted.add(name)
        elif refusal := _refusal_of_id(name, refused, problem, device):
            reasons.append(refusal)
        else:
            family = _family_of(name)
            warn(f"{name} is retired or not offered for {problem}; choosing among the {family} family")
            wanted.add(family)

    kept = [each for each in accepted if each.id in wanted or each.family in wanted]
    if not kept:
        in_families = {each.name for each in registry.ALGORITHMS[device.kind] if each.family in wanted}
        reasons += [each for each in refused if each.algorithm in in_families]
        raise _refused(f"algorithm {', '.join(names)} cannot run", problem, device, reasons)
    running = {each.algorithm.name for each in kept}
    left_out = dict.fromkeys(each.algorithm.name for each in accepted if each.algorithm.name not in running)
    return kept, refused + [Refusal(name, "left out by the `algorithm` option") for name in left_out]


def _refusal_of_id(name: str, refused: list[Refusal], problem: Problem, device: Device) -> Refusal | None:
    """Why a candidate that was not accepted cannot run, or None if there is no such candidate."""
    stem = name.partition(":")[0]
    for refusal in refused:
        if refusal.algorithm == stem:
            return refusal
    for algorithm in registry.ALGORITHMS[device.kind]:
        for config in algorithm.configs(problem, device) if algorithm.name == stem else ():
            if name == f"{stem}:{config.id}":
                needed, limit = (
                    algorithm.cost(problem, config, device).workspace_bytes,
                    device.workspace_limit,
                )
                return Refusal(name, f"needs {needed:,} bytes of workspace, over the limit of {limit:,}")
    return None


def _refused(what: str, problem: Problem, device: Device, reasons: Sequence[Refusal]) -> RefusedError:
    details = "".join(f"\n  {each.algorithm}: {each.reason}." for each in dict.fromkeys(reasons))
    return RefusedError(f"{what} {problem} on {device.key}:{details}")
