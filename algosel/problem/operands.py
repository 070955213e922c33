"""The arrays of a convolution, without their data."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

ELEMENT_BYTES = {"fp32": 4, "tf32": 4, "fp16": 2, "bf16": 2}
PRECISIONS = tuple(ELEMENT_BYTES)
LAYOUTS = ("nchw", "nhwc")  # at any rank: channels first, and channels innermost
ROLES = ("input", "weight", "bias", "residual", "output")


class Operand(NamedTuple):
    """`role` is the array's part in the forward call, so the gradient of the output is "output" too."""

    role: str
    shape: tuple[int, ...]
    layout: str
    precision: str
    written: bool = False

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * ELEMENT_BYTES[self.precision]

    @property
    def strides(self) -> tuple[int, ...]:
        return strides(self.shape, self.layout)


def strides(shape: Sequence[int], layout: str) -> tuple[int, ...]:
    """Element strides of a dense array in `layout`. Shapes always have their channels second."""
    axes = list(range(len(shape)))
    if layout == "nhwc":
        axes = [0, *axes[2:], *axes[1:2]]
    steps, step = [0] * len(shape), 1
    for axis in reversed(axes):
        steps[axis] = step
        step *= shape[axis]
    return tuple(steps)
