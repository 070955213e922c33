"""The result of a choice. Whatever the choice itself does not need is computed when it is first read."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from algosel.algorithms import registry
from algosel.algorithms.contract import Candidate, Refusal
from algosel.device import Device
from algosel.model.choice import staleness
from algosel.model.choice.predictor import Model, behind
from algosel.problem import Problem


@dataclass(frozen=True, slots=True)
class Ranked:
    """One of `Decision.candidates`."""

    id: str
    family: str
    predicted_us: float
    workspace_bytes: int
    candidate: Candidate = field(repr=False, compare=False)  # internal: the cost, and the way to a plan
    interval_us: tuple[float, float] | None = field(default=None, repr=False, compare=False)  # 90%
    measured: bool = field(default=False, repr=False, compare=False)  # internal: the time is a stored one

    def to_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in ("id", "family", "predicted_us", "workspace_bytes")}
        return values | {"interval_us": self.interval_us and list(self.interval_us)}


@dataclass(slots=True)
class Grounds:
    """What a choice was made from."""

    device: Device
    model: Model | None
    accepted: Sequence[Candidate]
    refused: Sequence[Refusal]
    times_us: NDArray[np.float64]
    measured: Collection[int]  # indexes into `accepted`

    @property
    def best(self) -> Candidate:
        return self.accepted[int(self.times_us.argmin())]

    @property
    def whole(self) -> "Grounds":
        return self

    def ranking(self, problem: Problem) -> tuple[Ranked, ...]:
        bounds = self.model and self.model.intervals_us(problem, self.device, self.accepted, self.times_us)
        ranked = []
        for index in self.times_us.argsort(kind="stable").tolist():
            each, measured = self.accepted[index], index in self.measured
            interval = (float(bounds[0][index]), float(bounds[1][index])) if bounds and not measured else None
            figures = float(self.times_us[index]), int(each.cost.workspace_bytes)
            ranked.append(Ranked(each.id, each.family, *figures, each, interval, measured))
        return tuple(ranked)

    def cautions(self, problem: Problem) -> tuple[str, ...]:
        if self.model is None or self.times_us.argmin() in self.measured:
            return ()
        trained, found = self.model.description, list(self.model.novelty(problem))
        if trained.device_key != self.device.key:
            found.append(
                f"the model was trained on {trained.device_name}, not on {self.device.name}; "
                "`algosel tune` learns this GPU"
            )
        running = {each.algorithm.name for each in self.accepted}
        if changed := [name for name in staleness.changed(trained, self.device) if name in running]:
            found.append(f"the model predates today's {', '.join(changed)}; `algosel tune` measures again")
        return tuple(found)


@dataclass
class Deferred:
    """A choice among the model's contenders. All candidates are costed and ranked when someone asks."""

    problem: Problem
    device: Device
    model: Model
    best: Candidate

    @cached_property
    def whole(self) -> Grounds:
        accepted, refused = registry.candidates(self.problem, self.device)
        times_us = self.model.predict_us(self.problem, self.device, accepted)
        chosen = [each.id for each in accepted].index(self.best.id)
        return Grounds(self.device, self.model, accepted, refused, behind(times_us, chosen), ())


@dataclass(frozen=True, kw_only=True)
class Decision:
    """What runs `problem` on the device of this key, what else could, and why the rest cannot."""

    problem: Problem
    device: str
    source: str  # "measured", "model", "estimate" or "pinned"
    candidates: tuple[Ranked, ...]  # fastest first
    refused: tuple[Refusal, ...]

    @classmethod
    def on(cls, grounds: Grounds | Deferred, problem: Problem, source: str) -> "Decision":
        """Internal. Leaves `candidates` and `refused` unset, for `__getattr__` to fill."""
        decision = object.__new__(cls)
        vars(decision).update(
            problem=problem, device=grounds.device.key, source=source, best=grounds.best, _grounds=grounds
        )
        return decision

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name):
            if name not in ("candidates", "refused") or not self._basis:
                raise AttributeError(f"'Decision' object has no attribute {name!r}")
            whole = self._basis.whole
            value = whole.ranking(self.problem) if name == "candidates" else tuple(whole.refused)
            return vars(self).setdefault(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds the results and not the model, which is megabytes."""
        return {name: getattr(self, name) for name in (*(each.name for each in fields(self)), "cautions")}

    @property
    def _basis(self) -> Grounds | Deferred | None:
        return vars(self).get("_grounds")

    @cached_property
    def best(self) -> Candidate:
        """Internal: the candidate that runs."""
        return self.candidates[0].candidate

    @property
    def chosen(self) -> str:
        return self.best.id

    @property
    def model(self) -> Model | None:
        """Internal: the model that predicted the times."""
        return self._basis.model if self._basis else None

    @property
    def costed_on(self) -> Device | None:
        """Internal: the device as the model saw it."""
        return self._basis.device if self._basis else None

    @cached_property
    def cautions(self) -> tuple[str, ...]:
        """Reasons to trust the predicted times less than the model's card suggests."""
        return self._basis.whole.cautions(self.problem) if self._basis else ()

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        return {
            "problem": self.problem.to_dict(),
            "device": self.device,
            "chosen": self.chosen,
            "source": self.source,
            "candidates": [each.to_dict() for each in self.candidates],
            "refused": [{"algorithm": each.algorithm, "reason": each.reason} for each in self.refused],
            "cautions": list(self.cautions),
        }

    def __str__(self) -> str:
        width = max(len(each.id) for each in self.candidates)
        lines = [f"{self.problem} on {self.device}: {self.chosen} ({self.source})"]
        lines += [
            f"  {each.id:<{width}} {each.predicted_us:>12,.1f} us {each.workspace_bytes:>15,} bytes"
            for each in self.candidates
        ]
        lines += [f"  refused {each.algorithm}: {each.reason}" for each in self.refused]
        lines += [f"  caution: {each}" for each in self.cautions]
        return "\n".join(lines)
