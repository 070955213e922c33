"""Every configuration of Hopper's implicit GEMM, with all that is known of it before there is a job.

A job has hundreds to choose from, and the first call of a new shape waits for the choice. So they are
handled all at once, as NumPy arrays with an entry for each, and what can be is worked out here, once.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from algosel.algorithms.contract import round_up
from algosel.algorithms.cuda.common import SHARED_RESERVED_BYTES
from algosel.algorithms.cuda.gemm.job import SLAB_ROWS, STAGING_BYTES, Gemm
from algosel.device import Device

Floats = NDArray[np.float64]

HALO_BYTES = 1024  # the rows past a tile that its later taps read
SHIFTED_PIXELS = 68  # that are loaded for a slab: see kernels/common/shifted_planes.cuh

_WIDTHS = {  # bn, by bm
    64: (16, 32, 64, 128),
    128: (16, 32, 64, 96, 128, 160, 192, 256),
    192: (64, 128, 144, 192),
    256: (128,),
}
_SPLIT_SHAPES = {(64, 16), (64, 32), (64, 64), (64, 128), (128, 64), (128, 96), (128, 128)}
# A cluster lies within one of the chip's partitions. This share of the multiprocessors can be filled.
_USABLE = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.91, 6: 0.78, 8: 0.91}
_BARRIER_BYTES = 256


class Fit:
    """The cycles of one step."""

    column: float = 0.836  # in the tensor cores, for each filter and 4 KiB of input
    read_columns: float = 27.5  # a narrow product takes as long as so many more filters
    wait: float = 80
    serial_share: float = 0.2  # of its own tensor cycles, that a warpgroup waits for besides
    # The same where the input goes through registers.
    register_column: float = 0.546
    register_wait: float = 199
    register_serial_share: float = 0.81
    fragment: float = 103  # loading a slab of 128-byte rows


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


class RaggedTile(Tile):
    """One that reads NCHW as it lies, where the same tile may also read a packed copy."""

    __slots__ = ()

    @property
    def id(self) -> str:
        return f"{super().id}-ragged"


class Kind(NamedTuple):
    """What a table depends on, of a job."""

    precision: str
    planar: bool
    is_shifted: bool
    spread: int

    @classmethod
    def of(cls, gemm: Gemm) -> "Kind":
        return cls(gemm.precision, gemm.planar, gemm.is_shifted, gemm.spread)


class Tiles(NamedTuple):
    """The fields of `Tile`, and what follows from them."""

    bm: Floats
    bn: Floats
    row_bytes: Floats
    split: Floats
    blocks: Floats
    taps: Floats
    team: Floats
    resident: Floats
    is_split: Floats
    most_blocks: Floats
    places: Floats  # for blocks, on the whole device
    usable: Floats  # multiprocessors
    x_bytes: Floats  # of one step
    w_bytes: Floats
    other_bytes: Floats  # of shared memory: barriers, biases, and results on their way out
    room_bytes: Floats  # what that leaves for operands
    tensor_cycles: Floats  # that a step takes of the tensor cores
    serial_cycles: Floats  # that a block then waits for besides


class JobLimits(NamedTuple):
    """The jobs that a tile is worth costing for. A job's loads are the steps that one block takes in all."""

    least_tiles: Floats
    most_tiles: Floats
    least_steps: Floats
    least_loads: Floats
    most_loads: Floats
    # Fewer blocks than are of use serve only to get a deeper ring. So one of these two must hold as well.
    placed_tiles: Floats  # at most
    deep_loads: Floats  # more than


class Table(NamedTuple):
    fields: Floats  # a row for each of `tiles`
    tiles: Tiles
    limits: JobLimits


def consumers(bm: int) -> int:
    """Warpgroups that multiply."""
    return 2 if bm == 256 else bm // SLAB_ROWS


def through_registers(precision: str, planar: bool) -> bool:
    return precision == "fp32" or (planar and precision == "tf32")


