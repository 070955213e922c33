"""The job of a tensor-core kernel: a convolution over packed operands, seen as a matrix product.

Packed means that channels are innermost and that each group's fill a multiple of 16 bytes. A plain or a
batched matrix product is the same job with 1x1 filters, which is how `unroll_gemm` and `winograd` use it.
A volume's pixels run on from plane to plane, so only its windows know of the depth.
"""

from collections import namedtuple
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import gcd, prod
from typing import Any, NamedTuple

from algosel.algorithms.contract import ceil_div, round_up
from algosel.algorithms.cuda.common import NEEDS_TENSOR_CORES, element_defines
from algosel.backends.cuda.program import Int64, Pointer
from algosel.backends.cuda.structs import Struct, divisor, divisors, extended, sides
from algosel.device import Device
from algosel.problem import ELEMENT_BYTES, Problem, Sides

MOST_ROWS = 2**31 - 1024  # the kernels count rows, and those of a last tile, in an int32
SLAB_ROWS = 64
STAGING_BYTES = 10240  # as in common/gemm_output.cuh
MOST_TERMS = 65536  # of one sum on tensor cores, which truncate as they add
_MOST_PADDING = 1.34  # times the channels, to fill whole cache lines

Output = namedtuple("Output", "rows k group_k vector pixels first_row q image_rows line_rows")


class Phases(NamedTuple):
    """A strided input gradient is a job for each phase: see kernels/common/phases.cuh."""

    result: Sides  # of one image, over which the phases' pixels are spread
    stride: Sides
    reach: Sides
    taps: int  # of the whole filter
    most_work: float  # of a phase, over the mean
    argument: Struct
    plane_pixels: int  # of the result, before it is cut into bands
    spread: int = 1  # neighbouring phases that one tile sums, to store them together


