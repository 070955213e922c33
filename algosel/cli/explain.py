"""`algosel explain`."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from algosel import files, selection
from algosel.cli import flags, problems
from algosel.cli.flags import option
from algosel.cli.output import JsonFlag, Progress, console, note, print_json
from algosel.errors import ArgumentError, FileError
from algosel.explanation import matrix_product, measuring, variation
from algosel.explanation.account import Explanation, slowest_first
from algosel.explanation.variation import Changes, Series
from algosel.problem import Problem
from algosel.report import rows, screens, sentences
from algosel.workloads import Layer, grid


def command(
    pasted: problems.Pasted = None,
    input_shape: problems.Input = None,
    weight: problems.Weight = None,
    stride: problems.Stride = None,
    padding: problems.Padding = None,
    dilation: problems.Dilation = None,
    groups: problems.Groups = None,
    transposed: problems.Transposed = False,
    output_padding: problems.OutputPadding = None,
    direction: flags.Direction = None,
    precision: flags.Precision = None,
    layout: flags.Layout = None,
    bias: problems.Bias = False,
    residual: problems.Residual = False,
    activation: problems.Activation = None,
    gemm: Annotated[
        tuple[int, int, int] | None, option("M N K", "Instead of a convolution, the product of MxK and KxN.")
    ] = None,
    workload: problems.Workload = None,
    device: flags.AnyDevice = None,
    algorithm: flags.Algorithm = None,
    workspace_limit: problems.WorkspaceLimit = None,
    model: flags.Model = None,
    everything: Annotated[bool, typer.Option("--all", help="List every candidate and refusal.")] = False,
    measure: Annotated[
        bool, typer.Option("--measure", help="Time the candidates, and say what the choice costs.")
    ] = False,
    vary: Annotated[
        list[str] | None, option("NAME=VALUES", "Show where the winner changes: n=1..512, h,w=7,14,28.")
    ] = None,
    html: Annotated[Path | None, option("FILE", "Also write one self-contained page with plots.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what runs a convolution, why, and what limits it.

    \b
    Examples:
      algosel explain --input 8x64x56x56 --weight 64x64x3x3 --padding 1 --device h100
      algosel explain --input 1x64x56x56 --weight 64x64x3x3 --vary n=1..32 --measure
      algosel explain --input 8x64x56x56 --weight 64x64x3x3 --direction weight_grad --device h100
      algosel explain --input 8x64x28x28 --weight 64x32x2x2 --stride 2 --transposed
      algosel explain --input 1x128x16000 --weight 128x128x7 --dilation 3 --padding same
      algosel explain --input 2x32x16x56x56 --weight 64x32x3x3x3 --stride 1x2x2 --padding 1
      algosel explain --gemm 4096 1024 512 --precision fp16 --device h100
      algosel explain --workload layers.csv --precision fp16 --html layers.html
      algosel explain "MIOpenDriver convfp16 -n 8 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3"
    """
    geometry = flags.given(
        input=input_shape,
        weight=weight,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        transposed=transposed or None,
        output_padding=output_padding,
    )
    mode = flags.given(precision=precision, layout=layout, direction=direction, activation=activation)
    mode |= flags.given(bias=bias or None, residual=residual or None)
    if gemm is None:
        layers = problems.layers(pasted, workload, geometry, mode)
    elif pasted is not None or workload is not None or geometry:
        raise ArgumentError("--gemm gives the shapes, so it cannot go with others or with a workload")
    elif direction is not None:
        raise ArgumentError("--gemm is a plain product, and takes no --direction")
    else:
        layers = [Layer("", "pointwise", 1, matrix_product.as_problem(*gemm, mode))]
    title = workload or ("Pasted lines" if len(layers) > 1 else None)
    axes = [(matrix_product if gemm else grid).parse_axis(text) for text in vary or ()]
    target = problems.limited(selection.resolve_device(device), workspace_limit)
    if measure:
        measuring.check_present(target)
    if html is not None:
        flags.spare_workload("--html", html, workload)
        _check_destination(html)

    def explain(layer: Layer) -> Explanation:
        decision = selection.decide(layer.problem, target, algorithm=algorithm or None, model=model)
        return Explanation(layer, decision, target, is_product=gemm is not None)

    def change(problem: Problem, changes: Changes) -> Problem:
        if gemm:
            return matrix_product.changed(problem, changes)
        if geometry and ((stated := problems.stated(geometry, mode))["rank"] != 2 or transposed):
            return grid.built(stated | dict(changes))  # the names are the layer's own, as the flags are
        # A problem keeps "same" as numbers, which would not follow a filter that grows.
        return grid.changed(problem, {"padding": "same", **changes} if padding == "same" else dict(changes))

    series = variation.vary(layers, axes, change, explain) if axes else []
    if title and series and all(len(axis) == 1 for axis in axes):  # the same workload at another size
        explained, series = [each.points[0].explanation for each in series], []
    else:
        explained = [explain(each) for each in layers] if html is not None or not series else []
    if measure:
        _measure([*explained, *(point.explanation for each in series for point in each.points)])

    if html is not None:
        from algosel.report import page  # Matplotlib is slow to import

        slowest = slowest_first(explained)[0][1]
        plotted = series or variation.vary([slowest.layer], [variation.batches(slowest)], change, explain)
        text = page.render(explained, plotted, workload=title, everything=everything)
        with files.writing(html):
            html.parent.mkdir(parents=True, exist_ok=True)
            html.write_text(text, encoding="utf-8")
        note(f"wrote {html}")
    if as_json:
        print_json(_records(explained, series, title is not None, everything))
    else:
        screen = console()
        rows.show(screen, _lines(explained, series, title is not None, everything, screen.width))


