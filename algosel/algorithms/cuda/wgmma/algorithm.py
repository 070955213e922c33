"""Hopper's implicit GEMM: TMA loads, wgmma products, and reductions split across a cluster."""

from collections import namedtuple
from collections.abc import Sequence
from dataclasses import replace
from math import gcd

from algosel.algorithms.contract import FORWARD_2D, FORWARD_3D, Cost, ceil_div, round_up
from algosel.algorithms.cuda.common import NEEDS_HOPPER, and_residual, is_pointwise
from algosel.algorithms.cuda.gemm.implicit import ImplicitGemm, Reading
from algosel.algorithms.cuda.gemm.job import (
    MOST_ROWS,
    SLAB_ROWS,
    Gemm,
    Operands,
    gemm_of,
    input_pixels,
    tensor_core_refusal,
)
from algosel.algorithms.cuda.gemm.views import flattened
from algosel.algorithms.cuda.wgmma import estimate, shortlist, table
from algosel.algorithms.cuda.wgmma.table import HALO_BYTES, SHIFTED_PIXELS, RaggedTile, Tile
from algosel.backends.cuda.program import UNROLLING_BITS, Kernel, Launch, Pointer, TensorMap, Work
from algosel.backends.cuda.structs import Struct, divisors, extended
from algosel.device import Device
from algosel.problem import Problem

LONGEST_SPANS = {1: 32768, 2: 256, 3: 31}  # of a filter that TMA unrolls, by the number of sides
_SHORTLIST = 12
_NO_MAP = (0,) * 32  # in the place of a map that no tile reads

_Work = namedtuple(
    "_Work",
    "stages tiles steps sides groups_first short_box tap_channels group_c stride_h stride_w pad_h pad_w "
    "dilation_h dilation_w split filter_tiles middle_tiles taps s q p",
)


