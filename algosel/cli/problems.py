"""The options that say which convolutions a command is about."""

import re
import reprlib
from dataclasses import replace
from typing import Annotated, Any

import typer

from algosel import workloads
from algosel.cli.flags import given, option
from algosel.device import Device
from algosel.errors import ArgumentError
from algosel.problem import ACTIVATIONS, as_integer, ranks
from algosel.workloads import Layer, fields, grid, transposed
from algosel.workloads.layer import kind_of

Pasted = Annotated[
    str | None, typer.Argument(metavar='["PASTED TEXT"]', help="A MIOpenDriver line, or several.")
]
Input = Annotated[
    str | None, option("NxCxHxW", "The input's shape; NxCxL in 1-D, NxCxDxHxW in 3-D.", "--input")
]
Weight = Annotated[
    str | None, option("KxCxRxS", "The weight's shape, or KxCxS or KxCxTxRxS; its C is per group.")
]
Stride = Annotated[str | None, option("N|HxW", "Default: 1.")]
Padding = Annotated[str | None, option("N|HxW|same|valid", "Default: 0.")]
Dilation = Annotated[str | None, option("N|HxW", "Default: 1.")]
Groups = Annotated[int | None, option("N", "Default: 1.")]
Transposed = Annotated[
    bool, typer.Option("--transposed", help="A transposed layer, whose --weight is CxKxRxS with K per group.")
]
OutputPadding = Annotated[str | None, option("N|HxW", "Of a transposed layer. Default: 0.")]
Bias = Annotated[bool, typer.Option("--bias", help="Add a bias.")]
Residual = Annotated[bool, typer.Option("--residual", help="Add an array of the result's shape.")]
Activation = Annotated[str | None, option("NAME", f"{', '.join(filter(None, ACTIVATIONS))}. Default: none.")]
Workload = Annotated[str | None, option("FILE|NAME", "Every layer of a table, a model or a log.")]
WorkspaceLimit = Annotated[str | None, option("BYTES", "Such as 0, 1000000 or 64MiB.")]

_UNITS = {"": 0, "b": 0, "kib": 10, "mib": 20, "gib": 30}
_SIDES = {
    1: "one integer for a 1-D input",
    2: "one integer or two, such as 2 or 2x1",
    3: "one integer or three for a 3-D input, such as 2 or 1x2x2",
}
_LARGEST_BYTES = 2**63 - 1


def layers(
    pasted: str | None, workload: str | None, geometry: dict[str, Any], mode: dict[str, Any]
) -> list[Layer]:
    """From one of the three sources.

    `geometry` holds the given ones of input, weight, stride, padding, dilation, groups, transposed and
    output_padding. `mode` holds those of precision, layout, direction, bias, residual and
    activation, which override a workload's.
    """
    if pasted is not None:
        found = workloads.read_pasted(pasted)
        if other := next(iter(given(workload=workload) | geometry), None):
            raise ArgumentError(f"--{_flag(other)} cannot go with pasted text, which gives the shapes")
    elif workload is not None:
        if geometry:
            raise ArgumentError(
                f"--{_flag(next(iter(geometry)))} cannot go with --workload, which gives the shapes"
            )
        found = workloads.load(workload)
    else:
        problem = grid.built(stated(geometry, mode))
        kind = transposed.kind_of(problem) if "transposed" in geometry else kind_of(problem)
        return [Layer("", kind, 1, problem)]
    return [replace(each, problem=grid.changed(each.problem, mode)) for each in found]


def limited(device: Device, workspace_limit: str | None) -> Device:
    """The device under `--workspace-limit`."""
    if workspace_limit is None:
        return device
    match = re.fullmatch(r"(\d+) ?([a-z]*)", workspace_limit.lower())
    if not match or match[2] not in _UNITS:
        raise ArgumentError(
            f"--workspace-limit must be a whole number of bytes, KiB, MiB or GiB; "
            f"got {reprlib.repr(workspace_limit)}"
        )
    shift = _UNITS[match[2]]
    number = fields.integer("--workspace-limit", match[1], _LARGEST_BYTES >> shift)
    return replace(device, workspace_limit=number << shift)


def stated(geometry: dict[str, Any], mode: dict[str, Any]) -> dict[str, Any]:
    """The layer that the flags give, for `grid.built`."""
    if "input" not in geometry or "weight" not in geometry:
        raise ArgumentError(
            "give --input NxCxHxW and --weight KxCxRxS, --workload FILE, or a MIOpenDriver line"
        )
    x = _integers("input", geometry["input"], (3, 4, 5), "NxCxHxW, such as 8x64x56x56, or NxCxL or NxCxDxHxW")
    rank, c = len(x) - 2, x[1]
    form = f"KxCx{'x'.join('TRS'[-rank:])}, such as 64x64{'x3' * rank}"
    if rank != 2:
        form += f", as --input {reprlib.repr(geometry['input'])} is {rank}-D"
    w = _integers("weight", geometry["weight"], (len(x),), form)
    k, group_c = w[:2]
    groups = as_integer("groups", fields.integer("--groups", geometry.get("groups", 1)), 1)
    taken = group_c * groups
    if is_transposed := "transposed" in geometry:
        k, taken = taken, k
    if taken != c:
        raise ArgumentError(
            f"--weight {geometry['weight']} with --groups {groups} takes {taken} channels, "
            f"but --input {geometry['input']} has {c}"
        )
    window = {name: _sides(name, geometry[name], rank) for name in ranks.NEUTRAL if name in geometry}
    return dict(ranks.sizes(x, w), k=k, groups=groups, rank=rank, transposed=is_transposed, **window, **mode)


def _flag(name: str) -> str:
    return name.replace("_", "-")


def _sides(flag: str, text: str, rank: int) -> Any:
    if flag == "padding" and text in ("same", "valid"):
        return text
    return _integers(_flag(flag), text, (1, rank), _SIDES[rank])


def _integers(flag: str, text: str, counts: tuple[int, ...], form: str) -> list[int]:
    parts = re.split("[xX,]", text)
    if len(parts) not in counts or not all(re.fullmatch(r"\s*[+-]?\d+(_\d+)*\s*", part) for part in parts):
        raise ArgumentError(f"--{flag} must be {form}; got {reprlib.repr(text)}")
    return [fields.integer(f"a size of --{flag}", part.replace("_", "")) for part in parts]
