"""One tuning: measure within the budget, train on top of what ships, and install what chooses better."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import joblib
import pandas as pd

from algosel import measurements, workloads
from algosel.algorithms.contract import Candidate
from algosel.device import Device
from algosel.errors import ArgumentError, warn
from algosel.model.choice import lookup
from algosel.model.choice.predictor import Times
from algosel.model.training import evaluation, trainer
from algosel.model.training.samples import Sample, collect
from algosel.problem import Problem
from algosel.sweep import runner as sweep
from algosel.sweep.sites import manifest_of
from algosel.sweep.summary import Summary
from algosel.tuning import contests, home
from algosel.tuning.outcome import FEWEST_PROBLEMS, Outcome, Verdict, compare
from algosel.workloads import grid

# Seconds on a slow core: to start, save and exit, for a problem's features and predictions, and to fit a row.
_FIXED_S, _PROBLEM_S, _ROW_S = 5.5, 5e-3, 1e-3
_USEFUL_CORES = 6  # the folds of the largest algorithm take as long as all the rest
_TRAINING_SHARE = 0.5  # of the budget, at most
_ALWAYS_AFFORDABLE = 200  # problems
_SEED = 1  # the shipped models were trained on the stream of seed 0
_SHORTEST_SWEEP_S = 1.5  # a worker takes about as long to start
_TWO_ROUNDS_S, _FIRST_ROUND_SHARE = 45.0, 0.35  # with less time, a second start costs more than it gains
_PROGRESS_EVERY_S = 10

Progress = Callable[[str], None]


class Clock:
    """Shares a budget between measuring and training, which takes the longer the more has been measured."""

    def __init__(self, began: float, budget_s: float) -> None:
        """`began` is a reading of `time.monotonic`."""
        self._deadline, self._most_training_s = began + budget_s, _TRAINING_SHARE * budget_s
        self._cores = min(_USEFUL_CORES, int(joblib.cpu_count()))

    @property
    def left_s(self) -> float:
        return self._deadline - time.monotonic()

    def must_train(self, problems: int, rows: int) -> bool:
        """Whether what is left is needed to train on so much."""
        return self.left_s <= min(self._training_s(problems, rows), self._most_training_s)

    def affordable(self, problems: int, rows: int) -> int:
        """How many of the problems training has time for."""
        share = min(1.0, self._most_training_s / self._training_s(problems, rows))
        return max(_ALWAYS_AFFORDABLE, round(share * problems))

    def _training_s(self, problems: int, rows: int) -> float:
        return _FIXED_S + _PROBLEM_S * problems + _ROW_S * rows / self._cores


def run(
    device: Device,
    *,
    budget_s: float,
    workload: str | None = None,
    directions: Sequence[str] = (),
    exclude: Sequence[str] = (),
    bare: bool = False,
    began: float | None = None,
    progress: Progress = lambda line: None,
) -> Outcome:
    """As `algosel tune` does. The budget counts from `began`, a reading of `time.monotonic`.

    The sample holds no layer of the workloads `exclude`. With `bare`, it is as if no model shipped.
    `directions` replace the workload's. Without any, the sample has the workload's, or is forward.
    """
    began = time.monotonic() if began is None else began
    if not 0 < budget_s < math.inf:
        raise ArgumentError(f"the budget must be a positive number of seconds, got {budget_s}")
    if device.portable_only:
        raise ArgumentError("ALGOSEL_PORTABLE=1 hides kernels that a tuned model must know; unset it to tune")
    layers = [] if workload is None else workloads.load(workload)
    problems: Counter[Problem] = Counter()
    for layer in layers:
        problems.update(dict.fromkeys(grid.in_directions([layer.problem], directions), layer.count))
    directions = directions or sorted({each.direction for each in problems})
    if named := os.environ.get("ALGOSEL_MODEL"):
        warn(f"ALGOSEL_MODEL names {named}; what is tuned here takes effect only where that is unset")
    with home.exclusive(device):
        tuning = _Tuning(device, Clock(began, budget_s), bare, progress)
        try:
            if problems:
                tuning.find_winners(problems)
            if not tuning.outcome.interrupted:
                tuning.sample(exclude, directions)
            if not tuning.outcome.interrupted:
                tuning.learn()
        except KeyboardInterrupt:  # between sweeps, which catch it themselves
            tuning.outcome.interrupted = True
    tuning.outcome.seconds = time.monotonic() - began
    return tuning.outcome


class _Tuning:
    def __init__(self, device: Device, clock: Clock, bare: bool, progress: Progress) -> None:
        self.outcome = Outcome(device.key, device.name, str(lookup.tuned_folder(device)))
        self._device, self._clock, self._progress = device, clock, progress
        in_use = self._found_in_use = lookup.unnamed(device)
        self._base = None if bare else lookup.shipped(device)[0]
        self._own = in_use.model if in_use.origin == "tuned" else None
        self._in_use = self._own or self._base
        manifest = manifest_of(device)
        self._folder = home.measurements_folder(device, manifest.method)
        measurements.create(self._folder, manifest)
        self._dataset = measurements.read(self._folder)
        self._has_swept = False

    def find_winners(self, counts: Mapping[Problem, int]) -> None:
        """No model guides this, since the point is to depend on none."""
        problems = list(counts)
        self._sweep("Timing the workload", workload=problems)
        self.outcome.workload_problems = len(problems)
        found = contests.store(self._dataset, problems, self._device)
        self.outcome.winners = len(found)
        self.outcome.gain = contests.gain(found, counts, self._found_in_use)

    def sample(self, exclude: Sequence[str], directions: Sequence[str]) -> None:
        """A guide that is new to the device or a direction times more contenders, and is soon replaced."""
        run = partial(self._sweep, "Timing a sample", exclude=exclude, directions=directions, seed=_SEED)
        guide = self._in_use
        knows_device = guide is not None and guide.description.device_key == self._device.key
        if not (guide and knows_device and set(directions) <= set(guide.description.directions)):
            left_s = self._clock.left_s
            first_s = _FIRST_ROUND_SHARE * left_s if left_s > _TWO_ROUNDS_S else math.inf
            run(first_s, guide=guide.predict_us if guide else _estimates_us, novelty=lambda problem: True)
            if first_s == math.inf or self.outcome.interrupted or not (samples := self._samples()):
                return
            guide = trainer.adapt(samples, self._device, self._base, folds=0).model()
        run(guide=guide.predict_us, novelty=guide.novelty)

    def learn(self) -> None:
        samples = self._samples()
        self.outcome.problems = len(samples)
        if len(samples) < FEWEST_PROBLEMS:
            return
        self._progress(f"Training on {len(samples):,} problems")
        fit = trainer.adapt(samples, self._device, self._base)
        found = self.outcome.validation = self._judge(samples, fit.out_of_fold_us or [])
        if found and found.is_better:
            base = self._base.description.device_key if self._base else None
            record = {"base": base, "problems": len(samples), "validation": asdict(found)}
            aside = home.install(self._device, lambda folder: trainer.save(folder, fit), record)
            self.outcome.installed, self.outcome.set_aside = True, str(aside) if aside else None

    def _judge(self, samples: Sequence[Sample], tuned_us: Sequence[Times]) -> Verdict | None:
        """The new model meets each layer unseen, so the machine's own is not tested on what it learned."""
        own = self._own
        fair = [index for index in range(len(tuned_us)) if not (own and own.has_seen(samples[index].problem))]
        tested = [samples[index] for index in fair]
        estimates_us = [each.estimates_us for each in tested]
        return compare(
            [each.times_us for each in tested],
            evaluation.predict(self._in_use, tested) if self._in_use else estimates_us,
            [tuned_us[index] for index in fair],
        )

    def _problem_numbers(self) -> "pd.Series[int]":
        """For each row, from 1 for the latest problem."""
        groups = self._dataset.table.groupby(measurements.PROBLEM_COLUMNS, sort=False)
        return groups.ngroups - groups.ngroup()

    def _samples(self) -> list[Sample]:
        """Of the latest problems, as many as there is time to train on."""
        table, numbers = self._dataset.table, self._problem_numbers()
        affordable = self._clock.affordable(numbers.nunique(), len(table))
        # The model corrects estimates from today's rates of the device, which the manifest may predate.
        latest = replace(self._dataset, device=self._device, table=table[numbers <= affordable])
        return collect(latest).samples

    def _sweep(self, title: str, most_s: float = math.inf, **options: Any) -> None:
        clock, outcome, report_at_s = self._clock, self.outcome, 0
        problems, rows = self._problem_numbers().nunique(), len(self._dataset.table)
        if clock.must_train(problems, rows) and outcome.measured:
            return

        def watch(summary: Summary) -> None:
            nonlocal report_at_s
            if summary.seconds >= report_at_s:
                report_at_s += _PROGRESS_EVERY_S
                timings = outcome.measured + summary.measured
                self._progress(f"{title}: {timings:,} timings, {max(0, clock.left_s):.0f} s left")
            is_due = clock.must_train(problems + summary.problems, rows + summary.measured)
            if is_due and summary.seconds > _SHORTEST_SWEEP_S:
                summary.ended = summary.ended or "budget"

        budget_s = max(_SHORTEST_SWEEP_S, min(most_s, clock.left_s))
        # Only the first retries, or one tuning would use up a failure's tries within a minute.
        options["retries"], self._has_swept = not self._has_swept, True
        summary = sweep.run(self._folder, self._device, budget_s=budget_s, progress=watch, **options)
        outcome.measured += summary.measured
        outcome.faults += summary.examples
        outcome.interrupted = summary.ended == "interrupted"
        self._dataset = measurements.read(self._folder)


def _estimates_us(problem: Problem, device: Device, candidates: Sequence[Candidate]) -> list[float]:
    return [each.cost.time_us for each in candidates]
