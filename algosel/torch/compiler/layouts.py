"""Chooses a graph's layout, and keeps the change from whatever relies on the old strides."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from algosel.problem import LAYOUTS
from algosel.torch.compiler import graphs
from algosel.torch.compiler.costs import Costs
from algosel.torch.compiler.graphs import Order, aten, calls, shape, value
from algosel.torch.compiler.layers import Layer
from algosel.torch.compiler.operators import DENSE

# Operators of PyTorch's own that see their operand's strides.
_READ_STRIDES = (
    aten.as_strided.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
    aten.resize.default,
    aten.resize_as.default,
    aten.sym_stride.int,
    aten.view.dtype,
    aten.view_as_complex.default,
    aten.view_as_real.default,
)


def in_layout(layer: Layer, layout: str) -> Layer:
    return replace(layer, recipe=layer.recipe._replace(layout=layout))


def choose(graph: Graph, layers: Sequence[Layer], linear: Sequence[Layer], costs: Costs) -> str:
    """For all layers alike. It counts their times, and a copy of each input and output that lies otherwise.

    So must the input of each of the `linear` layers be copied, unless its channels are last.
    """
    images = {layer.result_shape: layer for layer in layers if layer.recipe.function != "conv_weight"}
    images |= {shape(layer.first): layer for layer in layers}
    ends = [*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="call_function", target=DENSE)]
    ends = [node for node in ends if isinstance(value(node), Tensor) and shape(node) in images]

    def time_us(layout: str) -> float:
        axes = {node: graphs.axes_of(layout, value(node).ndim) for node in ends}
        copied = [shape(node) for node in ends if not graphs.is_dense(value(node), axes[node])]
        copies_us = sum(costs.pass_us(images[each], 2 * prod(each)) for each in copied)
        if layout != "nhwc":
            copies_us += sum(costs.pass_us(layer, 2 * prod(shape(layer.first))) for layer in linear)
        return copies_us + sum(costs.time_us(in_layout(layer, layout)) for layer in layers)

    return min(LAYOUTS, key=lambda layout: (time_us(layout), layout != layers[0].recipe.layout))


def pin(graph: Graph, is_inference: bool) -> list[Node]:
    """Keeps today's strides for the graph's results and for operators that see them.

    What is kept is the array that a view is taken of, so that the view keeps its offset and its aliases.
    """
    pins: dict[Node, Node] = {}
    for user, node in list(_strict_uses(graph, is_inference)):
        while graphs.is_view(node):
            user, node = node, node.all_input_nodes[0]
        tensor = value(node)
        if calls(node, DENSE) or not isinstance(tensor, Tensor) or tensor.ndim < 2:
            continue
        if None in (*(strides := graphs.hints(tensor.stride())), *shape(node)):
            continue
        axes = tuple(sorted(range(tensor.ndim), key=lambda axis: -strides[axis]))
        if graphs.is_dense(tensor, axes):
            pins[node] = pins.get(node) or _dense(node, axes)
            user.replace_input_with(node, pins[node])
            # For autograd a graph also returns the base of its views, and those are taken anew from that.
            graph.output_node().replace_input_with(node, pins[node])
    return list(pins.values())


def drop_idle_pins(graph: Graph, pins: Sequence[Node]) -> None:
    """Those whose operand has kept its strides. The graph's values must be up to date.

    Those values do not show that Inductor may store an array the way that a layer wants it.
    """
    moved = set()
    for node in graph.find_nodes(op="call_function", target=DENSE):
        source, axes = node.args
        if not graphs.is_dense(value(source), axes):
            while graphs.is_view(source):
                source = source.all_input_nodes[0]
            if source.op == "call_function":
                moved.add(source)
    for node in pins:
        source, axes = node.args
        if source not in moved and graphs.is_dense(value(source), axes):  # type: ignore[arg-type]
            node.replace_all_uses_with(source)  # type: ignore[arg-type]
            graph.erase_node(node)


class Storing:
    """Has Inductor write the operands of algosel's calls in their layout, and each only once."""

    def __init__(self) -> None:
        self._stored: dict[tuple[Node, Order], Node] = {}

    def note(self, node: Node, axes: Order) -> None:
        """Of a node that is already stored like that."""
        self._stored[node, axes] = node

    def stored(self, node: Any, axes: Order) -> Node:
        if (node, axes) in self._stored:
            return self._stored[node, axes]
        if calls(
            node, aten.permute.default
        ):  # a kernel that ends in a reduction can write only its own shape
            order = graphs.permutation(node)
            source = self.stored(node.args[0], tuple(order[axis] for axis in axes))
            with node.graph.inserting_after(node):
                result = graphs.permuted(source, order)
        else:
            result = _dense(node, axes)
            self.note(result, axes)
            if node.op == "call_function" and not graphs.is_view(node) and not calls(node, DENSE):
                node.graph.output_node().replace_input_with(node, result)  # if saved for the backward pass
        self._stored[node, axes] = result
        return result


def _dense(node: Node, axes: Order) -> Node:
    graph, last = node.graph, node
    while last.next.op == "placeholder":
        last = last.next
    with graph.inserting_after(last):
        result = graph.call_function(DENSE, (node, list(axes)))
    result.meta["val"] = value(node)
    return result


def _strict_uses(graph: Graph, is_inference: bool) -> Iterator[tuple[Node, Node]]:
    output: Any = graph.output_node()
    results, visible = output.args[0], output.meta.get("user_visible_output_idxs")
    # A backward graph learns the strides of what is saved for it, but only as plain numbers.
    is_dynamic = any(isinstance(value(node), torch.SymInt) for node in graph.find_nodes(op="placeholder"))
    if visible is not None and not is_inference and not is_dynamic:
        results = [results[index] for index in visible]
    yield from ((output, node) for node in results if isinstance(node, Node))
    for user in graph.nodes:
        is_foreign = getattr(user.target, "namespace", "aten") not in ("aten", "prims")
        # A result whose size depends on the data cannot be pinned itself, but follows its operands.
        is_unsized = isinstance(value(user), Tensor) and None in shape(user)
        if is_foreign or is_unsized or calls(user, *_READ_STRIDES):
            yield from ((user, node) for node in user.all_input_nodes)