def _check_destination(path: Path) -> None:
    """Before minutes of measuring."""
    if path.is_dir():
        raise FileError(f"cannot write {path}: it is a folder")
    nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
    if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
        raise FileError(
            f"cannot write {path}: {nearest} is {'read-only' if nearest.is_dir() else 'in the way'}"
        )


def _measure(explained: Sequence[Explanation]) -> None:
    progress = Progress(len(explained), "problems measured")
    results = measuring.measure([each.decision for each in explained], explained[0].device, note)
    for each, measurement in zip(explained, results, strict=True):
        each.measurement = measurement
        progress.advance()


def _records(
    explained: Sequence[Explanation], series: Sequence[Series], is_workload: bool, everything: bool
) -> Any:
    """One object for one problem, else a list. The analysis covers the candidates that the screen shows."""

    def record(each: Explanation) -> dict[str, Any]:
        in_brief = (is_workload or bool(series)) and not everything
        shown = each.accounts if everything else [each.chosen] if in_brief else each.highlights
        layer = {"name": each.layer.name, "count": each.layer.count} if is_workload else {}
        return each.to_dict(shown, contributions=not in_brief) | layer

    if series:
        return [
            record(point.explanation)
            | {"varied": {**point.changes, **each.setting}, "new_winner": bool(before)}
            for each in series
            for before, point in each.steps
        ]
    return [record(each) for each in explained] if is_workload else record(explained[0])


def _lines(
    explained: Sequence[Explanation],
    series: Sequence[Series],
    is_workload: bool,
    everything: bool,
    width: int,
) -> Iterator[Text]:
    explained = [point.explanation for each in series for point in each.points] or explained
    alone = not series and not is_workload
    yield from screens.facts(sentences.origin(explained, in_brief=alone and not everything), width)
    if alone:
        yield from screens.decision_report(explained[0], width, everything=everything)
        return
    for each in explained if everything else ():
        yield Text()
        yield from screens.decision_report(each, width, everything=True)
    for one in series:
        yield Text()
        yield from screens.series_report(one, width)
    if is_workload:
        yield Text()
        yield from (
            screens.totals_report(series, width) if series else screens.workload_report(explained, width)
        )
