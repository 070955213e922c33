"""The same layers along an axis, and the places where the winner changes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any

from algosel.errors import ArgumentError, RefusedError, warn
from algosel.explanation import matrix_product
from algosel.explanation.account import Explanation
from algosel.problem import Problem
from algosel.workloads import Layer

MOST_PROBLEMS = 20_000

Changes = Mapping[str, Any]


@dataclass(frozen=True)
class Point:
    changes: Changes  # along the axis
    explanation: Explanation


@dataclass(frozen=True)
class Series:
    """One layer along the first axis, at one setting of the others."""

    layer: Layer
    setting: Changes
    points: Sequence[Point]

    @property
    def axis(self) -> str:
        return ",".join(self.points[0].changes)

    @property
    def steps(self) -> list[tuple[Point | None, Point]]:
        """Each point, after the one before it if that had another winner."""
        return [
            (
                before if before.explanation.decision.chosen != point.explanation.decision.chosen else None,
                point,
            )
            for before, point in pairwise([self.points[0], *self.points])
        ]

    @property
    def crossovers(self) -> list[tuple[Point, Point]]:
        return [(before, point) for before, point in self.steps if before]


def value_text(value: Any) -> str:
    if isinstance(value, tuple | list):
        return "x".join(map(str, value if len(set(value)) > 1 else value[:1]))
    return str(value).lower()


def label(changes: Changes) -> str:
    """As in "n=8", or "h,w=14"."""
    by_value: dict[str, list[str]] = {}
    for name, value in changes.items():
        by_value.setdefault(value_text(value), []).append(name)
    return " ".join(f"{','.join(names)}={text}" for text, names in by_value.items())


def batches(explanation: Explanation) -> list[Changes]:
    """The axis of a page for which none was asked: batch sizes, or a product's rows, its own among them."""
    if explanation.is_product:
        own = matrix_product.sizes(explanation.problem)["m"]
        return [{"m": value} for value in sorted({own, *(4**power for power in range(10))})]
    return [{"n": value} for value in sorted({explanation.problem.n, *(2**power for power in range(10))})]


def vary(
    layers: Sequence[Layer],
    axes: Sequence[Sequence[Changes]],
    change: Callable[[Problem, Changes], Problem],
    explain: Callable[[Layer], Explanation],
) -> list[Series]:
    """Steps that are no convolution, or that nothing can run, are passed over with a warning."""
    names = [name for axis in axes for name in axis[0]]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ArgumentError(f"--vary names {repeated} twice")
    if (size := len(layers) * math.prod(map(len, axes))) > MOST_PROBLEMS:
        raise ArgumentError(f"--vary makes {size:,} problems, over explain's limit of {MOST_PROBLEMS:,}")

    found, reasons = [], []
    for layer, others in product(layers, product(*axes[1:])):
        setting, points = {name: value for step in others for name, value in step.items()}, []
        for step in axes[0]:
            try:
                problem = change(layer.problem, {**setting, **step})
                points.append(Point(step, explain(replace(layer, problem=problem))))
            except (ArgumentError, RefusedError) as error:
                reasons.append(f"{label({**setting, **step})}: {error}")
        if points:
            found.append(Series(layer, setting, points))
    if not found:
        raise ArgumentError(f"--vary leaves nothing to explain; {reasons[0]}")
    if reasons:
        warn(f"passed over {len(reasons):,} of the {size:,} steps, first {reasons[0]}")
    return found
