"""What Hopper's implicit GEMM costs.

Four things may bound a launch: the multiprocessors' own work, their copy engines, L2, and main memory.
Cycles are those of the busiest multiprocessor.
"""

import numpy as np

from algosel.algorithms.contract import Cost, ceil_div
from algosel.algorithms.cuda.common import SHARED_RESERVED_BYTES
from algosel.algorithms.cuda.gemm.job import Gemm
from algosel.algorithms.cuda.wgmma.shortlist import Schedule
from algosel.algorithms.cuda.wgmma.table import Floats, RaggedTile, Tile, Tiles, through_registers
from algosel.device import Device

DETAILS = (
    *("stages", "steps", "turns", "block_tiles", "grid", "shared_bytes", "fitting_blocks", "filter_fill"),
    *("tensor_share", "store_share", "copy_share", "cache_share", "crowding"),
    *("step_cycles", "step_us", "copy_per_tensor", "cache_per_tensor"),
    *("occupancy", "flight_bytes", "input_rate", "weight_rate", "pixel_tiles", "written_run_bytes"),
)
_MOST_SLOWDOWN = 1.4  # times the best estimate


class Fit:
    # What a row counts for beside a whole line of 128 bytes, and what straddling adds.
    any_row: float = 0.384  # the part that does not depend on its length
    planar_row: float = 0.783
    x_line: float = 0.2
    x_sector: float = 0.72
    w_line: float = 1.49
    w_sector: float = 0.65
    w_zeros: float = 7.05
    # Main memory: the sizes, over L2's, at which half of the bytes miss it, and the price of those that hit.
    spill_size: float = 0.8
    cold_size: float = 0.015
    cached_read: float = 0.3
    cached_write: float = 0.46
    # Cycles of the copy engine.
    copy_plain_row: float = 0.195
    copy_unrolled_row: float = 0.84
    copy_weight_row: float = 0.34
    copy_request: float = 23.5
    copy_written_byte: float = 0.0131
    # Cycles of a tile's stores, and of a step's wait for its loads.
    store_tile: float = 194
    staged_byte: float = 0.0256
    store_vector: float = 0.189
    spread_store: float = 0.0783
    split_tile: float = 56
    split_result: float = 0.333
    load_wait: float = 168.0
    # L2.
    weight_line: float = 0.58
    paired_saving: float = 0.172
    lines_per_cycle: float = 0.338  # for each multiprocessor
    # Factors on the time.
    crowding_after_pass: float = 1.15
    crowding: float = 0.336
    idle_compute_saving: float = 0.275
    idle_memory_loss: float = 0.96
    split_loss: float = 0.15
    uneven_phases: float = 2.5
    # Latency.
    launch_us: float = 0.033
    team_block_us: float = 0.88
    crowding_us: float = 0.6
    split_us: float = 0.29
    exposed_steps: float = 1.15


def _line_weights(gemm: Gemm, row_bytes: int) -> tuple[float, float]:
    """What a row of the input and one of the weights count for: more if they straddle lines or sectors."""
    size, row_weight = gemm.element_bytes, Fit.any_row + (1 - Fit.any_row) / 128 * row_bytes
    w_pitch = gemm.group_c * size
    if gemm.planar:
        x_pitch = gemm.input_pixels * size
        straddling = 1 + Fit.x_line * (x_pitch % 128 > 0) + Fit.x_sector * (x_pitch % 32 > 0)
        x_weight = row_bytes * Fit.planar_row / 128 * straddling
    else:
        x_pitch = gemm.groups * w_pitch
        x_weight = row_weight * (
            1 + Fit.x_sector * (x_pitch % 32 > 0) + Fit.x_line * (x_pitch % row_bytes > 0)
        )
    w_weight = 1 + Fit.w_line * (w_pitch % row_bytes > 0)
    if w_pitch % 32:  # zeros that start within a sector are the slowest
        zeroed_taps = 1 / gemm.taps if gemm.groups == 1 else 1
        w_weight += Fit.w_sector + Fit.w_zeros * zeroed_taps / ceil_div(w_pitch, row_bytes)
    return x_weight, gemm.weight_parts * row_weight * w_weight


