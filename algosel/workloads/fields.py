"""Cell values as people write them, turned into a Problem."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any

from algosel.errors import ArgumentError, ArgumentTypeError, FileError
from algosel.problem import Problem, as_integer
from algosel.workloads.columns import HALVES, SHAPES, missing_from
from algosel.workloads.layer import Layer, kind_of

_LAYOUTS = {"channels_last": "nhwc", "channels_first": "nchw", "contiguous_format": "nchw"}
_WORDS: dict[str, dict[str, Any]] = {
    "precision": {
        **dict.fromkeys(("float32", "float", "f32", "single"), "fp32"),
        **dict.fromkeys(("float16", "half", "f16"), "fp16"),
        **dict.fromkeys(("bfloat16", "bfp16"), "bf16"),
        **dict.fromkeys(("tfloat32", "tensorfloat32"), "tf32"),
    },
    "layout": _LAYOUTS,
    "weight_layout": {**_LAYOUTS, "kcrs": "nchw", "krsc": "nhwc"},
    "activation": {"none": None, "swish": "silu"},
    "bias": {
        **dict.fromkeys(("true", "yes", "y", "1", "1.0", "1,0"), True),
        **dict.fromkeys(("false", "no", "n", "0", "0.0", "0,0"), False),
    },
}
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'’\s])\d{3}(\1\d{3})*(?:(?!\1)[.,]0+)?")  # noqa: RUF001
_DECIMAL_COMMA = re.compile(r"\d+,0+")
_DECIMAL = re.compile(r"[+-]?\d{1,20}([.,]\d{0,20})?(e[+-]?\d{1,2})?", re.IGNORECASE)


def integer(field: str, value: Any) -> int:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    text = str(value).strip().removeprefix("'")
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", text):
        whole = text[:-4]
        raise ArgumentError(f"{field} is {text!r}, which may mean {whole} or {whole}000; write one of these")
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    if _DECIMAL.fullmatch(text) and (number := Decimal(text.replace(",", "."))) == int(number):
        return int(number)
    raise ArgumentError(f"{field} must be a whole number, got {value!r}")


def _items(value: Any) -> list[Any]:
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    if bracketed := re.fullmatch(r"(?:torch\.Size\()?[(\[](.*?),?[)\]]\)?", value):
        return bracketed[1].split(",")
    is_one_number = _DECIMAL_COMMA.fullmatch(value) or _GROUPED.fullmatch(value)
    return [value] if is_one_number else re.split("[xX,\N{MULTIPLICATION SIGN}]", value)


def _shape(field: str, value: Any) -> tuple[int, ...]:
    if len(items := _items(value)) != 4:
        raise ArgumentError(f"{field} must be four whole numbers, such as 8x64x56x56; got {value!r}")
    return tuple(integer(field, item) for item in items)


def _pair(field: str, value: Any) -> tuple[int, int]:
    items = _items(value)
    if len(items) not in (1, 2):
        raise ArgumentError(f"{field} must be one whole number or two, such as 2x1; got {value!r}")
    return integer(field, items[0]), integer(field, items[-1])


def parse(field: str, value: Any) -> Any:
    """The value of one cell, in the form that Problem takes."""
    if field in ("name", "family"):
        return str(value)
    word = str(value).lower()
    if field in _WORDS:
        word = re.sub(r"^(torch|np|numpy)\.|(?<=[a-z])[- ](?=\d)", "", word)
    if field == "bias" and word not in _WORDS[field]:
        raise ArgumentError(f"bias must be true or false, got {value!r}")
    if field in _WORDS:
        return _WORDS[field].get(word, word)
    if field == "padding" and word in ("same", "valid"):
        return word
    if field == "count":
        return as_integer(field, integer(field, value), 1)
    if field in HALVES or field == "image_size":
        return _pair(field, value)
    return _shape(field, value) if field in SHAPES else integer(field, value)


def make_problem(values: Mapping[str, Any]) -> Problem:
    """From parsed cells. A pair may come whole or by halves; what is left out has Problem's default."""
    arguments = {"n": 1, **values}
    for whole in SHAPES.keys() & values.keys():
        arguments.update(zip(SHAPES[whole], arguments.pop(whole), strict=True))
    group_c = arguments.pop("group_c", None)
    for whole, halves in HALVES.items():
        given = [half for half in halves if half in arguments]
        if whole in arguments and given:
            raise ArgumentError(f"both {whole} and {given[0]} are given; keep one")
        if len(given) == 1:
            raise ArgumentError(f"{given[0]} is given without {halves[given[0] == halves[0]]}")
        if given:
            arguments[whole] = tuple(arguments.pop(half) for half in halves)
    if "kernel_size" in arguments:
        arguments["r"], arguments["s"] = arguments.pop("kernel_size")
    if missing := missing_from(arguments):
        raise ArgumentError(f"no value for {', '.join(missing)}")
    problem = Problem(**arguments)
    if group_c not in (None, problem.group_c):
        raise ArgumentError(f"the weight has {group_c} channels, and a group of the input {problem.group_c}")
    return problem


@contextmanager
def blaming(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        raise FileError(f"{path}:{line}: {error}") from error


def _check_padding(cells: Mapping[str, Any]) -> None:
    """Only a padding can be 0, so only there is "1,0" both a number and a pair. The row's others may tell."""
    text = str(cells.get("padding"))
    if re.fullmatch(r"[1-9]\d*,0", text) and not any(
        _DECIMAL_COMMA.fullmatch(str(cell)) for field, cell in cells.items() if field != "padding"
    ):
        raise ArgumentError(f"padding is {text!r}, which may mean {text[:-2]} or {text[:-2]}x0; write one")


def make_layer(line: int, columns: Sequence[str | None], cells: Sequence[Any]) -> Layer:
    pairs = zip(columns, cells, strict=False)
    given = {field: cell for field, cell in pairs if field and cell not in (None, "")}
    _check_padding(given)
    values = {field: parse(field, cell) for field, cell in given.items()}
    if "n" in columns and "n" not in values:  # as under a merged cell, where the default would be a misread
        raise ArgumentError("no value for n")
    name, kind, count = values.pop("name", f"line {line}"), values.pop("family", ""), values.pop("count", 1)
    problem = make_problem(values)
    return Layer(name, kind or kind_of(problem), count, problem)
