"""What Hopper's implicit GEMM costs. The constants are fitted to H100 timings of sampled layers.

Four things may bound a launch: the multiprocessors' own work, their copy engines, L2, and main memory.
Cycles are those of the busiest multiprocessor.
"""

import numpy as np

from algosel.algorithms.contract import Cost, ceil_div
from algosel.algorithms.cuda.common import SHARED_RESERVED_BYTES
from algosel.algorithms.cuda.gemm.job import Gemm
from algosel.algorithms.cuda.wgmma.shortlist import Spread
from algosel.algorithms.cuda.wgmma.table import Floats, Tile, Tiles, through_registers
from algosel.device import Device

DETAILS = (
    "stages", "steps", "turns", "block_tiles", "grid", "shared_bytes", "fitting_blocks", "filter_fill",
    "tensor_share", "store_share", "copy_share", "cache_share", "crowding", "step_cycles", "step_us",
    "copy_per_tensor", "cache_per_tensor", "occupancy", "flight_bytes", "input_rate", "weight_rate",
    "pixel_tiles", "written_run_bytes",
)  # fmt: skip
_HOPELESS = 1.4  # times the best estimate


def _line_weights(gemm: Gemm, row_bytes: int) -> tuple[float, float]:
    """What a row of the input and one of the weights count for: more if they straddle lines or sectors."""
    size, row_weight = gemm.element_bytes, 0.384 + 0.616 / 128 * row_bytes
    w_pitch = gemm.group_c * size
    if gemm.planar:
        x_pitch = gemm.h * gemm.w * size
        x_weight = row_bytes * 0.783 / 128 * (1 + 0.2 * (x_pitch % 128 > 0) + 0.72 * (x_pitch % 32 > 0))
    else:
        x_pitch = gemm.groups * w_pitch
        x_weight = row_weight * (1 + 0.72 * (x_pitch % 32 > 0) + 0.2 * (x_pitch % row_bytes > 0))
    w_weight = 1 + 1.49 * (w_pitch % row_bytes > 0)
    if w_pitch % 32:  # zeros that start within a sector are the slowest
        zeroed_taps = 1 / (gemm.r * gemm.s) if gemm.groups == 1 else 1
        w_weight += 0.65 + 7.05 * zeroed_taps / ceil_div(w_pitch, row_bytes)
    return x_weight, gemm.weight_parts * row_weight * w_weight


def _memory_us(gemm: Gemm, moved: int, device: Device) -> float:
    """Small operands are found in L2, and so is what a packing pass has just written."""
    written = gemm.n * gemm.p * gemm.q * gemm.groups * gemm.group_k * gemm.result_bytes
    spilled = 1 / (1 + (0.8 * device.cache_bytes / moved) ** 3)
    cold = spilled if gemm.follows_pass else 1 / (1 + (0.015 * device.cache_bytes / moved) ** 3)
    return ((moved - written) * (0.3 + 0.7 * cold) + written * (0.46 + 0.54 * spilled)) / device.bytes_per_us


