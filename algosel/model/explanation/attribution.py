"""Why a model's prediction is not the estimate: the contribution of each feature."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from algosel.algorithms import registry
from algosel.device import Device
from algosel.model.choice import features
from algosel.model.choice.predictor import Inputs, Model
from algosel.model.explanation import shap, vocabulary
from algosel.problem import Problem

BASELINE = "baseline"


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
        self._model, self._ids = model, [each.id for each in candidates]
        self._inputs = Inputs.of(problem, device, candidates)
        self._predicted_us, self._shortlist = model.walk(self._inputs)

    def factors(self, candidate_id: str) -> list[Factor]:
        """The algorithm's usual one, then the largest first. They multiply the estimate to the prediction."""
        index = self._ids.index(candidate_id)
        row, signature = self._inputs.rows[index], self._inputs.signatures[index]
        whole = float(self._predicted_us[index] / self._inputs.estimates_us[index])
        trees = self._model.trees_of(signature, counted=True)
        if trees is None:
            return [Factor(BASELINE, None, whole, "a flat correction, for lack of trees")]
        logarithms = shap.values(trees, slice(None if index in self._shortlist else trees.coarse_trees), row)
        if logarithms is None:
            return [Factor(BASELINE, None, whole, "the model")]
        found = [Factor(BASELINE, None, whole / math.exp(logarithms.sum()), "algorithm")]
        for column in sorted(logarithms.nonzero()[0], key=lambda column: -abs(logarithms[column])):
            feature, value = features.NAMES[column], float(row[column])
            name, text = vocabulary.describe(feature, signature, value)
            found.append(Factor(name, value, math.exp(logarithms[column]), text))
        return found
