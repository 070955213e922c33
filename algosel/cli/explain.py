"""`algosel explain`."""

import re
from dataclasses import replace
from typing import Annotated, Any

import typer

from algosel import selection, workloads
from algosel.cli import flags
from algosel.cli.flags import option
from algosel.cli.output import JsonFlag, console, print_json
from algosel.errors import ArgumentError
from algosel.model import lookup
from algosel.problem import Problem, as_integer
from algosel.report.decisions import decision_report, origin_report, workload_report
from algosel.workloads import grid

_UNITS = {"": 0, "b": 0, "kib": 10, "mib": 20, "gib": 30}


def command(
    pasted: Annotated[
        str | None, typer.Argument(metavar='["PASTED TEXT"]', help="A MIOpenDriver line, or several.")
    ] = None,
    input_shape: Annotated[str | None, option("NxCxHxW", "The input's shape.", "--input")] = None,
    weight: Annotated[str | None, option("KxCxRxS", "The weight's shape; its C is per group.")] = None,
    stride: Annotated[str | None, option("N|HxW", "Default: 1.")] = None,
    padding: Annotated[str | None, option("N|HxW|same|valid", "Default: 0.")] = None,
    dilation: Annotated[str | None, option("N|HxW", "Default: 1.")] = None,
    groups: Annotated[int | None, option("N", "Default: 1.")] = None,
    precision: flags.Precision = None,
    layout: flags.Layout = None,
    bias: Annotated[bool, typer.Option("--bias", help="Add a bias.")] = False,
    activation: Annotated[str | None, option("relu|relu6|silu|gelu", "Default: none.")] = None,
    workload: Annotated[str | None, option("FILE|NAME", "Explain every layer of a workload.")] = None,
    device: flags.AnyDevice = None,
    algorithm: flags.Algorithm = None,
    workspace_limit: Annotated[str | None, option("BYTES", "Such as 0, 1000000 or 64MiB.")] = None,
    model: flags.Model = None,
    everything: Annotated[bool, typer.Option("--all", help="List every candidate.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show which candidate runs a convolution, and what else could.

    \b
    Examples:
      algosel explain --input 8x64x56x56 --weight 64x64x3x3 --padding 1 --device h100
      algosel explain --workload layers.csv --precision fp16 --layout nhwc --json
      algosel explain "MIOpenDriver convfp16 -n 8 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1"
    """
    geometry = flags.given(
        input=input_shape, weight=weight, stride=stride, padding=padding, dilation=dilation, groups=groups
    )
    mode = flags.given(precision=precision, layout=layout, bias=bias or None, activation=activation)
    layers = _layers(pasted, workload, geometry)
    problems = [grid.changed(each.problem, mode) for each in layers] or [_from_flags(geometry, mode)]
    single = workload is None and len(problems) == 1

    target = selection.resolve_device(device)
    if workspace_limit is not None:
        target = replace(target, workspace_limit=_byte_count(workspace_limit))
    decisions = [
        selection.decide(each, target, algorithm=algorithm or None, model=model) for each in problems
    ]
    if as_json:
        print_json(decisions[0].to_dict() if single else [each.to_dict() for each in decisions])
        return

    screen = console()
    in_use = lookup.find(target, model)
    screen.print(origin_report(target, in_use.folder if in_use else None))
    if single:
        screen.print(decision_report(decisions[0], everything=everything))
        return
    for decision in decisions if everything else ():
        screen.print("", decision_report(decision, everything=True))
    screen.print("", workload_report(layers, decisions))


def _layers(pasted: str | None, workload: str | None, geometry: dict[str, Any]) -> list[workloads.Layer]:
    """Empty if the flags give the shapes."""
    if pasted is not None:
        layers = workloads.read_pasted(pasted)
        if other := next(iter(flags.given(workload=workload) | geometry), None):
            raise ArgumentError(f"--{other} cannot go with pasted text, which gives the shapes")
        return layers
    if workload is not None and geometry:
        raise ArgumentError(f"--{next(iter(geometry))} cannot go with --workload, which gives the shapes")
    return [] if workload is None else workloads.load(workload)


def _from_flags(geometry: dict[str, Any], mode: dict[str, Any]) -> Problem:
    if "input" not in geometry or "weight" not in geometry:
        raise ArgumentError(
            "give --input NxCxHxW and --weight KxCxRxS, --workload FILE, or a MIOpenDriver line"
        )
    n, c, h, w = _integers("input", geometry["input"], (4,), "NxCxHxW, such as 8x64x56x56")
    k, group_c, r, s = _integers("weight", geometry["weight"], (4,), "KxCxRxS, such as 64x64x3x3")
    groups = as_integer("groups", geometry.get("groups", 1), 1)
    if group_c * groups != c:
        raise ArgumentError(
            f"--weight {geometry['weight']} with --groups {groups} takes {group_c * groups} channels, "
            f"but --input {geometry['input']} has {c}"
        )
    window = {
        name: _pair(name, geometry[name]) for name in ("stride", "padding", "dilation") if name in geometry
    }
    return Problem(n=n, c=c, h=h, w=w, k=k, r=r, s=s, groups=groups, **window, **mode)


def _pair(flag: str, text: str) -> Any:
    if flag == "padding" and text in ("same", "valid"):
        return text
    return _integers(flag, text, (1, 2), "one integer or two, such as 2 or 2x1")


def _integers(flag: str, text: str, counts: tuple[int, ...], form: str) -> list[int]:
    try:
        numbers = [int(part) for part in re.split("[xX,]", text)]
    except ValueError:
        numbers = []
    if len(numbers) not in counts:
        raise ArgumentError(f"--{flag} must be {form}; got {text!r}")
    return numbers


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d{1,30}) ?([a-z]*)", text.lower())
    if not match or match[2] not in _UNITS:
        raise ArgumentError(
            f"--workspace-limit must be a whole number of bytes, KiB, MiB or GiB; got {text!r}"
        )
    return int(match[1]) << _UNITS[match[2]]
