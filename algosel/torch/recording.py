"""Routed calls as a workload file."""

import csv
import os
from collections import Counter
from collections.abc import Iterable
from typing import Any

from algosel.errors import ArgumentTypeError, FileError
from algosel.problem import Problem
from algosel.torch.router import Route


def save(routes: Iterable[Route], path: str | os.PathLike[str]) -> None:
    """One row for each problem, in the order of their first calls."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path must be the path of a file, got {path!r}")
    counts: Counter[Problem] = Counter()
    for route in routes:
        if route.problem is not None:
            counts[route.problem] += route.calls
    if not counts:
        raise FileError(f"{path}: no convolution has run in algosel, so there is no workload to save")
    rows = [
        {"name": f"conv{number}", "count": count, **problem.to_dict()}
        for number, (problem, count) in enumerate(counts.items(), start=1)
    ]
    try:
        with open(path, "w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([rows[0], *(map(_cell, row.values()) for row in rows)])
    except OSError as error:
        raise FileError(f"{path}: cannot be written: {error.strerror}") from error


def _cell(value: Any) -> Any:
    return "x".join(map(str, value)) if isinstance(value, list) else value
