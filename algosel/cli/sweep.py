"""`algosel sweep`."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from algosel import selection
from algosel.cli import flags
from algosel.cli.flags import option
from algosel.cli.output import INTERRUPTED, JsonFlag, note, print_json
from algosel.model.choice import lookup

if TYPE_CHECKING:
    from algosel.sweep.summary import Summary


class _Progress:
    """One line that rewrites itself on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._every_s = self._due_s = 0.25 if self._is_terminal else 5.0

    def __call__(self, summary: "Summary") -> None:
        if summary.seconds >= self._due_s:
            self._due_s = summary.seconds + self._every_s
            if self._is_terminal:
                self._show(summary.progress())
            else:
                note(summary.progress())

    def clear(self) -> None:
        if self._is_terminal:
            self._show("")

    def _show(self, line: str) -> None:
        print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)


def command(
    out: Annotated[Path, option("DIR", "The dataset to start or to continue.")],
    workload: Annotated[
        str | None,
        option(
            "FILE|NAME",
            "A CSV, TSV or JSON file, or one that ships. Default: a sample around `networks`.",
        ),
    ] = None,
    vary: flags.Vary = None,
    direction: flags.Directions = None,
    exclude: Annotated[
        list[str] | None,
        option("FILE|NAME", "Leave out this workload's layers, at any batch size. Repeatable."),
    ] = None,
    device: flags.LocalDevice = None,
    budget: Annotated[
        float | None, option("SECONDS", "Default: 120 for the sample, no limit for a workload or grid.")
    ] = None,
    model: Annotated[
        Path | None, option("DIR", "Time mostly the candidates that this model puts near the best.")
    ] = None,
    ray: Annotated[
        str | None, option("ADDRESS", "Measure on the Ray cluster at HOST:PORT, or `auto`.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Time and check candidates, into a dataset for `train`.

    \b
    Examples:
      algosel sweep --workload layers.csv --vary n=1..512 --budget 60 --out timings
      algosel sweep --direction input_grad --direction weight_grad --out timings
    """
    from algosel.sweep import cluster, runner

    with ExitStack() as stack:
        site = stack.enter_context(cluster.connect(ray, device)) if ray is not None else None
        target = site.manifest.device if site else selection.resolve_device(device)
        guide = lookup.find(target, model) if model else None
        progress = _Progress()
        stack.callback(progress.clear)
        summary = runner.run(
            out,
            target,
            workload=workload,
            vary=vary or (),
            directions=direction or (),
            exclude=exclude or (),
            budget_s=budget,
            progress=progress,
            guide=guide.predict_us if guide else None,
            novelty=guide.novelty if guide else None,
            site=site,
        )
    if as_json:
        print_json(summary.to_dict())
    else:
        print(summary)
    if summary.ended == "interrupted":
        raise typer.Exit(INTERRUPTED)
