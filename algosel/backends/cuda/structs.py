"""The structs that kernels take as arguments.

A C++ struct is mirrored by a named tuple with the same fields in the same order, and is filled by keyword.
A field is a 32-bit integer or another struct. tests/nvrtc checks every offset against the kernel's source.
"""

from collections import namedtuple
from functools import cache
from typing import Any

from algosel.problem import Problem

Struct = tuple[Any, ...]

# Those of kernels/common/indexing.cuh.
Divisor = namedtuple("Divisor", "value multiplier shift")
Shape = namedtuple(
    "Shape", "n c h w k r s p q stride_h stride_w pad_h pad_w dilation_h dilation_w group_c group_k"
)
# Those of kernels/common/volume.cuh.
Axis = namedtuple("Axis", "inputs taps outputs stride pad dilation")
Volume = namedtuple("Volume", "n c k group_c group_k depth height width")


def words(struct: Struct) -> list[int]:
    """As they lie in memory."""
    return [word for field in struct for word in (words(field) if isinstance(field, tuple) else (field,))]


@cache
def _struct_type(*names: str) -> Any:
    return namedtuple("Extended", names)


def extended(struct: Any, **fields: Any) -> Struct:
    """With the fields that a macro adds at its end, in this order."""
    longer: Struct = _struct_type(*struct._fields, *fields)(*struct, *fields.values())
    return longer


def divisor(value: int) -> Divisor:
    """Division by a multiplication and a shift."""
    shift = (value - 1).bit_length()
    return Divisor(value=value, multiplier=(1 << 32) * ((1 << shift) - value) // value + 1, shift=shift)


def divisors(**values: int) -> dict[str, Divisor]:
    return {name: divisor(value) for name, value in values.items()}


def sides(**pairs: tuple[int, ...]) -> dict[str, int]:
    """`stride=(2, 1)` gives the fields `stride_h` and `stride_w`. A depth is left out."""
    return {f"{name}_{side}": pair[at] for name, pair in pairs.items() for at, side in enumerate("hw", -2)}


def shape_argument(problem: Problem) -> Shape:
    sizes = {name: getattr(problem, name) for name in (*"nchwkrspq", "group_c", "group_k")}
    return Shape(**sizes, **sides(stride=problem.stride, pad=problem.pad, dilation=problem.dilation))


def volume_argument(problem: Problem) -> Volume:
    shapes = problem.input_shape[2:], problem.weight_shape[2:], problem.output_shape[2:]
    axes = map(Axis, *shapes, problem.stride, problem.pad, problem.dilation)
    sizes = {name: getattr(problem, name) for name in (*"nck", "group_c", "group_k")}
    return Volume(**sizes, **dict(zip(("depth", "height", "width"), axes, strict=True)))
