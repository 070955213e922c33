"""Turns problems into jobs: what the folder lacks, and of that what a guide finds worth timing."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from algosel.algorithms import registry, revisions
from algosel.device import Device
from algosel.problem import Problem
from algosel.sweep import triage
from algosel.sweep.jobs import Entry, Job
from algosel.sweep.stored import StoredRows
from algosel.sweep.summary import Summary
from algosel.workloads import LayerKey, layer_key, sampler

_FEW_JOBS = 16
_SEED_STRIDE = 1_000_003


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """What a sweep is to measure."""

    problems: Iterable[Problem] | None = None  # None is the folder's own problems, and then the sampler's
    guide: triage.Guide | None = None
    novelty: triage.Novelty | None = None
    seed: int = 0
    excluded: Collection[LayerKey] = ()
    directions: Sequence[str] = ()  # of the folder's own problems and of the sampler's


class JobSource:
    def __init__(self, device: Device, wanted: Wanted, stored: StoredRows, summary: Summary) -> None:
        problems, guide, excluded = wanted.problems, wanted.guide, wanted.excluded
        self.is_exhausted = False
        self._device, self._stored, self._summary, self._excluded = device, stored, summary, excluded
        self._guide, self._novelty = guide, wanted.novelty
        self._is_sampled = problems is None
        self._earlier: Iterator[Problem | None] = iter(())
        if problems is None:
            self._earlier = stored.outdated(device) if guide else stored.problems()
            if directions := wanted.directions:
                self._earlier = (
                    each if each and each.direction in directions else None for each in self._earlier
                )
            # A guided sweep draws from a new stream, rather than through all that earlier ones have seen.
            seed = wanted.seed + (_SEED_STRIDE * len(stored) if guide else 0)
            drawn = sampler.sample(device, seed=seed, excluded=excluded, directions=wanted.directions)
            problems = (problem for problem in drawn if problem not in stored)
        self._problems = iter(problems)

    def take(self, jobs_waiting: int) -> Job | None:
        """Looks at a problem or two, so that it soon returns."""
        found = list(islice(self._earlier, 1))
        for earlier in found:
            job = self._job(earlier) if earlier and layer_key(earlier) not in self._excluded else None
            # New problems keep the device busy while a guided sweep searches for outdated rows.
            if job or not self._guide or jobs_waiting >= _FEW_JOBS:
                return job
        problem = next(self._problems, None)
        self.is_exhausted = problem is None and not found
        return None if problem is None else self._job(problem)

    def _job(self, problem: Problem) -> Job | None:
        summary, rows = self._summary, self._stored.of(problem)
        try:
            candidates, _ = registry.candidates(problem, self._device)
        except Exception as error:  # one algorithm's mistake on one shape should not end a long sweep
            summary.add_fault("problems without a list of candidates", f"{problem}: {error!r}")
            return None
        if not candidates:
            return None
        full = triage.is_timed_in_full(problem, guided=self._guide is not None)
        full = full or any(row.full for row in rows.values())
        job = Job(problem, [], min(each.cost.time_us for each in candidates), full)
        chosen: Collection[int] = range(len(candidates))
        if self._guide:
            shortlist = triage.shortlist(problem, self._device, candidates, self._guide, self._novelty)
            teaches_little = shortlist.is_too_slow or (shortlist.is_too_clear and not full)
            if self._is_sampled and not rows and teaches_little:
                summary.passed_over += 1
                return None
            ids = (each.id for each in candidates)
            job.predicted_us = dict(zip(ids, shortlist.predicted_us.tolist(), strict=True))
            chosen = chosen if full else shortlist.chosen

        for index, candidate in enumerate(candidates):
            row = rows.get(candidate.id)
            is_current = row and revisions.is_current(row.fingerprint, candidate.algorithm, self._device.kind)
            if index not in chosen and not (row and row.has_run):
                summary.skipped += 1
            elif row and is_current and not row.retry:
                job.best_us = min(job.best_us, row.time_us)
                summary.already_stored += 1
            else:
                job.entries.append(Entry.of(candidate, problem, self._device))
                if row:
                    (job.retried if is_current else job.outdated).add(candidate.id)
        return job if job.entries else None
