"""Fuses what precedes a layer: zero padding, and nearest-neighbour upsampling by two."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from algosel.torch.compiler import graphs
from algosel.torch.compiler.graphs import aten, calls, constant, shape, value
from algosel.torch.compiler.layers import Layer

_INDEXING = {"aten::_unsafe_index.Tensor", "aten::index.Tensor"}


def padded(layer: Layer) -> Layer:
    """With the zeros as its own padding, if that can express them."""
    node: Any = layer.first
    recipe, rank = layer.recipe, layer.recipe.rank
    if recipe.function != "conv" or not calls(node, aten.constant_pad_nd.default) or node.kwargs:
        return layer
    x, counts, *fill = node.args
    if fill not in ([], [0]) or not all(type(each) is int and each >= 0 for each in counts):
        return layer
    counts = [*counts, *[0] * 2 * rank]  # they start at the last axis
    before, after = (
        tuple(own + counts[2 * (rank - 1 - axis) + end] for axis, own in enumerate(recipe.padding))
        for end in (0, 1)
    )
    sides = value(layer.second).shape[2:]
    reaches = [step * (taps - 1) for step, taps in zip(recipe.dilation, sides, strict=True)]
    same = tuple(each // 2 for each in reaches), tuple(each - each // 2 for each in reaches)
    is_same = graphs.always_equal((before, after), same) and set(recipe.stride) == {1}
    if any(counts[2 * rank :]) or not all(shape(x)) or not (before == after or is_same):
        return layer
    return replace(layer, first=x, recipe=recipe._replace(padding=before if before == after else "same"))


def upsampled(layer: Layer) -> Layer | None:
    """As a transposed layer on the small image, if its input repeats each pixel twice along some sides.

    Repeating is a transposed convolution with stride 2 and the filter (1, 1). So the two together are one
    whose filter is a tap longer, and holds the sums of neighbouring taps.
    """
    recipe, weight = layer.recipe, constant(layer.second)
    if recipe.function != "conv" or weight is None or isinstance(recipe.padding, str):
        return None
    padding = tuple(taps - 1 - each for taps, each in zip(weight.shape[2:], recipe.padding, strict=True))
    if {*recipe.stride, *recipe.dilation} != {1} or min(padding) < 0:
        return None
    if not (found := _repetition(layer.first, layer.dtype)):
        return None
    x, stride = found
    sums: Any = weight.float().flip(list(range(2, weight.ndim)))
    for axis, factor in enumerate(stride, start=2):
        if factor == 2:
            zeros = torch.zeros_like(sums.narrow(axis, 0, 1))
            sums = torch.cat([sums, zeros], axis) + torch.cat([zeros, sums], axis)
    filters = sums.unflatten(0, (recipe.groups, -1)).transpose(1, 2).flatten(0, 1).to(weight.dtype)
    if not filters.isfinite().all():
        return None
    transposed = recipe._replace(
        function="conv_transpose", stride=stride, padding=padding, output_padding=(0,) * recipe.rank
    )
    return replace(layer, first=x, second=filters, recipe=transposed)


def _repetition(node: Any, dtype: torch.dtype) -> tuple[Node, tuple[int, ...]] | None:
    """The small image, and how often each side repeats it."""
    while len(node.users) == 1 and graphs.keeps_values(node, dtype):
        node = node.args[0]
    if len(node.users) != 1 or not hasattr(node.target, "name") or node.target.name() not in _INDEXING:
        return None
    x, indices = node.args
    if value(x).dtype is not dtype and graphs.keeps_values(x, dtype):
        x = x.args[0]
    sides = value(x).shape[2:]
    if value(x).dtype is not dtype or list(indices[:2]) != [None, None] or len(indices) != value(x).ndim:
        return None
    factors = []
    for axis, (side, index) in enumerate(zip(sides, indices[2:], strict=True)):
        rows = _computed(index) if isinstance(side, int) and index is not None else None
        if rows is None or (factor := rows.numel() // side) not in (1, 2):
            return None
        expected = torch.arange(side).repeat_interleave(factor)[:, *[None] * (len(sides) - 1 - axis)]
        if (
            rows.is_floating_point()
            or rows.dtype is torch.bool
            or not torch.equal(rows.cpu().long(), expected)
        ):
            return None
        factors.append(factor)
    return (x, tuple(factors)) if 2 in factors else None


def _computed(node: Node) -> Tensor | None:
    """The value of a node that depends on no input."""
    if (tensor := constant(node)) is not None:
        return tensor
    target: Any = node.target
    tags = getattr(target, "tags", None)
    if node.op != "call_function" or tags is None or torch.Tag.nondeterministic_seeded in tags:
        return None
    operands = {}
    for each in node.all_input_nodes:
        if (tensor := _computed(each)) is None:
            return None
        operands[each] = tensor
    result = target(*map_arg(node.args, operands.get), **map_arg(node.kwargs, operands.get))
    return result if isinstance(result, Tensor) else None
