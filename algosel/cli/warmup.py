"""`algosel warmup`."""

from typing import Annotated

import typer

from algosel import backends, selection
from algosel.backends.cuda import cache
from algosel.cli import flags
from algosel.cli.output import JsonFlag, Progress, note, print_json
from algosel.dispatch import reach, warmup
from algosel.workloads import files, grid


def command(
    workload: Annotated[str, flags.option("FILE|NAME", "The layers that are going to run.")],
    vary: flags.Vary = None,
    precision: flags.Precision = None,
    layout: flags.Layout = None,
    direction: flags.Directions = None,
    device: flags.AnyDevice = None,
    model: flags.Model = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Every candidate, at every batch and image size.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Compile a workload's kernels before their first calls.

    \b
    Example:
      algosel warmup --workload layers.csv --vary n=1..64 --precision fp16 --layout nhwc --device h100
    """
    mode = flags.given(precision=precision, layout=layout)
    target = selection.resolve_device(device)
    layers = [grid.changed(layer.problem, mode) for layer in files.load_as_run(workload)]
    problems = list(grid.expand(grid.in_directions(layers, direction or ()), vary or ()))
    called = [each for problem in problems for each in warmup.as_called(problem)]
    kernels = set().union(*(warmup.needed_by(each, target, model, everything=everything) for each in called))
    if everything and not backends.of(target).is_host:
        cache.check_writable()  # before the long search
        distinct = reach.layers_of(called)
        progress = Progress(len(distinct), "layers searched")
        for found in reach.search(distinct, target):
            kernels |= found
            progress.advance()
    if kernels:
        progress = Progress(len(kernels), "kernels")
        for _ in warmup.fill_cache(kernels, target):
            progress.advance()
    else:
        note("the CPU has no kernels to compile; --device h100 compiles for a GPU that is not here")
    folder = str(cache.folder())
    if as_json:
        print_json(
            {"device": target.key, "problems": len(problems), "kernels": len(kernels), "cache": folder}
        )
    elif kernels:
        print(f"Kernels for {target.key}: {len(kernels):,}. Problems: {len(problems):,}. Cache: {folder}")
