"""Reading and adding the nodes of a graph whose nodes carry fake tensors."""

from collections.abc import Iterable, Sequence
from itertools import count
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from algosel.backends.arrays import inductor_internals as inductor

aten = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default

Order = tuple[int, ...]  # of axes, as `permute` takes them


def value(operand: Any) -> Any:
    """A node's fake tensor, or None if it has none. Anything else is its own value."""
    return operand.meta.get("val") if isinstance(operand, Node) else operand


def hints(sizes: Iterable[Any]) -> tuple[Any, ...]:
    """The sizes in the call that is being compiled, read without a guard. None depends on the data."""
    return tuple(each.node.hint if isinstance(each, torch.SymInt) else each for each in sizes)


def shape(operand: Any) -> tuple[int, ...]:
    return hints(value(operand).shape)


def always_equal(sizes: Sequence[Any], others: Sequence[Any]) -> bool:
    """In every call that the graph will serve. Equal hints may be chance."""
    return bool(statically_known_true(sym_eq(tuple(sizes), tuple(others))))


def calls(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_view(node: Node) -> bool:
    if calls(node, getitem):
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) is True


def keeps_values(node: Any, dtype: torch.dtype) -> bool:
    """Whether it is a copy, or one of the conversions that surround the arithmetic on `dtype`."""
    return calls(node, aten.clone.default) or (
        calls(node, CONVERT) and {value(node).dtype, value(node.args[0]).dtype} <= {dtype, torch.float32}
    )


def constant(operand: Any) -> Tensor | None:
    """The tensor itself, if freezing has promised that it never changes."""
    if not isinstance(operand, Node):
        return operand if isinstance(operand, Tensor) else None
    module: Any = operand.graph.owning_module
    if operand.op != "get_attr" or not inductor.has_frozen_params(module):
        return None
    found = attrgetter(str(operand.target))(module)
    return found.detach() if type(found) in (Tensor, torch.nn.Parameter) else None


def add_constant(graph: Graph, tensor: Tensor, axes: Sequence[int]) -> Node:
    """A copy of the tensor, dense in `axes`. A layer that is applied many times gets one copy for all.

    Inductor merges constants that share memory, but its cache's key would not tell that it did.
    """
    module: Any = graph.owning_module
    copy = dense_copy(tensor, axes)
    for number in count():
        name = f"_algosel_constant{number}"
        if (other := getattr(module, name, None)) is None:
            inductor.mark_frozen(copy)
            module.register_buffer(name, copy)
            break
        if _outline(other) == _outline(copy) and torch.equal(other, copy):
            break
    return graph.get_attr(name)


def _outline(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def inverse(order: Sequence[int]) -> Order:
    return tuple(map(list(order).index, range(len(order))))


def permuted(node: Node, order: Sequence[int]) -> Node:
    """Adds a node at the graph's insertion point, unless `order` changes nothing."""
    if list(order) == sorted(order):
        return node
    result = node.graph.call_function(aten.permute.default, (node, list(order)))
    if value(node) is not None:
        result.meta["val"] = value(node).permute(order)
    return result


def permutation(node: Node) -> Order:
    """Of a call of `permute`, whose axes may count from the end."""
    axes: Any = node.args[1]
    return tuple(axis % len(axes) for axis in axes)


def axes_of(layout: str, ndim: int) -> Order:
    """From the outermost in memory to the innermost."""
    return tuple(range(ndim)) if layout == "nchw" else (0, *range(2, ndim), 1)


def strides_in(sizes: Sequence[Any], axes: Sequence[int]) -> list[Any]:
    """Of a dense array whose `axes` go from the outermost to the innermost."""
    strides: list[Any] = [1] * len(sizes)
    for inner, outer in zip(axes[::-1], axes[-2::-1], strict=False):
        strides[outer] = strides[inner] * sizes[inner]
    return strides


def is_dense(tensor: Tensor, axes: Sequence[int]) -> bool:
    sizes = hints(tensor.shape)
    steps = zip(sizes, hints(tensor.stride()), strides_in(sizes, axes), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in steps)


def dense_copy(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    return tensor.permute(*axes).clone(memory_format=torch.contiguous_format).permute(inverse(axes))
