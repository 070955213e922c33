"""`algosel train`."""

from pathlib import Path
from typing import Annotated

import typer

from algosel.cli.flags import option
from algosel.cli.output import JsonFlag, console, note


def command(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Sweeps of one device.")],
    out: Annotated[Path, option("MODEL_DIR", "Where to write the model.")],
    exclude: Annotated[
        list[str] | None,
        option(
            "FILE|NAME", "Test on this workload's layers, at any batch size, instead of training. Repeatable."
        ),
    ] = None,
    base: Annotated[
        Path | None, option("MODEL_DIR", "Train on top of this model, which may be another GPU's.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Fit a model to measurements, validate it and write its card.

    \b
    Example:
      algosel train my-sweep --out my-model --exclude scoreboard
    """
    from algosel.model.training.trainer import train
    from algosel.report.evaluation import training_report

    card = train(folders, out, exclude=exclude or (), base=base, progress=note)
    if as_json:
        print(card.to_json(), end="")
    else:
        console().print(training_report(card, out))
