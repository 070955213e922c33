"""The problems that wait to be measured, and the compilation of their kernels."""

import hashlib
import inspect
import math
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import joblib

from algosel.algorithms.contract import Candidate
from algosel.backends.cuda import compiler
from algosel.backends.cuda.program import Kernel, Program
from algosel.device import Device
from algosel.problem import Problem
from algosel.sweep.meter import Result

_FULL_SHARE = 0.1
_LOOKAHEAD = {"cuda": 300, "cpu": 1}  # problems
_EARLY_RATIO = 5.0  # of its problem's best estimate, up to which a candidate may be measured before the rest
_FEWEST_EARLY = 2


def _digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=4).digest()


def is_timed_in_full(problem: Problem) -> bool:
    """True for a random tenth of all problems: the same tenth in every sweep."""
    return int.from_bytes(_digest(str(problem))) < _FULL_SHARE * 2**32


@cache
def _module_digest(algorithm: type[Any]) -> str:
    return _digest(inspect.getsource(inspect.getmodule(algorithm) or algorithm)).hex()


@dataclass(frozen=True, slots=True)
class Entry:
    """A candidate that is still to be measured."""

    candidate: Candidate
    fingerprint: str  # of its kernels' sources, headers and macros; on the CPU, of its module
    binaries: frozenset[Kernel] = frozenset()

    @classmethod
    def of(cls, candidate: Candidate, problem: Problem, device: Device) -> "Entry":
        if device.kind != "cuda":
            return cls(candidate, _module_digest(type(candidate.algorithm)))
        program: Program = candidate.plan(problem, device)
        binaries = frozenset(kernel.binary for kernel in program.kernels)
        identity = sorted((compiler.source_digest(each.source), each.defines) for each in binaries)
        return cls(candidate, _digest(identity).hex(), binaries)


@dataclass(eq=False, slots=True)
class Job:
    problem: Problem
    entries: list[Entry]
    best_estimate_us: float
    best_us: float = math.inf
    missing: set[Kernel] = field(default_factory=set)  # binaries not compiled yet


class Backlog:
    """Hands out jobs in the order of their arrival, each once its kernels are compiled.

    On a cold cache compiling is slower than measuring. So the kernels that most jobs wait for come first,
    and rather than leave the device idle, a job is handed out in pieces.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._jobs: list[Job] = []
        self._threads = max(1, joblib.cpu_count() - 1)  # one core is the worker's
        self._pool = ThreadPoolExecutor(self._threads, "algosel-compile")
        self._demand: Counter[Kernel] = Counter()  # of those not started
        self._compiling: dict[Kernel, Future[bytes]] = {}
        self._compiled: set[Kernel] = set()
        self._failures: dict[Kernel, Result] = {}
        self._has_news = False  # since the last vain search for a piece

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def has_room(self) -> bool:
        return len(self._jobs) < _LOOKAHEAD[self._device.kind]

    def add(self, job: Job) -> None:
        job.missing = {binary for entry in job.entries for binary in entry.binaries} - self._compiled
        self._demand.update(job.missing.difference(self._compiling))
        self._jobs.append(job)
        self._has_news = True

    def put_back(self, job: Job, entries: Iterable[Entry]) -> None:
        """Returns entries that were taken and not measured."""
        job.entries += entries
        if job.entries and job not in self._jobs:
            self._jobs.insert(0, job)

    def compile(self) -> None:
        """Collects what has been compiled, and keeps the threads busy. Does not wait."""
        if finished := {binary for binary, future in self._compiling.items() if future.done()}:
            for binary in finished:
                if isinstance(error := self._compiling.pop(binary).exception(), Exception):
                    self._failures[binary] = Result.failure(error)
            self._compiled |= finished
            self._has_news = True
            for job in self._jobs:
                job.missing -= finished
        if self._demand and (room := 2 * self._threads - len(self._compiling)):
            for binary, _ in self._demand.most_common(room):
                del self._demand[binary]
                self._compiling[binary] = self._pool.submit(compiler.cubin, binary, self._device.arch)

    def take(self) -> tuple[Job, list[Entry]] | None:
        """A job and those of its entries that are to be measured now, which it no longer holds."""
        for job in self._jobs:
            if not job.missing:
                self._jobs.remove(job)
                entries, job.entries = job.entries, []
                return job, entries
        if self._jobs and self._has_news:
            job, entries = max(((job, self._early(job)) for job in self._jobs), key=lambda pair: len(pair[1]))
            if len(entries) >= _FEWEST_EARLY:
                job.entries = [entry for entry in job.entries if entry not in entries]
                return job, entries
            self._has_news = False
        return None

    def failure(self, entry: Entry) -> Result | None:
        """Why the entry's kernels did not compile, if they did not."""
        return next((self._failures[each] for each in entry.binaries if each in self._failures), None)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _early(self, job: Job) -> list[Entry]:
        slowest_us = _EARLY_RATIO * job.best_estimate_us
        ready = (entry for entry in job.entries if entry.binaries.isdisjoint(job.missing))
        return [entry for entry in ready if entry.candidate.cost.time_us <= slowest_us]
