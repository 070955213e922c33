"""`algosel explain`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from algosel import selection, workloads
from algosel.cli.output import JsonFlag, console, print_json
from algosel.errors import ArgumentError
from algosel.model import store
from algosel.problem import Problem, as_integer
from algosel.report.decisions import decision_report, origin_report, workload_report

_UNITS = {"": 0, "b": 0, "kib": 10, "mib": 20, "gib": 30}


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


def command(
    input_shape: Annotated[str | None, _option("NxCxHxW", "The input's shape.", "--input")] = None,
    weight: Annotated[str | None, _option("KxCxRxS", "The weight's shape; its C is per group.")] = None,
    stride: Annotated[str | None, _option("N|HxW", "Default: 1.")] = None,
    padding: Annotated[str | None, _option("N|HxW|same|valid", "Default: 0.")] = None,
    dilation: Annotated[str | None, _option("N|HxW", "Default: 1.")] = None,
    groups: Annotated[int | None, _option("N", "Default: 1.")] = None,
    precision: Annotated[str | None, _option("fp32|tf32|fp16|bf16", "Default: fp32.")] = None,
    layout: Annotated[str | None, _option("nchw|nhwc", "Memory order of all arrays. Default: nchw.")] = None,
    bias: Annotated[bool, typer.Option("--bias", help="Add a bias.")] = False,
    activation: Annotated[str | None, _option("relu|relu6|silu|gelu", "Default: none.")] = None,
    workload: Annotated[str | None, _option("FILE|NAME", "Explain every layer of a workload.")] = None,
    device: Annotated[
        str | None,
        _option("cpu|cuda|h100|h200", "A named GPU need not be present. Default: the GPU, if any."),
    ] = None,
    algorithm: Annotated[
        list[str] | None, _option("FAMILY|ID", "Choose only among these. Repeatable.")
    ] = None,
    workspace_limit: Annotated[str | None, _option("BYTES", "Such as 0, 1000000 or 64MiB.")] = None,
    model: Annotated[Path | None, _option("DIR", "A folder written by `algosel train`.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="List every candidate.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show which candidate runs a convolution, and what else could.

    \b
    Examples:
      algosel explain --input 8x64x56x56 --weight 64x64x3x3 --padding 1 --device h100
      algosel explain --workload layers.csv --precision fp16 --layout nhwc --json
    """
    geometry = _given(
        input=input_shape, weight=weight, stride=stride, padding=padding, dilation=dilation, groups=groups
    )
    mode = _given(precision=precision, layout=layout, bias=bias or None, activation=activation)
    if workload is None:
        layers, problems = [], [_from_flags(geometry, mode)]
    elif geometry:
        raise ArgumentError(f"--{next(iter(geometry))} cannot go with --workload, which gives the shapes")
    else:
        layers = workloads.load(workload)
        problems = [_in_mode(layer.problem, mode) for layer in layers]

    target = selection.resolve_device(device)
    if workspace_limit is not None:
        target = replace(target, workspace_limit=_byte_count(workspace_limit))
    decisions = [
        selection.decide(each, target, algorithm=algorithm or None, model=model) for each in problems
    ]
    if as_json:
        print_json(decisions[0].to_dict() if workload is None else [each.to_dict() for each in decisions])
        return

    screen = console()
    in_use = store.find(target, model)
    screen.print(origin_report(target, in_use.folder if in_use else None))
    if workload is None:
        screen.print(decision_report(decisions[0], everything=everything))
        return
    for decision in decisions if everything else ():
        screen.print("", decision_report(decision, everything=True))
    screen.print("", workload_report(layers, decisions))


def _given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _from_flags(geometry: dict[str, Any], mode: dict[str, Any]) -> Problem:
    if "input" not in geometry or "weight" not in geometry:
        raise ArgumentError("give --input NxCxHxW and --weight KxCxRxS, or --workload FILE")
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


def _in_mode(problem: Problem, mode: dict[str, Any]) -> Problem:
    """Flags take precedence over a workload's columns."""
    same_as_layout = {"weight_layout": None} if "layout" in mode else {}
    return Problem(**{**problem.to_dict(), **same_as_layout, **mode})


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