@dataclass(kw_only=True, slots=True, unsafe_hash=True)
class Gemm:
    """Nothing changes one; it is not frozen because every choice builds several."""

    precision: str
    n: int = 1
    d: int = 1
    h: int = 1
    w: int
    o: int = 1  # the output's depth
    p: int = 1
    q: int
    groups: int
    group_c: int
    group_k: int
    t: int = 1
    r: int = 1
    s: int = 1
    stride: Sides = (1, 1)  # these four have a side more in a volume
    pad: Sides = (0, 0)
    pad_after: Sides = (0, 0)
    dilation: Sides = (1, 1)
    planar: bool = False  # the input is NCHW, and the filters are 1x1
    ragged_c: int = 0  # planar: a group's own channels, where those or a plane fill no multiple of 16 bytes
    line_rows: int = 0  # that stand for one output line, where those are more than q
    output_plane: int = 0  # the pixels of one image if the output is NCHW; 0 for NHWC
    aligned_pixels: int = 8  # the most that an NCHW store may take: a band starts at a multiple of so many
    float_output: bool = False  # float32 whatever the operands are
    activation: str | None = None
    residual: bool = False
    follows_pass: bool = True  # another launch of the same call has just written an operand
    spare_bytes: int = 0  # of workspace, for the outputs of a reduction's parts
    phases: Phases | None = None  # the other fields then describe the phase with the most taps
    forward_weights: Sides | None = None  # a group's filters and padded channels, where the kernel turns KRSC
    # These follow from the others, and every estimate reads them many times.
    element_bytes: int = field(init=False)
    result_bytes: int = field(init=False)
    weight_parts: int = field(init=False)
    taps: int = field(init=False)
    input_pixels: int = field(init=False)  # of one image
    output_pixels: int = field(init=False)

    def __post_init__(self) -> None:
        self.element_bytes = ELEMENT_BYTES[self.precision]
        self.result_bytes = 4 if self.float_output else self.element_bytes
        self.weight_parts, self.taps = weight_parts(self.precision), self.t * self.r * self.s
        self.input_pixels, self.output_pixels = self.d * self.h * self.w, self.o * self.p * self.q

    @property
    def products(self) -> int:
        """Tensor-core products for each one of the convolution's."""
        return 3 if self.precision == "fp32" else 1

    @property
    def is_shifted(self) -> bool:
        """Whether the kernel reads planes that are no multiple of 16 bytes."""
        return self.planar and self.input_pixels * self.element_bytes % 16 > 0

    @property
    def is_volume(self) -> bool:
        return len(self.stride) == 3

    @property
    def inputs(self) -> Sides:
        return (self.d, self.h, self.w)[-len(self.stride) :]

    @property
    def outputs(self) -> Sides:
        return (self.o, self.p, self.q)[-len(self.stride) :]

    @property
    def pointwise(self) -> bool:
        plain = self.taps == 1 == max(self.stride) and not self.phases
        return plain and not any(self.pad + self.pad_after)

    @property
    def sides(self) -> int:
        """Along which windows move. A signal has one, which lets TMA reach much further."""
        is_signal = not self.is_volume and self.h == self.p == self.reach[0] == 1 and self.pad[0] == 0
        return 1 if is_signal else len(self.stride)

    @property
    def span(self) -> Sides:
        taps = (self.t, self.r, self.s)[-len(self.dilation) :]
        return tuple([(count - 1) * step + 1 for count, step in zip(taps, self.dilation, strict=True)])

    @property
    def corners(self) -> tuple[Sides, Sides]:
        """How far the first and the last window start from the first and the last pixel, in TMA's order."""
        uppers = [after - span + 1 for after, span in zip(self.pad_after, self.span, strict=True)]
        return tuple(-each for each in self.pad[::-1]), tuple(uppers[::-1])

    @property
    def reach(self) -> Sides:
        """The pixels under a window, in any phase."""
        return self.phases.reach if self.phases else self.span

    @property
    def phase_count(self) -> int:
        """Those that a tile stores together count as one."""
        return prod(self.phases.stride) // self.spread if self.phases else 1

    @property
    def spread(self) -> int:
        return self.phases.spread if self.phases else 1

    @property
    def filter_taps(self) -> int:
        return self.phases.taps if self.phases else self.taps

    def mean_phase(self, step_channels: int) -> "Gemm":
        """A job that takes as long: each phase as more images, with the mean number of terms."""
        if not self.phases:
            return self
        count, taps = self.phase_count, max(self.filter_taps, prod(self.phases.stride))
        terms = ceil_div(taps * round_up(self.group_c, step_channels), count)
        group_c = round_up(terms, 16 // self.element_bytes)
        return replace(self, n=self.n * count, t=1, r=1, s=1, group_c=group_c)

    @property
    def image_rows(self) -> int:
        if self.planar:
            return round_up(self.output_pixels, SLAB_ROWS)
        return self.o * self.p * (self.line_rows or self.q)

    @property
    def rows(self) -> int:
        return self.n * self.image_rows

    @property
    def terms(self) -> int:
        return self.taps * self.group_c

    @property
    def results(self) -> int:
        return self.n * self.output_pixels * self.groups * self.group_k

    @property
    def useful_flops(self) -> int:
        return 2 * self.results * self.terms

    @property
    def weight_bytes(self) -> int:
        return self.weight_parts * self.groups * self.group_k * self.terms * self.element_bytes

    @property
    def bytes(self) -> int:
        pixels = self.output_pixels
        read_pixels = min(self.input_pixels, pixels * self.taps)
        if self.phases:  # they all read the same
            read_pixels = ceil_div(read_pixels, self.phases.taps)
        image = (
            read_pixels * self.group_c * self.element_bytes
            + (1 + self.residual) * self.spread * pixels * self.group_k * self.result_bytes
        )
        return self.n * self.groups * image + self.weight_bytes

    @property
    def store_vector(self) -> int:
        """How many neighbouring results are aligned, and all inside the output or all outside."""
        if self.phases and self.output_plane:
            spread, plane = self.spread, self.output_plane
            run = 16 // self.result_bytes if spread == self.phases.stride[-1] > 1 else spread
            return gcd(run, self.phases.result[-1], plane)
        if not self.output_plane:
            return gcd(16 // self.result_bytes, self.group_k)
        vector = gcd(16 // self.result_bytes, self.output_plane, self.aligned_pixels)
        return gcd(vector, self.q, self.line_rows) if self.line_rows else vector

    def defines(self) -> dict[str, int]:
        """The macros that common/gemm_output.cuh and common/long_sums.cuh read."""
        return {
            **element_defines(self),
            "NCHW_OUTPUT": self.output_plane > 0,
            "PADDED_LINES": self.line_rows > 0 or bool(self.phases),
            "FLOAT_OUTPUT": self.result_bytes != self.element_bytes,
            "LONG_SUMS": self.terms > MOST_TERMS and self.precision != "fp32",  # which always restarts
            **({"PHASED": 1} if self.phases else {}),
            **({"VOLUME": 1} if self.is_volume else {}),
        }

    def output_argument(self, first_row: int) -> Struct:
        """The `Output` of common/gemm_output.cuh."""
        image_rows = self.image_rows if self.planar else self.output_plane or 1
        output = Output(
            rows=self.rows,
            k=self.groups * self.group_k,
            group_k=self.group_k,
            vector=self.store_vector,
            pixels=self.output_plane,
            first_row=first_row,
            q=self.q,
            **divisors(image_rows=image_rows, line_rows=self.line_rows or 1),
        )
        if not self.phases:
            return output
        (*deep, h, w), stride = self.phases.result, self.phases.stride
        places = divisors(image_rows=self.image_rows, line_rows=self.q)
        output = output._replace(pixels=self.output_plane or prod(self.phases.result), **places)
        phased = extended(output, h=h, w=w, **sides(stride=stride), top=0, left=0)  # each tile sets its phase
        if not deep:
            return phased
        plane_pixels, p = self.phases.plane_pixels, divisor(self.p)
        return extended(phased, d=deep[0], stride_d=stride[0], front=0, plane_pixels=plane_pixels, p=p)

    def groups_first(self, device: Device) -> bool:
        """Neighbouring tiles differ in their group, unless all groups' weights would crowd the cache."""
        return self.weight_bytes < device.cache_bytes // 8

    def work_fields(self, bm: int, bn: int, device: Device) -> dict[str, Any]:
        """What the `Work` structs of both kernels have: the window, and the order of the tiles."""
        groups_first = self.groups_first(device)
        middle_tiles = self.groups if groups_first else ceil_div(self.rows, bm)
        return {
            "group_c": self.group_c,
            "groups_first": groups_first,
            **sides(stride=self.stride, pad=self.pad, dilation=self.dilation),
            **divisors(filter_tiles=ceil_div(self.group_k, bn), middle_tiles=middle_tiles),
            **divisors(s=self.s, q=self.line_rows or self.q, p=self.p),
        }

    def depth_fields(self) -> dict[str, Any]:
        """What VOLUME adds to both."""
        window = {"stride_d": self.stride[0], "pad_d": self.pad[0], "dilation_d": self.dilation[0]}
        return window | divisors(r=self.r, o=self.o)

    def tiles(self, bm: int, bn: int) -> int:
        return ceil_div(self.rows, bm) * self.groups * ceil_div(self.group_k, bn)


def gemm_of(problem: Problem, n: int, group_c: int, **how: Any) -> Gemm:
    """The job of `n` of the problem's images, with `group_c` channels to a group."""
    return Gemm(
        precision=problem.precision,
        n=n,
        d=problem.d,
        h=problem.h,
        w=problem.w,
        o=output_depth(problem),
        p=problem.p,
        q=problem.q,
        groups=problem.groups,
        group_c=group_c,
        group_k=problem.group_k,
        t=problem.t,
        r=problem.r,
        s=problem.s,
        stride=problem.stride,
        pad=problem.pad,
        pad_after=problem.pad_after,
        dilation=problem.dilation,
        output_plane=output_plane(problem),
        activation=problem.activation,
        residual=problem.residual,
        **how,
    )


class Operands(NamedTuple):
    x: Pointer
    w: Pointer
    bias: Pointer | Int64
    y: Pointer
    first_row: int = 0  # of an NCHW output, within the image that `y` points at; a multiple of 8 if it can be


def weight_parts(precision: str) -> int:
    """float32 weights are stored as a TF32 high part and a remainder."""
    return 2 if precision == "fp32" else 1


def packed_channels(count: int, problem: Problem, whole_lines: bool = False) -> int:
    """TMA reads rows that straddle cache lines at half speed, which is worth a little padding."""
    least = round_up(count, 16 // problem.element_bytes)
    for line_bytes in (128, 64) if whole_lines else ():
        if (padded := round_up(count, line_bytes // problem.element_bytes)) <= _MOST_PADDING * least:
            return padded
    return least


def output_depth(problem: Problem) -> int:
    return problem.output_shape[2] if problem.rank == 3 else 1


def input_pixels(problem: Problem) -> int:
    """Of one image, or of one volume."""
    return problem.d * problem.h * problem.w


def output_pixels(problem: Problem) -> int:
    return prod(problem.output_shape[2:])


def filter_taps(problem: Problem) -> int:
    return problem.t * problem.r * problem.s


def output_plane(problem: Problem) -> int:
    """With one pixel the layouts are the same bytes, and only NHWC's stores are wide."""
    pixels = output_pixels(problem)
    return pixels if problem.layout == "nchw" and pixels > 1 else 0


def tensor_core_refusal(problem: Problem, device: Device) -> str | None:
    if device.arch < 80:
        return NEEDS_TENSOR_CORES
    return tile_refusal(problem)


@lru_cache(maxsize=8)  # every matrix product asks
def tile_refusal(problem: Problem) -> str | None:
    if problem.groups > 1 and problem.group_c == 1 and problem.group_k < 4:
        return "a depthwise layer would leave a matrix product's tiles almost empty"
    sizes = (
        output_pixels(problem),
        input_pixels(problem),
        prod(problem.weight_shape),
        16 * max(problem.c, problem.k),
    )
    if max(sizes) > MOST_ROWS // 2:
        return "one image or the weights are too large for 32-bit tile indices"
    return None


def most_images(problem: Problem) -> int:
    """That one launch's 32-bit indices reach."""
    tile_columns = problem.groups * ceil_div(problem.group_k, 16)
    rows = max(input_pixels(problem), 2 * output_pixels(problem) + 64)
    return MOST_ROWS // (rows * ceil_div(tile_columns, 64))


def even_chunk(total: int, most: int) -> int:
    """The size of equal chunks that hold at most `most`, and at least one."""
    return ceil_div(total, ceil_div(total, max(1, most)))
