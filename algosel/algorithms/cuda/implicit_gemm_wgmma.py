"""Hopper's implicit GEMM: TMA loads, wgmma products, and reductions split across a cluster."""

from collections.abc import Sequence

from algosel.algorithms.contract import Cost, ceil_div
from algosel.algorithms.cuda import wgmma_tiles
from algosel.algorithms.cuda.common import divisor, is_pointwise
from algosel.algorithms.cuda.gemm import SLAB_ROWS, Gemm, Operands, tensor_core_refusal
from algosel.algorithms.cuda.implicit_gemm import ImplicitGemm
from algosel.algorithms.cuda.wgmma_tiles import HALO_BYTES, Tile
from algosel.backends.cuda.program import Kernel, Launch, Pointer, TensorMap
from algosel.device import Device
from algosel.problem import Problem


def _input_map(gemm: Gemm, tile: Tile, x: Pointer) -> TensorMap:
    size, channels = gemm.element_bytes, gemm.groups * gemm.group_c
    pixels, pixel_bytes, row = gemm.h * gemm.w, channels * size, tile.row_bytes // size
    if gemm.planar:
        strides = pixels * size, pixels * pixel_bytes
        return TensorMap(x, gemm.precision, (pixels, channels, gemm.n), strides, (128 // size, row, 1), 128)
    if gemm.pointwise:
        dims, strides = (channels, gemm.rows, 1), (pixel_bytes, gemm.rows * pixel_bytes)
        return TensorMap(x, gemm.precision, dims, strides, (row, tile.bm, 1), tile.row_bytes)
    right = gemm.pad_after[1] - (gemm.s - 1) * gemm.dilation[1]
    bottom = gemm.pad_after[0] - (gemm.r - 1) * gemm.dilation[0]
    rows = tile.bm
    if tile.taps > 1:
        right += gemm.line_rows - gemm.q
        rows += HALO_BYTES // tile.row_bytes
    return TensorMap(
        x,
        gemm.precision,
        dims=(channels, gemm.w, gemm.h, gemm.n),
        strides_bytes=(pixel_bytes, gemm.w * pixel_bytes, pixels * pixel_bytes),
        box=(row, rows),
        swizzle_bytes=tile.row_bytes,
        corners=((-gemm.pad[1], -gemm.pad[0]), (right, bottom)),
        steps=(1, gemm.stride[1], gemm.stride[0], 1),
    )


def _weight_map(gemm: Gemm, tile: Tile, w: Pointer) -> TensorMap:
    taps, tap_bytes = gemm.r * gemm.s, gemm.group_c * gemm.element_bytes
    return TensorMap(
        w,
        gemm.precision,
        dims=(gemm.group_c, taps, gemm.weight_parts * gemm.groups * gemm.group_k),
        strides_bytes=(tap_bytes, taps * tap_bytes),
        box=(tile.row_bytes // gemm.element_bytes, 1, tile.bn // tile.team),
        swizzle_bytes=tile.row_bytes,
    )


class ImplicitGemmWgmma(ImplicitGemm[Tile]):
    name = "implicit_gemm_wgmma"
    wants_whole_lines = True

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if not device.uses_wgmma:
            return "needs Hopper's own instructions, which this device lacks or has switched off"
        if max(problem.stride) > 8:
            return "TMA unrolls with strides up to 8"
        # Beyond these the hardware's 8-bit fields wrap without an error.
        uppers = [after - span + 1 for after, span in zip(problem.pad_after, problem.span, strict=True)]
        if max(problem.span) > 256 or max(problem.pad) > 127 or min(uppers) < -128:
            return "TMA unrolls filters that reach at most 128 pixels past their padding of at most 127"
        return tensor_core_refusal(problem, device)

    def reads_planes(self, problem: Problem) -> bool:
        pixels = problem.h * problem.w
        return (
            problem.layout == "nchw"
            and is_pointwise(problem)
            and pixels * problem.element_bytes % 16 == 0
            and problem.group_c * problem.element_bytes % 16 == 0
            and (2 * pixels >= SLAB_ROWS or problem.n == 1)
        )

    def tiles(self, gemm: Gemm, device: Device) -> Sequence[Tile]:
        return wgmma_tiles.shortlist(gemm, device)

    def gemm_cost(self, gemm: Gemm, tile: Tile, device: Device) -> Cost:
        return wgmma_tiles.cost(gemm, tile, device)

    def launch(self, gemm: Gemm, tile: Tile, operands: Operands, device: Device) -> Launch:
        if tile.taps > 1:
            gemm = wgmma_tiles.with_halo(gemm)
        tiles, steps = (
            gemm.tiles(tile.team * tile.bm, tile.bn),
            wgmma_tiles.steps(gemm, tile.row_bytes, tile.taps),
        )
        blocks = (
            tiles * tile.split if tile.split > 1 else min(tiles, tile.blocks * device.processors // tile.team)
        )
        stages, stage_bytes, other_bytes = wgmma_tiles.memory(gemm, tile, device)
        stages = min(stages, max(2, ceil_div(steps, tile.split) * ceil_div(tiles, blocks)))

        consumers = wgmma_tiles.consumers(tile.bm)
        most_blocks = wgmma_tiles.most_blocks(tile.bm, tile.bn, gemm.precision, gemm.planar)
        spare_registers = wgmma_tiles.through_registers(gemm) and consumers == 2 and most_blocks == 1
        kernel = Kernel.of(
            self.name, self.name, BM=tile.bm, BN=tile.bn, ROW_BYTES=tile.row_bytes, TAPS=tile.taps,
            CONSUMERS=consumers, BLOCKS_PER_SM=most_blocks, PLANAR=gemm.planar, PAIRED=tile.team > 1,
            SPLIT=tile.split > 1, SPARE_REGISTERS=spare_registers, **gemm.defines(),
        )  # fmt: skip

        groups_first, middle_tiles = gemm.tile_order(tile.team * tile.bm, device)
        work = (
            stages, tiles, steps, int(gemm.pointwise), groups_first, gemm.group_c, *gemm.stride, *gemm.pad,
            *gemm.dilation, *divisor(tile.split), *divisor(ceil_div(gemm.group_k, tile.bn)), *middle_tiles,
            *divisor(gemm.r * gemm.s), *divisor(gemm.s), *divisor(gemm.line_rows or gemm.q), *divisor(gemm.p),
        )  # fmt: skip
        maps = _input_map(gemm, tile, operands.x), _weight_map(gemm, tile, operands.w)
        return Launch(
            kernel,
            grid=(blocks * tile.team, 1, 1),
            threads=128 * consumers + (128 if spare_registers else 32),
            arguments=(*maps, operands.bias, operands.y, work, gemm.output_argument(operands.first_row)),
            shared_bytes=stages * stage_bytes + other_bytes,
            cluster=tile.split * tile.team,
        )
