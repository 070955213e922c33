"""Joins stored timings to today's candidates. Costs and features are recomputed, never stored."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from algosel.algorithms import registry
from algosel.algorithms.contract import Candidate
from algosel.measurements import PROBLEM_COLUMNS, Dataset, problem_of
from algosel.model import features
from algosel.problem import Problem
from algosel.workloads import LayerKey, layer_key


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample:
    """A problem with at least one timed candidate. The arrays have an entry for each candidate."""

    problem: Problem
    candidates: tuple[Candidate, ...]  # less those that were wrong or failed
    features: NDArray[np.float32]
    times_us: NDArray[np.float64]  # NaN where it was never run
    exact: NDArray[np.bool_]  # timed, and not cut short
    in_full: bool

    @cached_property
    def layer(self) -> LayerKey:
        return layer_key(self.problem)

    @cached_property
    def ids(self) -> list[str]:
        return [each.id for each in self.candidates]

    @cached_property
    def estimates_us(self) -> NDArray[np.float64]:
        return np.array([each.cost.time_us for each in self.candidates])

    @cached_property
    def timed(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.times_us)

    @cached_property
    def best(self) -> int:
        return int(np.nanargmin(self.times_us))

    @cached_property
    def shares(self) -> NDArray[np.float64]:
        """Of the best candidate's speed."""
        return float(self.times_us[self.best]) / self.times_us


@dataclass(frozen=True)
class Collected:
    samples: list[Sample]
    faulty_rows: int
    retired_rows: int


def collect(dataset: Dataset) -> Collected:
    """In an order that depends on the problems alone, so that the same rows give the same model."""
    table, device = dataset.table, dataset.device
    ids = table["candidate"].to_numpy(object)
    finished, cut = ((table["status"] == status).to_numpy(bool) for status in ("ok", "cut"))
    sound = finished | cut
    stored_us = table["time_us"].to_numpy(np.float64)
    usable = np.isfinite(stored_us) & (stored_us > 0)
    # A last entry stands for the candidates that have no row.
    times_us = np.append(np.where(usable, stored_us, np.nan), np.nan)
    exact, keep = np.append(finished & usable, False), np.append(sound, True)
    in_full = table["full"].to_numpy(bool)

    samples, retired_rows = [], 0
    for values, rows in sorted(table.groupby(PROBLEM_COLUMNS).indices.items()):
        problem = problem_of(dict(zip(PROBLEM_COLUMNS, values, strict=True)))
        row_of = dict(zip(ids[rows], rows.tolist(), strict=True))
        offered = [(each, row_of.pop(each.id, -1)) for each in registry.candidates(problem, device)[0]]
        retired_rows += int(sound[list(row_of.values())].sum())
        candidates = tuple(each for each, row in offered if keep[row])
        own = [row for _, row in offered if keep[row]]
        if exact[own].any():
            samples.append(
                Sample(
                    problem=problem,
                    candidates=candidates,
                    features=features.matrix(problem, device, candidates),
                    times_us=times_us[own],
                    exact=exact[own],
                    in_full=bool(in_full[rows].any()),
                )
            )
    return Collected(samples, int((~sound).sum()), retired_rows)
