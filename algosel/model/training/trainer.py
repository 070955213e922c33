"""From measurements to a validated model in a folder."""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import algosel
from algosel import measurements, workloads
from algosel.device import Device
from algosel.errors import FileError, warn
from algosel.model.choice import lookup, store
from algosel.model.choice.predictor import Model
from algosel.model.training import boosting, host
from algosel.model.training.card import Card
from algosel.model.training.evaluation import evaluate, score
from algosel.model.training.fitting import FOLDS, Fit, fit
from algosel.model.training.samples import Sample, collect


def adapt(samples: Sequence[Sample], device: Device, base: Model | None, folds: int = FOLDS) -> Fit:
    """Trains in seconds on top of `base`, or of the bare estimates. With no folds it has no intervals."""
    return fit(samples, device, base, boosting.QUICK, folds)


def save(folder: Path, fitted: Fit, card: Card | None = None) -> None:
    extras = {
        "model_card.json": card.to_json().encode() if card else None,
        "model_card.md": card.to_markdown().encode() if card else None,
    }
    if fitted.base and store.may_name(fitted.base.folder, folder):
        store.save(folder, fitted.added, extras, fitted.base.folder.resolve().name)
    else:
        store.save(folder, fitted.model(), extras)


def train(
    folders: Sequence[Path],
    out: Path,
    *,
    exclude: Sequence[str] = (),
    base: Path | None = None,
    progress: Callable[[str], None] = lambda message: None,
) -> Card:
    """Trains on the datasets in `folders`, less the layers of the workloads `exclude`, and saves to `out`."""
    store.check_destination(out)
    excluded: dict[str, frozenset[workloads.LayerKey]] = {}
    for source in exclude:
        name = Path(source).name
        excluded[name] = excluded.get(name, frozenset()) | workloads.layer_keys(workloads.load(source))
    left_out = frozenset().union(*excluded.values())
    dataset = measurements.read(folders)
    device = dataset.device
    earlier = lookup.find(device, base) if base else None
    progress(f"Costing the candidates of {len(dataset.table):,} measurements on {device.name}")
    collected = collect(dataset)
    del dataset
    held_out = [each for each in collected.samples if each.layer in left_out]
    samples = [each for each in collected.samples if each.layer not in left_out]
    if not samples:
        reason = "every measured layer is excluded" if held_out else "no candidate offered today has a time"
        raise FileError(f"nothing to train on in {', '.join(map(str, folders))}: {reason}")
    outdated = sorted({name for each in samples for name in each.outdated})
    if outdated:
        warn(f"some measurements predate today's {', '.join(outdated)}; sweep again to renew them")

    progress(f"Fitting the model to {len(samples):,} problems, and validating it")
    final = fit(samples, device, earlier, boosting.FROM_SCRATCH, FOLDS)
    model = final.model()
    with tempfile.TemporaryDirectory() as scratch:
        store.save(Path(scratch), model, {})
        host_times = host.measure(Path(scratch), [each.problem for each in samples], device)
    timed = Counter(
        each.signatures[index].algorithm for each in samples for index in np.flatnonzero(each.timed)
    )
    card = Card(
        algosel_version=algosel.__version__,
        device_key=device.key,
        device_name=device.name,
        layers=len({each.layer for each in samples}),
        problems=len(samples),
        problems_in_full=sum(each.in_full for each in samples),
        rows=dict(sorted(timed.items())),
        cut_rows=sum(int((each.timed & ~each.exact).sum()) for each in samples),
        faulty_rows=collected.faulty_rows,
        retired_rows=collected.retired_rows,
        excluded=tuple(excluded),
        excluded_problems=len(held_out),
        folds=final.folds,
        validation=evaluate(samples, final.out_of_fold_us, final.out_of_fold_intervals)
        if final.out_of_fold_us
        else None,
        held_out=score(model, held_out),
        held_out_by_workload={
            name: score(model, [each for each in held_out if each.layer in layers])
            for name, layers in excluded.items()
        },
        outdated=tuple(outdated),
        base=earlier.description.device_name if earlier else None,
        problems_known_to_base=sum(earlier.has_seen(each.problem) for each in samples) if earlier else 0,
        held_out_known_to_base=sum(earlier.has_seen(each.problem) for each in held_out) if earlier else 0,
        host=host_times,
    )
    save(out, final, card)
    return card
