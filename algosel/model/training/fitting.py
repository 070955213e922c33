"""From samples to a model with intervals: an ensemble for each algorithm and direction.

A candidate walks only its own algorithm's trees, so at the same cost to a dispatch the model holds as many
times more trees as there are algorithms, and a configuration's fields mean one thing in each.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import joblib
import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import GroupKFold

from algosel.algorithms import revisions
from algosel.device import Device
from algosel.model.choice import features, staleness
from algosel.model.choice.description import Description, Learned
from algosel.model.choice.features import Signature
from algosel.model.choice.forest import Forest, join
from algosel.model.choice.novelty import Seen
from algosel.model.choice.predictor import Intervals, Model, Times
from algosel.model.choice.stacking import stack
from algosel.model.training import boosting
from algosel.model.training.boosting import Effort, Rows
from algosel.model.training.calibration import Errors, calibrated
from algosel.model.training.evaluation import predict
from algosel.model.training.samples import Sample

FOLDS = 4
_NOWHERE = Path(os.devnull)  # the folder of a model that has not been saved
_ROWS_AT_ONCE = 64  # whose walks fit the processor's cache
_ROWS_WORTH_THREADS = 50_000


@dataclass(frozen=True)
class Fit:
    base: Model | None
    added: Model  # to the base, or to the bare estimates
    folds: int = 0
    out_of_fold_us: list[Times] | None = None  # for each sample, by a fit that did not see its layer
    out_of_fold_intervals: list[Intervals | None] | None = None  # calibrated on the other folds

    def model(self) -> Model:
        return stack(self.base, self.added) if self.base else self.added


_Grown = dict[Signature, tuple[float, Forest | None]]  # the offset and the trees that one fit adds


def fit(samples: Sequence[Sample], device: Device, base: Model | None, effort: Effort, folds: int) -> Fit:
    """Every timed candidate is a target, also those cut short: the rest alone are a flattering selection.

    `effort` goes to the algorithms that the base has no trees for. The others need only a few more.
    """
    fold_of = _folds(samples, folds)
    folds = int(fold_of.max()) + 1
    rows = _rows(samples)
    default_offsets = _default_offsets(rows, fold_of, folds)
    efforts = {}
    for each, own in rows.items():
        most_rows = max(len(rows[other].targets) for other in rows if other.direction == each.direction)
        whole = boosting.ON_TOP if base and base.trees_of(each) else effort
        efforts[each] = whole.for_share(len(own.targets) / most_rows)
    if base:
        corrected = (joblib.delayed(_on_top_of)(base, *each) for each in rows.items())
        rows = dict(zip(rows, joblib.Parallel(n_jobs=-1, prefer="threads")(corrected), strict=True))
    grown = _grow_all(rows, efforts, fold_of)

    def fitted(fold: int, errors: Errors | None = None) -> Fit:
        description = _describe(grown[fold], device, default_offsets[fold])
        if fold == folds:
            description = _with_revisions(description, samples)
        if errors:
            description = calibrated(description, errors, fold_of != fold)
        return Fit(base, _model(description, grown[fold], samples))

    if not folds:
        return fitted(folds)
    models = [fitted(fold).model() for fold in range(folds)]
    predictions_us = [predict(models[fold], [each])[0] for each, fold in zip(samples, fold_of, strict=True)]
    errors = Errors.of(samples, predictions_us)
    models = [fitted(fold, errors).model() for fold in range(folds)]
    intervals_us = [
        models[fold].intervals_us(each.signatures, predicted_us)
        for each, fold, predicted_us in zip(samples, fold_of, predictions_us, strict=True)
    ]
    return Fit(base, fitted(folds, errors).added, folds, predictions_us, intervals_us)


def _folds(samples: Sequence[Sample], folds: int) -> NDArray[np.intp]:
    """The fold of each sample, the same for all of a layer; -1 if there can be no folds."""
    numbers: dict[object, int] = {}
    groups = [numbers.setdefault(each.layer, len(numbers)) for each in samples]
    fold_of = np.full(len(samples), -1)
    if (folds := min(folds, len(numbers))) > 1:
        for fold, (_, unseen) in enumerate(GroupKFold(folds).split(groups, groups=groups)):
            fold_of[unseen] = fold
    return fold_of


def _rows(samples: Sequence[Sample]) -> dict[Signature, Rows]:
    pieces = defaultdict(list)
    for number, sample in enumerate(samples):
        own = defaultdict(list)
        for index in np.flatnonzero(sample.timed).tolist():
            own[sample.signatures[index]].append(index)
        for signature, indexes in own.items():
            pieces[signature].append((number, sample, indexes))
    best_us = np.array([each.times_us[each.best] for each in samples])
    rows = {}
    for signature, members in sorted(pieces.items()):
        problems = np.array([number for number, _, indexes in members for _ in indexes])
        estimates_us = np.concatenate([each.estimates_us[indexes] for _, each, indexes in members])
        times_us = np.concatenate([each.times_us[indexes] for _, each, indexes in members])
        matrix = np.concatenate([each.features[indexes] for _, each, indexes in members])
        targets, gaps = np.log(times_us / estimates_us), np.log(estimates_us / best_us[problems])
        rows[signature] = Rows(matrix, targets, gaps, problems)
    return rows


def _default_offsets(rows: dict[Signature, Rows], fold_of: NDArray[np.intp], folds: int) -> list[float]:
    targets = np.concatenate([each.targets for each in rows.values()])
    row_folds = fold_of[np.concatenate([each.problems for each in rows.values()])]
    return [float(np.median(targets[row_folds != fold])) for fold in range(folds + 1)]


def _on_top_of(base: Model, signature: Signature, rows: Rows) -> Rows:
    """With the base's whole correction in the prediction so far."""
    corrections = np.full(len(rows.targets), base.offset(signature))
    if trees := base.trees_of(signature):
        trees = join([[trees]])  # without the other algorithms' nodes
        for start in range(0, len(corrections), _ROWS_AT_ONCE):
            some = rows.features[start : start + _ROWS_AT_ONCE]
            corrections[start : start + len(some)] += trees.predict(some, np.zeros(len(some), np.intp))
    return replace(rows, targets=rows.targets - corrections, gaps=rows.gaps + corrections)


