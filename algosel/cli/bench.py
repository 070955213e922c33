"""`algosel bench`: algosel's speed beside cuDNN's, or beside PyTorch's on the CPU."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from algosel import selection, workloads
from algosel.bench import cases, results, runner, tables
from algosel.bench.results import Row
from algosel.cli import flags
from algosel.cli.flags import option
from algosel.cli.output import INTERRUPTED, JsonFlag, Progress, console, note, print_json
from algosel.errors import ArgumentError
from algosel.model.choice import lookup


def command(
    workload: Annotated[str | None, option("FILE|NAME", "The problems. Default: scoreboard.")] = None,
    name: Annotated[list[str] | None, option("NETWORK", "Only this network.")] = None,
    family: Annotated[list[str] | None, option("KIND", "Only this layer family, such as dense.")] = None,
    precision: Annotated[list[str] | None, option("fp32|tf32|fp16|bf16", "Only this precision.")] = None,
    layout: Annotated[list[str] | None, option("nchw|nhwc", "Only this layout.")] = None,
    batch: Annotated[list[int] | None, option("N", "A batch size.", min=1)] = None,
    direction: flags.Directions = None,
    device: flags.LocalDevice = None,
    algorithm: flags.Algorithm = None,
    model: flags.Model = None,
    prepared: Annotated[bool, typer.Option("--prepared", help="Also time prepared weights.")] = False,
    out: Annotated[Path | None, option("FILE", "Save each row to this CSV file.")] = None,
    saved: Annotated[Path | None, option("FILE", "Print a saved run and time nothing.", "--from")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the tables as Markdown.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Time convolutions or their gradients beside cuDNN, or beside PyTorch on the CPU.

    Filters and --algorithm may be repeated. A precision, layout, batch size or direction that no row has
    is given to all rows. The exit status is 1 if a row failed or gave a wrong result.

    \b
    Examples:
      algosel bench --family depthwise --precision fp16 --out depthwise.csv
      algosel bench --workload gradients --direction weight_grad
      algosel bench --workload ranks --family 1d
    """
    if markdown and as_json:
        raise ArgumentError("--markdown cannot go with --json")
    filters = cases.Filters(
        names=name or (),
        kinds=family or (),
        precisions=precision or (),
        layouts=layout or (),
        batches=batch or (),
        directions=direction or (),
    )
    interrupted = False
    if saved:
        running = {"workload": workload, "device": device, "algorithm": algorithm, "model": model}
        for flag, value in (running | {"prepared": prepared, "out": out}).items():
            if value:
                raise ArgumentError(f"--from prints a saved run, so --{flag} does not apply")
        rows = [row for row in results.read(saved) if filters.passes(row.case)]
        if not rows:
            raise ArgumentError(f"{saved} has no row that passes the filters")
    else:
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
        with closing(measured):
            rows, interrupted = _collect(results.saving(measured, out) if out else measured, len(chosen))

    if as_json:
        print_json([row.to_dict() for row in rows])
    elif markdown:
        print(tables.markdown(tables.summarize(rows)))
    else:
        tables.show(tables.summarize(rows), console())
    if interrupted:
        raise typer.Exit(INTERRUPTED)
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