def _memory_us(gemm: Gemm, moved: int, device: Device) -> float:
    """Small operands are found in L2, and so is what a packing pass has just written."""
    written = gemm.spread * gemm.results * gemm.result_bytes
    spilled = 1 / (1 + (Fit.spill_size * device.cache_bytes / moved) ** 3)
    cold = spilled if gemm.follows_pass else 1 / (1 + (Fit.cold_size * device.cache_bytes / moved) ** 3)
    reading = Fit.cached_read + (1 - Fit.cached_read) * cold
    writing = Fit.cached_write + (1 - Fit.cached_write) * spilled
    return ((moved - written) * reading + written * writing) / device.bytes_per_us


def _terms(
    gemm: Gemm, tiles: Tiles, schedule: Schedule, memory_us: float, device: Device
) -> tuple[Floats, ...]:
    """The time, its compute and latency parts, and the terms of DETAILS that a `Schedule` lacks."""
    processors, per_cycle, result_bytes = device.processors, 1 / device.clock_mhz, gemm.result_bytes
    filters = gemm.groups * gemm.group_k / schedule.columns
    is_split, tensor = tiles.is_split, tiles.tensor_cycles
    by_row_bytes = np.array((_line_weights(gemm, 64), _line_weights(gemm, 128))).T
    weights = by_row_bytes.take(tiles.row_bytes > 64, axis=1)
    w_loads = np.where(tiles.resident, tiles.taps / schedule.block_tiles, tiles.taps)
    x_lines, w_lines = tiles.bm * weights[0], filters * w_loads * weights[1]
    copy = (
        Fit.copy_plain_row if gemm.pointwise else Fit.copy_unrolled_row
    ) * x_lines + Fit.copy_weight_row * w_lines
    copy += Fit.copy_request + Fit.copy_request * gemm.weight_parts * w_loads

    results, written = tiles.bm * tiles.bn, tiles.bm * filters
    if gemm.spread > 1:
        results, written = gemm.spread * results, gemm.spread * written
    store = Fit.store_tile + Fit.staged_byte * result_bytes * results
    store += Fit.store_vector / gemm.store_vector * written
    if gemm.phases and gemm.output_plane:  # each phase writes a little of every sector
        store += (
            Fit.spread_store
            * (min(32, gemm.phases.stride[-1] * result_bytes) / gemm.spread - result_bytes)
            * written
        )
    store = np.where(is_split, Fit.split_tile + Fit.split_result * results, store)

    # Where a multiprocessor has room to spare, the next kernel starts early. But a launch that starts early
    # also puts two of its blocks on one while others idle, above all behind a packing pass.
    room = (device.shared_bytes + SHARED_RESERVED_BYTES) / (schedule.shared_bytes + SHARED_RESERVED_BYTES)
    fitting, dealt = np.minimum(np.floor(room), tiles.most_blocks), np.ceil(schedule.grid / tiles.usable)
    present, filled = np.minimum(fitting, dealt), np.minimum(schedule.grid / processors, 1.0)
    early = filled * np.sign(fitting - present)
    crowding = 1.0 + (Fit.crowding_after_pass if gemm.follows_pass else Fit.crowding) * early / present
    rounds = np.where(is_split, np.ceil(dealt / present), schedule.block_tiles)
    idle = 1.0 - schedule.tiles * tiles.split / (processors * schedule.turns)

    held_stages = 0.5 if through_registers(gemm.precision, gemm.planar) else 1.0
    waits = tiles.serial_cycles + Fit.load_wait / (schedule.stages - held_stages)
    turn_us = schedule.turns * crowding * per_cycle
    if gemm.phases:  # a block that does not get to them all may have the longest
        tensor = tensor * (1 + Fit.uneven_phases * (gemm.phases.most_work - 1) / schedule.turns)
    tensor_us, store_us = turn_us * schedule.block_steps * tensor, turn_us * store
    waits_us = per_cycle * schedule.block_steps * rounds * waits
    compute_us = (tensor_us + store_us + waits_us) * (1.0 - Fit.idle_compute_saving * idle)
    copy_us = turn_us * (schedule.block_steps * copy + Fit.copy_written_byte * result_bytes * written)
    straddles = (gemm.output_plane or gemm.groups * gemm.group_k) * result_bytes % 128 > 0
    lines = schedule.steps * (x_lines + (Fit.weight_line - Fit.paired_saving * tiles.team) * w_lines)
    lines += (1 + straddles) * result_bytes / 128 * written
    cache_us = schedule.tiles * lines * (per_cycle / (Fit.lines_per_cycle * processors))

    latency_us = Fit.launch_us + Fit.team_block_us * tiles.team + Fit.crowding_us * (filled - early)
    latency_us += Fit.split_us * is_split
    latency_us += Fit.exposed_steps * per_cycle * (copy + tensor)
    shared = (cache_us * cache_us * cache_us + memory_us**3) * (1.0 + Fit.idle_memory_loss * idle)
    busy_us = np.cbrt(compute_us * compute_us * compute_us + copy_us * copy_us * copy_us + shared)
    time_us = latency_us + busy_us * (1.0 + Fit.split_loss * is_split)
    return time_us, compute_us, latency_us, fitting, filters, tensor_us, store_us, copy_us, cache_us, crowding