def _grow_all(
    rows: dict[Signature, Rows], efforts: dict[Signature, Effort], fold_of: NDArray[np.intp]
) -> list[_Grown]:
    """Without each fold in turn, side by side. A last fold holds no sample, so that fit is the final one."""
    fits, cores = int(fold_of.max()) + 2, joblib.cpu_count()
    largest_first = sorted(rows, key=lambda each: -len(rows[each].targets))
    is_large = len(rows[largest_first[0]].targets) > _ROWS_WORTH_THREADS
    threads = max(1, min(3, cores // fits)) if is_large else 1  # LightGBM has one count for a process
    grown: list[_Grown] = [{} for _ in range(fits)]

    def grow(signature: Signature, fold: int) -> None:
        own = rows[signature].where((fold_of != fold)[rows[signature].problems])
        if len(own.targets):
            offset = float(np.median(own.targets))
            centred = replace(own, targets=own.targets - offset, gaps=own.gaps + offset)
            grown[fold][signature] = offset, boosting.boost(centred, efforts[signature], threads)

    joblib.Parallel(n_jobs=cores // threads, require="sharedmem", batch_size=1)(
        joblib.delayed(grow)(each, fold) for each in largest_first for fold in reversed(range(fits))
    )
    return [dict(sorted(each.items())) for each in grown]


def _describe(grown: _Grown, device: Device, default_offset: float) -> Description:
    fine_trees = (trees.roots.shape[1] - trees.coarse_trees for _, trees in grown.values() if trees)
    return Description(
        device_key=device.key,
        device_name=device.name,
        device_kind=device.kind,
        device_processors=device.processors,
        features=features.NAMES,
        algorithms=tuple(
            Learned(each.algorithm, each.config_fields, offset, each.details, direction=each.direction)
            for each, (offset, _) in grown.items()
        ),
        default_offset=default_offset,
        shortlist=boosting.shortlist(max(fine_trees, default=0)),
    )


def _with_revisions(description: Description, samples: Sequence[Sample]) -> Description:
    """With the state of the code that the model was learned from."""
    kind, measured = description.device_kind, {each.name for each in description.algorithms}
    kernels = {name: each for name, each in revisions.fingerprints(kind).items() if name in measured}
    kernels |= {name: staleness.OUTDATED for each in samples for name in each.outdated}
    return replace(description, kernels=dict(sorted(kernels.items())), estimates=staleness.estimates(kind))


def _model(description: Description, grown: _Grown, samples: Sequence[Sample]) -> Model:
    def read_forest(direction: str, counted: bool) -> Forest:
        own = (grown[each.signature][1] for each in description.of_direction(direction))
        return join([[trees] if trees else [] for trees in own])

    return Model(description, _NOWHERE, read_forest, lambda: Seen.of(each.problem for each in samples))
