"""What a sweep has done so far."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from algosel.measurements import STATUSES

_EXAMPLES_PER_KIND = 2
_REPORTED = ("device", "device_name", "folder", "seconds", "ended", "problems", "measured", "already_stored")


@dataclass(slots=True)
class Summary:
    device: str  # its key
    device_name: str
    folder: str
    seconds: float = 0.0
    ended: str = ""  # "finished", "budget" or "interrupted"
    problems: int = 0
    statuses: Counter[str] = field(default_factory=Counter)
    not_run: int = 0  # of those that are "cut"
    already_stored: int = 0
    renewed: int = 0  # rows that replace one of other code
    retried: int = 0  # rows that replace a failure
    may_pass: bool = False  # some failure of this sweep is of a kind that later ones retry
    skipped: int = 0  # candidates that the guide predicted to lose
    passed_over: int = 0  # problems whose winner it took for granted
    workers: int = 1
    left_out: int = 0  # after their algorithm crashed workers; the next run measures them
    crashes: int = 0
    waiting_s: float = 0.0  # with the worker idle, which means waiting for the compiler
    faults: Counter[str] = field(default_factory=Counter)  # by status and algorithm
    examples: list[str] = field(default_factory=list)

    @property
    def measured(self) -> int:
        """Candidates that ran and were right."""
        return self.statuses["ok"] + self.statuses["cut"] - self.not_run

    @property
    def per_second(self) -> float:
        return self.measured / self.seconds if self.seconds else 0.0

    def add_fault(self, kind: str, example: str) -> None:
        self.faults[kind] += 1
        if self.faults[kind] <= _EXAMPLES_PER_KIND:
            self.examples.append(example)

    def to_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _REPORTED}
        return values | {"statuses": {status: self.statuses[status] for status in STATUSES}}

    def progress(self) -> str:
        return (
            f"{self.seconds:.0f} s: {self.problems:,} problems, {self.measured:,} measurements "
            f"({self.per_second:,.0f} a second), "
            f"{self.statuses['wrong']} wrong, {self.statuses['failed']} failed"
        )

    def __str__(self) -> str:
        counts = {
            "timed in full": self.statuses["ok"],
            "cut after one call": self.statuses["cut"] - self.not_run,
            "not run": self.not_run,
            "already stored": self.already_stored,
            "replacing rows of changed code": self.renewed,
            "retried after a failure": self.retried,
            "skipped by the model": self.skipped,
            "problems passed over": self.passed_over,
            "left out after crashes": self.left_out,
            "workers lost": self.crashes,
            "s waiting for the compiler": round(self.waiting_s),
        }
        workers = f" ({self.workers} workers)" if self.workers > 1 else ""
        lines = [
            f"{self.device_name}{workers}, {self.progress()}",
            ", ".join(f"{count:,} {what}" for what, count in counts.items() if count),
            ", ".join(f"{count:,} {kind}" for kind, count in self.faults.most_common()),
            *(f"  {example}" for example in self.examples),
            "Some failures may pass, so later sweeps try them again a few times." * self.may_pass,
            f"Saved in {self.folder}" + ("." if self.ended == "finished" else "; the same command goes on."),
        ]
        return "\n".join(filter(None, lines))
