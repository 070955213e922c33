"""`algosel bench`: conv2d's speed beside cuDNN's, or beside PyTorch's on the CPU."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from algosel.cli import flags
from algosel.cli.output import JsonFlag, Progress, console, note, print_json
from algosel.errors import ArgumentError
from algosel.problem import check_choice

if TYPE_CHECKING:
    from algosel.bench.results import Row


def command(
    workload: Annotated[
        str | None, typer.Option(metavar="FILE|NAME", help="The problems. Default: scoreboard.")
    ] = None,
    name: Annotated[list[str] | None, typer.Option(metavar="NETWORK", help="Only this network.")] = None,
    family: Annotated[
        list[str] | None, typer.Option(metavar="KIND", help="Only this layer family, such as dense.")
    ] = None,
    precision: Annotated[
        list[str] | None, typer.Option(metavar="fp32|tf32|fp16|bf16", help="Only this precision.")
    ] = None,
    layout: Annotated[list[str] | None, typer.Option(metavar="nchw|nhwc", help="Only this layout.")] = None,
    batch: Annotated[list[int] | None, typer.Option(metavar="N", min=1, help="A batch size.")] = None,
    device: Annotated[
        str | None, typer.Option(metavar="cpu|cuda", help="Default: the GPU if there is one.")
    ] = None,
    algorithm: flags.Algorithm = None,
    model: flags.Model = None,
    prepared: Annotated[bool, typer.Option("--prepared", help="Also time prepared weights.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Save each row to this CSV file.")] = None,
    saved: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Print a saved run and time nothing.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the tables as Markdown.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Time conv2d beside cuDNN, or beside PyTorch on the CPU.

    Filters and --algorithm may be repeated. A precision, layout or batch size that no row has is given to
    all rows. The exit status is 1 if a row failed or gave a wrong result.

    \b
    Example:
      algosel bench --family depthwise --precision fp16 --out depthwise.csv
    """
    from algosel import selection, workloads
    from algosel.bench import cases, results, runner, tables
    from algosel.model.choice import lookup

    if markdown and as_json:
        raise ArgumentError("--markdown cannot go with --json")
    filters = cases.Filters(
        names=name or (),
        families=family or (),
        precisions=precision or (),
        layouts=layout or (),
        batches=batch or (),
    )
    interrupted = False
    if saved:
        options = "workload", "device", "algorithm", "model", "prepared", "out"
        for option, value in zip(options, (workload, device, algorithm, model, prepared, out), strict=True):
            if value:
                raise ArgumentError(f"--from prints a saved run, so --{option} does not apply")
        rows = [row for row in results.read(saved) if filters.passes(row.case)]
        if not rows:
            raise ArgumentError(f"{saved} has no row that passes the filters")
    else:
        if device is not None:
            check_choice("--device", device, ("cpu", "cuda"))
        if out:
            flags.spare_workload("--out", out, workload)
        settings = runner.Settings(
            device=selection.resolve_device(device),
            algorithm=selection.algorithm_names(algorithm or None),
            model=model,
            prepared=prepared,
        )
        lookup.find(settings.device, model)  # a bad model is one error, not one for each row
        layers = workloads.load("scoreboard" if workload is None else workload)
        chosen = cases.interleave(cases.choose(layers, filters))
        measured = runner.measure(chosen, settings)
        note(f"timing {len(chosen)} problems on {settings.device.name}")
        try:
            rows, interrupted = _collect(results.saving(measured, out) if out else measured, len(chosen))
        finally:
            measured.close()

    if as_json:
        print_json([row.to_dict() for row in rows])
    elif markdown:
        print(tables.markdown(tables.summarize(rows)))
    else:
        tables.show(tables.summarize(rows), console())
    if interrupted:
        raise typer.Exit(130)
    if any(row.outcome.status in ("wrong", "failed") for row in rows):
        raise typer.Exit(1)


def _collect(measured: Iterable[Row], total: int) -> tuple[list[Row], bool]:
    """The rows, and whether Ctrl-C cut them short."""
    rows: list[Row] = []
    progress = Progress(total, "problems")
    try:
        for row in measured:
            rows.append(row)
            if row.outcome.status in ("wrong", "failed"):
                note(f"{row.outcome.status}: {row.case.problem}, {row.outcome.chosen}: {row.outcome.note}")
            progress.advance()
    except KeyboardInterrupt:
        if not rows:
            raise
        note(f"interrupted after {len(rows)} of {total}")
        return rows, True
    return rows, False
