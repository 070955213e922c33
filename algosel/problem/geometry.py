"""One convolution, as plain validated data."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from math import prod
from typing import Any

from algosel.errors import ArgumentError
from algosel.problem.activations import ACTIVATIONS, kind_and_slope, leaky_relu
from algosel.problem.checks import LARGEST_SIZE, Sides, as_flag, as_list, as_sides, as_size, check_choice
from algosel.problem.operands import ELEMENT_BYTES, LAYOUTS, PRECISIONS, Operand

# The roles that each direction reads, and the one that it computes.
FLOWS = {
    "forward": ("input", "weight", "output"),
    "input_grad": ("output", "weight", "input"),
    "weight_grad": ("input", "output", "weight"),
}
DIRECTIONS = tuple(FLOWS)
# Text and JSON leave these out at their defaults, and a 2-D problem's depths, so that a forward 2-D problem
# reads as it always has.
_SILENT_DEFAULTS = {"direction": "forward", "residual": False}


class _Derived:
    """What follows from a problem's fields. It is worked out once, as every estimate reads it many times."""

    rank: int  # 3 if any array has a depth, else 2; 1-D is 2-D with a height of 1
    span: Sides  # of the dilated filter
    pad: Sides  # zeros in front, above and to the left
    pad_after: Sides
    p: int  # output height
    q: int  # output width
    group_c: int
    group_k: int
    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    terms: int  # the most products that are summed into one value of the result
    element_bytes: int
    flops: int
    input_bytes: int
    weight_bytes: int
    output_bytes: int
    least_bytes: int  # what any algorithm must move: each large array once
    activation_kind: str | None  # the member of ACTIVATIONS, without a slope
    slope: float  # of "leaky_relu" below zero; 0 for the others
    _hash: int


