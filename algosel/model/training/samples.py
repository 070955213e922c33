"""Joins stored timings to today's candidates. Costs and features are recomputed, never stored."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from joblib import Parallel, delayed
from numpy.typing import NDArray

from algosel.algorithms import registry, revisions
from algosel.device import Device
from algosel.measurements import Dataset, problem_of
from algosel.model.choice import features
from algosel.model.choice.features import Signature
from algosel.model.choice.predictor import Inputs
from algosel.problem import Problem
from algosel.workloads import LayerKey, layer_key

_HOPELESS = 3.0  # an estimate of this many times the best time needs no timing
_PROBLEMS_PER_JOB = 500
_JOBS_WORTH_PROCESSES = 8


@dataclass(frozen=True, eq=False, kw_only=True, slots=True)
class Sample:
    """A problem with at least one timed candidate. The sequences have an entry for each candidate.

    Candidates that were wrong or failed are left out.
    """

    problem: Problem
    ids: tuple[str, ...]
    signatures: tuple[Signature, ...]
    features: NDArray[np.float32]
    estimates_us: NDArray[np.float64]
    times_us: NDArray[np.float64]  # NaN where it was never run
    exact: NDArray[np.bool_]  # timed, and not cut short
    in_full: bool
    exhaustive: bool  # whatever might be the fastest has a time
    outdated: tuple[str, ...] = ()  # algorithms whose code was found to have changed since

    @property
    def layer(self) -> LayerKey:
        return layer_key(self.problem)

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.features, self.signatures, self.estimates_us)

    @property
    def timed(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.times_us)

    @property
    def best(self) -> int:
        return int(np.fmin(self.times_us, np.inf).argmin())

    @property
    def shares(self) -> NDArray[np.float64]:
        """Of the best candidate's speed."""
        return float(self.times_us[self.best]) / self.times_us


@dataclass(frozen=True)
class Collected:
    samples: list[Sample]
    faulty_rows: int
    retired_rows: int


class _Rows(NamedTuple):
    """Those of one problem."""

    values: tuple[Any, ...]  # under PROBLEM_COLUMNS
    ids: NDArray[np.object_]
    fingerprints: NDArray[np.object_]
    times_us: NDArray[np.float64]
    finished: NDArray[np.bool_]
    sound: NDArray[np.bool_]
    in_full: NDArray[np.bool_]


def collect(dataset: Dataset) -> Collected:
    """In an order that depends on the problems alone, so that the same rows give the same model."""
    table = dataset.table
    ids, fingerprints = (_shared_strings(table[name]) for name in ("candidate", "fingerprint"))
    finished, cut = ((table["status"] == status).to_numpy(bool) for status in ("ok", "cut"))
    sound, in_full = finished | cut, table["full"].to_numpy(bool)
    stored_us = table["time_us"].to_numpy(np.float64)
    times_us = np.where(np.isfinite(stored_us) & (stored_us > 0), stored_us, np.nan)
    problems = [
        _Rows(values, *(column[rows] for column in (ids, fingerprints, times_us, finished, sound, in_full)))
        for values, rows in sorted(dataset.rows_by_problem().items())
    ]
    starts = range(0, len(problems), _PROBLEMS_PER_JOB)
    parts = Parallel(n_jobs=-1 if len(starts) > _JOBS_WORTH_PROCESSES else 1)(
        delayed(_join)(problems[start : start + _PROBLEMS_PER_JOB], dataset.device) for start in starts
    )
    samples = [sample for own, _ in parts for sample in own]
    return Collected(samples, int((~sound).sum()), sum(retired for _, retired in parts))


def _shared_strings(column: Any) -> Any:
    codes, values = column.factorize(use_na_sentinel=False)
    return np.array(values, object)[codes]


def _join(problems: Sequence[_Rows], device: Device) -> tuple[list[Sample], int]:
    """The samples, and the number of rows whose candidates are no longer offered."""
    samples, retired_rows = [], 0
    for rows in problems:
        problem = problem_of(rows.values)
        row_of = {name: row for row, name in enumerate(rows.ids)}
        # Row -1 stands for the candidates that have none.
        times_us, keep = np.append(rows.times_us, np.nan), np.append(rows.sound, True)
        exact = np.append(rows.finished, False) & ~np.isnan(times_us)
        named = ((each, sys.intern(each.id)) for each in registry.candidates(problem, device)[0])
        offered = [(each, name, row) for each, name in named if keep[row := row_of.pop(name, -1)]]
        retired_rows += int(keep[list(row_of.values())].sum())
        own = [row for _, _, row in offered]
        if not exact[own].any():
            continue

        outdated = {
            each.algorithm.name
            for each, _, row in offered
            if exact[row] and rows.fingerprints[row]
            if not revisions.is_current(rows.fingerprints[row], each.algorithm, device.kind)
        }
        candidates = [each for each, _, _ in offered]
        estimates_us = np.array([each.cost.time_us for each in candidates])
        untimed_us = estimates_us[np.isnan(times_us[own])]
        in_full = bool(rows.in_full.any())
        hopeless = bool((untimed_us > _HOPELESS * times_us[exact].min()).all())
        samples.append(
            Sample(
                problem=problem,
                ids=tuple(name for _, name, _ in offered),
                signatures=tuple(features.signatures(problem, candidates)),
                features=features.matrix(problem, device, candidates),
                estimates_us=estimates_us,
                times_us=times_us[own],
                exact=exact[own],
                in_full=in_full,
                exhaustive=hopeless or (in_full and -1 not in own),
                outdated=tuple(sorted(outdated)),
            )
        )
    return samples, retired_rows
