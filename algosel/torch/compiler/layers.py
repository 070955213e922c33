"""The parts of a graph that algosel can run, as plain data. Fusing makes new layers and leaves the graph."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from algosel.dispatch.arguments import Arguments
from algosel.torch import steps
from algosel.torch.compiler import graphs
from algosel.torch.compiler.graphs import Order, aten, calls, constant, shape, value
from algosel.torch.compiler.operators import Recipe

CONVOLUTION, BACKWARD = aten.convolution.default, aten.convolution_backward.default


@dataclass(frozen=True, eq=False)
class Layer:
    """One call that computes the node `result`. A Tensor among its operands is a constant."""

    result: Node
    recipe: Recipe
    first: Node
    second: Node | Tensor
    bias: Node | Tensor | None = None
    residual: Node | None = None  # with its axes in `residual_order`
    scale: Tensor | None = None  # for each filter, still to be multiplied into a constant `second`
    like: Node | None = None  # the array whose gradient is computed
    order: Order = ()  # `result` is the call's result, permuted like this; empty if not at all
    residual_order: Order = ()

    @property
    def dtype(self) -> Any:
        return value(self.first).dtype

    @property
    def axes(self) -> Order:
        return self.order or tuple(range(self.recipe.rank + 2))

    @property
    def result_shape(self) -> tuple[int, ...]:
        return tuple(shape(self.result)[axis] for axis in graphs.inverse(self.axes))

    @property
    def is_constant(self) -> bool:
        return constant(self.second) is not None and (self.bias is None or constant(self.bias) is not None)


def obstacle(node: Node) -> str | None:
    """Why `read` cannot state a convolution or its backward pass."""
    (x, w), geometry = _arrays(node), _geometry(node)
    stride, _, _, transposed, output_padding, groups = geometry
    x, w = value(x), value(w)
    if x.device.type not in ("cpu", "cuda") or (x.is_cuda and torch.version.hip):
        return "on a device that algosel does not support"
    if x.ndim != w.ndim or x.ndim not in (3, 4, 5):
        return "not a batch with one, two or three sides"
    if not all(graphs.hints((*x.shape, *w.shape))):
        return "empty, or of a size that depends on the data"
    if any(isinstance(each, Node) for each in (*stride, *geometry[1], *geometry[2], *output_padding, groups)):
        return "its stride, padding, dilation or groups are dynamic"
    return steps.obstacle(stride, transposed, output_padding) if node.target is BACKWARD else None


def describe(node: Node) -> str:
    x = value(_arrays(node)[0])
    shapes = " * ".join("x".join(map(str, shape(each))) for each in _arrays(node))
    return f"{shapes} {str(x.dtype).removeprefix('torch.')} on {x.device}" + " backward" * (
        node.target is BACKWARD
    )


def read(node: Node) -> list[Layer]:
    """The call for a convolution, or those for the input's and the weight's gradients that are in use."""
    (x, w), arguments = _arrays(node), node.args
    stride, padding, dilation, transposed, extra, groups = _geometry(node)
    rank = value(x).ndim - 2
    stride, padding, dilation, extra = (
        tuple(each) * (rank // len(each)) for each in (stride, padding, dilation, extra or [0])
    )
    channels_last = any(_is_channels_last(value(each)) for each in (x, w))
    recipe = Recipe(
        "conv_transpose" if transposed else "conv",
        stride,
        padding,
        dilation,
        groups,
        output_padding=extra if transposed else None,
        layout="nhwc" if channels_last else "nchw",
        # PyTorch's own depthwise kernels never round to TF32.
        strict=value(x).dtype is torch.float32 and 1 < groups == shape(x)[1],
    )
    if node.target is BACKWARD:
        return list(_gradients(node, recipe))
    bias: Any = arguments[2]
    return [Layer(node, recipe, x, w, bias)]


def read_linear(node: Node) -> Layer | None:
    """A frozen linear layer on images with their channels last is a 1x1 convolution."""
    if not calls(node, aten.addmm.default, aten.mm.default) or node.kwargs:
        return None
    arguments: Any = node.args
    bias, (rows, matrix) = arguments[0] if len(arguments) == 3 else None, arguments[-2:]
    weight, result = constant(matrix), graphs.only_user(node)
    if (
        weight is None
        or result is None
        or not all(calls(each, aten.reshape.default) for each in (rows, result))
    ):
        return None
    images, (channels, filters) = rows.args[0], weight.shape
    sizes = value(images).shape
    if len(sizes) not in (4, 5) or not all(shape(images)):
        return None
    if not graphs.always_equal((*value(result).shape, sizes[-1]), (*sizes[:-1], filters, channels)):
        return None
    if bias is not None and shape(bias) != (filters,):
        return None
    rank, order = len(sizes) - 2, graphs.axes_of("nhwc", len(sizes))
    with node.graph.inserting_before(node):
        x = graphs.permuted(images, graphs.inverse(order))
    strict = weight.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    recipe = Recipe("conv", (1,) * rank, (0,) * rank, (1,) * rank, 1, layout="nhwc", strict=strict)
    return Layer(result, recipe, x, weight.T[:, :, *[None] * rank], bias, order=order)


def gradients_in_use(node: Node) -> Iterator[tuple[int, Node]]:
    """The nodes that take a backward pass's results apart, each with its index."""
    for user in list(node.users):
        index: Any = user.args[1]
        if calls(user, getitem) and node.args[-1][index]:  # type: ignore[index]
            yield index, user


def _gradients(node: Node, forward: Recipe) -> Iterator[Layer]:
    roles, given = steps.ROLES[forward.function], (*_arrays(node), node.args[0])
    arrays: dict[str, Any] = dict(zip(roles, given, strict=True))
    for index, user in gradients_in_use(node):
        if index < 2:
            step = steps.step(roles[index], (), Arguments(), forward.layout)
            function = step.arguments.form.function
            recipe = forward._replace(function=function, output_padding=None)
            like = None if function == "conv" else arrays[roles[index]]
            yield Layer(user, recipe, arrays[step.first], arrays[step.second], like=like)


def _arrays(node: Node) -> Any:
    """The input and the weight."""
    return node.args[1:3] if node.target is BACKWARD else node.args[:2]


def _geometry(node: Node) -> Any:
    return node.args[4:10] if node.target is BACKWARD else node.args[3:]


def _is_channels_last(tensor: Tensor) -> bool:
    last, first = (graphs.is_dense(tensor, graphs.axes_of(each, tensor.ndim)) for each in ("nhwc", "nchw"))
    return last and not first
