"""Cell values as people write them, turned into a Problem."""

import re
import reprlib
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from algosel.errors import ArgumentError
from algosel.problem import ACTIVATIONS, LARGEST_SIZE, Problem, as_integer, ranks
from algosel.workloads import transposed, words
from algosel.workloads.columns import DEPTHS, HALVES, SHAPES, missing_from

LARGEST_COUNT = 10**18

_ACTIVATIONS = {"none": None, "swish": "silu", "hswish": "hardswish"}
_ACTIVATIONS |= {words.squeezed(each): each for each in ACTIVATIONS if each}
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'’\s])\d{3}(\1\d{3})*(?:(?!\1)[.,]0+)?")  # noqa: RUF001
_DECIMAL_COMMA = re.compile(r"\d+,0+")
_DECIMAL = re.compile(r"[+-]?\d+([.,]\d*)?(e[+-]?\d{1,6})?", re.IGNORECASE)


class _OneNumber(tuple[int, ...]):
    """A pair that was written as one number, which in a 3-D layer stands for the depth too."""


def integer(field: str, value: Any, most: int = LARGEST_SIZE) -> int:
    """Every number of a workload or a flag comes through here, so none that is absurd gets further."""
    text = str(value).strip().removeprefix("'")
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", text):
        whole = text[:-4]
        raise ArgumentError(f"{field} is {text!r}, which may mean {whole} or {whole}000; write one of these")
    if isinstance(value, str) and (grouped := _GROUPED.fullmatch(text)):
        text = text.replace(grouped[1], "")
    if _DECIMAL.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        if not -most <= number <= most:
            raise ArgumentError(f"{field} is {number:.12g}, beyond the limit of {most:,}")
        if number == int(number):
            return int(number)
    raise ArgumentError(f"{field} must be a whole number, got {reprlib.repr(value)}")


def _items(value: Any) -> list[Any]:
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    if bracketed := re.fullmatch(r"(?:torch\.Size\()?[(\[](.*?),?[)\]]\)?", value):
        return bracketed[1].split(",")
    is_one_number = _DECIMAL_COMMA.fullmatch(value) or _GROUPED.fullmatch(value)
    return [value] if is_one_number else re.split("[xX,\N{MULTIPLICATION SIGN}]", value)


def _shape(field: str, value: Any) -> tuple[int, ...]:
    if len(items := _items(value)) not in (3, 4, 5):
        raise ArgumentError(
            f"{field} must be four whole numbers, such as 8x64x56x56, or three for a 1-D layer and five for "
            f"a 3-D one; got {reprlib.repr(value)}"
        )
    return tuple(integer(field, item) for item in items)


def _sides(field: str, value: Any) -> tuple[int, ...]:
    items = _items(value)
    if not 0 < len(items) <= (3 if field in HALVES else 2):  # an image size of three may start with channels
        raise _wrong_sides(field, reprlib.repr(value))
    sides = tuple(integer(field, item) for item in items)
    return _OneNumber(sides * 2) if len(sides) == 1 else sides


def _wrong_sides(field: str, got: str) -> ArgumentError:
    deeper = ", or three in a 3-D layer" * (field in HALVES)
    return ArgumentError(f"{field} must be one whole number or two, such as 2x1{deeper}; got {got}")


def parse(field: str, value: Any) -> Any:
    """The value of one cell, in the form that Problem takes."""
    if field in ("name", "family"):
        return str(value)
    word = str(value).lower()
    if field in ("precision", "layout", "weight_layout", "direction"):
        found = words.meaning(word)
        return found[1] if found and found[0] in (field, field.removeprefix("weight_")) else word
    if field == "activation":
        word = word.removeprefix("torch.")
        return _ACTIVATIONS.get(words.squeezed(word), word)
    if field in ("bias", "residual", "transposed"):
        if word not in (*words.TRUE, *words.FALSE):
            raise ArgumentError(f"{field} must be true or false, got {reprlib.repr(value)}")
        return word in words.TRUE
    if field == "padding" and word in ("same", "valid"):
        return word
    if field.startswith("output_padding") and not re.search("[1-9]", word):  # however a tool writes none
        return _OneNumber((0, 0)) if field in HALVES else 0
    if field == "count":
        return as_integer(field, integer(field, value, LARGEST_COUNT), 1)
    if field == "length":
        return 1, integer(field, value)
    if field in HALVES or field == "image_size":
        return _sides(field, value)
    return _shape(field, value) if field in SHAPES else integer(field, value)


def _rank(values: dict[str, Any]) -> int:
    """Takes a stated one out of `values`. Three numbers alone might as well be an image without a batch."""
    lengths = [len(values.get(whole, ())) for whole in ("input", "weight")]
    stated = values.pop("rank", 2)
    if stated == 3 or 5 in lengths:
        if {3, 4}.intersection(lengths) or "length" in values:
            raise ArgumentError("the input and the weight of a 3-D layer must be five whole numbers each")
        return 3
    is_stated = stated == 1 or "length" in values
    if 3 in lengths and (4 in lengths or not (is_stated or lengths == [3, 3])):
        whole = "input" if lengths[0] == 3 else "weight"
        raise ArgumentError(f"{whole} must be four whole numbers, unless both input and weight have three")
    return 1 if is_stated or 3 in lengths else 2


