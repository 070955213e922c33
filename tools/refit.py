"""Refits the coefficients of estimates to measured times, and prints them. It changes no file.

    python tools/refit.py datasets/h100 implicit_gemm_wgmma
    python tools/refit.py datasets/h100 unroll_gemm winograd --shared cuda.matrix_product

It fits each class named `Fit` in the algorithm's module, or in its folder if it has one.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from algosel import measurements
from algosel.algorithms import revisions
from algosel.algorithms.contract import Algorithm
from algosel.algorithms.registry import ALGORITHMS
from algosel.device import Device
from algosel.errors import AlgoselError, ArgumentError
from algosel.problem import Problem

Floats = NDArray[np.float64]
Values = dict[tuple[str, str], float]  # by module and field

PACKAGE = "algosel.algorithms."
HELD_OUT = 4  # one problem in so many is only scored
OUTLIER = 0.1  # beyond this logarithm an error counts by its size, not by its square
STIFFNESS = 0.1  # keeps a coefficient that the times say little about where it is
MOST_FACTOR = 8  # by which one run may move a coefficient
MOST_ROUNDS = 15


class Timings(NamedTuple):
    """The measured candidates of one algorithm on one problem."""

    algorithm: Algorithm[Any, Any]
    problem: Problem
    times_us: dict[str, float]  # by candidate


def _modules() -> dict[str, Any]:
    return {
        name.removeprefix(PACKAGE): each for name, each in sys.modules.items() if name.startswith(PACKAGE)
    }


def coefficients(algorithms: Sequence[Algorithm[Any, Any]], shared: Sequence[str] = ()) -> Values:
    """Today's values in the algorithms' own records, and in those of the modules `shared`."""
    records = {name: fit for name, each in _modules().items() if (fit := getattr(each, "Fit", None))}
    records = {name: fit for name, fit in records.items() if fit.__module__ == PACKAGE + name}
    homes = [type(each).__module__.removeprefix(PACKAGE).removesuffix(".algorithm") for each in algorithms]
    own = [name for name in records if any(f"{name}.".startswith(f"{home}.") for home in homes)]
    if not (own or shared) or not records.keys() >= set(shared):
        raise ArgumentError(f"--shared must name one of the modules with coefficients: {', '.join(records)}")
    fields = ((name, field) for name in (*own, *shared) for field in records[name].__annotations__)
    return {(name, field): getattr(records[name], field) for name, field in fields}


@contextmanager
def applied(values: Values) -> Iterator[None]:
    """The records are changed in place, because other modules have imported them."""
    modules = _modules()

    def write(new: Values) -> None:
        for (name, field), value in new.items():
            setattr(modules[name].Fit, field, value)
        for module in modules.values():
            for each in vars(module).values():
                if hasattr(each, "cache_clear"):
                    each.cache_clear()

    before = {(name, field): getattr(modules[name].Fit, field) for name, field in values}
    write(values)
    try:
        yield
    finally:
        write(before)


def sample(dataset: measurements.Dataset, algorithm: Algorithm[Any, Any], count: int) -> list[Timings]:
    """Seeded problems, with the times that were taken in full and of today's revision."""
    table, device = dataset.table, dataset.device
    current = [
        each for each in table["fingerprint"].unique() if revisions.is_current(each, algorithm, device.kind)
    ]
    table = table[(table["status"] == "ok") & table["fingerprint"].isin(current)]
    table = table[table["candidate"].str.startswith(f"{algorithm.name}:")]
    groups = table.groupby(measurements.PROBLEM_COLUMNS, sort=False).ngroup()
    drawn = np.random.default_rng(0).permutation(groups.nunique())[:count]
    found: dict[Problem, dict[str, float]] = {}
    for row in table[groups.isin(drawn)].itertuples():
        found.setdefault(measurements.problem_of(row), {})[row.candidate] = row.time_us
    return [Timings(algorithm, *each) for each in found.items() if not algorithm.refusal(each[0], device)]


