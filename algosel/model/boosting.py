"""Fits LightGBM to log(measured / estimated), one ensemble for each algorithm.

A candidate walks only its own algorithm's trees, so at the same cost to a dispatch the model holds as many
times more trees as there are algorithms, and a configuration's fields mean one thing in each.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import lightgbm
import numpy as np
from joblib import Parallel, delayed
from numpy.typing import NDArray

from algosel.device import Device
from algosel.model import features
from algosel.model.forest import Forest, export
from algosel.model.predictor import Description, Learned
from algosel.model.samples import Sample

COARSE_TREES = 24
FINE_TREES = 200
MANY_ROWS = 8000  # an algorithm with as many gets twice the fine trees, each with twice the leaves
SHORTLIST = 12
FAR_WEIGHT = 0.05  # of a candidate with no chance, whose time is still reported

_COMMON = {
    "objective": "huber",  # linear beyond `alpha`, so that one disturbed timing does not bend its neighbours
    "max_depth": 6,  # a dispatch pays for every level
    "num_leaves": 32,
    "max_bin": 127,
    "min_data_in_bin": 1,
    "lambda_l2": 20.0,  # small leaves move slowly, which steadies short or noisy sweeps
    "boost_from_average": False,
    "use_missing": False,
    "force_col_wise": True,
    "deterministic": True,
    "num_threads": 1,  # algorithms are fitted side by side instead, so the core count changes nothing
    "verbosity": -1,
}
_COARSE = {"alpha": 0.4, "learning_rate": 0.25}
_FINE = {"alpha": 0.1, "learning_rate": 0.15, "feature_fraction": 0.5}


@dataclass(frozen=True)
class Fit:
    description: Description
    forest: Forest
    lightgbm_models: dict[str, str]  # LightGBM's text, by algorithm


@dataclass(frozen=True)
class _Rows:
    """The timed candidates of one algorithm."""

    features: NDArray[np.float32]
    targets: NDArray[np.float64]
    estimated_gaps: NDArray[np.float64]  # log(estimate / the best time measured on the problem)


def fit(samples: Sequence[Sample], device: Device) -> Fit:
    """Every timed candidate is a target, also those cut short: the rest alone are a flattering selection."""
    timed = np.concatenate([each.timed for each in samples])
    candidates = [candidate for each in samples for candidate in each.candidates]
    names = np.array([each.algorithm.name for each in candidates])
    matrix = np.concatenate([each.features for each in samples])
    targets = np.concatenate([np.log(each.times_us / each.estimates_us) for each in samples])
    gaps = np.concatenate([np.log(each.estimates_us / each.times_us[each.best]) for each in samples])

    learned, rows = [], []
    for name in np.unique(names[timed]).tolist():
        own = np.flatnonzero(timed & (names == name))
        offset = float(np.median(targets[own]))
        config_type: Any = type(candidates[own[0]].config)
        learned.append(Learned(name, features.config_fields(config_type), offset))
        rows.append(_Rows(matrix[own], targets[own] - offset, gaps[own] + offset))

    largest_first = sorted(range(len(rows)), key=lambda index: -len(rows[index].targets))
    texts = Parallel(n_jobs=-1, prefer="threads")(delayed(_boost)(rows[index]) for index in largest_first)
    models = {learned[index].name: text for index, text in sorted(zip(largest_first, texts, strict=True))}
    description = Description(
        device_key=device.key,
        device_name=device.name,
        device_kind=device.kind,
        features=features.NAMES,
        algorithms=tuple(learned),
        default_offset=float(np.median(targets[timed])),
        coarse_trees=COARSE_TREES,
        shortlist=SHORTLIST,
    )
    return Fit(description, export(list(models.values())), models)


def _boost(rows: _Rows) -> str:
    """Coarse trees over all rows alike, then fine trees that attend to the candidates that might win."""
    count = len(rows.targets)
    common = {**_COMMON, "min_data_in_leaf": int(np.clip(count // 100, 3, 10))}

    def dataset(weights: NDArray[np.float64] | None) -> lightgbm.Dataset:
        names = list(features.NAMES)
        return lightgbm.Dataset(rows.features, rows.targets, weight=weights, feature_name=names)

    coarse = lightgbm.train({**common, **_COARSE}, dataset(None), COARSE_TREES)
    if coarse.num_trees() < COARSE_TREES:  # nothing is left to split
        return _compact(coarse.model_to_string())
    # Weights follow the predicted time. Following the measured one would favour the lucky rows, and so
    # make every prediction optimistic.
    gaps = rows.estimated_gaps + np.asarray(coarse.predict(rows.features, num_threads=1))
    weights = FAR_WEIGHT + np.exp(-3 * np.maximum(gaps, 0))
    fine_trees = int(np.clip(count // 8, 20, FINE_TREES))
    if count >= MANY_ROWS:
        fine_trees, common = 2 * FINE_TREES, {**common, "max_depth": 8, "num_leaves": 64}
    fine = lightgbm.train(
        {**common, **_FINE}, dataset(weights / weights.mean()), fine_trees, init_model=coarse
    )
    return _compact(fine.model_to_string())


def _compact(text: str) -> str:
    """Drops what LightGBM needs neither to predict nor to attribute, and digits below any timer's noise."""
    unused = "tree_sizes|split_gain|leaf_weight|internal_value|internal_weight"
    text = re.sub(rf"^({unused})=.*\n", "", text, flags=re.MULTILINE)
    return re.sub(
        r"^leaf_value=(.*)$",
        lambda line: "leaf_value=" + " ".join(f"{float(value):.5f}" for value in line[1].split()),
        text,
        flags=re.MULTILINE,
    )
