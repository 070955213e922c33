"""A problem as one row of a table. Datasets, benchmark results, workloads and models all go by `FIELDS`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from algosel.problem.geometry import Problem

UNEVEN_SAME = -1  # in the padding's columns


class Field(NamedTuple):
    column: str
    type: type
    default: int | str | None = None  # what a file without the column means; None for a size that is needed
    part_of: str = ""  # the argument of Problem that has a number for each side
    side: int = 0  # which of them, counted from the end

    @property
    def argument(self) -> str:
        return self.part_of or self.column


# Stored models count on this order, so a new field goes to the end.
FIELDS = (
    Field("n", int, 1),
    *(Field(size, int) for size in "chwkrs"),
    Field("stride_h", int, 1, "stride", -2),
    Field("stride_w", int, 1, "stride", -1),
    Field("pad_h", int, 0, "padding", -2),
    Field("pad_w", int, 0, "padding", -1),
    Field("dil_h", int, 1, "dilation", -2),
    Field("dil_w", int, 1, "dilation", -1),
    Field("groups", int, 1),
    Field("precision", str, "fp32"),
    Field("layout", str, "nchw"),
    Field("weight_layout", str, ""),  # the same as `layout`
    Field("bias", bool, False),
    Field("activation", str, ""),  # none
    Field("d", int, 1),
    Field("t", int, 1),
    Field("stride_d", int, 1, "stride", -3),
    Field("pad_d", int, 0, "padding", -3),
    Field("dil_d", int, 1, "dilation", -3),
    Field("direction", str, "forward"),
    Field("residual", bool, False),
)
COLUMNS = tuple(field.column for field in FIELDS)
REQUIRED = tuple(field.column for field in FIELDS if field.default is None)
# The columns of a 2-D problem's stride, padding and dilation.
PAIRS = {
    whole: tuple(field.column for field in FIELDS if field.part_of == whole and field.side >= -2)
    for whole in dict.fromkeys(field.part_of for field in FIELDS if field.part_of)
}
_OUTERMOST_FIRST = sorted(FIELDS, key=lambda field: field.side)


def row_of(problem: Problem) -> tuple[Any, ...]:
    """The value under each of `COLUMNS`."""
    return tuple([_cell(problem, field) for field in FIELDS])


def _cell(problem: Problem, field: Field) -> Any:
    value = getattr(problem, field.argument)
    if value is None or -field.side > problem.rank:
        return field.default
    if not field.part_of:
        return value
    return UNEVEN_SAME if value == "same" else value[field.side]


def problem_of(row: Mapping[str, Any]) -> Problem:
    """From values by column. A column that is absent has its default, so older files read as they were."""
    arguments: dict[str, Any] = {}
    rank = 2 if (row.get("d", 1), row.get("t", 1), row.get("pad_d", 0)) == (1, 1, 0) else 3
    for field in _OUTERMOST_FIRST:
        value = row.get(field.column, field.default)
        if not field.part_of:
            arguments[field.column] = None if value == "" else value
        elif -field.side <= rank:
            arguments.setdefault(field.part_of, []).append(value)
    if arguments["padding"][-2] == UNEVEN_SAME:
        arguments["padding"] = "same"
    return Problem(**arguments)
