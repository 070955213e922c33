"""The sweep's loop: problems in, kernels compiled ahead, one worker measuring, rows out."""

import math
import os
import platform
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from algosel import measurements, workloads
from algosel.algorithms import registry
from algosel.backends.cuda import driver, timer
from algosel.device import Device
from algosel.errors import ArgumentError
from algosel.measurements import Manifest, Measurement
from algosel.problem import Problem
from algosel.sweep import cpu_timer
from algosel.sweep.jobs import Backlog, Entry, Job, is_timed_in_full
from algosel.sweep.meter import Result
from algosel.sweep.summary import Summary
from algosel.sweep.worker import Crash, Request, Worker
from algosel.workloads import grid, sampler

SAMPLER_BUDGET_S = 120.0
_SAVE_EVERY_S = 2.0
_POLL_S = 0.01
# What the crashes of one algorithm may cost before it is left out: seconds, plus a share of the sweep.
_CRASH_ALLOWANCE_S, _CRASH_ALLOWANCE_SHARE = 6.0, 0.03

Source = str | os.PathLike[str]


def run(
    out: Source, device: Device, *, workload: Source | None = None, vary: Sequence[str] = (),
    exclude: Sequence[Source] = (), budget_s: float | None = None, seed: int = 0,
    progress: Callable[[Summary], None] | None = None,
) -> Summary:  # fmt: skip
    """Measures into the folder `out` whatever that lacks, as `algosel sweep` does.

    `device` is the CPU or the first GPU. Without `workload` and `vary`, problems come from the sampler.
    """
    began = time.monotonic()
    if budget_s is not None and not budget_s > 0:
        raise ArgumentError(f"the budget must be a positive number of seconds, got {budget_s}")
    excluded = workloads.layer_keys(layer for source in exclude for layer in workloads.load(source))
    problems: Iterable[Problem]
    if workload is None and not vary:
        problems = sampler.sample(device, seed=seed, excluded=excluded)
        budget_s = budget_s or SAMPLER_BUDGET_S
    else:
        layers = workloads.load("networks" if workload is None else workload)
        problems = grid.expand([layer.problem for layer in layers], vary, seed=seed, excluded=excluded)

    folder = Path(out)
    measurements.create(folder, _manifest(device))
    with ExitStack() as stack:
        stop = stack.enter_context(_stop_signals())
        backlog = stack.enter_context(closing(Backlog(device)))
        worker = stack.enter_context(closing(Worker(device)))
        sweep = _Sweep(folder, device, iter(problems), backlog, worker, began)
        stack.callback(sweep.save)
        summary = sweep.summary
        while not summary.ended:
            sweep.step()
            if progress:
                progress(summary)
            if stop.is_set():
                summary.ended = "interrupted"
            elif not summary.ended and summary.seconds >= (budget_s or math.inf):
                summary.ended = "budget"
    measurements.compact(folder)
    return summary


def _manifest(device: Device) -> Manifest:
    if device.kind == "cuda":
        return Manifest(device=device, driver=f"CUDA {driver.driver_version()}", method=timer.METHOD)
    libraries = f"Python {platform.python_version()}, NumPy {np.__version__}"
    return Manifest(device=device, driver=libraries, method=cpu_timer.METHOD)


@contextmanager
def _stop_signals() -> Iterator[threading.Event]:
    """Turns Ctrl-C and a plain kill into a request, so that the sweep stops between two steps."""
    stop = threading.Event()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, lambda *_: stop.set())
                stack.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)
        yield stop


class _Stored:
    """The rows that the folder held when the sweep began."""

    def __init__(self, folder: Path) -> None:
        table = measurements.read(folder).table
        self._rows = table.groupby(measurements.PROBLEM_COLUMNS).indices if len(table) else {}
        self._columns = [table[name].to_numpy() for name in ("candidate", "fingerprint", "status", "time_us")]

    def of(self, problem: Problem) -> dict[tuple[str, str], float]:
        """Times in full by candidate and fingerprint; infinity for any other result."""
        rows: Any = self._rows.get(measurements.problem_values(problem), [])
        return {
            (candidate, fingerprint): float(time_us) if status == "ok" else math.inf
            for candidate, fingerprint, status, time_us in zip(*(c[rows] for c in self._columns), strict=True)
        }


