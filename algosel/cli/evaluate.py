"""`algosel evaluate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from algosel import backends
from algosel.cli.flags import option
from algosel.cli.output import JsonFlag, console, note, print_json
from algosel.device import H100
from algosel.errors import ArgumentError
from algosel.model.choice import store
from algosel.selection import resolve_device


def command(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[DIR...]", help="Sweeps of one device. Default: a test set that ships."),
    ] = None,
    model: Annotated[Path | None, option("DIR", "Score this model. Default: the one in use.")] = None,
    device: Annotated[
        str | None,
        option("cpu|cuda|h100|h200", "Whose model to score, and without DIR whose measurements to use."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a model's choices against timing every candidate. Needs no GPU.

    \b
    Examples:
      algosel evaluate
      algosel evaluate my-sweep --model my-model
    """
    from algosel.model.training.assessment import assess
    from algosel.report.evaluation import evaluation_report

    named = None if device is None else resolve_device(device)
    assessment = assess(folders or [_shipped(named.key if named else None, model)], model, named, note)
    if as_json:
        print_json(asdict(assessment))
    else:
        console().print(evaluation_report(assessment))


def _shipped(key: str | None, model: Path | None) -> Path:
    """Of the device that is named, or else the model's, or this machine's GPU, or the H100."""
    from algosel.model.training.assessment import shipped_measurements

    if key is None and model is not None:
        key = store.load(model).description.device_key
    if key is None:
        local = resolve_device(None)
        key = H100.key if backends.of(local).is_host or not shipped_measurements(local.key) else local.key
    if folder := shipped_measurements(key):
        return folder
    raise ArgumentError(
        f"no measurements of {key} ship; make some with `algosel sweep --out DIR`, and name DIR"
    )
