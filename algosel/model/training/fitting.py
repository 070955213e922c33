"""From samples to a model with intervals: one ensemble for each algorithm, and all folds side by side.

A candidate walks only its own algorithm's trees, so at the same cost to a dispatch the model holds as many
times more trees as there are algorithms, and a configuration's fields mean one thing in each.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import joblib
import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import GroupKFold

from algosel.algorithms import revisions
from algosel.device import Device
from algosel.errors import FileError
from algosel.model.choice import features, staleness, store
from algosel.model.choice.description import Description, Learned
from algosel.model.choice.exclusions import Exclusions
from algosel.model.choice.features import Signature
from algosel.model.choice.forest import Forest, export, join
from algosel.model.choice.novelty import Seen
from algosel.model.choice.predictor import Intervals, Model, Times
from algosel.model.choice.store import Part
from algosel.model.training import boosting, losers
from algosel.model.training.boosting import Effort, Rows
from algosel.model.training.calibration import Errors, calibrated, margin
from algosel.model.training.evaluation import predict
from algosel.model.training.samples import Sample

FOLDS = 4
_NOWHERE = Path(os.devnull)  # the folder of a model that has not been saved
_ROWS_AT_ONCE = 64  # whose walks fit the processor's cache
_ROWS_WORTH_THREADS = 50_000


@dataclass(frozen=True)
class Fit:
    description: Description
    forest: Forest
    exclusions: Exclusions | None
    seen: Seen | None
    lightgbm_models: dict[str, list[Part]] | None  # by algorithm; None if a base's are lost
    folds: int = 0
    out_of_fold_us: list[Times] | None = None  # for each sample, by a fit that did not see its layer
    out_of_fold_intervals: list[Intervals | None] | None = None  # calibrated on the other folds

    def model(self) -> Model:
        return Model(self.description, self.forest, self.exclusions, _NOWHERE, lambda: self.seen)


@dataclass(frozen=True)
class _Grown:
    """What one fit adds to one algorithm."""

    offset: float
    trees: list[tuple[int, Forest]]  # with their stages
    parts: list[Part]


def fit(samples: Sequence[Sample], device: Device, base: Model | None, effort: Effort, folds: int) -> Fit:
    """Every timed candidate is a target, also those cut short: the rest alone are a flattering selection."""
    fold_of = _folds(samples, folds)
    folds = int(fold_of.max()) + 1
    rows = _rows(samples)
    shift = _default_offsets(rows, fold_of, folds)
    if base:
        corrected = (joblib.delayed(_on_top_of)(base, *each) for each in rows.items())
        rows = dict(zip(rows, joblib.Parallel(n_jobs=-1, prefer="threads")(corrected), strict=True))

    # The last fold holds no sample, so that the fit which leaves it out is the final one.
    largest_first = sorted(rows, key=lambda each: -len(rows[each].targets))
    jobs = [(each, fold) for each in largest_first for fold in range(folds, -1, -1)]
    cores = joblib.cpu_count()
    most_rows = len(rows[largest_first[0]].targets)
    efforts = {each: effort.for_share(len(own.targets) / most_rows) for each, own in rows.items()}
    is_large = most_rows > _ROWS_WORTH_THREADS
    threads = max(1, min(3, cores // (folds + 1))) if is_large else 1  # LightGBM has one count for a process
    results = joblib.Parallel(n_jobs=cores // threads, prefer="threads", batch_size=1)(
        joblib.delayed(_grow)(rows[each], fold_of != fold, efforts[each], threads) for each, fold in jobs
    )
    grown: list[dict[Signature, _Grown]] = [{} for _ in range(folds + 1)]
    for (signature, fold), result in zip(jobs, results, strict=True):
        if result:
            grown[fold][signature] = result

    outcomes, heritage = losers.Results.of(samples), _heritage(base, device)

    def assembled(fold: int) -> Fit:
        fitted = _assemble(grown[fold], device, base, shift[fold])
        names = [each.name for each in fitted.description.algorithms]
        used = fold_of != fold
        description = replace(fitted.description, margin=margin(fitted.model(), samples, used))
        exclusions = losers.learn(outcomes, used, names, heritage)
        return replace(fitted, description=description, exclusions=exclusions)

    final = _recorded(assembled(folds), samples, grown[folds], base)
    if not folds:
        return final
    models = [assembled(fold).model() for fold in range(folds)]
    predictions_us = [predict(models[fold], [each])[0] for each, fold in zip(samples, fold_of, strict=True)]
    errors = Errors.of(samples, predictions_us)
    for fold, model in enumerate(models):
        model.description = calibrated(model.description, errors, fold_of != fold)
    return replace(
        final,
        description=calibrated(final.description, errors, fold_of >= 0),
        folds=folds,
        out_of_fold_us=predictions_us,
        out_of_fold_intervals=[
            models[fold].bounds_us(each.signatures, predicted_us)
            for each, fold, predicted_us in zip(samples, fold_of, predictions_us, strict=True)
        ],
    )


def _heritage(base: Model | None, device: Device) -> losers.Heritage | None:
    if not (base and base.exclusions and base.exclusions_fit):
        return None
    names = [each.name for each in base.description.algorithms]
    return losers.Heritage(base.exclusions, names, base.description.device_key == device.key)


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
    corrections = np.full(len(rows.targets), base.route(signature).offset)
    for trees in base.trees_of(signature):
        for start in range(0, len(corrections), _ROWS_AT_ONCE):
            some = rows.features[start : start + _ROWS_AT_ONCE]
            corrections[start : start + len(some)] += trees.predict(some, np.zeros(len(some), np.intp))
    return replace(rows, targets=rows.targets - corrections, gaps=rows.gaps + corrections)


def _grow(rows: Rows, used: NDArray[np.bool_], effort: Effort, threads: int) -> _Grown | None:
    rows = rows.where(used[rows.problems])
    if not len(rows.targets):
        return None
    offset = float(np.median(rows.targets))
    centred = replace(rows, targets=rows.targets - offset, gaps=rows.gaps + offset)
    parts = boosting.boost(centred, effort, threads)
    trees = [(part.stage, export([part.text], features.NAMES)) for part in parts]
    return _Grown(offset, trees, parts if used.all() else [])


def _inherited(base: Model | None, grown: dict[Signature, _Grown]) -> list[Signature]:
    """The base's algorithms that the samples say nothing about."""
    measured = {each.algorithm for each in grown}
    learned = base.description.algorithms if base else ()
    return [
        Signature(each.name, each.config_fields, each.details)
        for each in learned
        if each.name not in measured
    ]


