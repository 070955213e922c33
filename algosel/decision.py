"""The result of a choice, as plain data."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from algosel.algorithms.contract import Candidate, Refusal
from algosel.device import Device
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


@dataclass(frozen=True, kw_only=True)
class Decision:
    """What runs `problem` on the device of this key, what else could, and why the rest cannot."""

    problem: Problem
    device: str
    source: str  # "measured", "model", "estimate" or "pinned"
    candidates: tuple[Ranked, ...]  # the choice, then the others by their times
    refused: tuple[Refusal, ...]
    cautions: tuple[str, ...] = field(default=(), repr=False, compare=False)  # why to trust the times less
    # Internal: the model that predicted the times, and the device as that saw it.
    model_folder: Path | None = field(default=None, repr=False, compare=False)
    costed_on: Device | None = field(default=None, repr=False, compare=False)

    @property
    def best(self) -> Candidate:
        """Internal: the candidate that runs."""
        return self.candidates[0].candidate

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
