"""Parameter grids: every layer of a workload under every combination of `--vary` values."""

import math
import random
import re
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

from algosel.errors import ArgumentError
from algosel.problem import ACTIVATIONS, DIRECTIONS, LAYOUTS, PRECISIONS, Problem, check_choice
from algosel.problem.fields import FIELDS
from algosel.workloads import columns, fields, transposed
from algosel.workloads.layer import LayerKey, layer_key

LARGEST_GRID = 1_000_000

_CHOICES = {
    "precision": PRECISIONS,
    "layout": LAYOUTS,
    "weight_layout": LAYOUTS,
    "activation": ACTIVATIONS,
    "direction": DIRECTIONS,
}
_FIELDS = [each for each in FIELDS if columns.field_named(each.column)]
_NAMES = (
    *dict.fromkeys(each.argument for each in _FIELDS),
    *"dt",
    "kernel_size",
    "transposed",
    "output_padding",
)
_RANGE = re.compile(r"(\d+)\.\.(\d+)(?::(\d+))?")


class Axis(Sequence[dict[str, Any]]):
    """Each step's changes to a problem. They are made on demand, so a huge grid is refused at no cost."""

    def __init__(self, names: Sequence[str], runs: Sequence[Sequence[Any]]) -> None:
        self.names, self.runs = names, runs
        self._starts = [0, *accumulate(map(len, runs))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        run = bisect_right(self._starts, index) - 1
        return {name: fields.parse(name, self.runs[run][index - self._starts[run]]) for name in self.names}


def parse_axis(text: str) -> Axis:
    """`n=1..512` doubles, `n=8..32:8` adds 8, `layout=nchw,nhwc` lists; `h,w=7,14` sets both."""
    left, _, right = text.partition("=")
    names = [columns.field_named(name) or name for name in left.split(",")]
    try:
        for name in names:
            check_choice("the name before '='", name, _NAMES)
        if not right.strip():
            raise ArgumentError("no values; write for instance n=1..512 or layout=nchw,nhwc")
        axis = Axis(names, [_values(item.strip()) for item in right.split(",")])
        if len(axis) > LARGEST_GRID:
            raise ArgumentError(f"{len(axis):,} values, over the limit of {LARGEST_GRID:,}")
        for step in Axis(names, [(run[0], run[-1]) for run in axis.runs]):
            for name in step.keys() & _CHOICES:
                check_choice(name, step[name], _CHOICES[name])
    except ArgumentError as error:
        raise ArgumentError(f"--vary {text:.40}: {error}") from error
    return axis


def _values(item: str) -> Sequence[Any]:
    if not (match := _RANGE.fullmatch(item)):
        return [item]
    first, last, step = (fields.integer("a number of the range", each) for each in match.groups("1"))
    if first > last or step < 1:
        raise ArgumentError(f"the range {item} is empty")
    if not match[3]:
        doubled = (max(first, 1) << power for power in range(last.bit_length()))
        return sorted({first, last, *(value for value in doubled if value < last)})
    return range(first, last + 1, step)


def expand(
    problems: Sequence[Problem], vary: Sequence[str], *, seed: int = 0, excluded: Collection[LayerKey] = ()
) -> Iterator[Problem]:
    """The distinct problems of the grid, shuffled. Combinations that are no convolution are passed over."""
    axes = [parse_axis(text) for text in vary]
    names = [name for axis in axes for name in axis[0]]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ArgumentError(f"--vary names {repeated} twice")
    bases = list(dict.fromkeys(problems))
    size = len(bases) * math.prod(map(len, axes))
    if size > LARGEST_GRID:
        raise ArgumentError(f"the grid has {size:,.12g} problems, over the limit of {LARGEST_GRID:,}")
    found = _walk(bases, axes, random.Random(seed).sample(range(size), size), excluded)
    return chain([next(found)], found)  # so that an empty grid is an error now


def _walk(
    bases: Sequence[Problem], axes: Sequence[Axis], order: Sequence[int], excluded: Collection[LayerKey]
) -> Iterator[Problem]:
    seen: set[Problem] = set()
    reason = "all of its layers are excluded"
    for number in order:
        changes: dict[str, Any] = {}
        for axis in axes:
            number, index = divmod(number, len(axis))
            changes |= axis[index]
        try:
            problem = changed(bases[number], changes)
        except ArgumentError as error:
            reason = str(error)
            continue
        if problem not in seen and layer_key(problem) not in excluded:
            seen.add(problem)
            yield problem
    if not seen:
        raise ArgumentError(f"the workload holds no problem to measure: {reason}")


def changed(problem: Problem, changes: dict[str, Any]) -> Problem:
    """With `transposed` among the changes, the problem's numbers are read as those of a transposed layer."""
    values = problem.to_dict() | {"rank": problem.rank}
    if "layout" in changes:
        values["weight_layout"] = None  # a new layout is that of all arrays
    if (direction := changes.get("direction", problem.direction)) != problem.direction:
        # The residual and the activation are no part of a gradient, and the bias's comes with the weight's.
        values.update(
            residual=False,
            activation=None,
            bias=problem.bias and "input_grad" not in (direction, problem.direction),
        )
    values |= changes
    if "output_padding" in values and not values.get("transposed"):
        extra = fields.at_rank({"output_padding": values.pop("output_padding")}, problem.rank)
        return transposed.with_output_padding(built(values), **extra)
    return built(values)


def built(values: dict[str, Any]) -> Problem:
    """From values under the names that `--vary` takes. A `rank` among them makes a 1-D or 3-D layer."""
    values = dict(values)
    rank = values.pop("rank", 2)
    return transposed.problem_of(rank=max(rank, 2), **fields.at_rank(values, rank))


def in_directions(problems: Sequence[Problem], directions: Sequence[str]) -> list[Problem]:
    """Each problem in each direction, or as it is if none is named."""
    return [changed(each, {"direction": to}) for each in problems for to in directions] or list(problems)
