"""Whether a new model chooses better than the one in use, on layers that neither was tuned on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from algosel.model.choice.predictor import Times

FEWEST_PROBLEMS = 8
_STANDARD_ERRORS = 1.65  # a model that is no better passes one time in twenty


@dataclass(frozen=True)
class Verdict:
    """The shares are of the best candidate's speed, as means over `problems` problems."""

    problems: int
    share_in_use: float
    share_tuned: float
    standard_error: float  # of their difference

    @property
    def is_better(self) -> bool:
        return self.share_tuned - self.share_in_use > _STANDARD_ERRORS * self.standard_error


def compare(measured: Sequence[Times], in_use: Sequence[Times], tuned: Sequence[Times]) -> Verdict | None:
    """`measured` is NaN where a candidate did not run. None if there is too little to tell."""
    pairs = [pair for each in zip(measured, in_use, tuned, strict=True) if (pair := _shares(*each))]
    if len(pairs) < FEWEST_PROBLEMS:
        return None
    old, new = np.array(pairs).T
    error = float(np.std(new - old, ddof=1)) / math.sqrt(len(pairs))
    return Verdict(len(pairs), float(old.mean()), float(new.mean()), error)


def _shares(measured: Times, in_use: Times, tuned: Times) -> tuple[float, float] | None:
    old, new = in_use.argmin(), tuned.argmin()
    if np.isfinite(measured).sum() < 2 or math.isnan(measured[old]):
        return None
    # A choice that was never run earns nothing on trust: it is as much slower as the model in use says.
    new_us = measured[old] * in_use[new] / in_use[old] if math.isnan(measured[new]) else measured[new]
    best_us = np.nanmin(measured)
    return best_us / measured[old], best_us / new_us
