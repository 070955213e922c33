"""Fuses what follows a layer: constant scales and shifts, then a residual, then an activation."""

from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from algosel.torch.compiler import activations, graphs
from algosel.torch.compiler.graphs import aten, calls, constant, shape, value
from algosel.torch.compiler.layers import Layer

_ADD, _SUB, _MUL, _DIV = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor


def versions(layer: Layer, taken: Container[Node]) -> tuple[list[Layer], list[Node]]:
    """The layer with more and more fused into it, and the nodes on the way. `taken` are other layers'."""
    found, path = [layer], []
    for longer in _extensions(layer):
        if longer.result in taken:
            break
        path.append(longer.result)
        if value(longer.result).dtype is layer.dtype and _is_representable(longer):
            found.append(longer)
    return found, path


def filters(layer: Layer) -> Tensor:
    """The constant weight, times its scale, and not yet rounded."""
    weight: Any = constant(layer.second)
    if layer.scale is None:
        return weight  # type: ignore[no-any-return]
    groups, sides = layer.recipe.groups, weight.shape[2:]
    # A transposed layer has its filters second.
    by_filter = (groups, 1, -1) if layer.recipe.function == "conv_transpose" else (groups, -1, 1)
    scaled = weight.unflatten(0, (groups, -1)).float() * layer.scale.reshape(*by_filter, *[1] * len(sides))
    return scaled.flatten(0, 1)  # type: ignore[no-any-return]


def _extensions(layer: Layer) -> Iterator[Layer]:
    while longer := _activated(layer) or _through_next(layer):
        yield (layer := longer)


def _activated(layer: Layer) -> Layer | None:
    found = None if layer.recipe.activation else activations.following(layer.result, layer.dtype)
    return found and replace(layer, result=found[1], recipe=layer.recipe._replace(activation=found[0]))


def _through_next(layer: Layer) -> Layer | None:
    node = graphs.only_user(layer.result)
    if node is None:
        return None
    if graphs.keeps_values(node, layer.dtype):
        return replace(layer, result=node)
    if calls(node, aten.permute.default):
        return replace(layer, result=node, order=tuple(layer.axes[axis] for axis in graphs.permutation(node)))
    if not calls(node, _ADD, _SUB, _MUL, _DIV) or node.kwargs or layer.residual or layer.recipe.activation:
        return None
    left, right = node.args
    other = right if left is layer.result else left
    if left is right or (left is other and node.target in (_SUB, _DIV)):
        return None
    if shape(node) != shape(layer.result) or value(node).dtype not in (layer.dtype, torch.float32):
        return None
    if layer.is_constant and (factors := _for_each_filter(layer, other)) is not None:
        return _folded(layer, node, factors)
    return _with_residual(layer, node, other) if node.target is _ADD else None


def _for_each_filter(layer: Layer, operand: Any) -> Tensor | None:
    """The operand as a vector, if it is a constant that varies with the channel alone."""
    count, device = layer.result_shape[1], value(layer.first).device
    if type(operand) in (int, float):
        operand = torch.tensor(
            operand, dtype=torch.float32
        )  # infinite if too large, where `full` would raise
    if (tensor := constant(operand)) is None:
        return None
    sizes = zip(tensor.shape[::-1], layer.axes[::-1], strict=False)
    if any(size != 1 and axis != 1 for size, axis in sizes):
        return None
    return tensor.to(device, torch.float32).flatten().expand(count)


def _folded(layer: Layer, node: Node, factors: Tensor) -> Layer:
    bias = constant(layer.bias)
    if node.target in (_ADD, _SUB):
        shift = factors if node.target is _ADD else -factors
        return replace(layer, result=node, bias=shift if bias is None else bias.float() + shift)
    scale = factors if node.target is _MUL else 1 / factors
    return replace(
        layer,
        result=node,
        bias=None if bias is None else bias.float() * scale,
        scale=scale if layer.scale is None else layer.scale * scale,
    )


def _with_residual(layer: Layer, node: Node, other: Any) -> Layer | None:
    if calls(other, graphs.CONVERT) and value(other).dtype is torch.float32:
        other = other.args[0]
    tensor = value(other)
    if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.device) != (layer.dtype, value(node).device):
        return None
    # Tracing has already guarded on which sizes are 1, so sizes that are equal now always are.
    if shape(other) != shape(node) or 0 in graphs.hints(tensor.stride()):
        return None
    return replace(layer, result=node, residual=other, residual_order=layer.axes)


def _is_representable(layer: Layer) -> bool:
    """A large or a small scale can take float16 filters out of range, though every result is within it."""
    if isinstance(layer.bias, Tensor) and not layer.bias.to(layer.dtype).isfinite().all():
        return False
    if layer.scale is None:
        return True
    exact = filters(layer)
    return bool((exact.to(layer.dtype) - exact).norm() <= torch.finfo(layer.dtype).eps * exact.norm())
