"""Puts the calls of fused layers into their graph."""

from collections.abc import Iterator, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from algosel.backends.arrays import inductor_internals as inductor
from algosel.torch.compiler import epilogue, graphs, layers, layouts
from algosel.torch.compiler.costs import Costs, is_parameter
from algosel.torch.compiler.graphs import aten, calls, constant, value
from algosel.torch.compiler.layers import BACKWARD, Layer
from algosel.torch.compiler.operators import DENSE, IN_PLACE, LAYER

# Writing over the residual spares the cache a second array. That matters from about this share of the cache.
_IN_PLACE_SHARE = 1 / 8


def emit(fused: Sequence[Layer], costs: Costs) -> list[Node]:
    """Takes the layers in the graph's order. Returns the calls that would gain from `overwrite_residuals`."""
    # Backwards, so that each layer's operands are still the nodes that it was read from.
    nodes = [_call(layer) for layer in reversed(fused)][::-1]
    storing, large = layouts.Storing(), []
    for layer, node in zip(fused, nodes, strict=True):
        axes = graphs.axes_of(layer.recipe.layout, layer.recipe.rank + 2)
        lies_ready = constant(layer.second) is not None or is_parameter(layer)
        for index in (0, 3) if lies_ready else (0, 1, 3):
            if node.args[index] is not None:
                node.update_arg(index, storing.stored(node.args[index], axes))
        storing.note(node, axes)
        if layer.residual and costs.cache_share(layer) >= _IN_PLACE_SHARE:
            large.append(node)
    return large


def sum_for_bias(node: Node) -> None:
    """A bias's gradient becomes a sum of its own, which Inductor can fuse with what precedes it."""
    for index, user in layers.gradients_in_use(node) if node.target is BACKWARD else ():
        if index == 2:
            graph, gradient = node.graph, node.args[0]
            axes = [0, *range(2, value(gradient).ndim)]
            with graph.inserting_before(user):
                # Inductor's C++ for two equal sums in 16 bits does not compile.
                total = graph.call_function(aten.sum.dim_IntList, (gradient, axes), {"dtype": torch.float32})
                user.replace_all_uses_with(graph.call_function(graphs.CONVERT, (total, value(user).dtype)))


def overwrite_residuals(nodes: Sequence[Node]) -> None:
    """Where the residual is a result of algosel's that nothing reads afterwards.

    Inductor checks that too, and would work on a copy otherwise.
    """
    results = set()
    for node in nodes:
        first, second, bias, residual, recipe, _ = arguments = node.args
        if not isinstance(residual, Node) or not (calls(residual, LAYER) or residual in results):
            continue
        aliases = set(_aliases(residual))
        readers = {user for alias in aliases for user in alias.users} - {node}
        if aliases.intersection(arguments[:3]) or any(reader > node for reader in readers):
            continue
        operands = {"first": first, "second": second, "bias": bias, "residual": residual, "recipe": recipe}
        with node.graph.inserting_before(node):
            call = node.graph.call_function(inductor.auto_functionalized, (IN_PLACE,), operands)
            result = node.graph.call_function(getitem, (call, 1))
        result.meta.update(node.meta)
        call.meta["val"] = None, value(node)
        results.add(result)
        node.replace_all_uses_with(result)
        node.graph.erase_node(node)


def drop_unused_constants(module: GraphModule) -> None:
    """The filters from before folding, among others."""
    used = {node.target for node in module.graph.find_nodes(op="get_attr")}
    for name, _ in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        if name not in used:
            delattr(module, name)


def _call(layer: Layer) -> Node:
    graph, recipe = layer.result.graph, layer.recipe
    second: Any = layer.second
    bias: Any = layer.bias
    with graph.inserting_before(layer.result):
        if constant(second) is not None:
            filters = epilogue.filters(layer).to(layer.dtype)
            axes = graphs.axes_of(recipe.layout, filters.ndim)
            second = graphs.add_constant(graph, filters, axes)
            # Under Inductor's CUDA graphs, nothing that a call allocates may outlive it.
            recipe = recipe._replace(keeps_filters=not inductor.config.triton.cudagraphs)
        if (vector := constant(bias)) is not None:
            # As a row, because Inductor would launch a kernel to write out a short vector in every call.
            row = graphs.add_constant(graph, vector.to(layer.dtype)[None], (0, 1))
            bias = graph.call_function(aten.reshape.default, (row, [-1]))
        residual = layer.residual and graphs.permuted(layer.residual, graphs.inverse(layer.residual_order))
        size = [] if layer.like is None else list(_sizes(layer.like))
        node = graph.call_function(LAYER, (layer.first, second, bias, residual, recipe.text(), size))
        node.meta["stack_trace"] = layer.result.meta.get("stack_trace")
        layer.result.replace_all_uses_with(graphs.permuted(node, layer.axes))
    return node


def _sizes(node: Node) -> Iterator[int | Node]:
    tensor: Tensor = value(node)
    for axis, size in enumerate(tensor.shape):
        is_dynamic = isinstance(size, torch.SymInt)
        yield node.graph.call_function(aten.sym_size.int, (node, axis)) if is_dynamic else size


def _aliases(node: Node) -> Iterator[Node]:
    yield node
    for user in node.users:
        if graphs.is_view(user) or calls(user, DENSE):
            yield from _aliases(user)
