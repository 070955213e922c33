"""Why a model's prediction is not the estimate: LightGBM's contribution of each feature."""

import math
import sys
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from algosel.algorithms import registry
from algosel.device import Device
from algosel.errors import FileError, warn
from algosel.model.choice import features, store
from algosel.model.choice.predictor import Model
from algosel.model.explanation import vocabulary
from algosel.problem import Problem

BASELINE = "baseline"
_OPTIONAL_FOR_LIGHTGBM = ("sklearn", "pandas", "pyarrow", "dask", "matplotlib")
_BEHIND_WINNER = "measured_winner", "held behind the measured winner"
_BEHIND_CHOICE = "held behind the choice"
_TOLERANCE = 1e-3  # of the logarithm; the forest holds the same trees in float32


@dataclass(frozen=True)
class Factor:
    feature: str
    value: float | None
    factor: float  # on the time
    text: str


class Attribution:
    """For candidates that are ranked together: how many trees each goes through depends on the others."""

    def __init__(self, model: Model, problem: Problem, device: Device, ids: Collection[str]) -> None:
        # In the registry's order, as in a choice, since that settles ties between stages.
        candidates = [each for each in registry.candidates(problem, device)[0] if each.id in ids]
        self._model, self._problem, self._device, self._candidates = model, problem, device, candidates
        self._rows = features.matrix(problem, device, candidates)
        self._passed = model.stages_passed(problem, device, candidates)
        self._predicted_us = model.predict_us(problem, device, candidates)

    def factors(self, candidate_id: str, time_us: float, *, has_winner: bool) -> list[Factor]:
        """The algorithm's usual one, then the largest first. Together they take the estimate to `time_us`."""
        index = [each.id for each in self._candidates].index(candidate_id)
        found, raised = self._of_model(index), time_us / float(self._predicted_us[index])
        if not math.isclose(raised, 1):
            feature, text = _BEHIND_WINNER if has_winner else (self._why_held(candidate_id), _BEHIND_CHOICE)
            found.insert(1, Factor(feature, None, raised, text))
        return found

    def _why_held(self, candidate_id: str) -> str:
        contenders = self._model.contenders(self._problem, self._device)
        return "shortlist" if any(each.id == candidate_id for each in contenders) else "exclusion"

    def _of_model(self, index: int) -> list[Factor]:
        candidate, trees = self._candidates[index], _trees(self._model)
        (signature,) = features.signatures([candidate])
        values = dict(zip(features.NAMES, self._rows[index].tolist(), strict=True))
        whole = math.log(self._predicted_us[index] / candidate.cost.time_us)
        if not self._passed[index]:
            return [Factor(BASELINE, None, math.exp(whole), "a flat correction, for lack of trees")]

        logarithms = trees.contributions(signature.algorithm, int(self._passed[index]), values)
        usual = logarithms.pop(BASELINE, math.nan) + self._model.offset(candidate)
        if not abs(usual + sum(logarithms.values()) - whole) < _TOLERANCE:
            trees.give_up(f"{self._model.folder / store.LIGHTGBM} belongs to another model")
            return [Factor(BASELINE, None, math.exp(whole), "the model")]
        found = [Factor(BASELINE, None, math.exp(whole - sum(logarithms.values())), "algorithm")]
        for name, logarithm in sorted(logarithms.items(), key=lambda pair: -abs(pair[1])):
            text = vocabulary.describe(name, signature, values[name])
            found.append(
                Factor(vocabulary.lookup(name, signature)[0], values[name], math.exp(logarithm), text)
            )
        return found


class _Trees:
    """A model's trees in LightGBM's own form. If they cannot be had, it says so once and yields nothing."""

    def __init__(self, model: Model) -> None:
        self._model, self._lost = model, False
        self._parts: dict[str, list[store.Part]] | None = None
        self._boosters: dict[str, Any] = {}  # by their text

    def contributions(self, algorithm: str, stages: int, values: dict[str, float]) -> dict[str, float]:
        """To the logarithm of the time, by feature, from so many stages. `BASELINE` is the trees' mean."""
        if self._lost:
            return {}
        try:
            if self._parts is None:
                self._parts = store.lightgbm_texts(self._model.folder)
            lightgbm = _lightgbm()
        except (FileError, ImportError, OSError) as error:
            self.give_up(str(error))
            return {}
        sums: dict[str, float] = defaultdict(float, {BASELINE: 0.0})
        try:
            for text in (part.text for part in self._parts[algorithm] if part.stage < stages):
                if text not in self._boosters:
                    self._boosters[text] = lightgbm.Booster(model_str=text)
                names = self._boosters[text].feature_name()
                row = np.array([[values.get(name, 0.0) for name in names]], np.float32)
                (shares,) = self._boosters[text].predict(row, pred_contrib=True, num_threads=1).tolist()
                for name, share in zip([*names, BASELINE], shares, strict=True):
                    if share:
                        sums[name] += share
        except (KeyError, lightgbm.basic.LightGBMError):
            self.give_up(f"{self._model.folder / store.LIGHTGBM} holds no usable trees for {algorithm}")
            return {}
        return sums

    def give_up(self, reason: str) -> None:
        if not self._lost:
            warn(f"the model's corrections are not split by feature: {reason}")
        self._lost = True


@lru_cache(maxsize=2)
def _trees(model: Model) -> _Trees:
    return _Trees(model)


@cache
def _lightgbm() -> Any:
    """A private import without LightGBM's optional packages, which take five sixths of the usual one."""
    if "lightgbm" in sys.modules:
        return import_module("lightgbm")
    hidden = [name for name in _OPTIONAL_FOR_LIGHTGBM if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        return import_module("lightgbm")
    finally:  # whoever imports it next gets the whole package
        for name in [*hidden, *(name for name in sys.modules if name.partition(".")[0] == "lightgbm")]:
            del sys.modules[name]
