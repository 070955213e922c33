"""How well a model chooses, beside the bare estimate and the best single candidate."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from algosel.model.choice.predictor import Intervals, Model, Times
from algosel.model.training.samples import Sample
from algosel.problem import DIRECTIONS
from algosel.workloads.layer import kind_of

ALL, EXHAUSTIVE, IN_FULL = "all", "timed exhaustively", "timed in full"
WORST_CASES = 5
_MOST = 0.8  # with fewer of the problems timed exhaustively, those are no fair sample of them
_FEWEST_IN_FULL = 30


@dataclass(frozen=True)
class Score:
    """Shares of the best candidate's speed, over `problems` problems."""

    problems: int
    mean: float
    tenth_percentile: float
    worst: float
    median_error: float | None = None  # of the time, relative, over all fully timed candidates
    untimed_choices: int = 0  # problems whose first choice has no time; the next one that has is scored
    coverage: float | None = None  # the share of timed candidates that lie within their intervals


@dataclass(frozen=True)
class Comparison:
    """The three choosers on one group of problems. The single candidate is scored where it was timed."""

    model: Score
    estimate: Score
    single: Score
    single_id: str


@dataclass(frozen=True)
class Miss:
    problem: str
    chosen: str
    best: str
    share: float


@dataclass(frozen=True)
class Evaluation:
    """Where only some candidates were timed, a chooser has fewer ways to go wrong.

    So the kinds of layer and the worst cases are those of the group `headline`: EXHAUSTIVE where that is
    most problems, or else IN_FULL, which a sweep draws at random. It is ALL if all were timed exhaustively,
    or too few.
    """

    groups: dict[str, Comparison]  # ALL, then where they occur EXHAUSTIVE, IN_FULL, kinds and directions
    worst_cases: tuple[Miss, ...]
    headline: str = ALL
    partly_timed: int = 0  # problems


@dataclass(frozen=True, slots=True)
class _Choice:
    index: int
    share: float
    untimed: bool
    errors: NDArray[np.float64]
    covered: NDArray[np.bool_] | None


def predict(model: Model, samples: Sequence[Sample]) -> list[Times]:
    """By the very path of a dispatch, so that the figures describe what users get."""
    return [model.walk(each.inputs)[0] for each in samples]


def score(model: Model, samples: Sequence[Sample]) -> Evaluation | None:
    predictions_us = predict(model, samples)
    pairs = zip(samples, predictions_us, strict=True)
    return evaluate(samples, predictions_us, [model.intervals_us(each.signatures, us) for each, us in pairs])


def evaluate(
    samples: Sequence[Sample],
    predictions_us: Sequence[Times],
    intervals_us: Sequence[Intervals | None] | None = None,
) -> Evaluation | None:
    """None if no problem has two timed candidates: where there is one, every chooser is perfect."""
    bounds = intervals_us or [None] * len(samples)
    scored = [
        (sample, _choose(sample, predicted_us, interval_us), _choose(sample, sample.estimates_us, None))
        for sample, predicted_us, interval_us in zip(samples, predictions_us, bounds, strict=True)
        if sample.timed.sum() > 1
    ]
    if not scored:
        return None

    members = {ALL: scored}
    exhaustive = [each for each in scored if each[0].exhaustive]
    headline, in_full = ALL, [each for each in exhaustive if each[0].in_full]
    if _MOST * len(scored) <= len(exhaustive) < len(scored):
        headline, members[EXHAUSTIVE] = EXHAUSTIVE, exhaustive
    elif len(exhaustive) < len(scored) and len(in_full) >= _FEWEST_IN_FULL:
        headline = IN_FULL
    members[IN_FULL] = in_full
    for each in sorted(members[headline], key=lambda each: kind_of(each[0].problem)):
        members.setdefault(kind_of(each[0].problem), []).append(each)
    if any(each[0].problem.direction != "forward" for each in scored):
        for direction in DIRECTIONS:
            members[direction] = [
                each for each in members[headline] if each[0].problem.direction == direction
            ]
    groups = {name: _compare(*zip(*group, strict=True)) for name, group in members.items() if group}
    misses = [
        Miss(str(sample.problem), sample.ids[choice.index], sample.ids[sample.best], choice.share)
        for sample, choice, _ in sorted(members[headline], key=lambda each: each[1].share)[:WORST_CASES]
        if choice.share < 1
    ]
    return Evaluation(groups, tuple(misses), headline, len(scored) - len(exhaustive))


def _compare(samples: Sequence[Sample], model: Sequence[_Choice], estimate: Sequence[_Choice]) -> Comparison:
    return Comparison(_score(model), _score(estimate), *_best_single(samples))


def _choose(sample: Sample, predicted_us: Times, interval_us: Intervals | None) -> _Choice:
    timed, times_us = sample.timed, sample.times_us
    index = int(np.where(timed, predicted_us, np.inf).argmin())
    return _Choice(
        index=index,
        share=float(sample.shares[index]),
        untimed=not timed[predicted_us.argmin()],
        errors=np.abs(predicted_us / times_us - 1)[sample.exact],
        covered=((interval_us[0] <= times_us) & (times_us <= interval_us[1]))[timed] if interval_us else None,
    )


def _summary(shares: Sequence[float]) -> tuple[int, float, float, float]:
    return len(shares), float(np.mean(shares)), float(np.percentile(shares, 10)), min(shares)


def _score(choices: Sequence[_Choice]) -> Score:
    covered = [each.covered for each in choices if each.covered is not None]
    return Score(
        *_summary([each.share for each in choices]),
        median_error=float(np.median(np.concatenate([each.errors for each in choices]))),
        untimed_choices=sum(each.untimed for each in choices),
        coverage=float(np.concatenate(covered).mean()) if covered else None,
    )


def _best_single(samples: Sequence[Sample]) -> tuple[Score, str]:
    """Chosen with hindsight, as the candidate whose shares add up to the most."""
    shares: dict[str, list[float]] = defaultdict(list)
    for sample in samples:
        for name, share in zip(sample.ids, sample.shares.tolist(), strict=True):
            if share > 0:  # not NaN
                shares[name].append(share)
    best = max(shares, key=lambda name: sum(shares[name]))
    return Score(*_summary(shares[best])), best
