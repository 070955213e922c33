"""The configurations of Hopper's implicit GEMM: which are legal, their cost, and which are worth trying."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

from algosel.algorithms.contract import Cost, ceil_div, round_up
from algosel.algorithms.cuda.common import SHARED_RESERVED_BYTES, overlapped
from algosel.algorithms.cuda.gemm import SLAB_ROWS, STAGING_BYTES, Gemm
from algosel.device import Device

HALO_BYTES = 1024  # the rows past a tile that its later taps read

_SHAPES = (
    (64, 16), (64, 32), (64, 64), (64, 128), (128, 16), (128, 32), (128, 64), (128, 96), (128, 128),
    (128, 160), (128, 192), (128, 256), (192, 64), (192, 96), (192, 128), (192, 144),
    (192, 192), (256, 16), (256, 32), (256, 64), (256, 96), (256, 128),
)  # fmt: skip
_SPLIT_SHAPES = {(64, 16), (64, 32), (64, 64), (64, 128), (128, 64), (128, 96), (128, 128)}
_SPLITS = (2, 3, 4, 6, 8)
_BARRIER_BYTES = 256
_MOST_STAGES = 12
_SHORTLIST = 14


@dataclass(frozen=True, slots=True)
class Tile:
    bm: int
    bn: int
    row_bytes: int  # of channels in one step
    split: int  # blocks that share a tile's reduction
    blocks: int  # that share a multiprocessor, and so its shared memory
    taps: int = 1  # that one load of the input serves: one, or a whole filter row
    team: int = 1  # blocks that share each load of the weights: one or two

    @property
    def id(self) -> str:
        split = f"-split{self.split}" if self.split > 1 else ""
        halo = "-halo" if self.taps > 1 else ""
        paired = "-paired" if self.team > 1 else ""
        return f"{self.bm}x{self.bn}x{self.row_bytes}B-{self.blocks}up{split}{halo}{paired}"


def consumers(bm: int) -> int:
    """Warpgroups that multiply."""
    return 2 if bm == 256 else bm // SLAB_ROWS


def through_registers(gemm: Gemm) -> bool:
    return gemm.precision == "fp32" or (gemm.planar and gemm.precision == "tf32")


@cache
def most_blocks(bm: int, bn: int, precision: str, planar: bool) -> int:
    """How many blocks' registers fit a multiprocessor; 0 if the tile is too large for this precision."""
    slabs = bm // SLAB_ROWS // consumers(bm)
    if precision != "fp32":
        registers = slabs * (bn // 2 + 16 * (planar and precision == "tf32")) + 32
    elif max(bm, bn) <= 128:
        registers = bn + 80
    else:
        return 0
    if bm == 192 and registers > 128:
        return 0
    warps = 4 * (512 // round_up(registers, 8))  # each quarter of a multiprocessor has its own registers
    return max(1, min(4, warps // (4 * consumers(bm) + 1)))


def steps(gemm: Gemm, row_bytes: int, taps: int) -> int:
    return gemm.r * gemm.s // taps * ceil_div(gemm.group_c * gemm.element_bytes, row_bytes)


def memory(gemm: Gemm, tile: Tile, device: Device) -> tuple[int, int, int]:
    """How many stages fit, the bytes of one, and the bytes of everything else."""
    stage = (tile.bm + gemm.weight_parts * tile.taps * tile.bn) * tile.row_bytes + HALO_BYTES * (
        tile.taps > 1
    )
    inbox = round_up(tile.bn // 8, tile.split) * tile.bm * 32
    head = round_up(_BARRIER_BYTES + consumers(tile.bm) * 2 * 4 * tile.bn, 1024)  # with two tiles' biases
    rest = head + (inbox if tile.split > 1 else consumers(tile.bm) * STAGING_BYTES)
    share = (device.shared_bytes + SHARED_RESERVED_BYTES) // tile.blocks - SHARED_RESERVED_BYTES
    return min(_MOST_STAGES, (share - rest) // stage), stage, rest


@lru_cache(maxsize=16)
def with_halo(gemm: Gemm) -> Gemm:
    """The same job with each output line padded to the width of the input under it."""
    keeps_wide_stores = 4 if gemm.output_plane and gemm.q % 4 == 0 else 1
    return replace(gemm, line_rows=round_up(gemm.q + (gemm.s - 1) * gemm.dilation[1], keeps_wide_stores))


def _halo_pays(gemm: Gemm) -> bool:
    reach = (gemm.s - 1) * gemm.dilation[1]
    legal = gemm.stride[1] == 1 and 0 < reach <= HALO_BYTES // 128 and gemm.pad_after[1] < 124
    return legal and gemm.s in (2, 3, 5) and gemm.q >= 6 * reach and gemm.precision != "fp32"


def _depths(gemm: Gemm, shape: Tile, tiles: int, device: Device) -> Iterator[Tile]:
    """As many blocks to a multiprocessor as are of use, and one fewer if that gives a needed deeper ring."""
    block_steps = ceil_div(steps(gemm, shape.row_bytes, shape.taps), shape.split)
    useful = max(2, ceil_div(tiles * shape.split, device.processors))  # the second is the next kernel's
    found = False
    for blocks in range(min(shape.blocks, useful), 0, -1):
        tile = Tile(shape.bm, shape.bn, shape.row_bytes, shape.split, blocks, shape.taps)
        stages, wanted = (
            memory(gemm, tile, device)[0],
            block_steps * ceil_div(tiles, blocks * device.processors),
        )
        if stages >= max(2, min(3, wanted)):
            yield tile
            if (
                blocks == tile.split == 1
                and tile.bm >= 128
                and tile.bn >= 96
                and wanted >= 12
                and tiles >= 64
            ):
                yield replace(tile, team=2)
            if found or stages >= min(wanted, 8):
                return
            found = True


def _plausible_tiles(gemm: Gemm, device: Device) -> Iterator[Tile]:
    narrow = steps(gemm, 64, 1) <= 1.7 * steps(gemm, 128, 1)  # the last wide step is mostly padding
    halo = _halo_pays(gemm)
    for bm, bn in _SHAPES:
        blocks, tiles = most_blocks(bm, bn, gemm.precision, gemm.planar), gemm.tiles(bm, bn)
        too_wide = bn > 16 and bn >= 2 * gemm.group_k
        too_small = tiles > 8 * device.processors and (
            3 * bn < min(gemm.group_k, 192) or (bm == 64 and bn < 64)
        )
        too_large = 4 * tiles < device.processors and (bm, bn) not in _SPLIT_SHAPES
        if not blocks or too_wide or too_small or too_large:
            continue
        for row_bytes in (64, 128) if narrow else (128,):
            yield from _depths(gemm, Tile(bm, bn, row_bytes, 1, blocks), tiles, device)
            for split in _SPLITS if (bm, bn) in _SPLIT_SHAPES else ():
                if 2 * split <= steps(gemm, row_bytes, 1) and split * tiles <= 2 * device.processors:
                    yield from _depths(gemm, Tile(bm, bn, row_bytes, split, blocks), tiles, device)
        if halo and bm >= 128 and bn <= 128:
            for row_bytes in (64, 128) if narrow or bn >= 64 else (128,):
                yield from _depths(gemm, Tile(bm, bn, row_bytes, 1, blocks, gemm.s), tiles, device)


class _Times(NamedTuple):
    total_us: float
    compute_us: float
    memory_us: float
    latency_us: float
    tiles: int
    steps: int


def _times(gemm: Gemm, tile: Tile, device: Device) -> _Times:
    """The constants are fitted to H100 timings of sampled layers. Cycles are those of one multiprocessor."""
    bm, bn, row_bytes, split = tile.bm, tile.bn, tile.row_bytes, tile.split
    if tile.taps > 1:
        gemm = with_halo(gemm)
    stages, stage_bytes, other_bytes = memory(gemm, tile, device)
    tiles, all_steps = tile.team * gemm.tiles(tile.team * bm, bn), steps(gemm, row_bytes, tile.taps)
    block_steps = ceil_div(all_steps, split)
    turns = ceil_div(tiles * split, device.processors)  # of the busiest multiprocessor
    resident = min(turns, tile.blocks)

    # A narrow product is bound by reading its operands from shared memory, unless the input is in registers.
    tensor = 0.91 * bm * row_bytes * tile.taps * gemm.products / 4096
    if through_registers(gemm):
        tensor = tensor * bn + 316 / (resident * consumers(bm))
    else:
        tensor *= max(bn, (SLAB_ROWS + bn) / 2)

    # L2 serves rows, whatever their length, and one that straddles two cache lines counts for more.
    size, row_weight = gemm.element_bytes, 1.0 if row_bytes == 128 else 0.67
    x_straddles = (
        gemm.h * gemm.w * size % 128 if gemm.planar else gemm.groups * gemm.group_c * size % row_bytes
    )
    x_rows = bm * row_weight * (1.57 if x_straddles else 1)
    w_rows = (
        bn * tile.taps * gemm.weight_parts * row_weight * (1.57 if gemm.group_c * size % row_bytes else 1)
    )
    cache_us = (
        tiles * all_steps * (x_rows + w_rows * (0.8 if tile.team > 1 else 1)) / (580 * device.processors)
    )

    step = overlapped(tensor, 0.7 * (x_rows + w_rows), 1440 / (stages * resident))
    if split > 1:
        store = 0.3 * bm * bn + 500
    else:
        is_narrow = gemm.store_vector * gemm.result_bytes < 8
        store = bm * bn * gemm.result_bytes / (13 if is_narrow else 27) / resident**0.5
    compute_us = turns * (block_steps * step + store) / device.clock_mhz
    memory_us = 1.07 * gemm.bytes / device.bytes_per_us

    used_bytes = min(stages, max(2, block_steps * ceil_div(turns, tile.blocks))) * stage_bytes + other_bytes
    leaves_no_room = used_bytes * (resident + 1) > device.shared_bytes  # for the next kernel to start
    latency_us = (
        1.3 + 0.17 * leaves_no_room + 0.37 * (tile.team > 1) + 0.13 * compute_us * (split > 1 and turns > 1)
    )
    total_us = latency_us + overlapped(compute_us, cache_us, memory_us)
    return _Times(total_us, compute_us, memory_us, latency_us, tiles, all_steps)


def cost(gemm: Gemm, tile: Tile, device: Device) -> Cost:
    times = _times(gemm, tile, device)
    step_terms = tile.taps * tile.row_bytes // gemm.element_bytes
    flops = 2 * times.tiles * tile.bm * tile.bn * times.steps * step_terms * gemm.products
    return Cost(
        flops=flops,
        bytes=gemm.bytes,
        workspace_bytes=0,
        launches=1,
        tiles=times.tiles * tile.split,
        waves=times.tiles * tile.split / (device.processors * tile.blocks),
        fill=gemm.useful_flops * gemm.products / flops,
        compute_us=times.compute_us,
        memory_us=times.memory_us,
        latency_us=times.latency_us,
        time_us=times.total_us,
    )


def shortlist(gemm: Gemm, device: Device) -> list[Tile]:
    """The most promising tiles, best first."""
    return sorted(_plausible_tiles(gemm, device), key=lambda tile: _times(gemm, tile, device))[:_SHORTLIST]