@dataclass(frozen=True, init=False, repr=False)
class Problem(_Derived):
    """`n` images of `c x h x w` under `k` filters of `c / groups x r x s`; volumes add depths `d` and `t`.

    The sizes are always those of the forward convolution, and `direction` says which array is computed.
    `layout` is the memory order of the input and of the output. `weight_layout` is the filters':
    "nchw" for KCRS, "nhwc" for KRSC, None for the same as `layout`. `padding` is stored as a number for
    each side, except for a "same" that is uneven, whose odd extra goes to the bottom and the right.
    """

    n: int
    c: int
    h: int
    w: int
    k: int
    r: int
    s: int
    stride: Sides
    padding: Sides | str
    dilation: Sides
    groups: int
    precision: str
    layout: str
    weight_layout: str
    bias: bool
    activation: str | None
    d: int
    t: int
    direction: str
    residual: bool

    def __init__(
        self,
        *,
        n: int,
        c: int,
        h: int,
        w: int,
        k: int,
        r: int,
        s: int,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        precision: str = "fp32",
        layout: str = "nchw",
        weight_layout: str | None = None,
        bias: bool = False,
        activation: str | None = None,
        d: int = 1,
        t: int = 1,
        direction: str = "forward",
        residual: bool = False,
    ) -> None:
        check_choice("precision", precision, PRECISIONS)
        check_choice("layout", layout, LAYOUTS)
        check_choice("weight_layout", weight_layout, (None, *LAYOUTS))
        kind, slope = kind_and_slope(activation)
        check_choice("direction", direction, DIRECTIONS)
        state = vars(self)
        state.update(bias=as_flag("bias", bias), residual=as_flag("residual", residual))
        state.update(precision=precision, layout=layout, weight_layout=weight_layout or layout)
        sizes = {"n": n, "c": c, "h": h, "w": w, "k": k, "r": r, "s": s, "groups": groups, "d": d, "t": t}
        state.update({name: as_size(name, value, 1) for name, value in sizes.items()})
        rank = 3 if has_depth(self.d, self.t, padding) else 2
        state.update(rank=rank, direction=direction, activation_kind=kind, slope=slope)
        state["activation"] = leaky_relu(slope) if kind == "leaky_relu" else kind
        state["stride"] = as_sides("stride", stride, 1, rank)
        state["dilation"] = as_sides("dilation", dilation, 1, rank)
        self._derive_shapes(padding)
        self._check_fit()
        self._derive_work()

    def _derive_shapes(self, padding: int | Sequence[int] | str) -> None:
        sides, taps = (self.d, self.h, self.w)[-self.rank :], (self.t, self.r, self.s)[-self.rank :]
        span = tuple([(count - 1) * step + 1 for count, step in zip(taps, self.dilation, strict=True)])
        if isinstance(padding, str):
            check_choice("padding", padding, ("valid", "same"))
        if not isinstance(padding, str) or padding == "valid":
            pad = pad_after = as_sides("padding", 0 if isinstance(padding, str) else padding, 0, self.rank)
        elif max(self.stride) > 1:
            raise ArgumentError(f"padding='same' needs stride 1, got stride {self.stride}")
        else:
            pad, pad_after = tuple((each - 1) // 2 for each in span), tuple(each // 2 for each in span)
        outputs = [
            (side + before + after - reach) // step + 1
            for side, before, after, reach, step in zip(sides, pad, pad_after, span, self.stride, strict=True)
        ]
        group_c, group_k = self.c // self.groups, self.k // self.groups
        state = vars(self)
        state.update(span=span, pad=pad, pad_after=pad_after, padding=pad if pad == pad_after else "same")
        state.update(p=outputs[-2], q=outputs[-1], group_c=group_c, group_k=group_k)
        state.update(input_shape=(self.n, self.c, *sides), weight_shape=(self.k, group_c, *taps))
        state.update(output_shape=(self.n, self.k, *outputs))

    def _check_fit(self) -> None:
        for name, count in (("input channels c", self.c), ("filters k", self.k)):
            if count % self.groups:
                raise ArgumentError(f"groups={self.groups} does not divide the {name}={count}")
        padded = list(map(sum, zip(self.input_shape[2:], self.pad, self.pad_after, strict=True)))
        if min(self.output_shape) < 1:
            raise ArgumentError(
                f"the {_crossed(self.weight_shape[2:])} filter with dilation {self.dilation} spans "
                f"{_crossed(self.span)}, more than the padded input of {_crossed(padded)}"
            )
        if max(padded) > LARGEST_SIZE:
            raise ArgumentError(f"padding {self.padding} makes the input larger than {LARGEST_SIZE} a side")
        if self.direction == "weight_grad" and (self.activation or self.residual):
            raise ArgumentError("a weight gradient takes no activation and no residual")

    def _derive_work(self) -> None:
        inputs, weights, outputs = prod(self.input_shape), prod(self.weight_shape), prod(self.output_shape)
        size, direction = ELEMENT_BYTES[self.precision], DIRECTIONS.index(self.direction)
        residual = self.residual * (inputs if direction else outputs)
        state = vars(self)
        state["terms"] = (weights // self.k, weights // self.c, outputs // self.k)[direction]
        state.update(element_bytes=size, flops=2 * outputs * (weights // self.k))
        state.update(input_bytes=inputs * size, weight_bytes=weights * size, output_bytes=outputs * size)
        state["least_bytes"] = (inputs + weights + outputs + residual) * size
        # A string's hash differs between processes, and a problem is sent to others.
        mode = (
            PRECISIONS.index(self.precision),
            self.layout == "nhwc",
            ACTIVATIONS.index(self.activation_kind),
        )
        window = self.span, self.pad, self.stride
        state["_hash"] = hash((self.input_shape, self.weight_shape, window, mode, direction, self.bias))

    def __hash__(self) -> int:
        return self._hash

    @property
    def operands(self) -> tuple[Operand, ...]:
        """The arrays in the order in which a plan takes them: those that it reads, then those it writes.

        The bias of a weight gradient is written: it is the bias's gradient.
        """
        arrays = {
            "input": Operand("input", self.input_shape, self.layout, self.precision),
            "weight": Operand("weight", self.weight_shape, self.weight_layout, self.precision),
            "output": Operand("output", self.output_shape, self.layout, self.precision),
        }
        first, second, result = (arrays[role] for role in FLOWS[self.direction])
        sums_bias = self.direction == "weight_grad"
        bias = Operand("bias", (self.k if sums_bias else result.shape[1],), "nchw", self.precision, sums_bias)
        extras = [bias] * self.bias + [result._replace(role="residual")] * self.residual
        return first, second, *extras, result._replace(written=True)

    def _stated(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        silent = _SILENT_DEFAULTS | ({"d": 1, "t": 1} if self.rank == 2 else {})
        return {name: value for name, value in values.items() if silent.get(name, ...) != value}

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for JSON; `Problem(**problem.to_dict())` is the same problem."""
        stated = self._stated().items()
        return {name: list(value) if isinstance(value, tuple) else value for name, value in stated}

    def __repr__(self) -> str:
        return f"Problem({', '.join(f'{name}={value!r}' for name, value in self._stated().items())})"

    def __str__(self) -> str:
        parts = [_crossed(self.input_shape), "*", _crossed(self.weight_shape)]
        for name, default in (("stride", 1), ("padding", 0), ("dilation", 1)):
            value = getattr(self, name)
            if isinstance(value, str):
                parts.append(f"{name} {value}")
            elif set(value) != {default}:
                parts.append(f"{name} {_crossed(value if len(set(value)) > 1 else value[:1])}")
        if self.groups > 1:
            parts.append(f"groups {self.groups}")
        parts += [self.precision, self.layout]
        if self.weight_layout != self.layout:
            parts.append(f"weights {self.weight_layout}")
        parts += ["bias" * self.bias, "residual" * self.residual, self.activation or ""]
        return " ".join(filter(None, [*parts, self.direction.removeprefix("forward")]))


def has_depth(d: int, t: int, padding: Any) -> bool:
    """Padding in front and behind gives even a single plane an output of several."""
    return d > 1 or t > 1 or (len(sides := as_list(padding)) == 3 and as_size("padding", sides[0], 0) > 0)


def transposed_sides(x: Sequence[int], w: Sequence[int], *window: Sequence[int]) -> list[int]:
    """Of a transposed layer's result. `window` is the stride, padding, dilation and output padding."""
    rank = len(window[0])
    return [
        (side - 1) * stride - 2 * padding + dilation * (taps - 1) + 1 + extra
        for side, taps, stride, padding, dilation, extra in zip(x[-rank:], w[-rank:], *window, strict=True)
    ]


def _crossed(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))
