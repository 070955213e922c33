"""A trained model: the estimate of each candidate's time, times a learned correction."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from algosel.algorithms import registry
from algosel.algorithms.contract import Candidate
from algosel.device import DEFAULT_WORKSPACE_LIMIT, Device
from algosel.model import features
from algosel.model.description import Description
from algosel.model.exclusions import Exclusions
from algosel.model.features import Signature
from algosel.model.forest import Forest
from algosel.model.novelty import Seen
from algosel.problem import Problem

Times = NDArray[np.float64]
Intervals = tuple[Times, Times]

_NEAR = 1.25  # times the least predicted time


def is_near(predicted_us: Times) -> NDArray[np.bool_]:
    """Training attends to these candidates most, so their intervals are narrower."""
    near: NDArray[np.bool_] = predicted_us <= _NEAR * predicted_us.min(initial=np.inf)
    return near


def behind(times_us: Times, chosen: int) -> Times:
    """With every other candidate at least a hair slower than the chosen one."""
    held_us: Times = np.maximum(times_us, np.nextafter(times_us[chosen], np.inf))
    held_us[chosen] = times_us[chosen]
    return held_us


class Route(NamedTuple):
    ensemble: int
    offset: float


class Model:
    def __init__(
        self, description: Description, forest: Forest, exclusions: Exclusions | None, folder: Path,
        read_seen: Callable[[], Seen | None],
    ) -> None:  # fmt: skip
        self.description, self.forest, self.folder, self._read_seen = description, forest, folder, read_seen
        self.exclusions, self._names = exclusions, [each.name for each in description.algorithms]
        boxed = description.features[: exclusions.low.shape[1]] if exclusions else None
        self._excludes = boxed == features.OF_PROBLEM
        today = {name: column for column, name in enumerate(features.NAMES)}
        self._forest, self._unusable = forest.reading([today.get(name) for name in description.features])
        self._empty = len(description.algorithms)
        self._routes: dict[Signature, Route] = {}
        self._coarse, self._fine = slice(description.coarse_trees), slice(description.coarse_trees, None)
        self._lengths: list[int] = forest.lengths.tolist()

    @cached_property
    def seen(self) -> Seen | None:
        """Read when first asked for: it takes longer than the trees, and a choice does not need it."""
        return self._read_seen()

    def contenders(self, problem: Problem, device: Device) -> list[Candidate] | None:
        """The candidates of the algorithms that may win here. None if that could be any of them."""
        losers, needed = self._excluded(np.array(features.of_problem(problem), np.float32), device)
        accepted = registry.candidates(problem, device, losers)[0] if losers else None
        return accepted if accepted and needed <= {each.algorithm.name for each in accepted} else None

    def predict_us(self, problem: Problem, device: Device, candidates: Sequence[Candidate]) -> Times:
        """The time of each candidate; finest for those that may be the fastest."""
        return self._walk_candidates(problem, device, candidates)[0]

    def ranked_us(
        self, rows: NDArray[np.float32], signatures: Sequence[Signature], estimates_us: Times, device: Device
    ) -> Times:
        """The times in a decision, for all the candidates of one problem whose features are at hand."""
        times_us = self._walk(rows, signatures, estimates_us)[0]
        losers, needed = self._excluded(rows[0, : len(features.OF_PROBLEM)], device)
        kept = [index for index, each in enumerate(signatures) if each.algorithm not in losers]
        if not (losers and kept and needed <= {each.algorithm for each in signatures}):
            return times_us
        kept_us = self._walk(rows[kept], [signatures[index] for index in kept], estimates_us[kept])[0]
        return behind(times_us, kept[kept_us.argmin()])

    def intervals_us(
        self, problem: Problem, device: Device, candidates: Sequence[Candidate], predicted_us: Times
    ) -> Intervals | None:
        """The least and the most that each candidate takes nine times in ten. None if never validated."""
        return self.bounds_us(features.signatures(candidates), predicted_us)

    def bounds_us(self, signatures: Sequence[Signature], predicted_us: Times) -> Intervals | None:
        default = self.description.default_band
        if default is None:
            return None
        bands = [(each.far or default, each.near or default) for each in self.description.algorithms]
        bands.append((default, default))
        pairs = zip(signatures, is_near(predicted_us).tolist(), strict=True)
        low, high = np.exp([bands[self.route(each).ensemble][near] for each, near in pairs]).reshape(-1, 2).T
        return predicted_us * low, predicted_us * high

    def novelty(self, problem: Problem) -> tuple[str, ...]:
        """Why the problem is far from the training data; empty if it is not, or if that is unknown."""
        return self.seen.novelty(problem) if self.seen else ()

    def offset(self, candidate: Candidate) -> float:
        return self.route(*features.signatures([candidate])).offset

    def stages_passed(
        self, problem: Problem, device: Device, candidates: Sequence[Candidate]
    ) -> NDArray[np.intp]:
        """2 where a prediction holds the coarse and the fine trees, 1 where the coarse ones, or else 0."""
        passed = np.ones(len(candidates), np.intp)
        passed[self._walk_candidates(problem, device, candidates)[1]] = 2
        passed[[self.route(each).ensemble == self._empty for each in features.signatures(candidates)]] = 0
        return passed

    def trees_of(self, signature: Signature) -> list[Forest]:
        """The coarse ones and the fine ones, over today's features; none if no trees apply."""
        ensemble = self.route(signature).ensemble
        stages = () if ensemble == self._empty else (self._coarse, self._fine)
        return [self._forest.part(ensemble, stage) for stage in stages]

    def route(self, signature: Signature) -> Route:
        return self._routes.get(signature) or self._routes.setdefault(signature, self._find_route(signature))

    def _excluded(self, values: NDArray[np.float32], device: Device) -> tuple[set[str], set[str]]:
        """As `Exclusions.at`. Who loses depends on the device, and on what it lets the others do."""
        is_whole = not device.portable_only and device.workspace_limit == DEFAULT_WORKSPACE_LIMIT
        if not (
            self.exclusions and self._excludes and is_whole and device.key == self.description.device_key
        ):
            return set(), set()
        losers, needed = self.exclusions.at(values)
        return set(compress(self._names, losers.tolist())), set(compress(self._names, needed.tolist()))

    def _find_route(self, today: Signature) -> Route:
        """Trees are used only while their inputs mean what they meant in training."""
        for index, learned in enumerate(self.description.algorithms):
            if learned.name == today.algorithm:
                usable = (
                    today.config_fields[: len(learned.config_fields)] == learned.config_fields
                    and today.details[: len(learned.details)] == learned.details
                    and index not in self._unusable
                )
                return Route(index if usable else self._empty, learned.offset)
        return Route(self._empty, self.description.default_offset)

    def _walk_candidates(
        self, problem: Problem, device: Device, candidates: Sequence[Candidate]
    ) -> tuple[Times, NDArray[np.intp]]:
        if not candidates:
            return np.empty(0), np.empty(0, np.intp)
        estimates_us = np.array([each.cost.time_us for each in candidates])
        rows = features.matrix(problem, device, candidates)
        return self._walk(rows, features.signatures(candidates), estimates_us)

    def _walk(
        self, rows: NDArray[np.float32], signatures: Sequence[Signature], estimates_us: Times
    ) -> tuple[Times, NDArray[np.intp]]:
        """The times, and the shortlist."""
        indexes, offsets = zip(*map(self.route, signatures), strict=True)
        ensembles = np.array(indexes, np.intp)
        log_us = np.log(estimates_us) + offsets + self._forest.predict(rows, ensembles, self._coarse)
        best = log_us.argsort(kind="stable")[: self.description.shortlist]
        longest = max([self._lengths[indexes[each]] for each in best.tolist()], default=0)
        log_us[best] += self._forest.predict(rows[best], ensembles[best], slice(self._fine.start, longest))
        return np.exp(log_us), best
