"""Which problems of a workload to time, and in what order."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from algosel.errors import ArgumentError
from algosel.problem import LAYOUTS, PRECISIONS, check_choice
from algosel.workloads import Layer, transposed

DENSE = ("pointwise", "spatial", "dense")


@dataclass(frozen=True, kw_only=True)
class Filters:
    """An empty one lets everything through."""

    names: Sequence[str] = ()
    kinds: Sequence[str] = ()
    precisions: Sequence[str] = ()
    layouts: Sequence[str] = ()
    batches: Sequence[int] = ()
    directions: Sequence[str] = ()

    def __post_init__(self) -> None:
        for precision in self.precisions:
            check_choice("--precision", precision, PRECISIONS)
        for layout in self.layouts:
            check_choice("--layout", layout, LAYOUTS)

    @property
    def problem_fields(self) -> dict[str, Sequence[Any]]:
        return {
            "precision": self.precisions,
            "layout": self.layouts,
            "n": self.batches,
            "direction": self.directions,
        }

    def passes(self, case: Layer) -> bool:
        return self.passes_labels(case) and all(
            not values or _value(case, field) in values for field, values in self.problem_fields.items()
        )

    def passes_labels(self, case: Layer) -> bool:
        kind_passes = case.kind in self.kinds or ("dense" in self.kinds and case.kind in DENSE)
        return (not self.names or case.name in self.names) and (not self.kinds or kind_passes)


def is_transposed(case: Layer) -> bool:
    return case.kind.startswith(transposed.KIND)


def direction_of(case: Layer) -> str:
    """The layer's own: a transposed layer's forward pass is its problem's input gradient."""
    return str(_value(case, "direction"))


def mode_of(case: Layer) -> str:
    return f"{case.problem.precision} {case.problem.layout.upper()}"


def choose(layers: Iterable[Layer], filters: Filters) -> list[Layer]:
    """The distinct problems, with no bias, residual or activation, and weights in the input's layout.

    A precision, layout, batch size or direction that no layer has is given to them all, since most
    workloads state only shapes.
    """
    cases = [_changed(replace(each, count=1), bias=False, activation=None, residual=False) for each in layers]
    for name in filters.names:
        check_choice("--name", name, sorted({case.name for case in cases}))
    for kind in filters.kinds:
        check_choice("--family", kind, sorted({"dense", *(case.kind for case in cases)}))
    cases = [case for case in cases if filters.passes_labels(case)]
    if not cases:
        raise ArgumentError("no layer of the workload passes the filters")
    for field, values in filters.problem_fields.items():
        if values:
            cases = [case for value in values for case in _having(cases, field, value)]
    distinct: dict[object, Layer] = {}
    for case in cases:
        plain = _changed(case, weight_layout=None)
        distinct.setdefault((plain.problem, is_transposed(plain)), plain)
    return list(distinct.values())


def interleave(cases: Iterable[Layer]) -> list[Layer]:
    """One case of each direction, kind and mode first, then so that a run cut short is a fair sample."""
    groups = defaultdict(list)
    for case in cases:
        groups[case.problem.direction, case.kind, mode_of(case)].append(case)
    shuffler = random.Random(0)
    placed = []
    for group in groups.values():
        shuffler.shuffle(group)
        placed += [(index / len(group), case) for index, case in enumerate(group)]
    return [case for _, case in sorted(placed, key=lambda pair: pair[0])]


def _having(cases: list[Layer], field: str, value: Any) -> list[Layer]:
    found = [case for case in cases if _value(case, field) == value]
    return found or [_changed(case, **{field: _turned(case, value)}) for case in cases]


def _value(case: Layer, field: str) -> Any:
    return _turned(case, getattr(case.problem, field))


def _turned(case: Layer, value: Any) -> Any:
    """A direction from the layer's terms into its problem's, or back. Other values pass through."""
    return transposed.SWAPPED.get(value, value) if is_transposed(case) else value


def _changed(case: Layer, **changes: Any) -> Layer:
    return replace(case, problem=replace(case.problem, **changes))
