"""A backward pass as calls in algosel's three directions.

Each of the input, the weight and the output is computed from the other two, and linearly in each. So
whichever one a call computed, put the incoming gradient in its place: the gradient of either other array is
then the call that computes that one.
"""

from collections.abc import Sequence
from itertools import cycle
from operator import ge
from typing import NamedTuple

import torch

from algosel.backends.arrays.library import Array, Shape
from algosel.dispatch.arguments import FUNCTIONS, Arguments
from algosel.problem.geometry import FLOWS

# The roles that each function reads, and the one that it computes.
ROLES = {name: FLOWS[each.direction] for name, each in FUNCTIONS.items()}
_COMPUTING = {"output": "conv", "input": "conv_input", "weight": "conv_weight"}

NONE_WANTED = "neither the input's gradient nor the weight's is wanted"


class Step(NamedTuple):
    """The call that computes one role."""

    first: str
    second: str
    arguments: Arguments


def step(role: str, shape: Shape, arguments: Arguments, layout: str, sums_bias: bool = False) -> Step:
    """`shape` is that of the role's array. `arguments` and `layout` are those of the forward pass."""
    function = _COMPUTING[role]
    form = function, arguments.form.rank, None if role == "output" else tuple(shape), layout, sums_bias
    return Step(*ROLES[function][:2], arguments._replace(activation=None, form_fields=form))


def obstacle(stride: Sequence[int], transposed: bool, output_padding: Sequence[int]) -> str | None:
    """Why steps cannot state the backward pass of PyTorch's operator with these arguments."""
    if transposed and any(map(ge, output_padding, cycle(stride))):
        return "output_padding is a stride or more"
    return None


def dense(batch: Array, layout: str) -> Array:
    """The batch itself if it is dense in `layout`, or else a copy."""
    if layout == "nchw":
        return batch.contiguous()
    if batch.ndim == 4:
        return batch.contiguous(memory_format=torch.channels_last)
    return batch.movedim(1, -1).contiguous().movedim(-1, 1)


def channel_sums(gradient: Array, rank: int) -> Array:
    """A bias's gradient, where no weight gradient is there to sum it in passing."""
    return gradient.sum([axis for axis in range(-gradient.ndim, 0) if axis != -rank - 1])
