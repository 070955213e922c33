"""The configurations of Hopper's implicit GEMM: which suit a job, and how each spreads over the device.

A job has about fifty, and a new shape must be decided within a millisecond. So they are handled all at
once, as NumPy arrays with an entry for each.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from algosel.algorithms.contract import ceil_div, round_up
from algosel.algorithms.cuda.common import SHARED_RESERVED_BYTES
from algosel.algorithms.cuda.gemm import SLAB_ROWS, STAGING_BYTES, Gemm
from algosel.device import Device

Floats = NDArray[np.float64]

HALO_BYTES = 1024  # the rows past a tile that its later taps read

_SHAPES = (
    (64, 16), (64, 32), (64, 64), (64, 128), (128, 16), (128, 32), (128, 64), (128, 96), (128, 128),
    (128, 160), (128, 192), (128, 256), (192, 64), (192, 96), (192, 128), (192, 144),
    (192, 192), (256, 16), (256, 32), (256, 64), (256, 96), (256, 128),
)  # fmt: skip
_SPLIT_SHAPES = {(64, 16), (64, 32), (64, 64), (64, 128), (128, 64), (128, 96), (128, 128)}
# A cluster lies within one of the chip's partitions. This share of the multiprocessors can be filled.
_USABLE = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.91, 6: 0.78, 8: 0.91}
_BARRIER_BYTES = 256
_MOST_STAGES = 12


@dataclass(slots=True, unsafe_hash=True)
class Tile:
    bm: int
    bn: int
    row_bytes: int  # of channels in one step
    split: int  # blocks that share a tile's reduction
    blocks: int  # that share a multiprocessor, and so its shared memory
    taps: int = 1  # that one load of the input serves: one, or a whole filter row
    team: int = 1  # blocks that share each load of the weights: one or two
    resident: int = 0  # 1 if a block keeps the same weights for all of its tiles

    @property
    def id(self) -> str:
        split = f"-split{self.split}" if self.split > 1 else ""
        marks = "-halo" * (self.taps > 1) + "-paired" * (self.team > 1) + "-resident" * self.resident
        return f"{self.bm}x{self.bn}x{self.row_bytes}B-{self.blocks}up{split}{marks}"

    def step_flops(self, gemm: Gemm) -> int:
        return 2 * gemm.products * self.bm * self.bn * self.taps * self.row_bytes // gemm.element_bytes


class Tiles(NamedTuple):
    """The fields of `Tile`, and what follows from them whatever the job's size."""

    bm: Floats
    bn: Floats
    row_bytes: Floats
    split: Floats
    blocks: Floats
    taps: Floats
    team: Floats
    resident: Floats
    consumers: Floats
    most_blocks: Floats
    x_bytes: Floats  # of one step
    w_bytes: Floats
    other_bytes: Floats  # of shared memory: barriers, biases, and results on their way out
    room_bytes: Floats  # what that leaves for operands
    crowded_stages: Floats  # how many would fit with one more block on the multiprocessor
    usable: Floats  # multiprocessors, as a share
    splittable: Floats  # 1 for the shapes that small jobs use


class Spread(NamedTuple):
    """How tiles divide one job. Counts are those of the busiest block or multiprocessor."""

    tiles: Floats
    columns: Floats  # of tiles, over all groups
    steps: Floats  # of one tile's reduction
    block_steps: Floats  # a block's share of them
    grid: Floats  # blocks
    block_tiles: Floats
    turns: Floats  # a multiprocessor's tiles
    stages: Floats
    shared_bytes: Floats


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


def halo_line_rows(gemm: Gemm) -> int:
    """The rows that stand for an output line when it is padded to the width of the input under it."""
    keeps_wide_stores = 4 if gemm.output_plane and gemm.q % 4 == 0 else 1
    return round_up(gemm.q + (gemm.s - 1) * gemm.dilation[1], keeps_wide_stores)


def _halo_pays(gemm: Gemm) -> bool:
    reach = (gemm.s - 1) * gemm.dilation[1]
    legal = gemm.stride[1] == 1 and 0 < reach <= HALO_BYTES // 128 and gemm.pad_after[1] < 124
    return legal and gemm.s in (2, 3, 5) and gemm.q >= 6 * reach and gemm.precision != "fp32"


