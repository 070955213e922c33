"""Scores a stored model on stored measurements, which may be of another device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from algosel import measurements
from algosel.device import Device
from algosel.errors import ArgumentError, FileError
from algosel.model.choice import lookup, staleness
from algosel.model.choice.predictor import Model
from algosel.model.training import host
from algosel.model.training.evaluation import Evaluation, score
from algosel.model.training.host import HostTimes
from algosel.model.training.samples import collect
from algosel.resources import data_folder


@dataclass(frozen=True, kw_only=True)
class Assessment:
    model: str  # its folder
    model_device: str
    model_device_name: str
    datasets: tuple[str, ...]
    device: str  # of the measurements
    device_name: str
    problems: int
    trained_on: int | None  # problems whose layers the model has seen; None if it does not record them
    novel: int  # problems that it flags as far from its training data
    retired_rows: int
    outdated_measurements: tuple[str, ...]  # algorithms whose code has changed since
    outdated_model: tuple[str, ...]
    scored: Literal["unseen", "trained", "unknown"]  # the layers in `evaluation`
    evaluation: Evaluation
    host: HostTimes


def shipped_measurements(key: str) -> Path | None:
    """Those held out of the shipped model's training if there are any, or else those it was trained on."""
    folders = (data_folder("datasets") / name for name in (f"{key}-scoreboard", key))
    return next((each for each in folders if (each / measurements.MANIFEST).exists()), None)


def assess(
    folders: Sequence[Path],
    model_folder: Path | None = None,
    model_device: Device | None = None,
    progress: Callable[[str], None] = lambda message: None,
) -> Assessment:
    """Of the model in `model_folder`, or else the one in use for `model_device` or the measured one."""
    dataset = measurements.read(folders)
    model = _model(dataset.device, model_folder, model_device)
    device = lookup.locate(dataset.device, model.folder).device  # as a dispatch with this model sees it
    progress(f"Costing the candidates of {len(dataset.table):,} measurements on {device.name}")
    collected = collect(replace(dataset, device=device))
    samples = collected.samples
    unseen = [each for each in samples if not model.has_seen(each.problem)] if model.seen else []
    on_unseen = score(model, unseen)
    evaluation = on_unseen or score(model, samples)
    if evaluation is None:
        raise FileError(
            f"nothing to score in {', '.join(map(str, folders))}: no problem has times for two of the "
            "candidates offered today"
        )
    return Assessment(
        model=str(model.folder),
        model_device=model.description.device_key,
        model_device_name=model.description.device_name,
        datasets=tuple(map(str, folders)),
        device=device.key,
        device_name=device.name,
        problems=len(samples),
        trained_on=len(samples) - len(unseen) if model.seen else None,
        novel=sum(bool(model.novelty(each.problem)) for each in unseen),
        retired_rows=collected.retired_rows,
        outdated_measurements=tuple(sorted({name for each in samples for name in each.outdated})),
        outdated_model=staleness.changed(model.description, device),
        scored="unseen" if on_unseen else "trained" if model.seen else "unknown",
        evaluation=evaluation,
        host=host.measure(model.folder, [each.problem for each in samples], device),
    )


def _model(measured: Device, folder: Path | None, device: Device | None) -> Model:
    device = device or measured
    if device.kind != measured.kind:
        raise ArgumentError(f"a model for {device.name} cannot be scored on measurements of {measured.name}")
    model = lookup.find(device, folder)
    if model is None:
        raise ArgumentError(f"there is no model for {device.name}; name one with --model")
    return model