def _terms(gemm: Gemm, tiles: Tiles, spread: Spread, memory_us: float, device: Device) -> tuple[Floats, ...]:
    """The time, its compute and latency parts, and the terms of DETAILS that a `Spread` lacks."""
    processors, per_cycle, result_bytes = device.processors, 1 / device.clock_mhz, gemm.result_bytes
    filters, is_split, tensor = (
        gemm.groups * gemm.group_k / spread.columns,
        tiles.is_split,
        tiles.tensor_cycles,
    )
    weights = np.array((_line_weights(gemm, 64), _line_weights(gemm, 128))).T.take(
        tiles.row_bytes > 64, axis=1
    )
    w_loads = np.where(tiles.resident, tiles.taps / spread.block_tiles, tiles.taps)
    x_lines, w_lines = tiles.bm * weights[0], filters * w_loads * weights[1]
    copy = (0.195 if gemm.pointwise else 0.84) * x_lines + 0.34 * w_lines
    copy += 23.5 + 23.5 * gemm.weight_parts * w_loads

    results, written = tiles.bm * tiles.bn, tiles.bm * filters
    store = 194 + 0.0256 * result_bytes * results + 0.189 / gemm.store_vector * written
    store = np.where(is_split, 56 + 0.333 * results, store)

    # Where a multiprocessor has room to spare, the next kernel starts early. But a launch that starts early
    # also puts two of its blocks on one while others idle, above all behind a packing pass.
    fitting = (device.shared_bytes + SHARED_RESERVED_BYTES) / (spread.shared_bytes + SHARED_RESERVED_BYTES)
    fitting, dealt = np.minimum(np.floor(fitting), tiles.most_blocks), np.ceil(spread.grid / tiles.usable)
    present, filled = np.minimum(fitting, dealt), np.minimum(spread.grid / processors, 1.0)
    early = filled * np.sign(fitting - present)
    crowding = 1.0 + (1.15 if gemm.follows_pass else 0.336) * early / present
    rounds = np.where(is_split, np.ceil(dealt / present), spread.block_tiles)
    idle = 1.0 - spread.tiles * tiles.split / (processors * spread.turns)

    held_stages = 0.5 if through_registers(gemm.precision, gemm.planar) else 1.0
    waits = tiles.serial_cycles + 168.0 / (spread.stages - held_stages)
    turn_us = spread.turns * crowding * per_cycle
    tensor_us, store_us = turn_us * spread.block_steps * tensor, turn_us * store
    compute_us = (tensor_us + store_us + per_cycle * spread.block_steps * rounds * waits) * (
        1.0 - 0.275 * idle
    )
    copy_us = turn_us * (spread.block_steps * copy + 0.0131 * result_bytes * written)
    straddles = (gemm.output_plane or gemm.groups * gemm.group_k) * result_bytes % 128 > 0
    lines = spread.steps * (x_lines + (0.58 - 0.172 * tiles.team) * w_lines)
    lines += (1 + straddles) * result_bytes / 128 * written
    cache_us = spread.tiles * lines * (per_cycle / (0.338 * processors))

    latency_us = 0.033 + 0.88 * tiles.team + 0.6 * (filled - early) + 0.29 * is_split
    latency_us += 1.15 * per_cycle * (copy + tensor)
    shared = (cache_us * cache_us * cache_us + memory_us**3) * (1.0 + 0.96 * idle)
    busy_us = np.cbrt(compute_us * compute_us * compute_us + copy_us * copy_us * copy_us + shared)
    time_us = latency_us + busy_us * (1.0 + 0.15 * is_split)
    return time_us, compute_us, latency_us, fitting, filters, tensor_us, store_us, copy_us, cache_us, crowding


def fastest(gemm: Gemm, tiles: Tiles, spread: Spread, device: Device, count: int) -> list[tuple[Tile, Cost]]:
    """The `count` best of `tiles`, in order, less those that have no chance."""
    moved, useful_flops = gemm.bytes, gemm.useful_flops * gemm.products
    memory_us, result_bytes = _memory_us(gemm, moved, device), gemm.result_bytes
    terms = _terms(gemm, tiles, spread, memory_us, device)
    best = terms[0].argsort(kind="stable")[:count]
    best = best[terms[0][best] <= _HOPELESS * terms[0][best[0]]]
    chosen = np.array((*tiles[:8], *spread, *terms)).take(best, axis=1).T

    costed = []
    for fields, values in zip(chosen[:, :8].astype(int).tolist(), chosen[:, 8:].tolist(), strict=True):
        tile = Tile(*fields)
        tile_count, columns, steps, block_steps, grid, block_tiles, turns, stages, shared_bytes = values[:9]
        time_us, compute_us, latency_us, fitting, filters, tensor, store, copy, cache, crowding = values[9:]
        flops = tile_count * steps * tile.step_flops(gemm)
        jobs, row_rate = int(tile_count) * tile.split, tile_count * steps * tile.row_bytes / time_us
        all_steps = turns * block_steps
        cost = Cost(
            flops=flops, bytes=moved, workspace_bytes=0, launches=1, tiles=jobs,
            waves=jobs / (device.processors * tile.blocks), fill=useful_flops / flops,
            compute_us=compute_us, memory_us=memory_us, latency_us=latency_us, time_us=time_us,
            details=(
                stages, block_steps, turns, block_tiles, grid, shared_bytes, fitting, filters / tile.bn,
                tensor / time_us, store / time_us, copy / time_us, cache / time_us, crowding,
                tensor * device.clock_mhz / all_steps, time_us / all_steps, copy / tensor, cache / tensor,
                grid / (device.processors * fitting), grid * stages * (tile.bm + tile.bn) * tile.row_bytes,
                row_rate * tile.bm, row_rate * tile.bn * tile.taps / tile.team, tile_count / columns,
                min(tile.bn, gemm.group_k) * result_bytes,
            ),
        )  # fmt: skip
        costed.append((tile, cost))
    return costed
