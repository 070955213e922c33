"""The pass: from a graph of PyTorch's operators to one in which algosel runs the convolutions."""

import logging
from collections import Counter
from collections.abc import Sequence
from math import prod
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from algosel.backends.arrays import inductor_internals as inductor
from algosel.errors import warn
from algosel.torch import steps
from algosel.torch.compiler import emitting, epilogue, layers, layouts, prologue, sizes
from algosel.torch.compiler.costs import Costs
from algosel.torch.compiler.graphs import calls, shape
from algosel.torch.compiler.layers import BACKWARD, CONVOLUTION, Layer

_log = logging.getLogger("algosel.compile")
# Predictions are too rough to weigh a fused step against a separate one. They do show when fusing would
# leave a layer to a far slower kernel.
_MOST_SLOWDOWN = 2.0
_PACKED = "mkldnn._convolution"  # how the operators begin that freezing makes of the CPU's convolutions


def hold(graph: Graph) -> None:
    """Hides convolutions from freezing, which would pack them for oneDNN and choose their layout itself.

    It would also fold a scale into the wrong axis of a transposed layer's weight, so all of those are hidden.
    """
    costs = Costs()
    for node in graph.find_nodes(op="call_function", target=CONVOLUTION):
        if node.args[6] or not _reason(node, costs):
            node.target = held_convolution


def held_convolution(*arguments: Any) -> Any:
    return CONVOLUTION(*arguments)


def release(module: GraphModule) -> None:
    for each in graph_modules(module):
        for node in each.graph.find_nodes(op="call_function", target=held_convolution):
            node.target = CONVOLUTION
        each.recompile()


def rewrite(module: GraphModule, inputs: Sequence[Any], is_inference: bool) -> None:
    graph, costs = module.graph, Costs()
    nodes = [node for node in graph.nodes if calls(node, CONVOLUTION, BACKWARD)]
    inner = (node for each in graph_modules(module)[1:] for node in each.graph.nodes)
    left = {
        node: "inside control flow or a nested region" for node in inner if calls(node, CONVOLUTION, BACKWARD)
    }
    if nodes:
        # The pins come first: a backward graph's values still have the strides that it was traced with.
        pins = layouts.pin(graph, is_inference)
        sizes.compute_from_inputs(graph)
        inductor.propagate(module, inputs)
        left |= {node: reason for node in nodes if (reason := _reason(node, costs))}
        with inductor.with_real_tensors(), torch.no_grad():
            large = _replace(graph, [node for node in nodes if node not in left], costs)
        graph.eliminate_dead_code()
        inductor.propagate(module, inputs)
        layouts.drop_idle_pins(graph, pins)
        emitting.overwrite_residuals(large)
        emitting.drop_unused_constants(module)
        module.recompile()
    packed = [node for node in graph.nodes if str(node.target).startswith(_PACKED)]
    _report(
        [(layers.describe(node), reason) for node, reason in left.items()]
        + [(node.name, "packed for oneDNN on the CPU") for node in packed]
    )


def _reason(node: Node, costs: Costs) -> str | None:
    """Why it stays with PyTorch, if it does. The gradients of one call all go the same way."""
    if obstacle := layers.obstacle(node):
        return obstacle
    if not (found := layers.read(node)):
        return steps.NONE_WANTED
    return next(filter(None, map(costs.reason, found)), None)


def _replace(graph: Graph, nodes: Sequence[Node], costs: Costs) -> list[Node]:
    """Returns what `emitting.emit` does."""
    plain = [prologue.padded(layer) for node in nodes for layer in layers.read(node)]
    if not plain:
        return []
    linear = [layer for node in list(graph.nodes) if (layer := layers.read_linear(node))]
    linear = [layer for layer in linear if not costs.reason(layer)]
    layout = layouts.choose(graph, plain, linear, costs)
    plain = [_cheaper_upsampling(layouts.in_layout(layer, layout), costs) for layer in plain]

    places = {node: place for place, node in enumerate(graph.nodes)}
    fused, taken = [], set[Node]()
    # Backwards, so that the sum of two layers goes to the later one, which can read the earlier's result.
    for layer in sorted(plain + linear, key=lambda each: -places[each.result]):
        best = _fuse(layer, taken, costs)
        if layer not in linear or best.residual or best.recipe.activation:  # else cuBLAS is as good
            fused.append(best)
    fused.sort(key=lambda each: places[each.result])
    for decision in map(costs.decide, fused):
        _log.info("%s: %s", decision.problem, decision.chosen)
    costs.compile_kernels(fused)
    for node in nodes:
        emitting.sum_for_bias(node)
    return emitting.emit(fused, costs)


def _cheaper_upsampling(layer: Layer, costs: Costs) -> Layer:
    if (folded := prologue.upsampled(layer)) is None or costs.reason(folded):
        return layer
    apart_us = costs.time_us(layer) + costs.pass_us(
        layer, prod(shape(folded.first)) + prod(shape(layer.first))
    )
    return folded if costs.time_us(folded) < apart_us else layer


def _fuse(layer: Layer, taken: set[Node], costs: Costs) -> Layer:
    """Adds the nodes that it fuses to `taken`."""
    if calls(layer.result, getitem):  # a gradient
        return layer
    versions, path = epilogue.versions(layer, taken)
    limit_us = _MOST_SLOWDOWN * costs.time_us(layer) + costs.pass_us(layer, 3 * prod(layer.result_shape))
    best = next(each for each in reversed(versions) if costs.time_us(each) <= limit_us)
    if best is not layer:
        taken.update(path[: path.index(best.result) + 1])
    return best


def graph_modules(module: GraphModule) -> list[GraphModule]:
    return [each for each in module.modules() if isinstance(each, GraphModule)]


def _report(left: Sequence[tuple[str, str]]) -> None:
    """Takes each convolution that stays with PyTorch, and the reason."""
    for convolution, reason in left:
        _log.info("%s: PyTorch (%s)", convolution, reason)
    if counts := Counter(reason for _, reason in left).most_common():
        reasons = "; ".join(f"{reason} ({count})" for reason, count in counts)
        warn(f"algosel leaves convolutions of a compiled graph to PyTorch: {reasons}")
