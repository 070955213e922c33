"""The problems that wait to be measured, each until its kernels are compiled."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from algosel import backends
from algosel.algorithms.contract import Candidate
from algosel.backends.cuda.program import Kernel
from algosel.device import Device
from algosel.problem import Problem
from algosel.sweep.compilers import Compilers
from algosel.sweep.meter import Result

_LOOKAHEAD, _LONGEST_LOOKAHEAD = 300, 3000  # jobs
_FEW_READY = 8
_EARLY_RATIO = 5.0  # of its problem's best estimate, up to which a candidate may be measured before the rest
_FEWEST_EARLY = 2


@dataclass(frozen=True, slots=True)
class Entry:
    """A candidate that is still to be measured."""

    candidate: Candidate
    binaries: frozenset[Kernel] = frozenset()

    @classmethod
    def of(cls, candidate: Candidate, problem: Problem, device: Device) -> "Entry":
        backend = backends.of(device)
        if not backend.is_host:
            with suppress(Exception):  # the worker plans it again, and makes the error its result
                return cls(candidate, frozenset(backend.kernels(candidate.plan(problem, device))))
        return cls(candidate)


@dataclass(eq=False, slots=True)
class Job:
    problem: Problem
    entries: list[Entry]
    best_estimate_us: float
    full: bool = False
    best_us: float = math.inf
    predicted_us: dict[str, float] | None = None  # by candidate, in a guided sweep
    outdated: set[str] = field(default_factory=set)  # candidates whose stored row is of an earlier revision
    retried: set[str] = field(default_factory=set)  # those whose stored failure may have passed
    missing: set[Kernel] = field(default_factory=set)  # binaries not compiled yet
    workers_lost: int = 0  # through no fault of a candidate


class Backlog:
    """Hands out jobs in the order in which they become ready.

    On a cold cache compiling is slower than measuring. Rather than leave the device idle, a backlog of
    `whole` jobs then looks further ahead for those that are ready, and any other hands out pieces.
    """

    def __init__(self, compilers: Compilers | None, *, whole: bool = False) -> None:
        self._compilers, self._whole = compilers, whole
        self._ready: deque[Job] = deque()
        self._waiting: dict[Job, None] = {}  # an ordered set
        self._waiting_for: defaultdict[Kernel, list[Job]] = defaultdict(list)
        self._has_news = False  # since the last vain search for a piece

    def __len__(self) -> int:
        return len(self._ready) + len(self._waiting)

    @property
    def is_compiling(self) -> bool:
        return bool(self._waiting)

    @property
    def has_room(self) -> bool:
        if self._compilers is None:
            return not self._ready
        is_starved = self._whole and len(self._ready) < _FEW_READY
        return len(self) < (_LONGEST_LOOKAHEAD if is_starved else _LOOKAHEAD)

    def add(self, job: Job) -> None:
        if self._compilers:
            job.missing = self._compilers.want(binary for entry in job.entries for binary in entry.binaries)
        if not job.missing:
            self._ready.append(job)
            return
        for binary in job.missing:
            self._waiting_for[binary].append(job)
        self._waiting[job] = None
        self._has_news = True

    def put_back(self, job: Job, entries: Iterable[Entry]) -> None:
        """Returns entries that were taken and not measured."""
        job.entries += entries
        if job.entries and job not in self._waiting and job not in self._ready:
            self._ready.appendleft(job)

    def compile(self) -> None:
        """Collects what has been compiled, and keeps the compilers busy. Does not wait."""
        for binary in self._compilers.poll() if self._compilers else ():
            self._has_news = True
            for job in self._waiting_for.pop(binary, ()):
                job.missing.remove(binary)
                if not job.missing:
                    del self._waiting[job]
                    self._ready.append(job)

    def take(self, *, urgently: bool = True) -> tuple[Job, list[Entry]] | None:
        """A job and those of its entries that are to be measured now, which it no longer holds."""
        if self._ready:
            job = self._ready.popleft()
            entries, job.entries = job.entries, []
            return job, entries
        if urgently and not self._whole and self._waiting and self._has_news:
            job, entries = max(((job, _early(job)) for job in self._waiting), key=lambda pair: len(pair[1]))
            if len(entries) >= _FEWEST_EARLY:
                job.entries = [entry for entry in job.entries if entry not in entries]
                return job, entries
            self._has_news = False
        return None

    def failure(self, entry: Entry) -> Result | None:
        """Why the entry's kernels did not compile, if they did not."""
        errors = self._compilers.errors if self._compilers else {}
        return next((Result.failure(errors[each]) for each in entry.binaries if each in errors), None)


def _early(job: Job) -> list[Entry]:
    slowest_us = _EARLY_RATIO * job.best_estimate_us
    ready = (entry for entry in job.entries if entry.binaries.isdisjoint(job.missing))
    return [entry for entry in ready if entry.candidate.cost.time_us <= slowest_us]
