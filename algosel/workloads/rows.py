"""A row of a table or an object of JSON, as a layer.

Tools put a type, a layout or a direction under any name. So the cells of unknown columns are looked at too.
"""

import re
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from algosel.errors import ArgumentError
from algosel.problem import Problem
from algosel.workloads import columns, fields, transposed, words
from algosel.workloads.reading import Place, Reading

Cell = tuple[str, Any]  # after the name of its column

# Under such a name, any cell is likely to be about this field.
_HINTS = {
    "precision": "dtype|datatype|precision|quant|^(prec|bits|bitwidth)$",
    "layout": "layout|format$",
    "direction": "direction|^(dir|forw)$",
}
_TRANSPOSED = re.compile(
    r"(aten|nn|torchnn)?(conv([123]d)?transposed?|transposed?conv(olution)?|deconv(olution)?)([123]d)?"
    r"|trans(posed)?"
)
_ONE_DIMENSIONAL = re.compile(r"\w*conv\w*1d\w*")
_THREE_DIMENSIONAL = re.compile(r"\w*(conv(olution)?(transposed?)?3d|ncdhw|ndhwc|channelslast3d)\w*")
_OTHER_OPERATORS = re.compile(r"\w*(transpos|deconv)\w*|(adaptive|global)?(max|avg|average)?pool(ing)?(\dd)?")
# These are as often a time and a number of channels. Only beside a short depth are they the filter's.
_DOUBTFUL_DEPTHS = {"t", "filterdepth"}
_SHORT_DEPTHS = {"d", "ind", "inputd", "din"}


def add(reading: Reading, line: int, cells: Sequence[Cell], context: Sequence[Cell] = ()) -> None:
    """`context` is what stands around the layer, and may state its type, layout or direction."""
    names = (str(cell) for name, cell in cells if columns.field_named(name) == "name" and _is_filled(cell))
    place = Place([*names, ""][0], line)
    with reading.attempt(place):
        named = columns.recognise(tuple(name for name, _ in cells))
        given, others = {}, []
        for field, (name, cell) in zip(named, cells, strict=True):
            if not _is_filled(cell):
                continue
            # CUTLASS calls the input "Activation".
            if field is None or (field == "activation" and words.stated(cell)):
                others.append((name, cell))
            elif field == "residual" and str(cell).lower() not in (*words.TRUE, *words.FALSE):
                # It is as often an error of a fit, or the name of a block.
                reading.remark(place, f"{name!r} is neither true nor false, and is ignored")
            else:
                given[field] = cell
        if "n" in named and "n" not in given:  # as under a merged cell, where the default would be a misread
            raise ArgumentError("no value for n")
        is_1d = any(_names(_ONE_DIMENSIONAL, *each) for each in others)
        is_3d = any(_names(_THREE_DIMENSIONAL, *each) for each in (*others, ("layout", given.get("layout"))))
        if naming := [each for each in others if _names(_TRANSPOSED, *each)]:
            others = [each for each in others if each not in naming]
            given.setdefault("transposed", True)
        _check_operator(others)
        values = fields.parse_row(given)
        if is_3d or _has_depth(values, others):
            values |= _depths(others, values) | {"rank": 3}
        elif depth := _ignored_depth(others):
            reading.remark(place, f"{depth!r} is ignored; for a 3-D layer, name the depths 'd' and 't'")
        others += context
        values = _described(others) | values
        if (
            is_1d
            and values.get("h", 1) == 1
            and "image_size" not in values
            and len(values.get("input", ())) < 4
        ):
            values["rank"] = 1
        name, kind, count = values.pop("name", place.name), values.pop("family", ""), values.pop("count", 1)
        problem, place = fields.make_problem(values), Place(name, line)
        if values.get("transposed"):
            kind = kind or transposed.kind_of(problem)
        reading.add(place, problem, count, kind)
        for name, cell in others:
            if field := _contradicted(name, cell, problem, values):
                said = f"{name!r} says {reprlib.repr(cell)}"
                reading.remark(
                    place, f"{said}, which is ignored; {field} is read as {_read(field, problem, values)}"
                )


def _is_filled(cell: Any) -> bool:
    return cell not in (None, "")


