"""What bf16, a fused bias and activation, and overlapped launches do to the dense scoreboard rows' time.

Needs a GPU. Each variation is timed right after the plain problem, both on the candidate that conv2d picks.
Allow two minutes on 16 cores: every activation needs kernels of its own.
"""

import os
import sys
from collections import defaultdict
from dataclasses import replace
from statistics import geometric_mean
from typing import Any

from algosel import selection, workloads
from algosel.dispatch.warmup import fill_cache
from algosel.problem import Problem
from algosel.sweep.meter import Meter

NO_OVERLAP = "`ALGOSEL_OVERLAP=0`"
VARIATIONS: dict[str, dict[str, Any]] = {
    "bf16": {"precision": "bf16"},
    "bias": {"bias": True},
    **{f"bias and {name}": {"bias": True, "activation": name} for name in ("relu", "silu", "gelu")},
    NO_OVERLAP: {},
}


def varied_problems() -> list[tuple[str, Problem, Problem]]:
    """The variation's name, the plain problem and the varied one."""
    dense = [each.problem for each in workloads.load("scoreboard") if each.kind in ("pointwise", "spatial")]
    return [
        (name, plain, replace(plain, **changes))
        for plain in dense
        for name, changes in VARIATIONS.items()
        if name != "bf16" or plain.precision == "fp16"
    ]


def main() -> None:
    device, cases = selection.resolve_device("cuda"), varied_problems()
    problems = {problem for _, *pair in cases for problem in pair}
    chosen = {problem: selection.decide(problem, device).best for problem in problems}
    kernels = set().union(*(each.plan(problem, device).kernels for problem, each in chosen.items()))
    print(f"compiling what the cache lacks of {len(kernels):,} kernels", file=sys.stderr)
    list(fill_cache(kernels, device))

    meter = Meter(device)

    def time_us(problem: Problem, overlap: bool = True) -> float:
        os.environ["ALGOSEL_OVERLAP"] = str(int(overlap))
        (result,) = meter.measure(problem, [chosen[problem]])
        if result.status != "ok":
            sys.exit(f"{chosen[problem].id} on {problem}: {result.note}")
        return result.time_us

    ratios: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    plain_us: dict[Problem, float] = {}
    for name, plain, varied in cases:
        if plain not in plain_us:
            plain_us[plain] = time_us(plain)
        ratio = time_us(varied, overlap=name != NO_OVERLAP) / plain_us[plain]
        for mode in (f"{plain.precision} {plain.layout.upper()}", "all"):
            ratios[name, mode].append(ratio)

    modes = sorted({mode for _, mode in ratios}, key=lambda mode: (mode == "all", mode))
    print(f"{device.name}\n\n| Time over the plain problem's | {' | '.join(modes)} |")
    print("|---|" + "--:|" * len(modes))
    for name in VARIATIONS:
        cells = [f"{geometric_mean(ratios[name, mode]):.3f}" if ratios[name, mode] else "" for mode in modes]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