def _table(tiles: Sequence[Tile], precision: str, planar: bool, shared_bytes: int) -> Floats:
    """A row for each field of `Tiles`."""
    columns = []
    for tile in tiles:
        bm, bn, split, warpgroups = tile.bm, tile.bn, tile.split, consumers(tile.bm)
        x_bytes = bm * tile.row_bytes + HALO_BYTES * (tile.taps > 1)
        w_bytes = (2 if precision == "fp32" else tile.taps) * bn * tile.row_bytes
        head = round_up(_BARRIER_BYTES + warpgroups * 2 * 4 * bn, 1024)  # with two tiles' biases
        results = round_up(bn // 8, split) * bm * 32 if split > 1 else warpgroups * STAGING_BYTES
        room, crowded = (
            (shared_bytes + SHARED_RESERVED_BYTES) / blocks - SHARED_RESERVED_BYTES - head - results
            for blocks in (tile.blocks, tile.blocks + 1)
        )
        most = most_blocks(bm, bn, precision, planar)
        crowded_stages = crowded // (x_bytes + w_bytes) * (tile.blocks < most)
        columns.append((
            bm, bn, tile.row_bytes, split, tile.blocks, tile.taps, tile.team, tile.resident, warpgroups,
            most, x_bytes, w_bytes, head + results, room, crowded_stages, _USABLE[split],
            (bm, bn) in _SPLIT_SHAPES,
        ))  # fmt: skip
    return np.array(columns, np.float64).T.copy()


@lru_cache(maxsize=4096)
def _only(tile: Tile, precision: str, planar: bool, shared_bytes: int) -> Tiles:
    return Tiles(*_table([tile], precision, planar, shared_bytes))


def _variants(bm: int, bn: int, row_bytes: int, blocks: int, halo_taps: int) -> Iterator[Tile]:
    for taps in (1, halo_taps) if halo_taps and bm >= 128 and bn <= 128 else (1,):
        yield Tile(bm, bn, row_bytes, 1, blocks, taps)
        if blocks == 1 and bm >= 128 and bn >= 96:
            yield Tile(bm, bn, row_bytes, 1, blocks, taps, team=2)
    for split in _USABLE if (bm, bn) in _SPLIT_SHAPES else ():
        if split > 1 and blocks <= 3:
            yield Tile(bm, bn, row_bytes, split, blocks)


@lru_cache(maxsize=64)
def _all_tiles(precision: str, planar: bool, halo_taps: int, narrow: bool, shared_bytes: int) -> Floats:
    """Short steps serve `narrow` jobs, and wide halo tiles, whose long steps leave few stages."""
    tiles = [
        tile
        for bm, bn in _SHAPES
        for row_bytes in (64, 128)
        for blocks in range(1, most_blocks(bm, bn, precision, planar) + 1)
        for tile in _variants(bm, bn, row_bytes, blocks, halo_taps)
        if row_bytes == 128 or narrow or (tile.taps > 1 and bn >= 64)
    ]
    return _table(tiles, precision, planar, shared_bytes)


def _counts(gemm: Gemm, tiles: Tiles) -> tuple[Floats, Floats, Floats]:
    """`tiles`, `columns` and `steps` of a `Spread`."""
    rows: Floats | int = gemm.rows
    if gemm.s > 1 and gemm.stride[1] == 1:
        rows = np.where(tiles.taps > 1, gemm.n * gemm.p * halo_line_rows(gemm), rows)
    columns = gemm.groups * np.ceil(gemm.group_k / tiles.bn)
    steps = gemm.r * gemm.s / tiles.taps * np.ceil(gemm.group_c * gemm.element_bytes / tiles.row_bytes)
    return tiles.team * np.ceil(rows / (tiles.team * tiles.bm)) * columns, columns, steps


def _turns(count: Floats, grid: Floats, processors: Floats | int) -> Floats:
    rounds = np.floor(count / grid)
    turns: Floats = rounds * np.ceil(grid / processors) + np.ceil((count - rounds * grid) / processors)
    return turns


def plausible(gemm: Gemm, device: Device) -> tuple[Tiles, Spread]:
    """Those that are legal and of a fitting size. Weights stay resident where that costs nothing."""
    processors, channel_bytes = device.processors, gemm.group_c * gemm.element_bytes
    narrow = ceil_div(channel_bytes, 64) <= 1.7 * ceil_div(channel_bytes, 128)  # long steps hold padding
    table = _all_tiles(gemm.precision, gemm.planar, gemm.s * _halo_pays(gemm), narrow, device.shared_bytes)
    tiles = Tiles(*table)
    count, columns, steps = _counts(gemm, tiles)
    jobs, stage_bytes = count * tiles.split, tiles.x_bytes + tiles.w_bytes
    wanted = np.ceil(steps / tiles.split) * np.ceil(count / (processors * tiles.blocks))  # stages
    useful_blocks = np.maximum(np.ceil(jobs / processors), 2)  # the second is the next kernel's

    keep = tiles.bn < max(17, 2 * gemm.group_k)
    if (is_many := count > 8 * processors).any():
        keep &= ~is_many | ((tiles.bn >= min(gemm.group_k, 192) / 3) & (tiles.bm + tiles.bn > 96))
    keep &= (count >= processors / 4) | (tiles.splittable > 0)
    keep &= (tiles.split == 1) | ((2 * tiles.split <= steps) & (jobs <= 2 * processors))
    keep &= (tiles.team == 1) | ((wanted >= 12) & (count >= 64))
    keep &= (tiles.blocks <= useful_blocks) & (tiles.room_bytes >= stage_bytes * (2 + (wanted > 2)))
    # Fewer blocks than are of use serve only to get a deeper ring.
    keep &= (tiles.blocks == useful_blocks) | (tiles.crowded_stages < np.minimum(wanted, 8))

    index = keep.nonzero()[0]
    tiles = Tiles(*table.take(index, axis=1))
    count, columns, steps = count[index], columns[index], steps[index]
    places = processors * tiles.blocks
    if (count > 2 * places).any() and (gemm.groups == 1 or gemm.groups_first(device)):
        grid = np.maximum(places - places % columns, 1)
        resident = (tiles.team * tiles.split == 1) & (count > 2 * places) & (columns <= places)
        resident &= tiles.room_bytes - steps * tiles.w_bytes >= 4 * tiles.x_bytes
        resident &= _turns(count, grid, processors) <= 1.03 * np.ceil(count / processors)
        tiles.resident[:] = resident
    return tiles, _spread(tiles, count, columns, steps, device)


def only(tile: Tile, gemm: Gemm, device: Device) -> tuple[Tiles, Spread]:
    tiles = _only(tile, gemm.precision, gemm.planar, device.shared_bytes)
    return tiles, _spread(tiles, *_counts(gemm, tiles), device)


def _spread(tiles: Tiles, count: Floats, columns: Floats, steps: Floats, device: Device) -> Spread:
    jobs, block_steps = count * tiles.split, np.ceil(steps / tiles.split)
    places = device.processors * tiles.blocks
    # A block's tiles lie a grid apart, so they have the same weights if that is a multiple of the columns.
    places -= places % np.where(tiles.resident > 0, columns, tiles.team)
    grid = np.where(tiles.split > 1, jobs, np.minimum(jobs, places))
    block_tiles = np.ceil(jobs / grid)

    kept_bytes = tiles.resident * tiles.w_bytes
    stage_bytes, kept_bytes = tiles.x_bytes + tiles.w_bytes - kept_bytes, kept_bytes * steps
    stages = np.floor((tiles.room_bytes - kept_bytes) / stage_bytes)
    stages = np.minimum(np.minimum(stages, _MOST_STAGES), np.maximum(block_steps * block_tiles, 2))
    turns = _turns(jobs, grid, device.processors * tiles.usable)
    shared_bytes = stages * stage_bytes + kept_bytes + tiles.other_bytes
    return Spread(count, columns, steps, block_steps, grid, block_tiles, turns, stages, shared_bytes)
