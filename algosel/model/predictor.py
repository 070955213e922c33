"""A trained model: the estimate of each candidate's time, times a learned correction."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from algosel.algorithms.contract import Candidate
from algosel.device import Device
from algosel.model import features
from algosel.model.forest import Forest
from algosel.problem import Problem


@dataclass(frozen=True)
class Learned:
    """An algorithm that the model has seen. Its trees predict log(measured / estimated) - offset."""

    name: str
    config_fields: tuple[str, ...]
    offset: float


@dataclass(frozen=True, kw_only=True)
class Description:
    """What gives a forest its meaning. Ensemble `i` belongs to `algorithms[i]`."""

    device_key: str
    device_name: str
    device_kind: str
    features: tuple[str, ...]
    algorithms: tuple[Learned, ...]
    default_offset: float  # for algorithms that the model has not seen
    coarse_trees: int  # every candidate goes through this many trees,
    shortlist: int  # and this many of the fastest through the rest


class Model:
    def __init__(self, description: Description, forest: Forest, folder: Path) -> None:
        self.description = description
        self.folder = folder
        today = {name: column for column, name in enumerate(features.NAMES)}
        self._forest, self._unusable = forest.reading([today.get(name) for name in description.features])
        self._routes: dict[tuple[str, type], tuple[int, float]] = {}

    def predict_us(
        self, problem: Problem, device: Device, candidates: Sequence[Candidate]
    ) -> NDArray[np.float64]:
        """The time of each candidate; finest for those that may be the fastest."""
        if not candidates:
            return np.empty(0)
        rows = features.matrix(problem, device, candidates)
        route_indexes, offsets = zip(*map(self._route, candidates), strict=True)
        ensembles = np.array(route_indexes, np.intp)
        coarse = self.description.coarse_trees
        log_us = np.log([each.cost.time_us for each in candidates]) + offsets
        log_us += self._forest.predict(rows, ensembles, slice(coarse))
        best = log_us.argsort(kind="stable")[: self.description.shortlist]
        log_us[best] += self._forest.predict(rows[best], ensembles[best], slice(coarse, None))
        times_us: NDArray[np.float64] = np.exp(log_us)
        return times_us

    def _route(self, candidate: Candidate) -> tuple[int, float]:
        key = candidate.algorithm.name, type(candidate.config)
        if key not in self._routes:
            self._routes[key] = self._ensemble_and_offset(*key)
        return self._routes[key]

    def _ensemble_and_offset(self, name: str, config_type: type) -> tuple[int, float]:
        """Trees are used only while their inputs mean what they meant in training."""
        empty = len(self.description.algorithms)
        for index, learned in enumerate(self.description.algorithms):
            if learned.name == name:
                known = features.config_fields(config_type)[: len(learned.config_fields)]
                usable = known == learned.config_fields and index not in self._unusable
                return index if usable else empty, learned.offset
        return empty, self.description.default_offset
