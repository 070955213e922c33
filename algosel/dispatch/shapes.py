"""The Problem that a function's arrays and sizes stand for, or an error that names what does not fit."""

from collections.abc import Sequence
from typing import Any

from algosel.backends.arrays.library import Shape, View
from algosel.dispatch.arguments import FUNCTIONS, Arguments, Form
from algosel.dispatch.layouts import is_dense, stored_layout, suggested_layout
from algosel.errors import ArgumentError, ArgumentTypeError
from algosel.problem import Problem, as_integer, ranks
from algosel.problem.checks import as_sides
from algosel.problem.geometry import transposed_sides

_SIDES = {1: ("L", "S"), 2: ("H, W", "R, S"), 3: ("D, H, W", "T, R, S")}  # of the input and the filter


def geometry(arguments: Arguments) -> dict[str, Any]:
    names = "stride", "padding", "dilation", "groups", "activation"
    return {name: getattr(arguments, name) for name in names}


def check_filters(name: str, shape: Shape, form: Form) -> None:
    if len(shape) != form.rank + 2 or 0 in shape:
        channels = "C, K / groups" if form.function == "conv_transpose" else "K, C / groups"
        taps = _SIDES[form.rank][1]
        raise ArgumentError(f"{name} must have shape ({channels}, {taps}), with no zero; got {shape}")


def check_bias(shape: Shape, channels: int, weight: Shape) -> None:
    if shape != (channels,):
        raise ArgumentError(f"bias must have shape {(channels,)} for weight of shape {weight}, got {shape}")


def problem_of(views: Sequence[View], arguments: Arguments, precision: str, residual: bool) -> Problem:
    """`views` are those of the function's two arrays and its bias. An empty batch counts as one image."""
    first, second, *bias = views
    function, rank, size, _, sums_bias = form = arguments.form
    direction, names = FUNCTIONS[function]
    _check_images(names[0], first.shape, rank)
    x, w = first.shape, second.shape
    if function == "conv_weight":
        w = _as_shape("weight_size", size)
    check_filters("weight_size" if function == "conv_weight" else "weight", w, form)
    if function == "conv_input":
        x = _as_shape("input_size", size)
        _check_images("input_size", x, rank)
    elif function == "conv_transpose":
        x = _transposed_shape(first.shape, w, arguments)

    layout = result_layout(views, form)
    weight_layout = layout if direction == "weight_grad" else stored_layout(second, layout, rank)
    mode = {"precision": precision, "layout": layout, "weight_layout": weight_layout, "direction": direction}
    problem = _problem(x, w, bias=bool(bias) or sums_bias, residual=residual, **mode, **geometry(arguments))

    if function in ("conv_input", "conv_weight"):
        given = views[names.index("grad_output")].shape
        output = *x[: -rank - 1], *ranks.narrowed(problem.output_shape, rank)[1:]
        if given != output:
            raise ArgumentError(
                f"grad_output has shape {given}, but input of shape {x} and weight of shape {w} "
                f"give an output of shape {output}"
            )
    if bias:
        check_bias(bias[0].shape, problem.k if direction == "forward" else problem.c, w)
    return problem


def result_layout(views: Sequence[View], form: Form) -> str:
    """As in PyTorch, the arrays named `input` and `weight` decide, and `grad_output` has no say."""
    named = dict(zip(FUNCTIONS[form.function].names[:2], views, strict=False))
    named.pop("grad_output", None)
    # PyTorch makes a 1-D input contiguous before it looks.
    if form.rank == 1 and "input" in named and not is_dense(named["input"], "nchw", 1):
        del named["input"]
    suggested = (suggested_layout(view, form.rank) for view in named.values())
    return form.layout or ("nhwc" if "nhwc" in suggested else "nchw")


def _check_images(name: str, shape: Shape, rank: int) -> None:
    if len(shape) - rank not in (1, 2) or 0 in shape[-rank - 1 :]:
        sides = _SIDES[rank][0]
        raise ArgumentError(
            f"{name} must have shape (N, C, {sides}) or (C, {sides}), with no zero but N; got {shape}"
        )


def _as_shape(name: str, size: Any) -> Shape:
    if isinstance(size, str) or not (isinstance(size, Sequence) or getattr(size, "ndim", 0) == 1):
        raise ArgumentTypeError(f"{name} must be a sequence of integers, got {size!r}")
    return tuple(as_integer(f"each of {name}", each, 0) for each in size)


def _problem(x: Shape, w: Shape, **rest: Any) -> Problem:
    n, c, *sides = (1, *x)[-len(w) :]
    group_c = w[1]
    try:
        problem = Problem(**ranks.widened(ranks.sizes((max(n, 1), c, *sides), w) | rest, len(sides)))
    except ArgumentError as error:
        raise ArgumentError(f"{error} (input of shape {x}, weight of shape {w})") from None
    if problem.group_c != group_c:
        raise ArgumentError(
            f"input of shape {x} has {c} channels, but weight of shape {w} with "
            f"groups={problem.groups} needs {group_c * problem.groups}"
        )
    return problem


def _transposed_shape(x: Shape, w: Shape, arguments: Arguments) -> Shape:
    """Of the result, which is the input of the convolution that a transposed one undoes."""
    rank = arguments.form.rank
    stride = as_sides("stride", arguments.stride, 1, rank)
    padding = as_sides("padding", arguments.padding, 0, rank)
    dilation = as_sides("dilation", arguments.dilation, 1, rank)
    extra = as_sides("output_padding", arguments.form.size, 0, rank)
    groups = as_integer("groups", arguments.groups, 1)
    if (c := x[-rank - 1]) != w[0]:
        raise ArgumentError(f"input of shape {x} has {c} channels, but weight of shape {w} needs {w[0]}")
    if w[0] % groups:
        raise ArgumentError(f"groups={groups} does not divide the {w[0]} channels of input of shape {x}")
    if any(extra[axis] >= max(stride[axis], dilation[axis]) for axis in range(rank)):
        raise ArgumentError(
            f"output_padding {extra} must be smaller than either stride {stride} or dilation {dilation}"
        )
    sides = transposed_sides(x, w, stride, padding, dilation, extra)
    if min(sides) < 1:
        raise ArgumentError(
            f"padding {padding} leaves a result of {'x'.join(map(str, sides))} "
            f"(input of shape {x}, weight of shape {w})"
        )
    return *x[: -rank - 1], w[1] * groups, *sides