@cache
def most_blocks(bm: int, bn: int, precision: str, planar: bool, spread: int) -> int:
    """How many blocks' registers fit a multiprocessor; 0 if the tile is too large for this precision."""
    slabs = bm // SLAB_ROWS // consumers(bm)
    if slabs * spread * bn > 256:
        return 0
    if precision != "fp32":
        registers = slabs * (spread * bn // 2 + 16 * (planar and precision == "tf32")) + 32 + 8 * (spread > 1)
    elif max(bm, bn) <= 128:
        registers = bn + 80
    else:
        return 0
    if bm == 192 and registers > 128:
        return 0
    warps = 4 * (512 // round_up(registers, 8))  # each quarter of a multiprocessor has its own registers
    return max(1, min(4, warps // (4 * consumers(bm) + 1)))


def _step_cycles(tile: Tile, precision: str, planar: bool) -> tuple[float, float]:
    """`tensor_cycles` and `serial_cycles` of `Tiles`."""
    work = tile.bm * tile.row_bytes * tile.taps * (3 if precision == "fp32" else 1) / 4096
    if through_registers(precision, planar):
        tensor = Fit.register_column * work * max(tile.bn, 32)
        fragments = Fit.fragment / (128 * SLAB_ROWS) * tile.row_bytes * tile.bm
        serial = (fragments + Fit.register_serial_share * tensor) / consumers(tile.bm)
        return tensor, Fit.register_wait + serial
    # A narrow product is bound by reading its rows from shared memory.
    tensor = Fit.column * work * max(tile.bn, Fit.read_columns + 0.5 * tile.bn)
    return tensor, Fit.wait + Fit.serial_share * tensor / consumers(tile.bm)


def _column(tile: Tile, kind: Kind, device: Device) -> tuple[float, ...]:
    """Its entries of `Tiles` and then of `JobLimits`."""
    bm, bn, split, blocks, processors = tile.bm, tile.bn, tile.split, tile.blocks, device.processors
    precision, planar, is_shifted, spread = kind
    x_bytes = bm * tile.row_bytes + HALO_BYTES * (tile.taps > 1)
    if is_shifted:
        x_bytes = round_up(bm // SLAB_ROWS * 4 * round_up(SHIFTED_PIXELS * tile.row_bytes // 4, 128), 1024)
    w_bytes = (2 if precision == "fp32" else tile.taps) * bn * tile.row_bytes
    head = round_up(_BARRIER_BYTES + consumers(bm) * 2 * 4 * bn, 1024)  # with two tiles' biases
    other = head + (round_up(bn // 8, split) * bm * 32 if split > 1 else consumers(bm) * STAGING_BYTES)
    whole, most = device.shared_bytes + SHARED_RESERVED_BYTES, most_blocks(bm, bn, precision, planar, spread)
    room = whole / blocks - SHARED_RESERVED_BYTES - other
    own = bm, bn, tile.row_bytes, split, blocks, tile.taps, tile.team, tile.resident
    placing = split > 1, most, processors * blocks, processors * _USABLE[split]
    fields = *own, *placing, x_bytes, w_bytes, other, room, *_step_cycles(tile, precision, planar)

    stages, is_paired = room // (x_bytes + w_bytes), tile.team > 1
    crowded_stages = (whole / (blocks + 1) - SHARED_RESERVED_BYTES - other) // (x_bytes + w_bytes)
    crowded_stages *= blocks < most
    least_tiles = max(
        0 if (bm, bn) in _SPLIT_SHAPES else processors / 4,
        64 * is_paired,
        (blocks > 2) * ((blocks - 1) * processors // split + 1),  # a second block is the next kernel's
    )
    most_tiles, least_steps = (2 * processors / split, 2 * split) if split > 1 else (inf, 0)
    most_loads = inf if stages >= 3 else 2 * (stages == 2)
    placed_tiles = (blocks > 1) * blocks * processors / split
    deep_loads = crowded_stages if crowded_stages < 8 else inf
    return *fields, least_tiles, most_tiles, least_steps, 12 * is_paired, most_loads, placed_tiles, deep_loads


def _table(tiles: list[Tile], kind: Kind, device: Device) -> Table:
    rows = np.array([_column(tile, kind, device) for tile in tiles], np.float64).T.copy()
    fields = rows[: len(Tiles._fields)]
    return Table(fields, Tiles(*fields), JobLimits(*rows[len(fields) :]))


@lru_cache(maxsize=4096)
def of_one(tile: Tile, kind: Kind, device: Device) -> Tiles:
    return _table([tile], kind, device).tiles


def _variants(bm: int, bn: int, row_bytes: int, blocks: int, halo_taps: int) -> Iterator[Tile]:
    for taps in (1, halo_taps) if halo_taps and bm >= 128 and bn <= 128 else (1,):
        yield Tile(bm, bn, row_bytes, 1, blocks, taps)
        if blocks == 1 and bm >= 128 and bn >= 96:
            yield Tile(bm, bn, row_bytes, 1, blocks, taps, team=2)
    for split in _USABLE if (bm, bn) in _SPLIT_SHAPES else ():
        if split > 1 and blocks <= 3:
            yield Tile(bm, bn, row_bytes, split, blocks)


@lru_cache(maxsize=64)
def of_all(kind: Kind, halo_taps: int, narrow: bool, device: Device) -> Table:
    """Short steps serve `narrow` jobs, and wide halo tiles, whose long steps leave few stages."""
    tiles = [
        tile
        for bm, widths in _WIDTHS.items()
        for bn in widths
        for row_bytes in (64, 128)
        for blocks in range(1, most_blocks(bm, bn, kind.precision, kind.planar, kind.spread) + 1)
        for tile in _variants(bm, bn, row_bytes, blocks, halo_taps)
        if row_bytes == 128 or narrow or (tile.taps > 1 and bn >= 64)
    ]
    return _table(tiles, kind, device)
