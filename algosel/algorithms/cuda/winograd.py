"""Winograd's F(2x2,3x3) and F(4x4,3x3): transforms around one batched product on tensor cores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from algosel.algorithms.contract import Cost, ceil_div
from algosel.algorithms.cuda.common import CudaAlgorithm, divisor, element_defines, shape_argument
from algosel.algorithms.cuda.gemm import (
    Gemm,
    Operands,
    even_chunk,
    packed_channels,
    tensor_core_refusal,
    with_passes,
)
from algosel.algorithms.cuda.matrix_product import matrix_product
from algosel.backends.cuda.program import (
    BIAS,
    FILTERS,
    INPUT,
    NULL,
    OUTPUT,
    SCRATCH,
    SCRATCH_ALIGNMENT,
    WEIGHT,
    Argument,
    Kernel,
    Launch,
    Program,
    aligned,
    workspace_bytes,
)
from algosel.device import Device
from algosel.problem import Problem

_PASSES = ("filters", "inputs", "outputs")
_THREADS = 256
_MOST_SCRATCH_BYTES = 1 << 31  # keeps every count of a chunk within an int32


@dataclass(frozen=True, slots=True)
class Variant:
    tile: int  # outputs a side

    @property
    def id(self) -> str:
        return f"f{self.tile}x{self.tile}"


@dataclass(frozen=True, slots=True)
class _Chunk:
    """As many whole images as fit the workspace."""

    gemm: Gemm
    images: int
    image_tiles: int
    products_at: int
    scratch_bytes: int


def _chunk(problem: Problem, config: Variant, device: Device) -> _Chunk:
    points, pitch = (config.tile + 2) ** 2, packed_channels(problem.c, problem, whole_lines=True)
    tiles = ceil_div(problem.p, config.tile) * ceil_div(problem.q, config.tile)
    input_bytes, product_bytes = (
        tiles * points * pitch * problem.element_bytes,
        tiles * points * problem.k * 4,
    )
    gemm = Gemm(
        precision=problem.precision, w=tiles, q=tiles, groups=points, group_c=pitch, group_k=problem.k,
        float_output=True,
    )  # fmt: skip
    spare = min(device.workspace_limit - gemm.weight_bytes - 2 * SCRATCH_ALIGNMENT, _MOST_SCRATCH_BYTES)
    images = even_chunk(problem.n, spare // (input_bytes + product_bytes))
    products_at = aligned(images * input_bytes)
    return _Chunk(replace(gemm, n=images), images, tiles, products_at, products_at + images * product_bytes)


def _transform(problem: Problem, config: Variant, which: str, items: int, *pointers: Argument) -> Launch:
    pitch = problem.k if which == "outputs" else packed_channels(problem.c, problem, whole_lines=True)
    nhwc = (problem.weight_layout if which == "filters" else problem.layout) == "nhwc"
    # In NCHW a warp takes a 32-byte sector's channels of a few neighbouring tiles: a compromise between
    # the image's order and the matrix's.
    channel_bits = 5 if nhwc or which == "filters" else 3
    channel_blocks = ceil_div(pitch, 1 << channel_bits)
    work = (
        items, pitch, channel_bits, int(nhwc), *divisor(channel_blocks),
        *divisor(ceil_div(problem.q, config.tile)), *divisor(ceil_div(problem.p, config.tile)),
    )  # fmt: skip
    defines = element_defines(problem) | ({} if which == "outputs" else {"ACTIVATION": 0})
    return Launch(
        Kernel.of("winograd", f"winograd_{which}", PASS=_PASSES.index(which), TILE=config.tile, **defines),
        grid=(channel_blocks * ceil_div(items, _THREADS >> channel_bits), 1, 1),
        threads=_THREADS,
        arguments=(*pointers, shape_argument(problem), work),
    )


class Winograd(CudaAlgorithm[Variant]):
    name = family = "winograd"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if (problem.r, problem.s, problem.stride, problem.dilation) != (3, 3, (1, 1), (1, 1)):
            return "takes only 3x3 filters with stride 1 and no dilation"
        if problem.groups > 1:
            return "takes only one group"
        if 36 * max(problem.c, problem.k) >= 2**30:
            return "too many channels for 32-bit indices"
        return tensor_core_refusal(problem, device)

    def configs(self, problem: Problem, device: Device) -> Sequence[Variant]:
        # F(4x4) amplifies rounding fivefold, for which only float32's bound leaves room.
        return (Variant(2), Variant(4)) if problem.precision == "fp32" else (Variant(2),)

    def cost(self, problem: Problem, config: Variant, device: Device) -> Cost:
        chunk = _chunk(problem, config, device)
        chunks, filter_bytes = ceil_div(problem.n, chunk.images), chunk.gemm.weight_bytes
        return with_passes(
            matrix_product(chunk.gemm, device).cost,
            device,
            chunks=chunks,
            launches=1 + 2 * chunks,
            moved_bytes=problem.least_bytes + filter_bytes + chunks * chunk.scratch_bytes,
            workspace_bytes=workspace_bytes(chunk.scratch_bytes, filter_bytes),
        )

    def plan(self, problem: Problem, config: Variant, device: Device) -> Program:
        chunk = _chunk(problem, config, device)
        product, products = matrix_product(chunk.gemm, device), SCRATCH + chunk.products_at
        steps = []
        for first in range(0, problem.n, chunk.images):
            images = min(chunk.images, problem.n - first)
            x = INPUT + first * (problem.input_bytes // problem.n)
            y = OUTPUT + first * (problem.output_bytes // problem.n)
            steps += [
                _transform(problem, config, "inputs", images * chunk.image_tiles, x, SCRATCH),
                product.launch(
                    replace(chunk.gemm, n=images), Operands(SCRATCH, FILTERS, NULL, products), device
                ),
                _transform(problem, config, "outputs", images * chunk.image_tiles, products, BIAS, y),
            ]
        return Program(
            steps=tuple(steps),
            filter_steps=(_transform(problem, config, "filters", problem.k, WEIGHT, FILTERS),),
            scratch_bytes=chunk.scratch_bytes,
            filter_bytes=chunk.gemm.weight_bytes,
        )
