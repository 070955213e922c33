"""One convolution, as plain validated data."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any

from algosel.errors import ArgumentError, ArgumentTypeError

ELEMENT_BYTES = {"fp32": 4, "tf32": 4, "fp16": 2, "bf16": 2}
PRECISIONS = tuple(ELEMENT_BYTES)
LAYOUTS = ("nchw", "nhwc")
ACTIVATIONS = (None, "relu", "relu6", "silu", "gelu")
LARGEST_SIZE = 2**31 - 1  # kernels hold each single dimension in an int32

Pair = tuple[int, int]


def as_integer(name: str, value: Any, least: int) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise ArgumentTypeError(f"{name} must be an integer, got {value!r}")
    if number < least:
        raise ArgumentError(f"{name} must be at least {least}, got {number}")
    return number


def _size(name: str, value: Any, least: int) -> int:
    number = as_integer(name, value, least)
    if number > LARGEST_SIZE:
        raise ArgumentError(f"{name} must be at most {LARGEST_SIZE}, got {number}")
    return number


def _pair(name: str, value: Any, least: int) -> Pair:
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str)
    items = list(value) if is_sequence or getattr(value, "ndim", 0) == 1 else [value]
    if len(items) not in (1, 2):
        raise ArgumentError(f"{name} must be one integer or two, got {value!r}")
    return _size(name, items[0], least), _size(name, items[-1], least)


def check_choice(name: str, value: Any, valid: Collection[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in valid:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, valid))}; got {value!r}")


class _Derived:
    """What follows from a problem's fields. It is worked out once, as every estimate reads it many times."""

    span: Pair  # height and width of the dilated filter
    pad: Pair  # zeros above and to the left
    pad_after: Pair  # zeros below and to the right
    p: int  # output height
    q: int  # output width
    group_c: int
    group_k: int
    terms: int  # products summed into one output
    element_bytes: int
    flops: int
    input_bytes: int
    weight_bytes: int
    output_bytes: int
    least_bytes: int  # what any algorithm must move: each array once
    _hash: int


