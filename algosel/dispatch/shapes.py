"""The Problem that a function's arrays and sizes stand for, or an error that names what does not fit."""

from collections.abc import Sequence
from typing import Any

from algosel.backends.arrays.library import Shape, View
from algosel.dispatch.arguments import FUNCTIONS, Arguments, Form
from algosel.dispatch.layouts import stored_layout, suggested_layout
from algosel.errors import ArgumentError, ArgumentTypeError
from algosel.problem import Problem, as_integer
from algosel.problem.checks import as_sides
from algosel.problem.geometry import transposed_sides


def geometry(source: Arguments | Problem) -> dict[str, Any]:
    return {name: getattr(source, name) for name in ("stride", "padding", "dilation", "groups", "activation")}


def check_filters(name: str, shape: Shape, transposed: bool = False) -> None:
    if len(shape) != 4 or 0 in shape:
        channels = "C, K / groups" if transposed else "K, C / groups"
        raise ArgumentError(f"{name} must have shape ({channels}, R, S), with no zero; got {shape}")


def check_bias(shape: Shape, channels: int, weight: Shape) -> None:
    if shape != (channels,):
        raise ArgumentError(f"bias must have shape {(channels,)} for weight of shape {weight}, got {shape}")


def problem_of(views: Sequence[View], arguments: Arguments, precision: str) -> Problem:
    """`views` are those of the arrays that the function reads. An empty batch counts as one image."""
    first, second, *bias = views
    function, size, _, sums_bias = arguments.form
    direction, names = FUNCTIONS[function]
    _check_images(names[0], first.shape)
    x, w = first.shape, second.shape
    if function == "conv2d_weight":
        w = _as_shape("weight_size", size)
    check_filters(
        "weight_size" if function == "conv2d_weight" else "weight", w, function == "conv_transpose2d"
    )
    if function == "conv2d_input":
        x = _as_shape("input_size", size)
        _check_images("input_size", x)
    elif function == "conv_transpose2d":
        x = _transposed_shape(first.shape, w, arguments)

    layout = result_layout(views, arguments.form)
    weight_layout = layout if direction == "weight_grad" else stored_layout(second, layout)
    mode = {"precision": precision, "layout": layout, "weight_layout": weight_layout, "direction": direction}
    problem = _problem(x, w, bias=bool(bias) or sums_bias, **mode, **geometry(arguments))

    if function in ("conv2d_input", "conv2d_weight"):
        given, output = views[names.index("grad_output")].shape, (*x[:-3], *problem.output_shape[1:])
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
    named = zip(FUNCTIONS[form.function].names[:2], views, strict=False)
    suggested = (suggested_layout(view) for name, view in named if name != "grad_output")
    return form.layout or ("nhwc" if "nhwc" in suggested else "nchw")


def _check_images(name: str, shape: Shape) -> None:
    if len(shape) not in (3, 4) or 0 in shape[-3:]:
        raise ArgumentError(
            f"{name} must have shape (N, C, H, W) or (C, H, W), with no zero but N; got {shape}"
        )


def _as_shape(name: str, size: Any) -> Shape:
    if isinstance(size, str) or not (isinstance(size, Sequence) or getattr(size, "ndim", 0) == 1):
        raise ArgumentTypeError(f"{name} must be a sequence of integers, got {size!r}")
    return tuple(as_integer(f"each of {name}", each, 0) for each in size)


def _problem(x: Shape, w: Shape, **rest: Any) -> Problem:
    n, c, height, width = (1, *x)[-4:]
    k, group_c, r, s = w
    try:
        problem = Problem(n=max(n, 1), c=c, h=height, w=width, k=k, r=r, s=s, **rest)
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
    stride = as_sides("stride", arguments.stride, 1, 2)
    padding = as_sides("padding", arguments.padding, 0, 2)
    dilation = as_sides("dilation", arguments.dilation, 1, 2)
    extra = as_sides("output_padding", arguments.form.size, 0, 2)
    groups = as_integer("groups", arguments.groups, 1)
    if x[-3] != w[0]:
        raise ArgumentError(f"input of shape {x} has {x[-3]} channels, but weight of shape {w} needs {w[0]}")
    if w[0] % groups:
        raise ArgumentError(f"groups={groups} does not divide the {w[0]} channels of input of shape {x}")
    if any(extra[axis] >= max(stride[axis], dilation[axis]) for axis in (0, 1)):
        raise ArgumentError(
            f"output_padding {extra} must be smaller than either stride {stride} or dilation {dilation}"
        )
    sides = transposed_sides(x, w, stride, padding, dilation, extra)
    if min(sides) < 1:
        raise ArgumentError(
            f"padding {padding} leaves a result of {sides[0]}x{sides[1]} "
            f"(input of shape {x}, weight of shape {w})"
        )
    return *x[:-3], w[1] * groups, *sides
