"""How well a model chooses, beside the bare estimate and the best single candidate."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from algosel.model.samples import Sample
from algosel.workloads.layer import family_of

ALL, IN_FULL = "all", "timed in full"
WORST_CASES = 5


@dataclass(frozen=True)
class Score:
    """Shares of the best candidate's speed, over `problems` problems."""

    problems: int
    mean: float
    tenth_percentile: float
    worst: float
    median_error: float | None = None  # of the time, relative, over all fully timed candidates
    untimed_choices: int = 0  # problems whose first choice has no time; the next one that has is scored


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
    groups: dict[str, Comparison]  # ALL, then IN_FULL and the kinds of layer, where they occur
    worst_cases: tuple[Miss, ...]


@dataclass(frozen=True)
class _Choice:
    index: int
    share: float
    untimed: bool
    errors: NDArray[np.float64]


def evaluate(samples: Sequence[Sample], predictions_us: Sequence[NDArray[np.float64]]) -> Evaluation | None:
    """None if no problem has two timed candidates: where there is one, every chooser is perfect."""
    scored = [
        (sample, _choose(sample, predicted_us), _choose(sample, sample.estimates_us))
        for sample, predicted_us in zip(samples, predictions_us, strict=True)
        if sample.timed.sum() > 1
    ]
    if not scored:
        return None

    members = {ALL: scored, IN_FULL: [each for each in scored if each[0].in_full]}
    for each in sorted(scored, key=lambda each: family_of(each[0].problem)):
        members.setdefault(family_of(each[0].problem), []).append(each)
    groups = {name: _compare(*zip(*group, strict=True)) for name, group in members.items() if group}
    misses = [
        Miss(str(sample.problem), sample.ids[choice.index], sample.ids[sample.best], choice.share)
        for sample, choice, _ in sorted(scored, key=lambda each: each[1].share)[:WORST_CASES]
        if choice.share < 1
    ]
    return Evaluation(groups, tuple(misses))


def _compare(samples: Sequence[Sample], model: Sequence[_Choice], estimate: Sequence[_Choice]) -> Comparison:
    return Comparison(_score(model), _score(estimate), *_best_single(samples))


def _choose(sample: Sample, predicted_us: NDArray[np.float64]) -> _Choice:
    index = int(np.where(sample.timed, predicted_us, np.inf).argmin())
    return _Choice(
        index=index,
        share=float(sample.shares[index]),
        untimed=not sample.timed[predicted_us.argmin()],
        errors=np.abs(predicted_us[sample.exact] / sample.times_us[sample.exact] - 1),
    )


def _summary(shares: Sequence[float]) -> tuple[int, float, float, float]:
    return len(shares), float(np.mean(shares)), float(np.percentile(shares, 10)), min(shares)


def _score(choices: Sequence[_Choice]) -> Score:
    return Score(
        *_summary([each.share for each in choices]),
        median_error=float(np.median(np.concatenate([each.errors for each in choices]))),
        untimed_choices=sum(each.untimed for each in choices),
    )


def _best_single(samples: Sequence[Sample]) -> tuple[Score, str]:
    """Chosen with hindsight, as the candidate whose shares add up to the most."""
    shares: dict[str, list[float]] = defaultdict(list)
    for sample in samples:
        for name, share, timed in zip(sample.ids, sample.shares.tolist(), sample.timed, strict=True):
            if timed:
                shares[name].append(share)
    best = max(shares, key=lambda name: sum(shares[name]))
    return Score(*_summary(shares[best])), best
