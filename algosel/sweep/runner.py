"""The sweep's loop: problems in, kernels compiled ahead, workers measuring, rows out."""

import math
import os
import signal
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from algosel import backends, failures, measurements, workloads
from algosel.algorithms import revisions
from algosel.device import Device
from algosel.errors import ArgumentError
from algosel.measurements import Measurement
from algosel.problem import Problem
from algosel.sweep.compilers import Compilers
from algosel.sweep.intake import JobSource, Wanted
from algosel.sweep.jobs import Backlog, Entry, Job
from algosel.sweep.meter import Request, Result
from algosel.sweep.sites import Site, ThisMachine, Worker
from algosel.sweep.stored import StoredRows
from algosel.sweep.summary import Summary
from algosel.sweep.triage import Guide, Novelty
from algosel.sweep.worker import Crash
from algosel.workloads import grid

SAMPLER_BUDGET_S = 120.0
_SAVE_EVERY_S = 2.0
_POLL_S = 0.01
# What the crashes of one algorithm may cost before it is left out: seconds, plus a share of the sweep.
_CRASH_ALLOWANCE_S, _CRASH_ALLOWANCE_SHARE = 6.0, 0.03
_RETRIES = 2  # of a problem whose worker was killed; after that, it is likely what exhausts the memory

Source = str | os.PathLike[str]


def run(
    out: Source,
    device: Device,
    *,
    workload: Source | Sequence[Problem] | None = None,
    vary: Sequence[str] = (),
    directions: Sequence[str] = (),
    exclude: Sequence[Source] = (),
    budget_s: float | None = None,
    seed: int = 0,
    progress: Callable[[Summary], None] | None = None,
    guide: Guide | None = None,
    novelty: Novelty | None = None,
    site: Site | None = None,
    retries: bool = True,
) -> Summary:
    """Measures into the folder `out` whatever that lacks, as `algosel sweep` does.

    `device` is the CPU, the first GPU, or that of `site`. Without `workload` and `vary`, problems come from
    the sampler. With a `guide`, most candidates that it predicts to lose are skipped. With `retries`, stored
    failures that may have passed count as lacking. `directions` replace the workload's, or the sampler's
    "forward".
    """
    began = time.monotonic()
    if budget_s is not None and not budget_s > 0:
        raise ArgumentError(f"the budget must be a positive number of seconds, got {budget_s}")
    excluded = workloads.layer_keys(layer for source in exclude for layer in workloads.load(source))
    problems = None
    if workload is None and not vary:
        budget_s = budget_s or SAMPLER_BUDGET_S
    else:
        problems = grid.expand(
            grid.in_directions(_problems_of(workload), directions), vary, seed=seed, excluded=excluded
        )

    folder, site = Path(out), site or ThisMachine(device)
    summary = Summary(device.key, device.name, str(folder))
    measurements.create(folder, site.manifest)
    with ExitStack() as stack:
        stop = stack.enter_context(_stop_signals())
        workers = [stack.enter_context(closing(worker)) for worker in site.workers()]
        compilers = stack.enter_context(closing(Compilers(device.arch, len(workers))))
        backlog = Backlog(compilers if site.compiles_ahead else None, whole=guide is not None)
        wanted = Wanted(
            problems=problems,
            guide=guide,
            novelty=novelty,
            seed=seed,
            excluded=excluded,
            directions=directions,
        )
        source = JobSource(device, wanted, StoredRows(folder, retries=retries), summary)
        sweep = _Sweep(device, summary, source, backlog, workers, began)
        stack.callback(sweep.save)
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


def _problems_of(workload: Source | Sequence[Problem] | None) -> Sequence[Problem]:
    if workload is None or isinstance(workload, str | os.PathLike):
        return [layer.problem for layer in workloads.load("networks" if workload is None else workload)]
    return workload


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