def _lengthwise(values: Mapping[str, Any]) -> dict[str, Any]:
    """A 1-D layer's values for a height of 1. One number, which is parsed as a pair, is the length's."""
    result = {"r": 1, **values} if "s" in values else dict(values)
    if (result.get("h", 1), result.get("r", 1)) != (1, 1):
        raise ArgumentError("a 1-D layer has no height: its sizes are w and s")
    for name, neutral in {"kernel_size": 1, **ranks.NEUTRAL}.items():
        if not isinstance(sides := result.get(name, ""), str):
            if sides[0] not in (neutral, sides[-1]) or len(sides) > 2:
                raise ArgumentError(
                    f"the {name} of a 1-D layer is one number, got {'x'.join(map(str, sides))}"
                )
            result[name] = neutral, sides[-1]
    return result


def at_rank(values: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """With a number for each side of the layer's problem, and the filter's sizes under their own names."""
    result, count = dict(values), max(rank, 2)
    for name in HALVES:
        sides = result.get(name)
        if isinstance(sides, _OneNumber):
            result[name] = sides[:1] * count
        elif isinstance(sides, tuple) and len(sides) != count:
            raise _wrong_sides(name, "x".join(map(str, sides)))
    if rank < 3 and (result.get("d", 1), result.get("t", 1)) != (1, 1):
        raise ArgumentError("only a 3-D layer has the depths d and t; give it shapes of five numbers")
    if rank == 1:
        result = _lengthwise(result)
    if "kernel_size" in result:
        result.update(zip("trs"[-count:], result.pop("kernel_size"), strict=True))
    return result


def _join_halves(arguments: dict[str, Any], rank: int) -> None:
    """Replaces the columns of single sides with the whole that they make."""
    for whole, halves in HALVES.items():
        parts = (DEPTHS[whole], *halves)[-max(rank, 2) :]
        given = [part for part in parts if part in arguments]
        if whole in arguments and given:
            raise ArgumentError(f"both {whole} and {given[0]} are given; keep one")
        if given and (absent := [part for part in parts if part not in arguments]):
            raise ArgumentError(f"{given[0]} is given without {absent[0]}{' in a 3-D layer' * (rank == 3)}")
        if given:
            arguments[whole] = tuple(arguments.pop(part) for part in parts)


def make_problem(values: Mapping[str, Any]) -> Problem:
    """From parsed cells. A pair may come whole or by halves; what is left out has Problem's default."""
    arguments = {"n": 1, **values}
    rank = _rank(arguments)
    for whole in SHAPES.keys() & values.keys():
        shape = arguments.pop(whole)
        if len(shape) == 5:
            arguments["d" if whole == "input" else "t"] = shape[2]
        shape = (*shape[:2], *ranks.planar(shape[2:])[-2:])
        arguments.update(zip(SHAPES[whole], shape, strict=True))
    if rank == 1:
        arguments = _lengthwise(arguments)
    group_c = arguments.pop("group_c", None)
    if group_c is not None and arguments.get("transposed"):  # its weight is C x K / groups x R x S
        if arguments.setdefault("c", arguments["k"]) != arguments["k"]:
            raise ArgumentError(
                f"the weight takes {arguments['k']} channels, and the input has {arguments['c']}"
            )
        arguments["k"] = group_c * as_integer("groups", arguments.get("groups", 1), 1)
    _join_halves(arguments, rank)
    arguments = at_rank(arguments, max(rank, 2))
    if missing := missing_from(arguments) + [name for name in "dt" if rank == 3 and name not in arguments]:
        raise ArgumentError(f"no value for {', '.join(missing)}")
    problem = transposed.problem_of(rank=max(rank, 2), **arguments)
    if group_c not in (None, problem.group_c):
        raise ArgumentError(f"the weight has {group_c} channels, and a group of the input {problem.group_c}")
    return problem


def _check_padding(cells: Mapping[str, Any]) -> None:
    """Only a padding can be 0, so only there is "1,0" both a number and a pair. The row's others may tell."""
    text = str(cells.get("padding"))
    if re.fullmatch(r"[1-9]\d*,0", text) and not any(
        _DECIMAL_COMMA.fullmatch(str(cell)) for field, cell in cells.items() if field != "padding"
    ):
        raise ArgumentError(f"padding is {text!r}, which may mean {text[:-2]} or {text[:-2]}x0; write one")


def parse_row(cells: Mapping[str, Any]) -> dict[str, Any]:
    _check_padding(cells)
    return {field: parse(field, cell) for field, cell in cells.items()}