@dataclass(frozen=True, init=False)
class Problem(_Derived):
    """`n` images of `c x h x w` under `k` filters of `c / groups x r x s`.

    `layout` is the memory order of the input and of the output. `weight_layout` is the filters':
    "nchw" for KCRS, "nhwc" for KRSC, None for the same as `layout`. `padding` is stored as a pair,
    except for a "same" that is uneven, whose odd extra goes to the bottom and the right.
    """

    n: int
    c: int
    h: int
    w: int
    k: int
    r: int
    s: int
    stride: Pair
    padding: Pair | str
    dilation: Pair
    groups: int
    precision: str
    layout: str
    weight_layout: str
    bias: bool
    activation: str | None

    def __init__(
        self, *, n: int, c: int, h: int, w: int, k: int, r: int, s: int,
        stride: int | Sequence[int] = 1, padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1, groups: int = 1, precision: str = "fp32",
        layout: str = "nchw", weight_layout: str | None = None, bias: bool = False,
        activation: str | None = None,
    ) -> None:  # fmt: skip
        check_choice("precision", precision, PRECISIONS)
        check_choice("layout", layout, LAYOUTS)
        check_choice("weight_layout", weight_layout, (None, *LAYOUTS))
        check_choice("activation", activation, ACTIVATIONS)
        if getattr(bias, "shape", None) or bias not in (True, False):
            raise ArgumentTypeError(f"bias must be True or False, got {bias!r}")
        sizes = {"n": n, "c": c, "h": h, "w": w, "k": k, "r": r, "s": s, "groups": groups}
        state = vars(self)
        state.update({name: _size(name, value, 1) for name, value in sizes.items()})
        state.update(stride=_pair("stride", stride, 1), dilation=_pair("dilation", dilation, 1))
        state.update(precision=precision, layout=layout, weight_layout=weight_layout or layout)
        state["span"] = (self.r - 1) * self.dilation[0] + 1, (self.s - 1) * self.dilation[1] + 1
        state.update(padding=self._normal_padding(padding), bias=bool(bias), activation=activation)
        self._derive()
        self._check_fit()

    def _normal_padding(self, padding: int | Sequence[int] | str) -> Pair | str:
        if not isinstance(padding, str):
            return _pair("padding", padding, 0)
        check_choice("padding", padding, ("valid", "same"))
        if padding == "valid":
            return 0, 0
        if self.stride != (1, 1):
            raise ArgumentError(f"padding='same' needs stride 1, got stride {self.stride}")
        span_h, span_w = self.span
        return (span_h // 2, span_w // 2) if span_h % 2 and span_w % 2 else "same"

    def _check_fit(self) -> None:
        for name, count in (("input channels c", self.c), ("filters k", self.k)):
            if count % self.groups:
                raise ArgumentError(f"groups={self.groups} does not divide the {name}={count}")
        padded = self.h + self.pad[0] + self.pad_after[0], self.w + self.pad[1] + self.pad_after[1]
        if self.p < 1 or self.q < 1:
            raise ArgumentError(
                f"the {self.r}x{self.s} filter with dilation {self.dilation} spans "
                f"{self.span[0]}x{self.span[1]}, more than the padded input of {padded[0]}x{padded[1]}"
            )
        if max(padded) > LARGEST_SIZE:
            raise ArgumentError(f"padding {self.padding} makes the input larger than {LARGEST_SIZE} a side")

    def _derive(self) -> None:
        n, c, h, w, k, (span_h, span_w) = self.n, self.c, self.h, self.w, self.k, self.span
        if isinstance(self.padding, str):
            pad, pad_after = ((span_h - 1) // 2, (span_w - 1) // 2), (span_h // 2, span_w // 2)
        else:
            pad = pad_after = self.padding
        p = (h + pad[0] + pad_after[0] - span_h) // self.stride[0] + 1
        q = (w + pad[1] + pad_after[1] - span_w) // self.stride[1] + 1
        size, terms = ELEMENT_BYTES[self.precision], c // self.groups * self.r * self.s
        inputs, weights, outputs = n * c * h * w, k * terms, n * k * p * q
        # A string's hash differs between processes, and a problem is sent to others.
        mode = PRECISIONS.index(self.precision), self.layout == "nhwc", ACTIVATIONS.index(self.activation)
        vars(self).update(
            pad=pad, pad_after=pad_after, p=p, q=q, group_c=c // self.groups, group_k=k // self.groups,
            terms=terms, element_bytes=size, flops=2 * outputs * terms, input_bytes=inputs * size,
            weight_bytes=weights * size, output_bytes=outputs * size,
            least_bytes=(inputs + weights + outputs) * size,
            _hash=hash((n, c, h, w, k, terms, self.span, pad, self.stride, mode, self.bias)),
        )  # fmt: skip

    def __hash__(self) -> int:
        return self._hash

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        return self.n, self.c, self.h, self.w

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        return self.k, self.group_c, self.r, self.s

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        return self.n, self.k, self.p, self.q

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for JSON; `Problem(**problem.to_dict())` is the same problem."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    def __str__(self) -> str:
        parts = ["x".join(map(str, self.input_shape)), "*", "x".join(map(str, self.weight_shape))]
        for name, default in (("stride", 1), ("padding", 0), ("dilation", 1)):
            value = getattr(self, name)
            if isinstance(value, str):
                parts.append(f"{name} {value}")
            elif value != (default, default):
                parts.append(f"{name} {value[0]}" + ("" if value[0] == value[1] else f"x{value[1]}"))
        if self.groups > 1:
            parts.append(f"groups {self.groups}")
        parts += [self.precision, self.layout]
        if self.weight_layout != self.layout:
            parts.append(f"weights {self.weight_layout}")
        return " ".join(parts + ["bias"] * self.bias + [self.activation or ""]).rstrip()


def strides(shape: Sequence[int], layout: str) -> tuple[int, int, int, int]:
    """Element strides of a dense NCHW (or KCRS) `shape` stored in `layout`."""
    _, c, h, w = shape
    return (c * h * w, h * w, w, 1) if layout == "nchw" else (h * w * c, 1, w * c, c)
