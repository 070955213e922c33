"""The times that `algosel tune --workload` measured for exact problems, as docs/tuning.md describes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from algosel.algorithms.contract import Candidate
from algosel.files import Format, number, text
from algosel.problem import Problem

FILE = "winners.json"

_FORMAT = Format(
    name="algosel-winners", version=1, purpose="hold algosel's measured winners", remedy="tune again"
)


class Timing(NamedTuple):
    id: str
    time_us: float
    workspace_bytes: int  # under another workspace limit the same id may split its work differently
    fingerprint: str  # of its algorithm

    def is_current(self, fingerprints: Mapping[str, str]) -> bool:
        return fingerprints.get(self.id.partition(":")[0]) == self.fingerprint


@dataclass(frozen=True)
class Winners:
    device_key: str
    timings: Mapping[Problem, tuple[Timing, ...]]  # fastest first

    def to_json(self) -> str:
        """A line for each problem."""
        head = json.dumps(_FORMAT.header | {"device_key": self.device_key})
        entries = (
            json.dumps({"problem": problem.to_dict(), "timings": timings})
            for problem, timings in self.timings.items()
        )
        return head[:-1] + ', "problems": [\n' + ",\n".join(entries) + "\n]}\n"


def still_true(
    timings: Sequence[Timing], candidates: Sequence[Candidate], fingerprints: Mapping[str, str]
) -> dict[int, Timing]:
    """By index into `candidates`, the timings of those that would run today as they ran then.

    None at all once the winner's code has changed: the rest lost to something that may now be faster.
    """
    if not timings[0].is_current(fingerprints):
        return {}
    stored = {(each.id, each.workspace_bytes): each for each in timings if each.is_current(fingerprints)}
    found = (stored.get((each.id, each.cost.workspace_bytes)) for each in candidates)
    return {index: timing for index, timing in enumerate(found) if timing}


def read(path: Path) -> Winners:
    return _FORMAT.read(path, _winners)


def _winners(stored: dict[str, Any]) -> Winners:
    return Winners(text("device_key", stored["device_key"]), dict(map(_entry, stored["problems"])))


def _entry(stored: Any) -> tuple[Problem, tuple[Timing, ...]]:
    timings = [
        Timing(
            text("id", name),
            number("time_us", time_us, 1e-3, 1e12),
            number("workspace_bytes", size_bytes, 0, 1 << 63),
            text("fingerprint", fingerprint),
        )
        for name, time_us, size_bytes, fingerprint in stored["timings"]
    ]
    if not timings:
        raise ValueError("a problem has no time")
    return Problem(**stored["problem"]), tuple(sorted(timings, key=lambda each: each.time_us))
