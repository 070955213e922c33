"""The rows that a folder held when a sweep began."""

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from algosel import measurements
from algosel.algorithms import registry, revisions
from algosel.device import Device
from algosel.problem import Problem
from algosel.problem.fields import row_of

_SCANNED_AT_ONCE = 200  # problems


class Row(NamedTuple):
    fingerprint: str
    time_us: float  # if it was timed in full, else infinity
    has_run: bool
    full: bool
    retry: bool  # it failed, for a reason that may have passed


class StoredRows:
    def __init__(self, folder: Path, *, retries: bool = True) -> None:
        dataset = measurements.read(folder)
        table = dataset.table
        self._rows = dict(sorted(dataset.rows_by_problem().items(), key=lambda item: -item[1][-1]))
        self._ids = table["candidate"].to_numpy(object)
        self._fingerprints = table["fingerprint"].to_numpy(object)
        self._times_us = np.where(table["status"] == "ok", table["time_us"], math.inf)
        self._has_run = ((table["status"] != "cut") | table["time_us"].notna()).to_numpy(bool)
        self._full = table["full"].to_numpy(bool)
        self._retry = table["retry"].to_numpy(bool) & retries

    def __len__(self) -> int:
        return len(self._rows)

    def __contains__(self, problem: Problem) -> bool:
        return row_of(problem) in self._rows

    def of(self, problem: Problem) -> dict[str, Row]:
        """By candidate."""
        rows = self._rows.get(row_of(problem), [])
        columns = self._fingerprints, self._times_us, self._has_run, self._full, self._retry
        return dict(zip(self._ids[rows], map(Row, *(each[rows].tolist() for each in columns)), strict=True))

    def problems(self) -> Iterator[Problem]:
        """The latest first, as those are the ones that a sweep may have left unfinished."""
        return map(measurements.problem_of, self._rows)

    def outdated(self, device: Device) -> Iterator[Problem | None]:
        """The problems with a row that is outdated or to be retried; None when the search should pause."""
        algorithms = {each.name: each for each in registry.ALGORITHMS[device.kind]}

        @cache
        def is_outdated(candidate: str, fingerprint: str) -> bool:
            algorithm = algorithms.get(candidate.partition(":")[0])
            return algorithm is not None and not revisions.is_current(fingerprint, algorithm, device.kind)

        for count, (values, rows) in enumerate(self._rows.items(), 1):
            rows = rows[self._has_run[rows]]
            if self._retry[rows].any() or any(map(is_outdated, self._ids[rows], self._fingerprints[rows])):
                yield measurements.problem_of(values)
            elif count % _SCANNED_AT_ONCE == 0:
                yield None