def _assemble(grown: dict[Signature, _Grown], device: Device, base: Model | None, offset: float) -> Fit:
    algorithms, grid = [], []
    for signature in sorted([*grown, *_inherited(base, grown)]):
        own = grown.get(signature, _Grown(0.0, [], []))
        trees = [*enumerate(base.trees_of(signature) if base else ()), *own.trees]
        grid.append([[each for at, each in trees if at == stage] for stage in (0, 1)])
        total = own.offset + (base.route(signature).offset if base else 0)
        algorithms.append(Learned(signature.algorithm, signature.config_fields, total, signature.details))
    forest, starts = join(grid)
    description = Description(
        device_key=device.key,
        device_name=device.name,
        device_kind=device.kind,
        device_processors=device.processors,
        features=features.NAMES,
        algorithms=tuple(algorithms),
        default_offset=offset,
        coarse_trees=starts[1],
        shortlist=base.description.shortlist
        if base
        else boosting.shortlist(forest.roots.shape[1] - starts[1]),
    )
    return Fit(description, forest, None, None, None)


def _recorded(
    fitted: Fit, samples: Sequence[Sample], grown: dict[Signature, _Grown], base: Model | None
) -> Fit:
    """With what the model was learned from: the problems, the code, and LightGBM's own models."""
    kind, measured = fitted.description.device_kind, {each.algorithm for each in grown}
    kernels = dict(base.description.kernels) if base else {}
    kernels |= {name: digest for name, digest in revisions.fingerprints(kind).items() if name in measured}
    kernels |= {name: staleness.OUTDATED for each in samples for name in each.outdated}
    estimates = dict(staleness.estimates(kind))
    estimates |= {
        name: total
        for name, total in (base.description.estimates if base else {}).items()
        if name not in measured
    }
    description = replace(fitted.description, kernels=dict(sorted(kernels.items())), estimates=estimates)
    seen = Seen.of((each.problem for each in samples), base.seen if base else None)
    texts = None
    with suppress(FileError):  # a base needs only its forest
        earlier = store.lightgbm_texts(base.folder) if base else {}
        texts = {
            each.algorithm: (earlier.get(each.algorithm, []) if base and base.trees_of(each) else [])
            + (grown[each].parts if each in grown else [])
            for each in sorted([*grown, *_inherited(base, grown)])
        }
    return replace(fitted, description=description, seen=seen, lightgbm_models=texts)