class _Sweep:
    def __init__(
        self,
        device: Device,
        summary: Summary,
        source: JobSource,
        backlog: Backlog,
        workers: Sequence[Worker],
        began: float,
    ) -> None:
        self._summary, self._source, self._backlog = summary, source, backlog
        self._queue_depth = backends.of(device).queue_depth
        self._fingerprints = revisions.fingerprints(device.kind)
        self._submitted: dict[Worker, deque[tuple[Job, list[Entry]]]] = {each: deque() for each in workers}
        self._began = self._saved_at = began
        self._unsaved: list[Measurement] = []
        self._seen: set[Problem] = set()
        self._crashes_s: defaultdict[str, float] = defaultdict(float)  # by algorithm
        summary.workers = len(workers)

    def step(self) -> None:
        """Short, so that no worker runs out of requests."""
        summary, backlog = self._summary, self._backlog
        admitting = not self._source.is_exhausted and backlog.has_room
        backlog.compile()
        for worker in self._submitted:
            self._serve(worker, 0.0 if admitting else _POLL_S / len(self._submitted))
        if admitting and (job := self._source.take(len(backlog))):
            backlog.add(job)
        now = time.monotonic()
        if now - self._saved_at > _SAVE_EVERY_S:
            self.save()
        is_idle = not any(self._submitted.values())
        if is_idle and backlog.is_compiling and all(worker.is_ready for worker in self._submitted):
            summary.waiting_s += now - self._began - summary.seconds
        summary.seconds = now - self._began
        if is_idle and self._source.is_exhausted and not len(backlog):
            summary.ended = "finished"

    def save(self) -> None:
        rows, self._unsaved, self._saved_at = self._unsaved, [], time.monotonic()
        measurements.append(Path(self._summary.folder), rows)

    def _serve(self, worker: Worker, timeout_s: float) -> None:
        submitted = self._submitted[worker]
        while (outcome := worker.poll(timeout_s)) is not None:
            timeout_s = 0.0
            if isinstance(outcome, Crash):
                self._after_crash(*submitted.popleft(), outcome)
            else:
                self._record(*submitted.popleft(), outcome)
        while worker.is_ready and len(submitted) < self._queue_depth:
            if not (taken := self._backlog.take(urgently=not submitted)):
                break
            job, entries = taken
            if entries := self._runnable(job, entries):
                submitted.append((job, entries))
                candidates, predicted = [entry.candidate for entry in entries], job.predicted_us
                predicted_us = [predicted[each.id] for each in candidates] if predicted else None
                worker.submit(Request(job.problem, candidates, job.full, job.best_us, predicted_us))

    def _runnable(self, job: Job, entries: list[Entry]) -> list[Entry]:
        allowance_s = _CRASH_ALLOWANCE_S + _CRASH_ALLOWANCE_SHARE * self._summary.seconds
        runnable = []
        for entry in entries:
            if failure := self._backlog.failure(entry):
                self._record(job, [entry], [failure])
            elif self._crashes_s[entry.candidate.algorithm.name] > allowance_s:
                self._summary.left_out += 1
            else:
                runnable.append(entry)
        return runnable

    def _after_crash(self, job: Job, entries: list[Entry], crash: Crash) -> None:
        self._summary.crashes += crash.workers
        if crash.from_outside and job.workers_lost + crash.workers <= _RETRIES:
            job.workers_lost += crash.workers
            self._backlog.put_back(job, entries)
            return
        lost = f"{failures.LOST_WORKER}: " * crash.from_outside
        failure = Result("failed", note=lost + crash.reason)
        if crash.index is None:
            self._record(job, entries, [failure] * len(entries))
            return
        self._record(job, [entries[crash.index]], [failure])
        culprit = entries.pop(crash.index).candidate
        name = culprit.algorithm.name
        self._crashes_s[name] += crash.lost_s
        # The algorithm's other configurations would likely cost a worker each, so they wait for the next
        # run. There the culprit is retried, and must not hold them up again.
        others = [
            entry for entry in entries if entry.candidate.algorithm.name != name or culprit.id in job.retried
        ]
        self._summary.left_out += len(entries) - len(others)
        self._backlog.put_back(job, others)

    def _record(self, job: Job, entries: Sequence[Entry], results: Sequence[Result]) -> None:
        summary = self._summary
        self._seen.add(job.problem)
        summary.problems = len(self._seen)
        for entry, result in zip(entries, results, strict=True):
            candidate = entry.candidate
            row = Measurement(
                problem=job.problem,
                candidate=candidate.id,
                family=candidate.family,
                status=result.status,
                time_us=result.time_us,
                full=job.full,
                fingerprint=self._fingerprints[candidate.algorithm.name],
                note=result.note,
            )
            self._unsaved.append(row)
            summary.statuses[result.status] += 1
            summary.renewed += row.candidate in job.outdated
            summary.retried += row.candidate in job.retried
            if result.status == "ok":
                job.best_us = min(job.best_us, result.time_us)
            elif result.status == "cut":
                summary.not_run += math.isnan(result.time_us)
            else:
                summary.may_pass |= result.status == "failed" and failures.tries(result.note) > 1
                example = f"{result.status}: {candidate.id} on {job.problem}: {result.note}"
                summary.add_fault(f"{result.status} in {candidate.algorithm.name}", example)
