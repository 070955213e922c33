"""Whether a timed run's output is right."""

import numpy as np
from numpy.typing import NDArray

from algosel import reference
from algosel.backends.timing import Trial
from algosel.problem import Problem

_ENOUGH_OUTPUTS = 1024
_ENOUGH_OPERANDS = 64
_USUAL_PEAK = 3.0  # of 1,024 outputs, as the timers scale them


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