def log_errors(timings: Sequence[Timings], device: Device) -> Floats:
    """`log(estimated / measured)` for each time, or NaN where the candidate is not offered."""
    ratios = []
    for algorithm, problem, times_us in timings:
        offered = {each.id: each.cost.time_us for each in algorithm.candidates(problem, device)}
        ratios += [offered.get(name, np.nan) / time_us for name, time_us in times_us.items()]
    errors: Floats = np.log(np.maximum(ratios, 1e-3))  # a trial step may make an estimate negative
    return errors


def fit(start: Values, timings: Sequence[Timings], device: Device) -> Values:
    """For a small error, and for the right order among a problem's candidates."""
    owner = np.repeat(np.arange(len(timings)), [len(each.times_us) for each in timings])
    with applied(start):
        first = log_errors(timings, device)
    offered = np.isfinite(first)
    first, owner = first[offered], owner[offered]

    def scaled(logs: Floats) -> Values:
        return {
            key: float(value * np.exp(log)) for (key, value), log in zip(start.items(), logs, strict=True)
        }

    def residuals(logs: Floats) -> Floats:
        with applied(scaled(logs)):
            errors = log_errors(timings, device)[offered]
        errors = np.where(np.isnan(errors), first, errors)  # so that dropping a candidate gains nothing
        common = np.bincount(owner, errors)[owner] / np.bincount(owner)[owner]
        return np.concatenate([errors, errors - common, STIFFNESS * logs])

    bounds = -np.log(MOST_FACTOR), np.log(MOST_FACTOR)
    options = {"bounds": bounds, "loss": "soft_l1", "f_scale": OUTLIER, "max_nfev": MOST_ROUNDS, "ftol": 1e-3}
    fitted = scaled(least_squares(residuals, np.zeros(len(start)), **options).x)
    return {key: float(f"{value:.3g}") for key, value in fitted.items()}


def score(timings: Sequence[Timings], device: Device) -> str:
    errors, shares, at = log_errors(timings, device), [], 0
    for each in timings:
        times_us = np.array(list(each.times_us.values()))
        estimates_us = times_us * np.exp(errors[at : at + len(times_us)])
        at += len(times_us)
        if not np.isnan(estimates_us).all():
            shares.append(times_us.min() / times_us[np.nanargmin(estimates_us)])
    median, high = np.expm1(np.nanquantile(abs(errors), [0.5, 0.9]))
    return (
        f"error {median:.1%} (median), {high:.1%} (90th percentile); the favourite has "
        f"{np.mean(shares):.3f} of the best speed; {np.isfinite(errors).sum()} of {at} timed are offered"
    )


def refit(folder: Path, names: Sequence[str], shared: Sequence[str], count: int) -> None:
    dataset = measurements.read(folder)
    device, known = dataset.device, {each.name: each for each in ALGORITHMS[dataset.device.kind]}
    if unknown := set(names) - known.keys():
        raise ArgumentError(f"{', '.join(sorted(unknown))} is not one of {', '.join(known)}")
    before = coefficients([known[name] for name in names], shared)
    samples = {name: sample(dataset, known[name], count) for name in names}
    if few := [name for name, timings in samples.items() if len(timings) < HELD_OUT]:
        raise ArgumentError(f"{', '.join(few)}: under {HELD_OUT} problems with current times; sweep first")
    training = [each for timings in samples.values() for at, each in enumerate(timings) if at % HELD_OUT]
    after = fit(before, training, device)
    for module in dict.fromkeys(module for module, _ in after):
        print(PACKAGE + module)
        for (_, field), value in (item for item in after.items() if item[0][0] == module):
            print(f"    {field}: float = {value:g}  # was {before[module, field]:g}")
    for name, timings in samples.items():
        print(f"{name}, on {len(timings[::HELD_OUT])} problems that were left out of the fit")
        for label, values in ("before", before), ("after", after):
            with applied(values):
                print(f"    {label:6} {score(timings[::HELD_OUT], device)}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", type=Path, help="a folder of measurements")
    parser.add_argument("algorithms", nargs="+")
    parser.add_argument("--shared", nargs="+", default=[], metavar="MODULE", help="fit these records too")
    parser.add_argument("--problems", type=int, default=2000, help="for each algorithm (default: 2000)")
    given = parser.parse_args(arguments)
    try:
        refit(given.dataset, given.algorithms, given.shared, max(0, given.problems))
    except AlgoselError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
