"""A backward pass as calls in algosel's three directions.

Each of the input, the weight and the output is computed from the other two, and linearly in each. So
whichever one a call computed, put the incoming gradient in its place: the gradient of either other array is
then the call that computes that one.
"""

from typing import Any, NamedTuple

import torch

from algosel.backends.arrays.library import Array, Shape
from algosel.dispatch.arguments import FUNCTIONS, Arguments
from algosel.problem.geometry import FLOWS

# The roles that each function reads, and the one that it computes.
ROLES = {name: FLOWS[each.direction] for name, each in FUNCTIONS.items()}
MEMORY_FORMATS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}
_COMPUTING = {"output": "conv2d", "input": "conv2d_input", "weight": "conv2d_weight"}


class Step(NamedTuple):
    """The call that computes one role."""

    first: str
    second: str
    arguments: Arguments


def step(role: str, shape: Shape, arguments: Arguments, layout: str, sums_bias: bool = False) -> Step:
    """`shape` is that of the role's array. `arguments` and `layout` are those of the forward pass."""
    function = _COMPUTING[role]
    form: tuple[Any, ...] = function, None if role == "output" else tuple(shape), layout, sums_bias
    return Step(*ROLES[function][:2], arguments._replace(activation=None, form_fields=form))


def channel_sums(gradient: Array) -> Array:
    """A bias's gradient, where no weight gradient is there to sum it in passing."""
    return gradient.sum((0, 2, 3) if gradient.ndim == 4 else (1, 2))
