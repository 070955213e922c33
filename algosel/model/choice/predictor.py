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
from algosel.model.choice import features
from algosel.model.choice.description import Description
from algosel.model.choice.exclusions import Exclusions
from algosel.model.choice.features import Signature
from algosel.model.choice.forest import Forest
from algosel.model.choice.novelty import Seen
from algosel.problem import Problem

Times = NDArray[np.float64]
Intervals = tuple[Times, Times]
_Indexes = NDArray[np.intp]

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


class Inputs(NamedTuple):
    """What the trees need of one problem's candidates."""

    rows: NDArray[np.float32]
    signatures: Sequence[Signature]
    estimates_us: Times

    def only(self, indexes: list[int]) -> "Inputs":
        return Inputs(self.rows[indexes], [self.signatures[i] for i in indexes], self.estimates_us[indexes])


def _inputs(problem: Problem, device: Device, candidates: Sequence[Candidate]) -> Inputs:
    estimates_us = np.array([each.cost.time_us for each in candidates])
    return Inputs(features.matrix(problem, device, candidates), features.signatures(candidates), estimates_us)


def _suffice(algorithms: set[str], needed: set[str]) -> bool:
    """Whether exclusions hold, given the algorithms that they leave and that can run."""
    return bool(algorithms) and needed <= algorithms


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
        self.exclusions_fit = boxed == features.OF_PROBLEM  # today's features
        today = {name: column for column, name in enumerate(features.NAMES)}
        self._forest, self._unusable = forest.reading([today.get(name) for name in description.features])
        self._empty = len(description.algorithms)
        self._routes: dict[Signature, Route] = {}
        self._coarse, self._fine = slice(description.coarse_trees), slice(description.coarse_trees, None)
        self._lengths = forest.lengths

    @cached_property
    def seen(self) -> Seen | None:
        """Read when first asked for: it takes longer than the trees, and a choice does not need it."""
        return self._read_seen()

    def choose(self, problem: Problem, device: Device, candidates: Sequence[Candidate]) -> Candidate:
        """The likely fastest, at less cost than a time for each."""
        return candidates[self._choice(_inputs(problem, device, candidates))]

    def contenders(self, problem: Problem, device: Device) -> list[Candidate]:
        """The candidates of the algorithms that may win here."""
        losers, needed = self._excluded(np.array(features.of_problem(problem), np.float32), device)
        accepted = registry.candidates(problem, device, losers)[0]
        if losers and not _suffice({each.algorithm.name for each in accepted}, needed):
            return registry.candidates(problem, device)[0]
        return accepted

    def predict_us(self, problem: Problem, device: Device, candidates: Sequence[Candidate]) -> Times:
        """The time of each candidate; finest for those that may be the fastest."""
        return self._walk(_inputs(problem, device, candidates)) if candidates else np.empty(0)

    def ranked_us(self, inputs: Inputs, device: Device) -> Times:
        """The times in a decision, for all the candidates of one problem."""
        losers, needed = self._excluded(inputs.rows[0, : len(features.OF_PROBLEM)], device)
        names = [each.algorithm for each in inputs.signatures]
        if not _suffice(set(names) - losers, needed):
            losers = set()
        kept = [index for index, name in enumerate(names) if name not in losers]
        return behind(self._walk(inputs), kept[self._choice(inputs.only(kept))])

    def comeback(self, inputs: Inputs) -> float:
        """How far the coarse trees put the shortlist's best behind their own favourite, as a logarithm."""
        log_us, ensembles, best = self._coarse_walk(inputs)
        finest = log_us[best] + self._fine_walk(inputs, ensembles, best)
        return float(log_us[best[finest.argmin()]] - log_us[best[0]])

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
        if candidates:
            passed[self._coarse_walk(_inputs(problem, device, candidates))[2]] = 2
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
            self.exclusions and self.exclusions_fit and is_whole and device.key == self.description.device_key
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

    def _coarse_walk(self, inputs: Inputs) -> tuple[Times, _Indexes, _Indexes]:
        """The logarithms of the times, each candidate's ensemble, and the shortlist in its order."""
        indexes, offsets = zip(*map(self.route, inputs.signatures), strict=True)
        ensembles = np.array(indexes, np.intp)
        log_us = np.log(inputs.estimates_us) + offsets
        log_us += self._forest.predict(inputs.rows, ensembles, self._coarse)
        return log_us, ensembles, log_us.argsort(kind="stable")[: self.description.shortlist]

    def _fine_walk(self, inputs: Inputs, ensembles: _Indexes, some: _Indexes) -> Times:
        ensembles = ensembles[some]
        longest = max(self._lengths[ensembles].tolist(), default=0)
        return self._forest.predict(inputs.rows[some], ensembles, slice(self._fine.start, longest))

    def _walk(self, inputs: Inputs) -> Times:
        log_us, ensembles, best = self._coarse_walk(inputs)
        log_us[best] += self._fine_walk(inputs, ensembles, best)
        return np.exp(log_us)

    def _choice(self, inputs: Inputs) -> int:
        """With a margin, only those of the shortlist that may still come back go through the fine trees."""
        margin = self.description.margin
        if margin is None or not self.description.shortlist:
            return int(self._walk(inputs).argmin())
        log_us, ensembles, best = self._coarse_walk(inputs)
        log_us = log_us[best]
        count = log_us.searchsorted(log_us[0] + margin, "right")
        if count == 1:
            return int(best[0])
        return int(best[(log_us[:count] + self._fine_walk(inputs, ensembles, best[:count])).argmin()])