def _plane_map(gemm: Gemm, step_channels: int, x: Pointer) -> TensorMap:
    size, pixels, channels, images = gemm.element_bytes, gemm.input_pixels, gemm.groups * gemm.group_c, gemm.n
    if gemm.ragged_c:
        channels, images = gemm.ragged_c, gemm.n * gemm.groups
    box, swizzle_bytes = (128 // size, step_channels, 1), 128
    if gemm.is_shifted:
        pixels, channels, box, swizzle_bytes = (
            4 * pixels,
            channels // 4,
            (SHIFTED_PIXELS, step_channels // 4, 1),
            0,
        )
    strides = pixels * size, channels * pixels * size
    return TensorMap(x, gemm.precision, (pixels, channels, images), strides, box, swizzle_bytes)


def _input_map(gemm: Gemm, tile: Tile, x: Pointer) -> TensorMap:
    size, channels = gemm.element_bytes, gemm.groups * gemm.group_c
    pixel_bytes, row = channels * size, tile.row_bytes // size
    if gemm.planar:
        return _plane_map(gemm, row, x)
    if gemm.pointwise:
        dims, strides = (channels, gemm.rows, 1), (pixel_bytes, gemm.rows * pixel_bytes)
        return TensorMap(x, gemm.precision, dims, strides, (row, tile.bm, 1), tile.row_bytes)
    lower, (right, *others) = gemm.corners
    rows = tile.bm
    if tile.taps > 1:
        right += gemm.line_rows - gemm.q
        rows += HALO_BYTES // tile.row_bytes
    sides = gemm.sides
    image, corners = (channels, *gemm.inputs[::-1][:sides], gemm.n), (lower[:sides], (right, *others)[:sides])
    return TensorMap.unrolling(x, gemm.precision, image, (row, rows), corners, gemm.stride[-sides:])


def _tap_channels(gemm: Gemm) -> int:
    """The weights of one tap may run on into the next only where the input's channels end in zeros."""
    if gemm.forward_weights:
        return gemm.forward_weights[1]
    return gemm.group_c if gemm.groups == 1 and gemm.filter_taps > 1 else 0


def _short_box(gemm: Gemm, tile: Tile) -> int:
    """The filters of a group's last tile, if that is not whole. A pair's halves start on swizzle patterns."""
    left = 0 if gemm.forward_weights else gemm.group_k % tile.bn
    return round_up(left, 16) // 2 if tile.team > 1 else left


def _weight_map(gemm: Gemm, tile: Tile, w: Pointer, filters: int) -> TensorMap | Struct:
    if not filters:
        return _NO_MAP
    size, terms = gemm.element_bytes, gemm.filter_taps * gemm.group_c
    row = terms if _tap_channels(gemm) else gemm.group_c
    return TensorMap(
        w,
        gemm.precision,
        dims=(row, terms // row, gemm.weight_parts * gemm.groups * gemm.group_k),
        strides_bytes=(row * size, terms * size),
        box=(tile.row_bytes // size, 1, filters),
        swizzle_bytes=tile.row_bytes,
    )


def _turned_box(tile: Tile) -> int:
    """The columns that one load of a forward layer's weights brings."""
    return gcd(tile.bn, 64)


def _weight_maps(gemm: Gemm, tile: Tile, w: Pointer) -> list[TensorMap | Struct]:
    """For whole tiles and for a group's last."""
    if not gemm.forward_weights:
        whole_box = tile.bn // tile.team * (gemm.group_k >= tile.bn)
        return [_weight_map(gemm, tile, w, box) for box in (whole_box, _short_box(gemm, tile))]
    (filters, pitch), size = gemm.forward_weights, gemm.element_bytes
    terms, columns = gemm.filter_taps * pitch, _turned_box(tile)
    dims, strides = (terms, filters, gemm.groups), (terms * size, filters * terms * size)
    box = columns, tile.row_bytes // size // tile.team, 1
    return [TensorMap(w, gemm.precision, dims, strides, box, columns * size), _NO_MAP]


def _residual_box(gemm: Gemm, tile: Tile) -> int:
    """The filters that one load of the residual brings, or 0 if it does not go through the ring."""
    return gcd(tile.bn, tile.row_bytes // gemm.element_bytes) * shortlist.stages_residual(gemm)


def _residual_argument(gemm: Gemm, tile: Tile, y: Pointer) -> tuple[Pointer | TensorMap, ...]:
    pointers, box = and_residual(gemm, y), _residual_box(gemm, tile)
    if not box:
        return pointers
    k, size = gemm.groups * gemm.group_k, gemm.element_bytes
    stored = "fp32" if size == 4 else gemm.precision  # a map of tf32 would round
    if gemm.line_rows:
        lines, corners = (k, gemm.q, 1, gemm.rows // gemm.line_rows), ((0, 0), (gemm.line_rows - gemm.q, 0))
        return (TensorMap.unrolling(pointers[0], stored, lines, (box, tile.bm), corners, (1, 1)),)
    dims, strides = (k, gemm.rows, 1), (k * size, gemm.rows * k * size)
    return (TensorMap(pointers[0], stored, dims, strides, (box, tile.bm, 1), box * size),)


def unrolling_refusal(problem: Problem, sides: int, device: Device) -> str | None:
    if not device.uses_wgmma:
        return NEEDS_HOPPER
    if max(problem.stride) > 8:
        return "TMA unrolls with strides up to 8"
    back = 1 << UNROLLING_BITS[sides] - 1
    uppers = [after - span + 1 for after, span in zip(problem.pad_after, problem.span, strict=True)]
    if max(problem.span) > LONGEST_SPANS[sides] or max(problem.pad) >= back or min(uppers) < -back:
        return (
            f"TMA unrolls filters that reach at most {back} pixels past their padding of at most {back - 1}"
        )
    return None


class ImplicitGemmWgmma(ImplicitGemm[Tile]):
    name = "implicit_gemm_wgmma"
    scope = FORWARD_2D
    detail_names = (*ImplicitGemm.detail_names, *estimate.DETAILS)
    wants_whole_lines = True

    def refusal(self, problem: Problem, device: Device) -> str | None:
        problem = flattened(problem)
        sides = gemm_of(problem, 1, problem.group_c).sides
        return unrolling_refusal(problem, sides, device) or tensor_core_refusal(problem, device)

    def readings(self, problem: Problem) -> tuple[Reading, ...]:
        """Ragged planes cost the copy engine more, so they compete with a packed copy."""
        if problem.layout != "nchw" or not is_pointwise(problem):
            return (Reading.PIXELS,)
        pixels, size = input_pixels(problem), problem.element_bytes
        whole_planes, whole_channels = pixels * size % 16 == 0, problem.group_c * size % 16 == 0
        is_large = 2 * pixels >= SLAB_ROWS
        if whole_planes and whole_channels and (is_large or problem.n == 1):
            return (Reading.PLANES,)
        # Only 32-bit planes pass through registers, where they can be shifted.
        if is_large and (whole_planes or (whole_channels and size == 4 and 4 * pixels <= MOST_ROWS)):
            return Reading.PIXELS, Reading.RAGGED_PLANES
        return (Reading.PIXELS,)

    def reading_of(self, tile: Tile, readings: tuple[Reading, ...]) -> Reading:
        return Reading.RAGGED_PLANES if isinstance(tile, RaggedTile) else readings[0]

    def best_tiles(self, gemm: Gemm, device: Device) -> Sequence[tuple[Tile, Cost]]:
        gemm = gemm.mean_phase(64 // gemm.element_bytes)
        return estimate.fastest(gemm, *shortlist.plausible(gemm, device), device, _SHORTLIST)

    def launch(self, gemm: Gemm, tile: Tile, operands: Operands, device: Device) -> Launch:
        mean = gemm.mean_phase(64 // gemm.element_bytes)
        schedule = shortlist.schedule_of(tile, mean, device)
        tiles, steps = int(schedule.tiles[0]) // tile.team, int(schedule.steps[0])
        grid, flops = int(schedule.grid[0]), tiles * tile.team * steps * tile.step_flops(gemm)
        if tile.taps > 1:
            gemm = replace(gemm, line_rows=shortlist.halo_line_rows(gemm))

        consumers = table.consumers(tile.bm)
        most_blocks = table.most_blocks(tile.bm, tile.bn, gemm.precision, gemm.planar, gemm.spread)
        through_registers = table.through_registers(gemm.precision, gemm.planar)
        spare_registers = through_registers and consumers == 2 and most_blocks == 1
        kernel = Kernel.of(
            "implicit_gemm_wgmma",
            BM=tile.bm,
            BN=tile.bn,
            ROW_BYTES=tile.row_bytes,
            TAPS=tile.taps,
            CONSUMERS=consumers,
            BLOCKS_PER_SM=most_blocks,
            PLANAR=gemm.planar,
            PAIRED=tile.team > 1,
            SPLIT=tile.split > 1,
            RESIDENT=tile.resident,
            SPARE_REGISTERS=spare_registers,
            **gemm.defines(),
            **({"SPREAD": gemm.spread} if gemm.spread > 1 else {}),
            **({"W_BOX": _turned_box(tile)} if gemm.forward_weights else {}),
            **({"RAGGED": 1, "SHIFTED": gemm.is_shifted} if gemm.ragged_c else {}),
            **({"RESIDUAL_BOX": box} if (box := _residual_box(gemm, tile)) else {}),
        )

        if gemm.phases:
            tiles = gemm.phase_count * gemm.tiles(tile.team * tile.bm, tile.bn)
            steps = ceil_div(gemm.group_c * gemm.element_bytes, tile.row_bytes)
        work: Struct = _Work(
            stages=int(schedule.stages[0]),
            tiles=tiles,
            steps=steps,
            sides=0 if gemm.pointwise else gemm.sides,
            short_box=_short_box(gemm, tile),
            tap_channels=_tap_channels(gemm),
            **divisors(split=tile.split, taps=gemm.filter_taps),
            **gemm.work_fields(tile.team * tile.bm, tile.bn, device),
        )
        if gemm.is_volume:
            work = extended(work, **gemm.depth_fields())
        if gemm.phases:
            spreads, at_once = (
                gemm.phases.stride[-1] // gemm.spread,
                ceil_div(grid, tile.team * gemm.phase_count),
            )
            work = extended(work, phases=gemm.phases.argument, **divisors(spreads=spreads, round=at_once))
        if gemm.ragged_c:
            work = extended(work, groups=gemm.groups, plane_pixels=gemm.input_pixels)
        maps = _input_map(gemm, tile, operands.x), *_weight_maps(gemm, tile, operands.w)
        output, residual = (
            gemm.output_argument(operands.first_row),
            _residual_argument(gemm, tile, operands.y),
        )
        return Launch(
            kernel,
            grid=(grid, 1, 1),
            threads=128 * consumers + (128 if spare_registers else 32),
            arguments=(*maps, operands.bias, operands.y, work, output, *residual),
            shared_bytes=int(schedule.shared_bytes[0]),
            cluster=tile.split * tile.team,
            work=Work(flops, mean.bytes, tensor_cores=True),
        )


class ImplicitGemmWgmma3d(ImplicitGemmWgmma):
    name = "implicit_gemm_wgmma_3d"
    scope = FORWARD_3D
