"""Column names and cell values as people write them, turned into a Problem."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

from algosel.errors import ArgumentError, ArgumentTypeError, FileError
from algosel.problem import Problem, as_integer
from algosel.workloads.layer import Layer, family_of

_OTHER_NAMES = {
    "name": "layer layer_name network model",
    "family": "",
    "count": "repeats calls",
    "n": "batch batch_size minibatch",
    "c": "in_channels input_channels channels c_in in_c ic",
    "h": "height in_height input_height in_h input_h h_in ih",
    "w": "width in_width input_width in_w input_w w_in iw",
    "k": "out_channels output_channels filters num_filters c_out out_c oc",
    "r": "kernel_h kernel_height kernel_size_h filter_h filter_height kh",
    "s": "kernel_w kernel_width kernel_size_w filter_w filter_width kw",
    "kernel_size": "kernel kernel_shape filter_size",
    "stride": "strides",
    "stride_h": "stride_height stride_y h_stride sh",
    "stride_w": "stride_width stride_x w_stride sw",
    "padding": "pad pads",
    "pad_h": "padding_h pad_height padding_height pad_y h_pad ph",
    "pad_w": "padding_w pad_width padding_width pad_x w_pad pw",
    "dilation": "dil dilations",
    "dil_h": "dilation_h dilation_height dilation_y dh",
    "dil_w": "dilation_w dilation_width dilation_x dw",
    "groups": "group group_count num_groups g",
    "precision": "dtype data_type",
    "layout": "memory_format data_format",
    "weight_layout": "filter_layout",
    "bias": "has_bias use_bias",
    "activation": "",
}
HALVES = {
    "kernel_size": ("r", "s"),
    "stride": ("stride_h", "stride_w"),
    "padding": ("pad_h", "pad_w"),
    "dilation": ("dil_h", "dil_w"),
}
_REQUIRED = ("c", "h", "w", "k", "r", "s")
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
_DECIMAL = re.compile(r"[+-]?\d{1,20}([.,]\d{0,20})?(e[+-]?\d{1,2})?", re.IGNORECASE)


def _squeezed(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


_FIELDS = {
    _squeezed(name): field for field, others in _OTHER_NAMES.items() for name in (field, *others.split())
}


@lru_cache(maxsize=1024)
def field_named(name: str) -> str | None:
    return _FIELDS.get(_squeezed(name))


def recognise(names: Iterable[str]) -> list[str | None]:
    """The field under each name. Other names are ignored, unless one looks like a field's, mistyped."""
    names = list(names)
    found = [field_named(name) for name in names]
    for index, (name, field) in enumerate(zip(names, found, strict=True)):
        if field is None:
            for near in _near_fields(name):
                if near not in found and not set(HALVES.get(near, ())) & set(found):
                    raise ArgumentError(f"{name!r} is not a known column; did you mean {near!r}?")
        elif (first := found.index(field)) != index and field != "name":
            raise ArgumentError(f"both {names[first]!r} and {name!r} give {field}")
    return found


@lru_cache(maxsize=1024)
def _near_fields(name: str) -> tuple[str, ...]:
    near = difflib.get_close_matches(_squeezed(name), _FIELDS, n=1, cutoff=0.82)
    return tuple(_FIELDS[each] for each in near if _FIELDS[each] not in ("name", "family"))


def missing_from(fields: Iterable[str | None]) -> list[str]:
    given = set(fields)
    if "kernel_size" in given:
        given.update(HALVES["kernel_size"])
    return [field for field in _REQUIRED if field not in given]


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


def _pair(field: str, value: Any) -> tuple[int, int]:
    items = value if isinstance(value, list) else [value]
    if isinstance(value, str):
        bracketed = re.fullmatch(r"[(\[](.*?),?[)\]]", value)
        items = bracketed[1].split(",") if bracketed else re.split("[xX\N{MULTIPLICATION SIGN}]", value)
    if len(items) not in (1, 2):
        raise ArgumentError(f"{field} must be one whole number or two, such as 2x1; got {value!r}")
    return integer(field, items[0]), integer(field, items[-1])


def parse(field: str, value: Any) -> Any:
    """The value of one cell, in the form that Problem takes."""
    if field in ("name", "family"):
        return str(value)
    word = str(value).lower().removeprefix("torch.")
    if field == "bias" and word not in _WORDS[field]:
        raise ArgumentError(f"bias must be true or false, got {value!r}")
    if field in _WORDS:
        return _WORDS[field].get(word, word)
    if field == "padding" and word in ("same", "valid"):
        return word
    if field == "count":
        return as_integer(field, integer(field, value), 1)
    return _pair(field, value) if field in HALVES else integer(field, value)


def make_problem(values: Mapping[str, Any]) -> Problem:
    """From parsed cells. A pair may come whole or by halves; what is left out has Problem's default."""
    arguments = {"n": 1, **values}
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
    return Problem(**arguments)


@contextmanager
def blaming(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        raise FileError(f"{path}:{line}: {error}") from error


def make_layer(line: int, columns: Sequence[str | None], cells: Sequence[Any]) -> Layer:
    given = ((field, cell) for field, cell in zip(columns, cells, strict=False) if cell not in (None, ""))
    values = {field: parse(field, cell) for field, cell in given if field}
    if "n" in columns and "n" not in values:  # as under a merged cell, where the default would be a misread
        raise ArgumentError("no value for n")
    name, family, count = values.pop("name", f"line {line}"), values.pop("family", ""), values.pop("count", 1)
    problem = make_problem(values)
    return Layer(name, family or family_of(problem), count, problem)