def fastest(
    gemm: Gemm, tiles: Tiles, schedule: Schedule, device: Device, count: int
) -> list[tuple[Tile, Cost]]:
    """The `count` best of `tiles`, in order, less those that have no chance."""
    moved, useful_flops = gemm.bytes, gemm.useful_flops * gemm.products
    memory_us, result_bytes = _memory_us(gemm, moved, device), gemm.result_bytes
    terms = _terms(gemm, tiles, schedule, memory_us, device)
    best = terms[0].argsort(kind="stable")[:count]
    best = best[terms[0][best] <= _MOST_SLOWDOWN * terms[0][best[0]]]
    chosen = np.array((*tiles[:8], *schedule, *terms)).take(best, axis=1).T

    costed, kind = [], RaggedTile if gemm.ragged_c else Tile
    for fields, values in zip(chosen[:, :8].astype(int).tolist(), chosen[:, 8:].tolist(), strict=True):
        tile = kind(*fields)
        tile_count, columns, steps, block_steps, grid, block_tiles, turns, stages, shared_bytes = values[:9]
        time_us, compute_us, latency_us, fitting, filters, tensor, store, copy, cache, crowding = values[9:]
        flops = tile_count * steps * tile.step_flops(gemm)
        jobs, row_rate = int(tile_count) * tile.split, tile_count * steps * tile.row_bytes / time_us
        all_steps = turns * block_steps
        occupancy = grid / (device.processors * fitting)
        flight_bytes = grid * stages * (tile.bm + tile.bn) * tile.row_bytes
        input_rate, weight_rate = row_rate * tile.bm, row_rate * tile.bn * tile.taps / tile.team
        run_bytes = min(tile.bn, gemm.group_k) * result_bytes
        details = (
            *(stages, block_steps, turns, block_tiles, grid, shared_bytes, fitting, filters / tile.bn),
            *(tensor / time_us, store / time_us, copy / time_us, cache / time_us, crowding),
            *(tensor * device.clock_mhz / all_steps, time_us / all_steps, copy / tensor, cache / tensor),
            *(occupancy, flight_bytes, input_rate, weight_rate, tile_count / columns, run_bytes),
        )
        cost = Cost(
            flops=flops,
            bytes=moved,
            tiles=jobs,
            waves=jobs / (device.processors * tile.blocks),
            fill=useful_flops / flops,
            compute_us=compute_us,
            memory_us=memory_us,
            latency_us=latency_us,
            time_us=time_us,
            details=details,
        )
        costed.append((tile, cost))
    return costed
