"""From measurements to a validated model in a folder."""

import gzip
import json
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import GroupKFold

import algosel
from algosel import measurements, workloads
from algosel.device import Device
from algosel.errors import FileError
from algosel.model import store
from algosel.model.boosting import Fit, fit
from algosel.model.card import Card
from algosel.model.evaluation import Evaluation, evaluate
from algosel.model.predictor import Model
from algosel.model.samples import Sample, collect

FOLDS = 4


def train(
    folders: Sequence[Path],
    out: Path,
    *,
    exclude: Sequence[str] = (),
    progress: Callable[[str], None] = lambda message: None,
) -> Card:
    """Trains on the datasets in `folders`, less the layers of the workloads `exclude`, and saves to `out`."""
    store.check_destination(out)
    excluded = {workloads.layer_key(layer.problem) for name in exclude for layer in workloads.load(name)}
    dataset = measurements.read(folders)
    device = dataset.device
    progress(f"Costing the candidates of {len(dataset.table):,} measurements on {device.name}")
    collected = collect(dataset)
    held_out = [each for each in collected.samples if each.layer in excluded]
    samples = [each for each in collected.samples if each.layer not in excluded]
    if not samples:
        reason = "every measured layer is excluded" if held_out else "no candidate offered today has a time"
        raise FileError(f"nothing to train on in {', '.join(map(str, folders))}: {reason}")

    layers = len({each.layer for each in samples})
    folds = min(FOLDS, layers) if layers > 1 else 0
    validation = _validate(samples, device, folds, progress) if folds else None
    progress(f"Fitting the model to {len(samples):,} problems")
    final = fit(samples, device)
    timed = Counter(
        each.candidates[index].algorithm.name for each in samples for index in np.flatnonzero(each.timed)
    )
    card = Card(
        algosel_version=algosel.__version__,
        device_key=device.key,
        device_name=device.name,
        layers=layers,
        problems=len(samples),
        problems_in_full=sum(each.in_full for each in samples),
        rows=dict(sorted(timed.items())),
        cut_rows=sum(int((each.timed & ~each.exact).sum()) for each in samples),
        faulty_rows=collected.faulty_rows,
        retired_rows=collected.retired_rows,
        excluded=tuple(dict.fromkeys(Path(name).name for name in exclude)),
        excluded_problems=len(held_out),
        folds=folds,
        validation=validation,
        held_out=evaluate(held_out, _predict(final, held_out, device)),
    )
    extras = {
        "lightgbm.json.gz": gzip.compress(json.dumps(final.lightgbm_models).encode(), mtime=0),
        "model_card.json": card.to_json().encode(),
        "model_card.md": card.to_markdown().encode(),
    }
    store.save(out, final.description, final.forest, extras)
    return card


def _validate(
    samples: Sequence[Sample], device: Device, folds: int, progress: Callable[[str], None]
) -> Evaluation | None:
    numbers: dict[object, int] = {}
    groups = [numbers.setdefault(each.layer, len(numbers)) for each in samples]
    scored: list[Sample] = []
    predictions_us = []
    for fold, (seen, unseen) in enumerate(GroupKFold(folds).split(groups, groups=groups), start=1):
        progress(f"Validating on fold {fold} of {folds}")
        part = [samples[index] for index in unseen]
        scored += part
        predictions_us += _predict(fit([samples[index] for index in seen], device), part, device)
    return evaluate(scored, predictions_us)


def _predict(fitted: Fit, samples: Sequence[Sample], device: Device) -> list[NDArray[np.float64]]:
    """By the very path of a dispatch, shortlist included, so that the card describes what users get."""
    model = Model(fitted.description, fitted.forest, Path())
    return [model.predict_us(each.problem, device, each.candidates) for each in samples]
