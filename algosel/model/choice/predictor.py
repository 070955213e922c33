"""A trained model: the estimate of each candidate's time, times a learned correction."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from algosel.algorithms.contract import Candidate
from algosel.device import Device
from algosel.model.choice import features
from algosel.model.choice.description import Description
from algosel.model.choice.features import Signature
from algosel.model.choice.forest import Forest
from algosel.model.choice.novelty import Seen
from algosel.problem import Problem

Times = NDArray[np.float64]
Intervals = tuple[Times, Times]

_NEAR = 1.25  # times the least predicted time
_NO_TREES = -1  # every forest's last ensemble is empty


def is_near(predicted_us: Times) -> NDArray[np.bool_]:
    """Training attends to these candidates most, so their intervals are narrower."""
    near: NDArray[np.bool_] = predicted_us <= _NEAR * predicted_us.min(initial=np.inf)
    return near


class Inputs(NamedTuple):
    """What the trees need of one problem's candidates."""

    rows: NDArray[np.float32]
    signatures: Sequence[Signature]
    estimates_us: Times

    @staticmethod
    def of(problem: Problem, device: Device, candidates: Sequence[Candidate]) -> "Inputs":
        rows = features.matrix(problem, device, candidates)
        signatures = features.signatures(problem, candidates)
        return Inputs(rows, signatures, np.array([each.cost.time_us for each in candidates]))


class _Route(NamedTuple):
    ensemble: int
    offset: float
    ratios: tuple[list[float], ...]  # the ends of the intervals over the prediction: far ones, then near


class Model:
    """A forest and the training problems are read when first needed.

    `read_forest` takes a direction, and whether the counts of the leaves are wanted.
    """

    def __init__(
        self,
        description: Description,
        folder: Path,
        read_forest: Callable[[str, bool], Forest],
        read_seen: Callable[[], Seen | None],
    ) -> None:
        self.description, self.folder = description, folder
        self._read_forest, self._read_seen = read_forest, read_seen
        self._forest, self._route = cache(self._find_forest), cache(self._find_route)

    @cached_property
    def seen(self) -> Seen | None:
        return self._read_seen()

    def predict_us(self, problem: Problem, device: Device, candidates: Sequence[Candidate]) -> Times:
        """The time of each candidate; finest for those that may be the fastest."""
        return self.walk(Inputs.of(problem, device, candidates))[0] if candidates else np.empty(0)

    def walk(self, inputs: Inputs) -> tuple[Times, NDArray[np.intp]]:
        """The times, and the shortlist: the candidates that went through the fine trees too."""
        forest = self._forest(inputs.signatures[0].direction, False)[0]
        indexes, offsets, _ = zip(*map(self._route, inputs.signatures), strict=True)
        ensembles = np.array(indexes, np.intp)
        log_us = np.log(inputs.estimates_us) + offsets
        log_us += forest.predict(inputs.rows, ensembles, slice(forest.coarse_trees))
        best = log_us.argsort(kind="stable")[: self.description.shortlist]
        fine = slice(forest.coarse_trees, max(forest.lengths[ensembles[best]].tolist(), default=0))
        log_us[best] += forest.predict(inputs.rows[best], ensembles[best], fine)
        return np.exp(log_us), best

    def intervals_us(self, signatures: Sequence[Signature], predicted_us: Times) -> Intervals | None:
        """The least and the most that each candidate takes nine times in ten. None if never validated."""
        if self.description.default_band is None:
            return None
        pairs = zip(signatures, is_near(predicted_us).tolist(), strict=True)
        low, high = np.array([self._route(each).ratios[near] for each, near in pairs]).T
        return predicted_us * low, predicted_us * high

    def novelty(self, problem: Problem) -> tuple[str, ...]:
        """Why the problem is far from the training data; empty if it is not, or if that is unknown."""
        return self.seen.novelty(problem) if self.seen else ()

    def has_seen(self, problem: Problem) -> bool:
        """Whether it was trained on this layer, at any batch size, precision, layout or direction."""
        return self.seen is not None and self.seen.has_layer(problem)

    def offset(self, signature: Signature) -> float:
        learned = self.description.of_direction(signature.direction)
        offsets = (each.offset for each in learned if each.name == signature.algorithm)
        return next(offsets, self.description.default_offset)

    def trees_of(self, signature: Signature, counted: bool = False) -> Forest | None:
        """A forest of one ensemble, over today's features."""
        ensemble = self._route(signature).ensemble
        return None if ensemble == _NO_TREES else self._forest(signature.direction, counted)[0].only(ensemble)

    def _find_forest(self, direction: str, counted: bool) -> tuple[Forest, set[int]]:
        today = {name: column for column, name in enumerate(features.NAMES)}
        columns = [today.get(name) for name in self.description.features]
        return self._read_forest(direction, counted).reading(columns)

    def _find_route(self, today: Signature) -> _Route:
        """Trees are used only while their inputs mean what they meant in training."""
        default = self.description.default_band or (0.0, 0.0)
        ensemble, bands = _NO_TREES, (default, default)
        for index, each in enumerate(self.description.of_direction(today.direction)):
            if each.fits(today) and index not in self._forest(today.direction, False)[1]:
                ensemble, bands = index, (each.far or default, each.near or default)
        return _Route(ensemble, self.offset(today), tuple(np.exp(bands).tolist()))