class _Sweep:
    def __init__(
        self, folder: Path, device: Device, problems: Iterator[Problem], backlog: Backlog, worker: Worker,
        began: float,
    ) -> None:  # fmt: skip
        self.summary = Summary(device.key, device.name, str(folder))
        self._folder, self._device, self._backlog, self._worker = folder, device, backlog, worker
        self._problems: Iterator[Problem] | None = problems
        self._began = self._saved_at = began
        self._stored = _Stored(folder)
        self._unsaved: list[Measurement] = []
        self._seen: set[Problem] = set()
        self._in_hand: tuple[Job, list[Entry]] | None = None
        self._crashes_s: defaultdict[str, float] = defaultdict(float)  # by algorithm

    def step(self) -> None:
        """Short, so that the worker never waits long for its next request."""
        admitting = self._problems is not None and self._backlog.has_room
        outcome = self._worker.poll(0.0 if admitting else _POLL_S)
        if outcome is not None and self._in_hand:
            (job, entries), self._in_hand = self._in_hand, None
            if isinstance(outcome, Crash):
                self._after_crash(job, entries, outcome)
            else:
                self._record(job, entries, outcome)
        self._backlog.compile()
        if self._worker.is_idle and (taken := self._backlog.take()):
            self._submit(*taken)
        if admitting:
            self._admit()
        now = time.monotonic()
        if now - self._saved_at > _SAVE_EVERY_S:
            self.save()
        if self._worker.is_idle and len(self._backlog) and not admitting:
            self.summary.waiting_s += now - self._began - self.summary.seconds
        self.summary.seconds = now - self._began
        if self._problems is None and not len(self._backlog) and not self._in_hand:
            self.summary.ended = "finished"

    def save(self) -> None:
        rows, self._unsaved, self._saved_at = self._unsaved, [], time.monotonic()
        measurements.append(self._folder, rows)

    def _admit(self) -> None:
        problem = next(self._problems or iter(()), None)
        if problem is None:
            self._problems = None
            return
        try:
            candidates, _ = registry.candidates(problem, self._device)
        except Exception as error:  # one algorithm's mistake on one shape should not end a long sweep
            self.summary.add_fault("problems without a list of candidates", f"{problem}: {error!r}")
            return
        job = Job(problem, [], min((each.cost.time_us for each in candidates), default=math.inf))
        stored = self._stored.of(problem)
        for candidate in candidates:
            try:
                entry = Entry.of(candidate, problem, self._device)
            except Exception as error:
                self._record(job, [Entry(candidate, "")], [Result.failure(error)])
                continue
            if (time_us := stored.get((candidate.id, entry.fingerprint))) is None:
                job.entries.append(entry)
            else:
                job.best_us = min(job.best_us, time_us)
                self.summary.already_stored += 1
        if job.entries:
            self._backlog.add(job)

    def _submit(self, job: Job, entries: list[Entry]) -> None:
        allowance_s = _CRASH_ALLOWANCE_S + _CRASH_ALLOWANCE_SHARE * self.summary.seconds
        runnable = []
        for entry in entries:
            if failure := self._backlog.failure(entry):
                self._record(job, [entry], [failure])
            elif self._crashes_s[entry.candidate.algorithm.name] > allowance_s:
                self.summary.left_out += 1
            else:
                runnable.append(entry)
        if runnable:
            self._in_hand = job, runnable
            candidates = [entry.candidate for entry in runnable]
            self._worker.submit(Request(job.problem, candidates, is_timed_in_full(job.problem), job.best_us))

    def _after_crash(self, job: Job, entries: list[Entry], crash: Crash) -> None:
        self.summary.crashes += 1
        failure = Result("failed", note=crash.reason)
        if crash.index is None:
            self._record(job, entries, [failure] * len(entries))
            return
        self._record(job, [entries[crash.index]], [failure])
        name = entries[crash.index].candidate.algorithm.name
        self._crashes_s[name] += crash.lost_s
        # The algorithm's other configurations would likely cost a worker each.
        others = [entry for entry in entries if entry.candidate.algorithm.name != name]
        self.summary.left_out += len(entries) - len(others) - 1
        self._backlog.put_back(job, others)

    def _record(self, job: Job, entries: Sequence[Entry], results: Sequence[Result]) -> None:
        summary, full = self.summary, is_timed_in_full(job.problem)
        self._seen.add(job.problem)
        summary.problems = len(self._seen)
        for entry, result in zip(entries, results, strict=True):
            candidate = entry.candidate
            row = Measurement(
                problem=job.problem, candidate=candidate.id, family=candidate.family, status=result.status,
                time_us=result.time_us, full=full, fingerprint=entry.fingerprint, note=result.note,
            )  # fmt: skip
            self._unsaved.append(row)
            summary.statuses[result.status] += 1
            if result.status == "ok":
                job.best_us = min(job.best_us, result.time_us)
            elif result.status == "cut":
                summary.not_run += math.isnan(result.time_us)
            else:
                example = f"{result.status}: {candidate.id} on {job.problem}: {result.note}"
                summary.add_fault(f"{result.status} in {candidate.algorithm.name}", example)
