"""Winograd's F(2x2,3x3) and F(4x4,3x3): transforms around one batched product on tensor cores."""

from collections import namedtuple
from dataclasses import dataclass, replace
from math import hypot
from typing import NamedTuple

from algosel.algorithms.contract import FORWARD_2D, Algorithm, Candidate, Cost, ceil_div
from algosel.algorithms.cuda.common import and_residual, element_defines, transfer_us, without_epilogue
from algosel.algorithms.cuda.gemm.job import (
    Gemm,
    Operands,
    even_chunk,
    packed_channels,
    tensor_core_refusal,
    weight_parts,
)
from algosel.algorithms.cuda.gemm.passes import PASS_DETAILS, Passes, with_passes
from algosel.algorithms.cuda.matrix_product import PRODUCT_DETAILS, product_cost, product_launcher
from algosel.backends.cuda.program import (
    BIAS,
    FILTERS,
    INPUT,
    NULL,
    OUTPUT,
    SCRATCH,
    SCRATCH_ALIGNMENT,
    WEIGHT,
    Kernel,
    Launch,
    Pointer,
    Program,
    Work,
    aligned,
    workspace_bytes,
)
from algosel.backends.cuda.structs import divisors, shape_argument
from algosel.device import Device
from algosel.problem import Problem

_PASSES = ("filters", "inputs", "outputs")
_LINE_FLOPS = {2: (7, 12, 6), 4: (18, 28, 16)}  # of each pass's one-dimensional transform, by tile
_THREADS = 256
_MOST_SCRATCH_BYTES = 1 << 31  # keeps every count of a chunk within an int32

_Work = namedtuple("_Work", "items pitch channel_bits nhwc channel_blocks tiles_w tiles_h")


class Fit:
    nhwc_cycles: float = 0.04  # a transformed element
    nchw_cycles: float = 0.45
    filters_us: float = 1
    chunk_us: float = 0.4
    point_us: float = 0.12  # a thread goes through all the points of a tile


@dataclass(frozen=True, slots=True)
class Variant:
    tile: int  # outputs a side

    @property
    def id(self) -> str:
        return f"f{self.tile}x{self.tile}"


class _Chunk(NamedTuple):
    """As many whole images as fit the workspace."""

    gemm: Gemm
    images: int
    image_tiles: int
    products_at: int
    scratch_bytes: int


