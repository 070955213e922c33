"""Hopper's implicit GEMM: TMA loads, wgmma products, and reductions split across a cluster."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

from algosel.algorithms.contract import Cost, ceil_div, round_up
from algosel.algorithms.cuda.common import SHARED_RESERVED_BYTES, divisor, overlapped
from algosel.algorithms.cuda.gemm import SLAB_ROWS, STAGING_BYTES, Gemm, Operands, tensor_core_refusal
from algosel.algorithms.cuda.implicit_gemm import ImplicitGemm
from algosel.backends.cuda.program import Kernel, Launch, TensorMap
from algosel.device import Device
from algosel.problem import Problem

_SHAPES = (
    (64, 16), (64, 32), (64, 64), (64, 128), (128, 16), (128, 32), (128, 64), (128, 96), (128, 128),
    (128, 160), (128, 192), (128, 256), (192, 128), (256, 32), (256, 64), (256, 96), (256, 128),
)  # fmt: skip
_SPLIT_SHAPES = {(64, 16), (64, 32), (64, 64), (64, 128), (128, 64), (128, 128)}
_SPLITS = (2, 3, 4, 6, 8)
_BARRIER_BYTES = 1024
_MOST_STAGES = 12
_SHORTLIST = 16


@dataclass(frozen=True, slots=True)
class Tile:
    bm: int
    bn: int
    row_bytes: int  # of channels in one step
    split: int  # blocks that share a tile's reduction
    blocks: int  # that share a multiprocessor, and so its shared memory

    @property
    def id(self) -> str:
        split = f"-split{self.split}" if self.split > 1 else ""
        return f"{self.bm}x{self.bn}x{self.row_bytes}B-{self.blocks}up{split}"


def _consumers(bm: int) -> int:
    return 2 if bm == 256 else bm // SLAB_ROWS


@cache
def _most_blocks(bm: int, bn: int, precision: str, planar: bool) -> int:
    """How many blocks' registers fit a multiprocessor; 0 if the tile is too large for this precision."""
    consumers = _consumers(bm)
    slabs = bm // SLAB_ROWS // consumers
    if precision == "fp32":
        if bn > 128 or bm > 128 or (bm, bn) == (64, 128):
            return int((bm, bn) == (64, 128))
        registers = bn + 80
    else:
        registers = slabs * (bn // 2 + 16 * (planar and precision == "tf32")) + 32
    warps = 4 * (512 // round_up(registers, 8))  # each quarter of a multiprocessor has its own registers
    return max(1, min(4, warps // (4 * consumers + 1)))


def _steps(gemm: Gemm, row_bytes: int) -> int:
    return gemm.r * gemm.s * ceil_div(gemm.group_c * gemm.element_bytes, row_bytes)


def _memory(gemm: Gemm, tile: Tile, device: Device) -> tuple[int, int, int]:
    """How many stages fit, the bytes of one, and the bytes of everything else."""
    stage = (tile.bm + gemm.weight_parts * tile.bn) * tile.row_bytes
    inbox = round_up(tile.bn // 8, tile.split) * tile.bm * 32
    rest = _BARRIER_BYTES + (inbox if tile.split > 1 else _consumers(tile.bm) * STAGING_BYTES)
    share = (device.shared_bytes + SHARED_RESERVED_BYTES) // tile.blocks - SHARED_RESERVED_BYTES
    return min(_MOST_STAGES, (share - rest) // stage), stage, rest


def _plausible_tiles(gemm: Gemm, device: Device) -> Iterator[Tile]:
    narrow = _steps(gemm, 64) <= 1.7 * _steps(gemm, 128)  # when the last wide step is mostly padding
    for bm, bn in _SHAPES:
        most_blocks = _most_blocks(bm, bn, gemm.precision, gemm.planar)
        tiles = gemm.tiles(bm, bn)
        too_wide = bn > 16 and bn >= 2 * gemm.group_k
        too_small = tiles > 8 * device.processors and (
            3 * bn < min(gemm.group_k, 192) or (bm == 64 and bn < 64)
        )
        too_large = 4 * tiles < device.processors and (bm, bn) not in _SPLIT_SHAPES
        if not most_blocks or too_wide or too_small or too_large:
            continue
        for row_bytes in (64, 128) if narrow else (128,):
            steps = _steps(gemm, row_bytes)
            splits = [1]
            if (bm, bn) in _SPLIT_SHAPES:
                splits += [n for n in _SPLITS if 2 * n <= steps and n * tiles <= 2 * device.processors]
            for split in splits:
                deepest = 0
                for blocks in range(
                    min(most_blocks, max(2, ceil_div(tiles * split, device.processors))), 0, -1
                ):
                    tile = Tile(bm, bn, row_bytes, split, blocks)
                    stages = _memory(gemm, tile, device)[0]
                    wanted = ceil_div(steps, split) * ceil_div(tiles, blocks * device.processors)
                    if stages >= max(2, min(3, wanted)):
                        yield tile
                        if deepest or stages >= min(wanted, 8):
                            break
                        deepest = stages


@lru_cache(maxsize=512)
def _cost(gemm: Gemm, tile: Tile, device: Device) -> Cost:
    stages, stage_bytes, _ = _memory(gemm, tile, device)
    tiles, all_steps = gemm.tiles(tile.bm, tile.bn), _steps(gemm, tile.row_bytes)
    steps = ceil_div(all_steps, tile.split)
    turns = ceil_div(tiles * tile.split, device.processors)  # of the busiest multiprocessor
    resident = min(turns, tile.blocks)
    step_flops = 2 * tile.bm * tile.bn * tile.row_bytes // gemm.element_bytes * gemm.products

    # Cycles of one step on one multiprocessor: tensor cores, shared memory, the path from L2, latency.
    tensor = tile.bm * tile.row_bytes * gemm.products * max(tile.bn, (SLAB_ROWS + tile.bn) / 2) / 4096
    if gemm.precision == "fp32" or (gemm.planar and gemm.precision == "tf32"):
        tensor += 200 / (resident * _consumers(tile.bm))
    step = max(tensor * 1.1, stage_bytes / 85, 900 / (stages * resident))
    store = (tile.bm * tile.bn * gemm.result_bytes / 40 + 300) / (resident if turns > resident else 1)
    compute_us = turns * (steps * step + store) / device.clock_mhz
    cache_us = tiles * all_steps * stage_bytes / (2.6 * device.bytes_per_us)
    memory_us = gemm.bytes / device.bytes_per_us
    latency_us = 1.5 + (0.5 + 0.04 * tile.split if tile.split > 1 else 0)
    flops = tiles * all_steps * step_flops
    return Cost(
        flops=flops,
        bytes=gemm.bytes,
        workspace_bytes=0,
        launches=1,
        tiles=tiles * tile.split,
        waves=tiles * tile.split / (device.processors * tile.blocks),
        fill=gemm.useful_flops * gemm.products / flops,
        compute_us=compute_us,
        memory_us=memory_us,
        latency_us=latency_us,
        time_us=latency_us + overlapped(max(compute_us, cache_us), memory_us),
    )


def _input_map(gemm: Gemm, tile: Tile, operands: Operands) -> TensorMap:
    size, channels = gemm.element_bytes, gemm.groups * gemm.group_c
    pixels, row = gemm.h * gemm.w, tile.row_bytes // size
    if gemm.planar:
        strides = pixels * size, channels * pixels * size
        return TensorMap(
            operands.x, gemm.precision, (pixels, channels, gemm.n), strides, (128 // size, row, 1), 128
        )
    pixel_bytes = channels * size
    if gemm.pointwise:
        dims, box = (channels, gemm.rows, 1), (row, tile.bm, 1)
        return TensorMap(
            operands.x, gemm.precision, dims, (pixel_bytes, gemm.rows * pixel_bytes), box, tile.row_bytes
        )
    lower = -gemm.pad[1], -gemm.pad[0]
    upper = (
        gemm.pad_after[1] - (gemm.s - 1) * gemm.dilation[1],
        gemm.pad_after[0] - (gemm.r - 1) * gemm.dilation[0],
    )
    return TensorMap(
        operands.x,
        gemm.precision,
        dims=(channels, gemm.w, gemm.h, gemm.n),
        strides_bytes=(pixel_bytes, gemm.w * pixel_bytes, pixels * pixel_bytes),
        box=(row, tile.bm),
        swizzle_bytes=tile.row_bytes,
        corners=(lower, upper),
        steps=(1, gemm.stride[1], gemm.stride[0], 1),
    )


class ImplicitGemmWgmma(ImplicitGemm[Tile]):
    name = "implicit_gemm_wgmma"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if device.arch != 90:
            return "wgmma exists only on Hopper (compute capability 9.0)"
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
            and (problem.r, problem.s, problem.stride, problem.pad) == (1, 1, (1, 1), (0, 0))
            and pixels * problem.element_bytes % 16 == 0
            and problem.group_c * problem.element_bytes % 16 == 0
            and (2 * pixels >= SLAB_ROWS or problem.n == 1)
        )

    def tiles(self, gemm: Gemm, device: Device) -> Sequence[Tile]:
        return sorted(_plausible_tiles(gemm, device), key=lambda tile: _cost(gemm, tile, device).time_us)[
            :_SHORTLIST
        ]

    def gemm_cost(self, gemm: Gemm, tile: Tile, device: Device) -> Cost:
        return _cost(gemm, tile, device)

    def launch(self, gemm: Gemm, tile: Tile, operands: Operands, device: Device) -> Launch:
        consumers, size = _consumers(tile.bm), gemm.element_bytes
        tiles, steps = gemm.tiles(tile.bm, tile.bn), _steps(gemm, tile.row_bytes)
        blocks = tiles * tile.split if tile.split > 1 else min(tiles, tile.blocks * device.processors)
        stages, stage_bytes, other_bytes = _memory(gemm, tile, device)
        stages = min(stages, max(2, ceil_div(steps, tile.split) * ceil_div(tiles, blocks)))
        most_blocks = _most_blocks(tile.bm, tile.bn, gemm.precision, gemm.planar)
        through_registers = gemm.precision == "fp32" or (gemm.planar and gemm.precision == "tf32")
        spare_registers = through_registers and consumers == 2 and most_blocks == 1
        kernel = Kernel.of(
            self.name, BM=tile.bm, BN=tile.bn, ROW_BYTES=tile.row_bytes, CONSUMERS=consumers,
            BLOCKS_PER_SM=most_blocks, PLANAR=gemm.planar, SPLIT=tile.split > 1,
            SPARE_REGISTERS=spare_registers, **gemm.defines(),
        )  # fmt: skip

        taps, tap_bytes = gemm.r * gemm.s, gemm.group_c * size
        weights = TensorMap(
            operands.w,
            gemm.precision,
            dims=(gemm.group_c, taps, gemm.weight_parts * gemm.groups * gemm.group_k),
            strides_bytes=(tap_bytes, taps * tap_bytes),
            box=(tile.row_bytes // size, 1, tile.bn),
            swizzle_bytes=tile.row_bytes,
        )
        groups_first, middle_tiles = gemm.tile_order(tile.bm, device)
        work = (
            stages, tiles, steps, int(gemm.pointwise), groups_first, gemm.group_c, *gemm.stride, *gemm.pad,
            *gemm.dilation, *divisor(tile.split), *divisor(ceil_div(gemm.group_k, tile.bn)), *middle_tiles,
            *divisor(steps // taps), *divisor(gemm.s), *divisor(gemm.q), *divisor(gemm.p),
        )  # fmt: skip
        x, out = _input_map(gemm, tile, operands), gemm.output_argument(operands.first_row)
        return Launch(
            kernel,
            grid=(blocks, 1, 1),
            threads=128 * consumers + (128 if spare_registers else 32),
            arguments=(x, weights, operands.bias, operands.y, work, out),
            shared_bytes=stages * stage_bytes + other_bytes,
            cluster=tile.split,
        )
