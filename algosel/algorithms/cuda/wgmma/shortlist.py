"""Which configurations of Hopper's implicit GEMM suit a job, and how each spreads over the device."""

from typing import NamedTuple

import numpy as np

from algosel.algorithms.contract import ceil_div, round_up
from algosel.algorithms.cuda.gemm.job import Gemm
from algosel.algorithms.cuda.wgmma import table
from algosel.algorithms.cuda.wgmma.table import HALO_BYTES, Floats, Kind, Tile, Tiles
from algosel.backends.cuda.program import UNROLLING_BITS
from algosel.device import Device

_MOST_STAGES = 12.0
_SHORT_STEPS = 1.7  # for each long step; with more, the long ones hold too little padding to matter
_RESIDENT_TURNS = 1.03  # times the fewest, which keeping the weights may cost


class Schedule(NamedTuple):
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


def halo_line_rows(gemm: Gemm) -> int:
    """The rows that stand for an output line when it is padded to the width of the input under it."""
    keeps_wide_stores = 4 if gemm.output_plane and gemm.q % 4 == 0 else 1
    return round_up(gemm.q + (gemm.s - 1) * gemm.dilation[-1], keeps_wide_stores)


def stages_residual(gemm: Gemm) -> bool:
    """Whether there is a residual that TMA can bring through the ring."""
    return gemm.residual and not (gemm.output_plane or gemm.phases or gemm.group_k * gemm.element_bytes % 16)


def _halo_pays(gemm: Gemm) -> bool:
    reach = (gemm.s - 1) * gemm.dilation[-1]
    legal = gemm.stride[-1] == 1 and 0 < reach <= HALO_BYTES // 128
    legal &= (
        gemm.pad_after[-1] + 4 < 1 << UNROLLING_BITS[len(gemm.stride)] - 1
    )  # a line's padding is a corner
    return legal and gemm.s in (2, 3, 5) and gemm.q >= 6 * reach and gemm.precision != "fp32"


def _counts(gemm: Gemm, tiles: Tiles, has_halo: bool) -> tuple[Floats, Floats, Floats]:
    """`tiles`, `columns` and `steps` of a `Schedule`."""
    rows: Floats | int = gemm.rows
    columns = np.ceil(gemm.group_k / tiles.bn)
    steps = np.ceil(gemm.group_c * gemm.element_bytes / tiles.row_bytes)
    if gemm.groups > 1:
        columns *= gemm.groups
    if gemm.taps > 1:
        steps *= gemm.taps
    if has_halo:
        rows = np.where(tiles.taps > 1, gemm.n * gemm.o * gemm.p * halo_line_rows(gemm), rows)
        steps /= tiles.taps
    return tiles.team * np.ceil(rows / (tiles.team * tiles.bm)) * columns, columns, steps


def _turns(count: Floats, grid: Floats, processors: Floats | int) -> Floats:
    rounds = np.floor(count / grid)
    turns: Floats = rounds * np.ceil(grid / processors) + np.ceil((count - rounds * grid) / processors)
    return turns


def plausible(gemm: Gemm, device: Device) -> tuple[Tiles, Schedule]:
    """Those that are legal and of a fitting size. Weights stay resident where that costs nothing."""
    processors, channel_bytes = device.processors, gemm.group_c * gemm.element_bytes
    narrow = ceil_div(channel_bytes, 64) <= _SHORT_STEPS * ceil_div(channel_bytes, 128)
    has_halo = _halo_pays(gemm)
    fields, tiles, limits = table.of_all(Kind.of(gemm), gemm.s * has_halo, narrow, device)
    count, columns, steps = _counts(gemm, tiles, has_halo)
    loads = np.ceil(steps / tiles.split) * np.ceil(count / tiles.places)

    keep = (count >= limits.least_tiles) & (count <= limits.most_tiles) & (steps >= limits.least_steps)
    keep &= (loads >= limits.least_loads) & (loads <= limits.most_loads)
    keep &= (count <= limits.placed_tiles) | (loads > limits.deep_loads)
    keep &= tiles.bn < max(17, 2 * gemm.group_k)
    if gemm.phases:
        keep &= tiles.split == 1
    if gemm.forward_weights:
        keep &= (tiles.bn % 32 == 0) | (tiles.bn == 16)  # whose boxes are wide
    most_tiles = count[count.argmax()]
    if most_tiles > 8 * processors:
        is_large = (tiles.bn * gemm.spread >= min(gemm.group_k, 192) / 3) & (tiles.bm + tiles.bn > 96)
        keep &= is_large | (count <= 8 * processors)

    index = keep.nonzero()[0]
    tiles = Tiles._make(fields.take(index, axis=1))
    count, columns, steps = count[index], columns[index], steps[index]
    has_resident = most_tiles > 2 * processors and (gemm.groups == 1 or gemm.groups_first(device))
    if has_resident := has_resident and not gemm.phases:
        places = tiles.places
        grid = np.maximum(places - places % columns, 1)
        resident = (tiles.team * tiles.split == 1) & (count > 2 * places) & (columns <= places)
        resident &= tiles.room_bytes - steps * tiles.w_bytes >= 4 * tiles.x_bytes
        resident &= _turns(count, grid, processors) <= _RESIDENT_TURNS * np.ceil(count / processors)
        tiles.resident[:] = resident
    return tiles, _schedule(gemm, tiles, count, columns, steps, has_resident)


def schedule_of(tile: Tile, gemm: Gemm, device: Device) -> Schedule:
    tiles = table.of_one(tile, Kind.of(gemm), device)
    return _schedule(gemm, tiles, *_counts(gemm, tiles, tile.taps > 1), bool(tile.resident))


def _schedule(
    gemm: Gemm, tiles: Tiles, count: Floats, columns: Floats, steps: Floats, has_resident: bool
) -> Schedule:
    jobs, block_steps = count * tiles.split, np.ceil(steps / tiles.split)
    multiple, stage_bytes = tiles.team, tiles.x_bytes + tiles.w_bytes
    room_bytes, other_bytes = tiles.room_bytes, tiles.other_bytes
    if has_resident:
        # A block's tiles lie a grid apart, so a multiple of the columns gives them the same weights.
        multiple, kept_bytes = np.where(tiles.resident, columns, multiple), tiles.resident * tiles.w_bytes
        stage_bytes -= kept_bytes
        kept_bytes *= steps
        room_bytes, other_bytes = room_bytes - kept_bytes, other_bytes + kept_bytes
    grid = np.where(tiles.is_split, jobs, np.minimum(jobs, np.floor(tiles.places / multiple) * multiple))
    block_tiles = np.ceil(jobs / grid)
    stages = np.minimum(np.floor(room_bytes / stage_bytes), _MOST_STAGES)
    loads = block_steps
    if stages_residual(gemm):
        loads = loads + np.ceil(tiles.bm * tiles.bn * gemm.element_bytes / stage_bytes)
    stages = np.minimum(stages, np.maximum(loads * block_tiles, 2.0))
    turns, shared_bytes = _turns(jobs, grid, tiles.usable), stages * stage_bytes + other_bytes
    return Schedule(count, columns, steps, block_steps, grid, block_tiles, turns, stages, shared_bytes)
