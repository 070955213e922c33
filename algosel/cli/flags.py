"""Options that mean the same in several commands."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from algosel.backends import BY_KIND
from algosel.errors import ArgumentError
from algosel.problem import DIRECTIONS, check_choice


def option(metavar: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, **more)


def _of_this_machine(device: str | None) -> str | None:
    if device is not None:
        check_choice("--device", device, BY_KIND)
    return device


def _known_directions(directions: list[str] | None) -> list[str] | None:
    for each in directions or ():
        check_choice("--direction", each, DIRECTIONS)
    return directions


def given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def spare_workload(flag: str, path: Path, workload: str | None) -> None:
    """Refuses to write `path` over the workload's file, under any of its names."""
    sources = (workload, workload.rpartition("@")[0]) if workload and path.exists() else ()
    if any(os.path.exists(each) and path.samefile(each) for each in sources):
        raise ArgumentError(f"{flag} {path} would overwrite the workload")


AnyDevice = Annotated[
    str | None, option("cpu|cuda|h100|h200", "A named GPU need not be present. Default: the GPU, if any.")
]
LocalDevice = Annotated[
    str | None, option("cpu|cuda", "Default: the GPU if there is one.", callback=_of_this_machine)
]
Algorithm = Annotated[list[str] | None, option("FAMILY|ID", "Choose only among these. Repeatable.")]
Model = Annotated[Path | None, option("DIR", "Choose with this model, from `algosel train`.")]
Precision = Annotated[str | None, option("fp32|tf32|fp16|bf16", "Default: the workload's, or fp32.")]
Layout = Annotated[str | None, option("nchw|nhwc", "Of all arrays. Default: the workload's, or nchw.")]
Direction = Annotated[
    str | None, option("|".join(DIRECTIONS), "Which array is computed. Default: the workload's, or forward.")
]
Directions = Annotated[
    list[str] | None,
    option(
        "|".join(DIRECTIONS), "Default: the workload's, or forward. Repeatable.", callback=_known_directions
    ),
]
Vary = Annotated[
    list[str] | None, option("NAME=VALUES", "n=1..512, n=8..32:8, layout=nchw,nhwc; repeat for a grid.")
]
