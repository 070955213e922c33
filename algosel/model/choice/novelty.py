"""The problems that a model was trained on, and how far another one lies from them."""

from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algosel.problem import DIRECTIONS, LAYOUTS, PRECISIONS, Problem
from algosel.problem.fields import FIELDS, Field

Columns = Mapping[str, NDArray[np.int32]]

# A mode is stored as an index into its values.
_MODES: dict[str, tuple[Any, ...]] = {
    "direction": DIRECTIONS,
    "precision": PRECISIONS,
    "layout": LAYOUTS,
}
_LAYER = [each for each in FIELDS if each.type is int and each.column != "n"]
_KEPT = [*_LAYER, *(each for each in FIELDS if each.column in ("n", *_MODES))]
_BEYOND = 1.5  # times the most, or under the least, in training
_FAR = 3.0  # the distance to the nearest training problem, over the binary logarithms of the sizes
_COMPARED_AT_ONCE = 2048
_MULTIPLICATIONS = "number of multiplications"


def _code(column: str, value: Any) -> Any:
    return _MODES[column].index(value) if column in _MODES else value


def _cell(problem: Problem, field: Field) -> Any:
    """The padding is that in front, so that an uneven one is a size too."""
    if not field.part_of:
        return _code(field.column, getattr(problem, field.column))
    sides = problem.pad if field.part_of == "padding" else getattr(problem, field.part_of)
    return sides[field.side] if -field.side <= len(sides) else field.default


def _sizes(of: Mapping[str, Any], largest: Any) -> dict[str, Any]:
    """Of one problem or of columns, by the words of a caution. `largest` is a maximum that takes those."""
    outputs = 1.0 * of["n"] * of["k"]
    for side in "dhw":
        outputs = outputs * -(-of[side] // of[f"stride_{side}"])
    return {
        "batch size": of["n"],
        "image depth": of["d"],
        "image height": of["h"],
        "image width": of["w"],
        "number of channels in a group": of["c"] / of["groups"],
        "number of filters in a group": of["k"] / of["groups"],
        "number of groups": of["groups"],
        "filter depth": of["t"],
        "filter height": of["r"],
        "filter width": of["s"],
        "stride": largest([of[f"stride_{side}"] for side in "dhw"]),
        "dilation": largest([of[f"dil_{side}"] for side in "dhw"]),
        _MULTIPLICATIONS: outputs * of["c"] / of["groups"] * of["t"] * of["r"] * of["s"],
    }


class Seen:
    """Columns by the names of `FIELDS`. One that an older model lacks has the field's default."""

    def __init__(self, columns: Columns) -> None:
        self.columns, shape = {}, (len(columns["c"]),)
        for field in _KEPT:
            column = columns.get(field.column)
            if column is None:
                column = np.full(shape, _code(field.column, field.default), np.int32)
            if column.dtype != np.int32 or column.shape != shape or not column.size:
                raise ValueError("its table of problems has the wrong shape")
            if column.min() < (field.column not in _MODES and field.part_of != "padding"):
                raise ValueError("its table of problems holds impossible sizes")
            self.columns[field.column] = column
        self._extent = cache(lambda direction: _Extent.of(self.columns, direction))

    @staticmethod
    def of(problems: Iterable[Problem]) -> "Seen":
        table = np.array([[_cell(problem, field) for field in _KEPT] for problem in problems], np.int32)
        return Seen({field.column: column for field, column in zip(_KEPT, table.T, strict=True)})

    @staticmethod
    def joined(some: Iterable["Seen | None"]) -> "Seen | None":
        known = [each.columns for each in some if each]
        columns = {name: np.concatenate([each[name] for each in known]) for name in next(iter(known), ())}
        return Seen(columns) if known else None

    def in_order(self) -> Columns:
        """Each problem once, sorted by layer, which compresses best."""
        table = np.array(list(self.columns.values()))
        table = table[:, np.lexsort(table[::-1])]
        return dict(zip(self.columns, table[:, np.diff(table, prepend=-1).any(axis=0)], strict=True))

    def has_layer(self, problem: Problem) -> bool:
        return tuple(_cell(problem, field) for field in _LAYER) in self._layers

    @cached_property
    def _layers(self) -> frozenset[tuple[int, ...]]:
        return frozenset(zip(*(self.columns[field.column].tolist() for field in _LAYER), strict=True))

    def novelty(self, problem: Problem) -> tuple[str, ...]:
        row = {field.column: _cell(problem, field) for field in _KEPT}
        extent = self._extent(row["direction"])
        if extent is None:
            return (f"the model was trained on no problem of the direction {problem.direction}",)
        sizes, reasons = _sizes(row, max), []
        if not extent.modes[row["precision"], row["layout"]]:
            reasons.append(f"the model was trained on no {problem.precision} problem in {problem.layout}")
        for (name, size), (least, most) in zip(sizes.items(), extent.ranges, strict=True):
            if not least / _BEYOND <= size <= most * _BEYOND:
                reasons.append(
                    f"the {name}, {_spelled(size)}, is outside the model's training data "
                    f"({_spelled(least)} to {_spelled(most)})"
                )
        if not reasons and extent.is_far(sizes):
            reasons.append("the model was trained on no problem that combines sizes like these")
        return tuple(reasons)


class _Extent:
    """Where the training problems of one direction lie."""

    def __init__(self, columns: Columns) -> None:
        self.modes = np.zeros((len(PRECISIONS), len(LAYOUTS)), bool)
        self.modes[columns["precision"], columns["layout"]] = True
        sizes = _sizes(columns, np.maximum.reduce)
        self.ranges = [(float(each.min()), float(each.max())) for each in sizes.values()]
        points = _logarithms(sizes)
        # In interleaved parts, since the first nearly always holds a neighbour.
        parts = -(-points.shape[1] // _COMPARED_AT_ONCE)
        self._parts = [points[:, part::parts].copy() for part in range(parts)]

    @staticmethod
    def of(columns: Columns, direction: int) -> "_Extent | None":
        own = columns["direction"] == direction
        return _Extent({name: column[own] for name, column in columns.items()}) if own.any() else None

    def is_far(self, sizes: Mapping[str, float]) -> bool:
        own = _logarithms(sizes)[:, None]
        differences = (part - own for part in self._parts)
        return all(np.einsum("ij,ij->j", each, each).min() > _FAR**2 for each in differences)


def _logarithms(sizes: Mapping[str, Any]) -> NDArray[np.float32]:
    return np.log2(np.array([size for name, size in sizes.items() if name != _MULTIPLICATIONS], np.float32))


def _spelled(size: float) -> str:
    return f"{size:,.0f}" if size < 1e7 else f"{size:.1e}"