def _chunk(problem: Problem, config: Variant, device: Device) -> _Chunk:
    points, pitch = (config.tile + 2) ** 2, packed_channels(problem.c, problem, whole_lines=True)
    tiles = ceil_div(problem.p, config.tile) * ceil_div(problem.q, config.tile)
    input_bytes = tiles * points * pitch * problem.element_bytes
    product_bytes = tiles * points * problem.k * 4
    filter_bytes = weight_parts(problem.precision) * points * problem.k * pitch * problem.element_bytes
    spare = min(device.workspace_limit - filter_bytes - 2 * SCRATCH_ALIGNMENT, _MOST_SCRATCH_BYTES)
    images = even_chunk(problem.n, spare // (input_bytes + product_bytes))
    gemm = Gemm(
        precision=problem.precision,
        n=images,
        w=tiles,
        q=tiles,
        groups=points,
        group_c=pitch,
        group_k=problem.k,
        float_output=True,
    )
    products_at = aligned(images * input_bytes)
    return _Chunk(gemm, images, tiles, products_at, products_at + images * product_bytes)


def _work(problem: Problem, config: Variant, which: str, items: int, pitch: int) -> Work:
    side, size = config.tile + 2, problem.element_bytes
    tiles = problem.n * ceil_div(problem.p, config.tile) * ceil_div(problem.q, config.tile)
    lines, point_bytes, plain_bytes = {
        "filters": (3 + side, size * weight_parts(problem.precision), problem.weight_bytes),
        "inputs": (2 * side, size, problem.input_bytes * items / tiles),
        "outputs": (side + config.tile, 4, (1 + problem.residual) * problem.output_bytes * items / tiles),
    }[which]
    flops = items * pitch * lines * _LINE_FLOPS[config.tile][_PASSES.index(which)]
    return Work(flops, plain_bytes + items * pitch * side * side * point_bytes)


def _transform(problem: Problem, config: Variant, which: str, items: int, *pointers: Pointer) -> Launch:
    pitch = problem.k if which == "outputs" else packed_channels(problem.c, problem, whole_lines=True)
    nhwc = (problem.weight_layout if which == "filters" else problem.layout) == "nhwc"
    # In NCHW a warp takes a 32-byte sector's channels of a few neighbouring tiles: a compromise between
    # the image's order and the matrix's.
    channel_bits = 5 if nhwc or which == "filters" else 3
    channel_blocks = ceil_div(pitch, 1 << channel_bits)
    tiles_h, tiles_w = ceil_div(problem.p, config.tile), ceil_div(problem.q, config.tile)
    counts = divisors(channel_blocks=channel_blocks, tiles_w=tiles_w, tiles_h=tiles_h)
    work = _Work(items=items, pitch=pitch, channel_bits=channel_bits, nhwc=nhwc, **counts)
    defines = element_defines(problem) if which == "outputs" else without_epilogue(element_defines(problem))
    residual = and_residual(problem, pointers[-1]) if which == "outputs" else ()
    return Launch(
        Kernel.of("winograd", f"winograd_{which}", PASS=_PASSES.index(which), TILE=config.tile, **defines),
        grid=(channel_blocks * ceil_div(items, _THREADS >> channel_bits), 1, 1),
        threads=_THREADS,
        arguments=(*pointers, shape_argument(problem), work, *residual),
        work=_work(problem, config, which, items, pitch),
    )


class Winograd(Algorithm[Variant, Program]):
    name = family = "winograd"
    scope = FORWARD_2D
    detail_names = *PASS_DETAILS, *PRODUCT_DETAILS

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if (problem.r, problem.s, problem.stride, problem.dilation) != (3, 3, (1, 1), (1, 1)):
            return "takes only 3x3 filters with stride 1 and no dilation"
        if problem.groups > 1:
            return "takes only one group"
        if 36 * max(problem.c, problem.k) >= 2**30:
            return "too many channels for 32-bit indices"
        return tensor_core_refusal(problem, device)

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        # F(4x4) amplifies rounding fivefold, for which only float32's bound leaves room.
        variants = (Variant(2), Variant(4)) if problem.precision == "fp32" else (Variant(2),)
        return [Candidate(self, variant, self._cost(problem, variant, device)) for variant in variants]

    def _cost(self, problem: Problem, config: Variant, device: Device) -> Cost:
        chunk = _chunk(problem, config, device)
        gemm, chunks = chunk.gemm, ceil_div(problem.n, chunk.images)
        moved = (problem.least_bytes - problem.weight_bytes) / chunks + chunk.scratch_bytes
        filter_traffic = problem.weight_bytes + gemm.weight_bytes
        # In NCHW a warp's accesses scatter over the planes, which bounds the transforms before memory does.
        elements = gemm.rows * gemm.groups * (gemm.group_c + problem.k) / device.processors
        cycles = elements * (Fit.nhwc_cycles if problem.layout == "nhwc" else Fit.nchw_cycles)
        chunk_us = hypot(cycles / device.clock_mhz, transfer_us(moved, device))
        passes = Passes(
            launches=1 + 2 * chunks,
            bytes=chunks * moved + filter_traffic,
            busy_us=chunks * chunk_us + filter_traffic / device.bytes_per_us,
            latency_us=Fit.filters_us + chunks * (Fit.chunk_us + Fit.point_us * gemm.groups),
            workspace_bytes=workspace_bytes(chunk.scratch_bytes, gemm.weight_bytes),
        )
        return with_passes(product_cost(gemm, device), chunks, passes)

    def plan(self, problem: Problem, config: Variant, device: Device) -> Program:
        chunk = _chunk(problem, config, device)
        multiply, products = product_launcher(chunk.gemm, device), SCRATCH + chunk.products_at
        steps = []
        for first in range(0, problem.n, chunk.images):
            images = min(chunk.images, problem.n - first)
            x = INPUT + first * (problem.input_bytes // problem.n)
            y = OUTPUT + first * (problem.output_bytes // problem.n)
            steps += [
                _transform(problem, config, "inputs", images * chunk.image_tiles, x, SCRATCH),
                multiply(replace(chunk.gemm, n=images), Operands(SCRATCH, FILTERS, NULL, products)),
                _transform(problem, config, "outputs", images * chunk.image_tiles, products, BIAS, y),
            ]
        return Program(
            steps=tuple(steps),
            filter_steps=(_transform(problem, config, "filters", problem.k, WEIGHT, FILTERS),),
            scratch_bytes=chunk.scratch_bytes,
            filter_bytes=chunk.gemm.weight_bytes,
        )
