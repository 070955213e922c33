"""Fits LightGBM to what is left of log(measured / predicted) for the candidates of one algorithm."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algosel.errors import BackendError
from algosel.model.choice import features
from algosel.model.choice.forest import Forest, from_lightgbm

try:
    import lightgbm
except OSError as error:
    raise BackendError(
        "training needs LightGBM, which could not load; it uses the system's OpenMP library: "
        "`brew install libomp` on macOS, `apt install libgomp1` on Debian and Ubuntu"
    ) from error

Values = NDArray[np.float64]

FAR_WEIGHT = 0.1  # of a candidate with no chance, whose time is still reported
LEVEL_WEIGHT = 0.2  # of an error that all of a problem's candidates share, and that so changes no order

_SHARPNESS = 4  # a candidate's chance falls with this power of its predicted time
_LEAVES_PER_ROOT, _TREES_PER_ROOT = 0.4, 1.5  # for the square root of the number of rows
_FEWEST_LEAVES, _MOST_LEAVES = 24, 255
_FEWEST_ORDERING_TREES = 60
_ROWS_PER_TREE = 5  # as weighted, so that an algorithm which seldom leads gets few

_COMMON = {
    "max_bin": 127,
    "min_data_in_bin": 1,
    "lambda_l2": 20.0,  # small leaves move slowly, which steadies short or noisy sweeps
    "boost_from_average": False,
    "use_missing": False,
    "feature_pre_filter": False,
    "force_col_wise": True,
    "deterministic": True,  # on any number of threads
    "verbosity": -1,
}
# Huber's loss is linear beyond `alpha`, so that one disturbed timing does not bend its neighbours.
_PLAIN = {"objective": "huber", "alpha": 0.4, "feature_fraction": 0.35}
_ORDERING = {"feature_fraction": 0.7, "lambda_l2": 100.0}
_ORDERING_ALPHA = 0.25
_PLAIN_RATE, _ORDERING_RATE = 0.25, 0.3


@dataclass(frozen=True)
class Rows:
    """Timed candidates."""

    features: NDArray[np.float32]
    targets: Values  # log(measured / predicted so far)
    gaps: Values  # log(predicted so far / the best time measured on the problem)
    problems: NDArray[np.intp]

    def where(self, chosen: NDArray[np.bool_]) -> "Rows":
        return Rows(*(getattr(self, field.name)[chosen] for field in fields(self)))


@dataclass(frozen=True)
class Effort:
    """Numbers of trees, and their depth."""

    plain: int  # that weigh all rows alike
    coarse: int  # those and the first of the ordering ones, which every candidate goes through
    most: int  # for the algorithm that has the most rows
    depth: int  # a dispatch pays for every level
    pace: float = 1.0  # multiplies the learning rates

    def for_share(self, share: float) -> "Effort":
        """For an algorithm with that share of the largest one's rows."""
        return replace(self, most=round(self.most * math.sqrt(share)))


FROM_SCRATCH = Effort(30, 70, 1000, 9)
QUICK = Effort(30, 70, 300, 7)
# A dispatch walks the base's trees too, and most of what is left is noise.
ON_TOP = Effort(12, 12, 100, 7, 0.5)


def shortlist(fine_trees: int) -> int:
    """How many candidates go through the fine trees: fewer where those take a dispatch long."""
    return 5 if fine_trees <= 600 else 4


def boost(rows: Rows, effort: Effort, threads: int) -> Forest | None:
    """Plain trees over all rows alike, then trees that put in order the candidates that might win."""
    root = math.sqrt(len(rows.targets))
    varying = np.flatnonzero(np.ptp(rows.features, axis=0) > 0)
    common = {
        **_COMMON,
        "num_threads": threads,
        "max_depth": effort.depth,
        "num_leaves": int(np.clip(_LEAVES_PER_ROOT * root, _FEWEST_LEAVES, _MOST_LEAVES)),
        "min_data_in_leaf": 3,
    }
    if not varying.size:
        return None
    names, matrix = [features.NAMES[column] for column in varying], rows.features[:, varying]
    dataset = lightgbm.Dataset(matrix, rows.targets, feature_name=names, params=common)
    settings = {**common, **_PLAIN, "learning_rate": _PLAIN_RATE * effort.pace}
    plain = lightgbm.train(settings, dataset, effort.plain, keep_training_booster=True)
    texts = [plain.model_to_string()]
    if plain.num_trees() < effort.plain:  # nothing is left to split
        return from_lightgbm(texts, features.NAMES, effort.coarse).rounded()
    # Weights follow the predicted time. Following the measured one would favour the lucky rows, and so
    # make every prediction optimistic.
    so_far = np.asarray(plain.predict(matrix, num_threads=threads))
    chances = np.exp(-_SHARPNESS * np.maximum(rows.gaps + so_far, 0))
    weights = FAR_WEIGHT + chances
    objective = _ordering_loss(rows.targets - so_far, weights / weights.mean(), rows.problems)
    trees = min(weights.sum() / _ROWS_PER_TREE, _TREES_PER_ROOT * root, effort.most - effort.plain)
    trees = max(_FEWEST_ORDERING_TREES, int(trees))
    settings = {**common, **_ORDERING, "objective": objective, "learning_rate": _ORDERING_RATE * effort.pace}
    ordering = lightgbm.train(settings, dataset, trees, keep_training_booster=True)
    return from_lightgbm([*texts, ordering.model_to_string()], features.NAMES, effort.coarse).rounded()


def _ordering_loss(
    targets: Values, weights: Values, problems: NDArray[np.intp]
) -> Callable[[Any, Any], tuple[Values, Values]]:
    """Huber's loss on each error less the mean of its problem's errors, and a little on that mean."""
    problems = np.unique(problems, return_inverse=True)[1]
    totals = np.bincount(problems, weights)

    def means(values: Values) -> Values:
        return np.bincount(problems, weights * values) / totals

    def gradients(predictions: Any, _: Any) -> tuple[Values, Values]:
        errors = predictions - targets
        level = means(errors)
        apart = np.clip(errors - level[problems], -_ORDERING_ALPHA, _ORDERING_ALPHA)
        shared = LEVEL_WEIGHT * np.clip(level, -_ORDERING_ALPHA, _ORDERING_ALPHA) - means(apart)
        return weights * (apart + shared[problems]), weights

    return gradients
