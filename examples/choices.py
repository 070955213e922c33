"""How near the model's choice comes to the fastest candidate, when all are timed through `conv2d`.

    python examples/choices.py docs/results/further-layers.csv [--out shares.csv]

Needs a GPU. The timing is that of `algosel bench`. What is saved can be given as the workload again.
"""

import argparse
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas
import torch
from measuring import print_machine

from algosel import Problem, selection, workloads
from algosel.bench import calls
from algosel.bench.gpu_timer import GpuTimer, Graphs
from algosel.bench.operands import Operands
from algosel.device import Device
from algosel.dispatch import warmup
from algosel.problem import fields

REACH = 3  # a contender's estimate, over the least


def contenders(problem: Problem, device: Device) -> dict[str, Any]:
    """By their ids, with the model's choice first."""
    chosen, *others = selection.ranking(problem, device)
    limit_us = REACH * min(each.cost.time_us for each in (chosen, *others))
    return {each.id: each for each in (chosen, *others) if each is chosen or each.cost.time_us <= limit_us}


def measure(problems: Sequence[Problem], device: Device) -> Iterator[dict[str, float]]:
    """Each problem's contenders take turns over the same operands."""
    offered = {problem: contenders(problem, device) for problem in problems}
    pairs = [(each, problem) for problem, found in offered.items() for each in found.values()]
    kernels = set().union(*(warmup.kernels_of(*pair, device, prepared=False) for pair in pairs))
    list(warmup.fill_cache(kernels, device))
    torch.cuda.set_stream(stream := torch.cuda.Stream())
    graphs, operands = Graphs(stream), Operands(device.kind)
    for problem in problems:
        least_us = min(each.cost.time_us for each in offered[problem].values())
        copies = operands.copies(problem)[: max(2, math.ceil(GpuTimer.sample_us / least_us))]
        arguments = calls.geometry(problem) | {"precision": problem.precision}
        bound = {
            name: [calls.own(problem, tensors, **arguments, algorithm=name) for tensors in copies]
            for name in offered[problem]
        }
        for first, *_ in bound.values():
            first()
        replay_us = graphs.replay_us({name: graphs.capture(each) for name, each in bound.items()})
        yield {name: time_us / len(copies) for name, time_us in replay_us.items()}


def row_of(layer: workloads.Layer, times_us: Mapping[str, float], device: Device) -> dict[str, Any]:
    chosen, fastest = selection.choose(layer.problem, device).id, min(times_us, key=times_us.__getitem__)
    cells = {"name": layer.name, "family": layer.kind}
    cells |= zip(fields.COLUMNS, fields.row_of(layer.problem), strict=True)
    cells |= {"chosen": chosen, "fastest": fastest, "device_name": device.name}
    return cells | {"chosen_us": round(times_us[chosen], 3), "fastest_us": round(times_us[fastest], 3)}


def print_shares(table: pandas.DataFrame) -> None:
    shares = table.fastest_us / table.chosen_us
    print("| Layers | Problems | Mean | 10th percentile | Worst |\n|---|--:|--:|--:|--:|")
    for kind, each in (*shares.groupby(table.family), ("all", shares)):
        print(f"| {kind} | {len(each)} | {each.mean():.3f} | {each.quantile(0.1):.3f} | {each.min():.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload")
    parser.add_argument("--out", help="a CSV file for the choice and the fastest candidate of each problem")
    given = parser.parse_args()
    print_machine()
    layers, device = workloads.load(given.workload), selection.resolve_device("cuda")
    timed = zip(layers, measure([layer.problem for layer in layers], device), strict=True)
    table = pandas.DataFrame(row_of(layer, times_us, device) for layer, times_us in timed)
    if given.out:
        table.to_csv(given.out, index=False)
    print_shares(table)


if __name__ == "__main__":
    main()
