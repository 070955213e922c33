"""The configurations of Hopper's implicit GEMM: which are legal, what they cost, and which are worth trying."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache

from algosel.algorithms.contract import Cost, ceil_div, round_up
from algosel.algorithms.cuda.common import SHARED_RESERVED_BYTES, overlapped
from algosel.algorithms.cuda.gemm import SLAB_ROWS, STAGING_BYTES, Gemm
from algosel.device import Device

HALO_BYTES = 1024  # the rows past a tile that its later taps read

_SHAPES = (
    (64, 16), (64, 32), (64, 64), (64, 128), (128, 16), (128, 32), (128, 64), (128, 96), (128, 128),
    (128, 160), (128, 192), (128, 256), (192, 128), (256, 16), (256, 32), (256, 64), (256, 96), (256, 128),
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
    taps: int = 1  # that one load of the input serves: one, or a whole filter row

    @property
    def id(self) -> str:
        split = f"-split{self.split}" if self.split > 1 else ""
        halo = "-halo" if self.taps > 1 else ""
        return f"{self.bm}x{self.bn}x{self.row_bytes}B-{self.blocks}up{split}{halo}"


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
    rest = _BARRIER_BYTES + (inbox if tile.split > 1 else consumers(tile.bm) * STAGING_BYTES)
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
        if halo and bm in (128, 256) and bn <= 128:
            for row_bytes in (64, 128) if narrow or bn >= 64 else (128,):
                yield from _depths(gemm, Tile(bm, bn, row_bytes, 1, blocks, gemm.s), tiles, device)


def cost(gemm: Gemm, tile: Tile, device: Device) -> Cost:
    if tile.taps > 1:
        gemm = with_halo(gemm)
    stages, stage_bytes, _ = memory(gemm, tile, device)
    tiles, all_steps = gemm.tiles(tile.bm, tile.bn), steps(gemm, tile.row_bytes, tile.taps)
    block_steps = ceil_div(all_steps, tile.split)
    turns = ceil_div(tiles * tile.split, device.processors)  # of the busiest multiprocessor
    resident = min(turns, tile.blocks)
    step_bytes = tile.bm * tile.row_bytes * tile.taps * gemm.products

    # Cycles of one step on one multiprocessor: tensor cores, shared memory, the path from L2, latency.
    tensor = step_bytes * max(tile.bn, (SLAB_ROWS + tile.bn) / 2) / 4096
    if through_registers(gemm):
        tensor += 200 / (resident * consumers(tile.bm))
    step = max(tensor * 1.1, stage_bytes / 85, 900 / (stages * resident))
    store = (tile.bm * tile.bn * gemm.result_bytes / 40 + 300) / (resident if turns > resident else 1)
    compute_us = turns * (block_steps * step + store) / device.clock_mhz
    cache_us = tiles * all_steps * stage_bytes / (2.6 * device.bytes_per_us)
    memory_us = gemm.bytes / device.bytes_per_us
    latency_us = 1.5 + (0.5 + 0.04 * tile.split if tile.split > 1 else 0)
    flops = 2 * tiles * all_steps * tile.bn * step_bytes // gemm.element_bytes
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


def shortlist(gemm: Gemm, device: Device) -> list[Tile]:
    """The most promising tiles, best first."""
    return sorted(_plausible_tiles(gemm, device), key=lambda tile: cost(gemm, tile, device).time_us)[
        :_SHORTLIST
    ]
