"""Times and checks the candidates of one problem, spending little on those that cannot win.

Each worker imports this, so it must not bring in pandas.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algosel import backends, reference
from algosel.algorithms.contract import Candidate
from algosel.backends.timing import Run, Trial
from algosel.device import Device
from algosel.problem import Problem
from algosel.sweep.worker import Announce, Handler, WorkerProcess, described

# Multiples of the best time so far, past which a candidate ...
_CUT_RATIO = 2.5  # ... is not timed again after its first call
_CLOSE_RATIO = 1.5  # ... is left out of further passes
_SKIP_RATIO = 12.0  # ... is not run, going by its estimate
_SLOW_LOAD_SKIP_RATIO = 3.0  # ... is not run if it loads slowly; halved while such loads exceed their share
_SLOW_LOAD_SHARE, _GUIDED_SLOW_LOAD_SHARE = 0.15, 0.05
_TIE_RATIO = 1.05  # ... is no longer in a tie with the best
NEVER_CUT_RATIO = 4.0  # of the least prediction; within it a candidate is timed in full, however slow
_GUIDED_ROUNDS = 2  # more problems teach a model more than finer times
_DOUBT = 1.25  # the factor by which a prediction may well be off
_ENOUGH_OUTPUTS = 1024
_ENOUGH_OPERANDS = 64
_USUAL_PEAK = 3.0  # of 1,024 outputs, as the timers scale them
# A worker is taken to hang after its patience, plus this multiple of the estimate of what it runs.
_PATIENCE_ESTIMATES = 200
_SETUP_PATIENCE_S = 60.0  # to start, to make operands, and to load what loads slowly


@dataclass(frozen=True, slots=True)
class Result:
    status: str  # "ok", "cut", "wrong" or "failed"
    time_us: float = math.nan
    note: str = ""

    @classmethod
    def failure(cls, error: Exception) -> "Result":
        return cls("failed", note=described(error))


@dataclass(frozen=True, slots=True)
class Request:
    problem: Problem
    candidates: Sequence[Candidate]
    full: bool = True  # all that run are timed in full, and the most promising of each family runs
    best_us: float = math.inf  # of the candidates that were measured before
    predicted_us: Sequence[float] | None = None  # those near the best are never cut, so need no first call


# Told a candidate's index before it is run, or (with True) before its slow load.
Watcher = Callable[[int, bool], None]


class Meter:
    """Measures in this process: `Meter(device).measure(problem, candidates)`.

    A kernel that faults leaves the GPU of no use to the process, and raises BackendError.
    """

    def __init__(self, device: Device) -> None:
        self.device, self.timer = device, backends.of(device).timer()
        self.warm: set[str] = set()  # algorithms past their first call, which imports and initialises
        self.slow_loads_s = 0.0
        self._began = time.monotonic()

    def measure(
        self, problem: Problem, candidates: Sequence[Candidate], *, full: bool = True
    ) -> list[Result]:
        """One result for each candidate, in their order."""
        return self.answer(Request(problem, candidates, full))

    def answer(self, request: Request, watcher: Watcher = lambda index, loading: None) -> list[Result]:
        return _Measuring(self, request, watcher).run() if request.candidates else []

    def affords_slow_loads(self, is_guided: bool) -> bool:
        share = _GUIDED_SLOW_LOAD_SHARE if is_guided else _SLOW_LOAD_SHARE
        return self.slow_loads_s <= share * (time.monotonic() - self._began)


class _Measuring:
    """One request: a first call for each candidate, and then passes over those that may win."""

    def __init__(self, meter: Meter, request: Request, watcher: Watcher) -> None:
        self._meter, self._timer, self._watcher = meter, meter.timer, watcher
        self._slow_families = backends.of(meter.device).slow_loading_families
        self._problem, self._candidates, self._full = request.problem, request.candidates, request.full
        self._best_us = self._earlier_best_us = request.best_us
        predicted_us = request.predicted_us
        self._guesses_us = predicted_us or [each.cost.time_us for each in request.candidates]
        near_us = NEVER_CUT_RATIO * min(predicted_us) if predicted_us else 0.0
        self._never_cut = {index for index, guess_us in enumerate(self._guesses_us) if guess_us <= near_us}
        self._best_estimate_us = 0.0  # of the candidate that holds the best time
        self._results: dict[int, Result] = {}
        self._loaded: dict[int, Any] = {}
        self._repeated: dict[int, list[float]] = {}  # the times of each pass
        self._uncalled: list[int] = []  # those that go without a first call
        self._families: set[str] = set()  # those with a candidate loaded
        self._running: tuple[int, Run] | None = None

    def run(self) -> list[Result]:
        candidates, timer = self._candidates, self._timer
        try:
            workspace_bytes = max(candidate.cost.workspace_bytes for candidate in candidates)
            self._expected = timer.stage(self._problem, workspace_bytes)
        except Exception as error:
            timer.check_health()
            return [Result.failure(error)] * len(candidates)

        promising_first = sorted(range(len(candidates)), key=self._guesses_us.__getitem__)
        self._for_each(iter(promising_first), self._first_call)
        self._guess_first_calls(promising_first[0])
        best_us = min([self._best_us, *(self._results[index].time_us for index in self._uncalled)])
        self._for_each(self._contenders(best_us), lambda index: self._repeat(index, best_us))
        for _ in range(timer.passes - 1):
            self._for_each(self._close_contenders(), lambda index: self._repeat(index, best_us))
        if self._full or not self._never_cut:
            tied = self._tied()
            for _ in range(timer.tie_passes):
                sound = (index for index in tied if self._results[index].status == "ok")
                self._for_each(sound, lambda index: self._repeat(index, best_us))
        return [self._results[index] for index in range(len(candidates))]

    def _for_each(self, indices: Iterator[int], action: Callable[[int], None]) -> None:
        for index in indices:
            try:
                action(index)
            except Exception as error:
                self._fail(index, error)
        self._collect()

    def _fail(self, index: int, error: Exception) -> None:
        self._timer.check_health()
        self._results[index] = Result.failure(error)

    def _first_call(self, index: int) -> None:
        candidate, meter = self._candidates[index], self._meter
        is_warm = candidate.algorithm.name in meter.warm
        if index in self._never_cut and is_warm and not self._needs_first_call(index):
            self._uncalled.append(index)
            self._families.add(candidate.family)
            return
        plan = candidate.plan(self._problem, meter.device)
        slow_load = candidate.family in self._slow_families
        if slow_load or (self._never_cut and len(self._loaded) == 1):  # the favourite sets the time to beat
            self._collect()
        if index not in self._never_cut and self._is_hopeless(candidate, slow_load):
            self._results[index] = Result("cut")
            return
        if slow_load:
            self._watcher(index, True)
        began = time.monotonic()
        self._loaded[index] = self._timer.load(plan)
        self._families.add(candidate.family)
        run = self._timer.prepare(self._loaded[index], 1, 1 if is_warm else 2)
        meter.slow_loads_s += (time.monotonic() - began) * (slow_load and is_warm)
        meter.warm.add(candidate.algorithm.name)
        self._start(index, run)

    def _needs_first_call(self, index: int) -> bool:
        """A long call is its own measurement, and the favourite's may decide what the others do."""
        guess_us, long_us = self._guesses_us[index], self._timer.long_call_us / 2
        if self._loaded or self._uncalled:
            return guess_us >= long_us
        fewest, most = (self._timer.repetitions(us, us)[0] for us in (guess_us * _DOUBT, guess_us / _DOUBT))
        return self._full or fewest != most or max(self._guesses_us) >= long_us

    def _guess_first_calls(self, favourite: int) -> None:
        """The favourite's call tells how far off the predictions are, and so how often to repeat the rest."""
        first = self._results.get(favourite)
        scale = first.time_us / self._guesses_us[favourite] if first and first.status == "ok" else 1.0
        for index in self._uncalled:
            self._results[index] = Result("ok", scale * self._guesses_us[index])

    def _is_hopeless(self, candidate: Candidate, slow_load: bool) -> bool:
        estimate_us = candidate.cost.time_us
        to_beat_us = max(self._best_us, self._best_estimate_us)  # on this device all estimates may be high
        must_run = self._full and candidate.family not in self._families
        if slow_load:
            if not self._meter.affords_slow_loads(bool(self._never_cut)):
                return estimate_us > _SLOW_LOAD_SKIP_RATIO / 2 * to_beat_us
            return not must_run and estimate_us > _SLOW_LOAD_SKIP_RATIO * to_beat_us
        cheap_us = self._timer.long_call_us if self._full else 4 * self._timer.noise_us
        return not must_run and estimate_us > max(cheap_us, _SKIP_RATIO * to_beat_us)

    def _contenders(self, best_us: float) -> Iterator[int]:
        favourite_us = _CLOSE_RATIO * min(each.cost.time_us for each in self._candidates)
        for index in [*self._loaded, *self._uncalled]:
            first = self._results[index]
            if index in self._uncalled:
                yield index
            elif first.status == "ok" and first.time_us < self._timer.long_call_us:
                # Where there are passes, one disturbed call should not put a favourite out of the running.
                is_favourite = self._timer.passes > 1 and self._candidates[index].cost.time_us <= favourite_us
                is_near = first.time_us <= _CUT_RATIO * best_us + self._timer.noise_us
                if self._full or index in self._never_cut or is_favourite or is_near:
                    yield index
                else:
                    self._results[index] = Result("cut", first.time_us)

    def _close_contenders(self) -> Iterator[int]:
        for index in self._repeated:
            result = self._results[index]
            is_close = len(self._repeated[index]) < 2 or result.time_us <= _CLOSE_RATIO * self._best_us
            if result.status == "ok" and is_close:
                yield index

    def _tied(self) -> list[int]:
        results = ((index, self._results[index]) for index in self._repeated)
        times_us = {index: result.time_us for index, result in results if result.status == "ok"}
        slowest_us = _TIE_RATIO * min([self._earlier_best_us, *times_us.values()])
        tied = [index for index, time_us in times_us.items() if time_us <= slowest_us]
        return tied if len(tied) + (self._earlier_best_us <= slowest_us) > 1 else []

    def _repeat(self, index: int, best_us: float) -> None:
        self._repeated.setdefault(index, [])
        if index not in self._loaded:  # only now, while the device is busy with the one before
            plan = self._candidates[index].plan(self._problem, self._meter.device)
            if self._candidates[index].family in self._slow_families:
                self._collect()
                self._watcher(index, True)
            self._loaded[index] = self._timer.load(plan)
        calls, rounds = self._timer.repetitions(self._results[index].time_us, best_us)
        if self._never_cut and not self._full:
            rounds = min(rounds, _GUIDED_ROUNDS)
        self._start(index, self._timer.prepare(self._loaded[index], calls, rounds))

    def _start(self, index: int, run: Run) -> None:
        """The host prepared this run during the one before, and judges that during this."""
        finished = self._finish()
        try:
            self._watcher(index, False)
            run.start()
            self._running = index, run
        finally:
            if finished:
                self._judge(*finished)

    def _collect(self) -> None:
        if finished := self._finish():
            self._judge(*finished)

    def _finish(self) -> tuple[int, Trial] | None:
        if self._running is None:
            return None
        (index, run), self._running = self._running, None
        try:
            return index, run.finish()
        except Exception as error:
            self._fail(index, error)
            return None

    def _judge(self, index: int, trial: Trial) -> None:
        candidate, time_us = self._candidates[index], statistics.median_low(trial.times_us)
        if flaw := judge(self._problem, candidate.family, trial, self._expected):
            self._results[index] = Result("wrong", note=flaw)
            return
        if (passes_us := self._repeated.get(index)) is not None:
            passes_us.append(time_us)
            # A disturbance only ever adds time. Without any, the least would favour those timed most often.
            time_us = min(passes_us) if self._timer.passes > 1 else statistics.median_low(passes_us)
        self._results[index] = Result("ok", time_us)
        if time_us < self._best_us:
            self._best_us, self._best_estimate_us = time_us, candidate.cost.time_us


