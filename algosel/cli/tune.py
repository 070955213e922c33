"""`algosel tune`."""

import time
from dataclasses import asdict
from typing import Annotated

import typer

from algosel import selection
from algosel.cli import flags
from algosel.cli.flags import option
from algosel.cli.output import INTERRUPTED, JsonFlag, console, note, print_json
from algosel.errors import ArgumentError
from algosel.tuning import home
from algosel.tuning.outcome import Outcome

_BUDGET_S = 120.0


def command(
    budget: Annotated[
        float | None, option("SECONDS", "For the whole command, training included. Default: 120.")
    ] = None,
    workload: Annotated[
        str | None, option("FILE|NAME", "Time these exact problems first, and store their winners.")
    ] = None,
    direction: flags.Directions = None,
    device: flags.LocalDevice = None,
    reset: Annotated[bool, typer.Option("--reset", help="Undo all tuning of the device.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Learn this machine, and install the model if it chooses better.

    \b
    Example:
      algosel tune --workload layers.csv
    """
    began = time.monotonic()
    if reset and (budget is not None or workload is not None):
        raise ArgumentError("--reset only undoes tuning, and takes neither --budget nor --workload")
    if reset and direction:
        raise ArgumentError("--reset undoes the tuning of all directions, and takes no --direction")
    target = selection.resolve_device(device)
    result: Outcome | home.Reset
    if reset:
        result = home.reset(target)
    else:
        from algosel.tuning import runner

        budget_s = _BUDGET_S if budget is None else budget
        result = runner.run(
            target,
            budget_s=budget_s,
            workload=workload,
            directions=direction or (),
            began=began,
            progress=note,
        )
    if as_json:
        print_json(asdict(result))
    else:
        console().print(str(result), soft_wrap=True)
    if isinstance(result, Outcome) and result.interrupted:
        raise typer.Exit(INTERRUPTED)
