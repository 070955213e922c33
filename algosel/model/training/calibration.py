"""Intervals for a model's predictions, by split conformal prediction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from algosel.model.choice.description import Band, Description
from algosel.model.choice.features import Signature
from algosel.model.choice.predictor import Times, is_near
from algosel.model.training.samples import Sample

COVERAGE = 0.9
_FEWEST = 40  # errors that make a band of their own


@dataclass(frozen=True)
class Errors:
    """On layers that a fit did not see, of every timed candidate.

    Those cut short count too, or the slow surprises would be missing.
    """

    algorithms: NDArray[np.intp]  # indexes into `signatures`
    signatures: dict[Signature, int]
    near: NDArray[np.bool_]
    of_model: NDArray[np.float64]  # log(measured / predicted)
    of_estimate: NDArray[np.float64]
    samples: NDArray[np.intp]  # the index of each one's sample
    in_full: NDArray[np.bool_]  # for each sample

    @staticmethod
    def of(samples: Sequence[Sample], predictions_us: Sequence[Times]) -> "Errors":
        times_us = np.concatenate([each.times_us for each in samples])
        timed = ~np.isnan(times_us)
        numbers: dict[Signature, int] = {}
        algorithms = [numbers.setdefault(one, len(numbers)) for each in samples for one in each.signatures]
        return Errors(
            np.array(algorithms)[timed],
            numbers,
            np.concatenate([is_near(each) for each in predictions_us])[timed],
            np.log(times_us / np.concatenate(predictions_us))[timed],
            np.log(times_us / np.concatenate([each.estimates_us for each in samples]))[timed],
            np.arange(len(samples)).repeat([len(each.ids) for each in samples])[timed],
            np.array([each.in_full for each in samples]),
        )


def calibrated(description: Description, errors: Errors, used: NDArray[np.bool_]) -> Description:
    """With bands from the samples that are `used`, or with none if those are too few."""
    rows = used[errors.samples]
    default = _band(errors.of_estimate[rows] - description.default_offset)
    algorithms = []
    for learned in description.algorithms:
        own = rows & (errors.algorithms == errors.signatures[learned.signature])
        either = _band(errors.of_model[own])
        near = _band(errors.of_model[own & errors.near]) or either
        # Elsewhere a sweep times few of the hopeless candidates, whose errors are the largest.
        far = _band(errors.of_model[own & ~errors.near & errors.in_full[errors.samples]])
        far = far or _band(errors.of_model[own & ~errors.near]) or either
        algorithms.append(replace(learned, near=near, far=far))
    return replace(description, algorithms=tuple(algorithms), default_band=default)


def _band(errors: NDArray[np.float64]) -> Band | None:
    """Each end leaves out its half of the misses. A band always holds the prediction itself."""
    if len(errors) < _FEWEST:
        return None
    beyond = math.floor((len(errors) + 1) * (1 - COVERAGE) / 2 + 1e-9)
    ordered = np.sort(errors)
    return Band(min(0.0, float(ordered[beyond - 1])), max(0.0, float(ordered[-beyond])))