def _names(operator: re.Pattern[str], name: str, cell: Any) -> bool:
    return columns.is_describing(name) and bool(operator.fullmatch(words.squeezed(str(cell))))


def _check_operator(cells: Sequence[Cell]) -> None:
    """Refuses a row that says it is no convolution that algosel runs."""
    for name, cell in cells:
        if _names(_OTHER_OPERATORS, name, cell):
            raise ArgumentError(f"{name!r} says {reprlib.repr(cell)}, which algosel does not run")


def _has_depth(values: dict[str, Any], cells: Sequence[Cell]) -> bool:
    """Whether the row's numbers make it 3-D. A column such as "d" or "t" alone may mean something else."""
    if len(values.get("kernel_size", ())) == 3 and _of_depth(cells, "d"):
        return True
    if 5 in (len(values.get("input", ())), len(values.get("weight", ()))):
        return True
    doubtful = () if any(words.squeezed(name) in _SHORT_DEPTHS for name, _ in cells) else _DOUBTFUL_DEPTHS
    filters = [each for each in _of_depth(cells, "t") if words.squeezed(each[0]) not in doubtful]
    if not filters:
        return False
    deep = (_exceeds(1, *each) for each in (*filters, *_of_depth(cells, "d")))
    is_padded = any(_exceeds(0, *each) for each in _of_depth(cells, "pad_d"))
    return any(deep) or is_padded or len(values.get("padding", ())) == 3


def _ignored_depth(cells: Sequence[Cell]) -> str | None:
    """The column of an input's depth in a row that is read as 2-D, if another column suggests a volume."""
    others = {words.squeezed(name) for name, _ in cells if columns.depth_named(name) not in (None, "d")}
    deep = (name for name, cell in _of_depth(cells, "d") if _exceeds(1, name, cell))
    return next((name for name in deep if others and (words.squeezed(name), *others) != ("depth", "t")), None)


def _of_depth(cells: Sequence[Cell], field: str) -> list[Cell]:
    return [each for each in cells if columns.depth_named(each[0]) == field]


def _exceeds(least: int, name: str, cell: Any) -> bool:
    with suppress(ArgumentError):
        return fields.integer(name, cell) > least
    return False


def _depths(cells: Sequence[Cell], values: dict[str, Any]) -> dict[str, int]:
    """Those that no whole shape gives."""
    depths: dict[str, int] = {}
    for name, cell in cells:
        if (field := columns.depth_named(name)) and {"d": "input", "t": "weight"}.get(field) not in values:
            if field in depths:
                raise ArgumentError(f"both {_of_depth(cells, field)[0][0]!r} and {name!r} give {field}")
            depths[field] = fields.parse(field, cell)
    return depths


def _stated(name: str, cell: Any) -> dict[str, str]:
    found = words.stated(cell)
    if "layout" in found and words.squeezed(name).startswith(("filter", "wei")):
        found["weight_layout"] = found.pop("layout")
    return found


def _described(cells: Sequence[Cell]) -> dict[str, Any]:
    """The first column that states a field gives it. The output's come last: its type may be wider."""
    values: dict[str, Any] = {}
    for name, cell in sorted(cells, key=lambda each: each[0].lower().startswith("out")):
        if columns.is_describing(name):
            values = _stated(name, cell) | values
    return values


def _read(field: str, problem: Problem, values: dict[str, Any]) -> Any:
    """In the row's terms: a transposed layer's direction is not its problem's."""
    return values.get(field, "forward") if field == "direction" else getattr(problem, field)


def _contradicted(name: str, cell: Any, problem: Problem, values: dict[str, Any]) -> str | None:
    """The field of which this cell says, or may say, something else than was read."""
    column = words.squeezed(name)
    is_set = str(cell).lower() in words.TRUE  # as under "channels_last"
    found = words.stated(name.removeprefix("is_")) if is_set else _stated(name, cell)
    if not found and str(cell).lower() not in (*words.FALSE, "none"):
        hinted = (field for field, hint in _HINTS.items() if re.search(hint, column))
        return next((field for field in hinted if field not in values), None)
    if found.get("precision") == "fp32" and (problem.precision == "tf32" or column.startswith("acc")):
        del found["precision"]  # tf32 is stored in float32, and every sum is kept in that
    return next((field for field, value in found.items() if _read(field, problem, values) != value), None)