def judge(problem: Problem, family: str, trial: Trial, expected: NDArray[np.float64]) -> str:
    """What is wrong with a trial's output, or "" if it is within the family's bound."""
    if trial.flaw:
        return trial.flaw
    errors, bound = reference.errors(trial.values, expected), reference.error_bound(problem, family)
    operands = min(each.size_bytes for each in problem.operands[:2]) // problem.element_bytes
    if np.count_nonzero(expected) < _ENOUGH_OUTPUTS or operands < _ENOUGH_OPERANDS:
        # Among so few, one cancelling sum or one badly rounded weight would decide the relative error.
        scale = max(_USUAL_PEAK, np.abs(expected).max())
        errors = reference.Errors(l2=0.0, peak=float(np.abs(trial.values - expected).max() / scale))
    return (
        "" if errors.within(bound) else f"L2 error {errors.l2:.2g}, peak {errors.peak:.2g}, bound {bound:.2g}"
    )


def start_worker(device: Device, environment: Mapping[str, str]) -> WorkerProcess:
    begin = partial(_begin, device, backends.of(device).patience_s)
    return WorkerProcess(begin, environment, _SETUP_PATIENCE_S)


def _begin(device: Device, patience_s: float) -> Handler:
    meter = Meter(device)

    def handle(request: Request, announce: Announce) -> list[Result]:
        extra_s = [_PATIENCE_ESTIMATES * each.cost.time_us / 1e6 for each in request.candidates]

        def watch(index: int, loading: bool) -> None:
            announce(index, extra_s[index] + (_SETUP_PATIENCE_S if loading else patience_s))

        announce(None, extra_s[0] + _SETUP_PATIENCE_S)
        return meter.answer(request, watch)

    return handle
