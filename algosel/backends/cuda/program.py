"""A GPU plan as plain data: which kernels run, on what grid, with which arguments.

Building one needs no GPU, so tests can check every launch; `launcher` turns it into driver calls.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import accumulate
from operator import mul
from typing import Protocol

from algosel.backends.cuda.structs import Struct
from algosel.problem import ELEMENT_BYTES, Sides

SCRATCH_ALIGNMENT = 256
# By the number of sides. In im2col mode the sides share 16 bits for each corner, which is signed, and
# 16 for a tap's offset. Past that the copy engine reads the wrong pixels, and says nothing.
UNROLLING_BITS = {1: 16, 2: 8, 3: 5}


class Slot(IntEnum):
    """The buffers whose addresses arrive with each call: the operands, by their roles, and the workspace."""

    INPUT = 0
    WEIGHT = 1
    BIAS = 2  # null when the problem has none
    OUTPUT = 3
    RESIDUAL = 4
    SCRATCH = 5
    FILTERS = 6  # transformed weights: after the scratch in the workspace, or kept by `prepare`


@dataclass(frozen=True, slots=True)
class Pointer:
    slot: Slot
    offset_bytes: int = 0

    def __add__(self, offset_bytes: int) -> "Pointer":
        return Pointer(self.slot, self.offset_bytes + offset_bytes)


INPUT, WEIGHT, BIAS, OUTPUT, RESIDUAL, SCRATCH, FILTERS = map(Pointer, Slot)


@dataclass(frozen=True, slots=True)
class Int64:
    value: int


NULL = Int64(0)


@dataclass(frozen=True, slots=True)
class TensorMap:
    """A TMA descriptor. Dimensions run from the innermost; strides leave that one out."""

    pointer: Pointer
    precision: str  # "tf32" rounds float32 as it loads
    dims: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    box: tuple[int, ...]  # in im2col mode: channels and pixels
    swizzle_bytes: int
    corners: tuple[Sides, Sides] | None = None  # im2col mode: lower, upper
    steps: tuple[int, ...] | None = None

    @classmethod
    def unrolling(
        cls,
        pointer: Pointer,
        precision: str,
        dims: tuple[int, ...],
        box: tuple[int, int],
        corners: tuple[Sides, Sides],
        stride: Sides,
    ) -> "TensorMap":
        """In im2col mode, of a dense NHWC or NDHWC tensor. Corners run from the width, like `dims`."""
        limit = 1 << UNROLLING_BITS[len(stride)] - 1
        assert all(-limit <= offset < limit for corner in corners for offset in corner), corners
        size = ELEMENT_BYTES[precision]
        strides = tuple(accumulate(dims[:-1], mul, initial=size))[1:]
        return cls(pointer, precision, dims, strides, box, box[0] * size, corners, (1, *stride[::-1], 1))


Argument = Pointer | TensorMap | Struct | Int64 | int | float  # an int is an int32, a float a float32


@dataclass(frozen=True, slots=True)
class Kernel:
    """The function `entry` of `kernels/<source>.cu`, compiled with these macros."""

    source: str
    entry: str
    defines: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, source: str, entry: str | None = None, /, **defines: int) -> "Kernel":
        return cls(source, entry or source, tuple((name, int(value)) for name, value in defines.items()))

    @property
    def binary(self) -> "Kernel":
        """The same for all entries of one source under the same macros, which are compiled together."""
        return Kernel(self.source, self.source, self.defines)


@dataclass(frozen=True, slots=True)
class Work:
    """What one launch computes, padding included, and what it reads and writes, each byte once."""

    flops: float
    bytes: float
    tensor_cores: bool = False


@dataclass(frozen=True, slots=True)
class Launch:
    """On Hopper and later a launch may start before the one ahead of it ends: see `wait_for_inputs`."""

    kernel: Kernel
    grid: tuple[int, int, int]
    threads: int
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0  # dynamic
    cluster: int = 1  # blocks along x
    work: Work | None = field(default=None, compare=False)  # for profiles; a lone launch has its Cost


Addresses = tuple[int, ...]  # by Slot
Runner = Callable[[Addresses, int], None]  # takes the addresses and a stream


class LibraryCall(Protocol):
    """A step that a library runs, such as a batch of FFTs."""

    def load(self) -> Runner:
        """Called once, with the device current. The runner owns what a captured graph needs."""


Step = Launch | LibraryCall


@dataclass(frozen=True, kw_only=True, slots=True)
class Program:
    """`filter_steps` read WEIGHT and write FILTERS, and may use SCRATCH; `steps` do the rest."""

    steps: tuple[Step, ...]
    filter_steps: tuple[Step, ...] = ()
    fused_head: Launch | None = None  # does the work of `filter_steps` and `steps[0]` in one launch
    scratch_bytes: int = 0
    filter_bytes: int = 0

    @property
    def all_steps(self) -> tuple[Step, ...]:
        """What a call with unprepared weights runs."""
        if self.fused_head:
            return self.fused_head, *self.steps[1:]
        return *self.filter_steps, *self.steps

    @property
    def kernels(self) -> set[Kernel]:
        """Those that a call with unprepared weights needs."""
        return {step.kernel for step in self.all_steps if isinstance(step, Launch)}

    @property
    def workspace_bytes(self) -> int:
        return workspace_bytes(self.scratch_bytes, self.filter_bytes)


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT


def workspace_bytes(scratch_bytes: int, filter_bytes: int) -> int:
    return aligned(scratch_bytes) + filter_bytes
