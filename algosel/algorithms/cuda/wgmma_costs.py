"""What Hopper's implicit GEMM costs. The constants are fitted to H100 timings of sampled layers.

Four things may bound a launch: the multiprocessors' own work, their copy engines, L2, and main memory.
Cycles are those of the busiest multiprocessor.
"""

import numpy as np

from algosel.algorithms.contract import Cost
from algosel.algorithms.cuda import wgmma_tiles
from algosel.algorithms.cuda.common import SHARED_RESERVED_BYTES
from algosel.algorithms.cuda.gemm import SLAB_ROWS, Gemm
from algosel.algorithms.cuda.wgmma_tiles import Floats, Spread, Tile, Tiles
from algosel.device import Device

DETAILS = (
    "stages", "steps", "turns", "block_tiles", "grid", "shared_bytes", "fitting_blocks", "filter_fill",
    "tensor_share", "store_share", "copy_share", "cache_share", "crowding",
)  # fmt: skip
_HOPELESS = 1.4  # times the best estimate


def _step_cycles(gemm: Gemm, tiles: Tiles) -> tuple[Floats, Floats]:
    """What a step takes of the tensor cores, and what a block then waits for besides."""
    work = tiles.bm * tiles.row_bytes * tiles.taps * (gemm.products / 4096)
    if wgmma_tiles.through_registers(gemm):
        tensor = 0.546 * work * np.maximum(tiles.bn, 32)
        return tensor, 199 + (
            103 / (128 * SLAB_ROWS) * tiles.row_bytes * tiles.bm + 0.81 * tensor
        ) / tiles.consumers
    # A narrow product is bound by reading its rows from shared memory.
    tensor = 0.836 * work * np.maximum(tiles.bn, 27.5 + 0.5 * tiles.bn)
    return tensor, 80 + 0.2 * tensor / tiles.consumers


def _step_lines(gemm: Gemm, tiles: Tiles, filters: Floats) -> tuple[Floats, Floats]:
    """The input's and the weights' rows in a step. One that straddles lines or sectors counts for more."""
    size, row_weight = gemm.element_bytes, 0.384 + 0.616 / 128 * tiles.row_bytes
    w_pitch = gemm.group_c * size
    if gemm.planar:
        x_pitch = gemm.h * gemm.w * size
        x_weight = tiles.row_bytes * (
            0.783 / 128 * (1 + 0.2 * (x_pitch % 128 > 0) + 0.72 * (x_pitch % 32 > 0))
        )
    else:
        x_pitch = gemm.groups * w_pitch
        x_weight = row_weight * (1 + 0.72 * (x_pitch % 32 > 0) + 0.2 * (x_pitch % tiles.row_bytes > 0))
    w_weight = 1 + 1.49 * (w_pitch % tiles.row_bytes > 0)
    if w_pitch % 32:  # zeros that start within a sector are the slowest
        zeroed_taps = 1 / (gemm.r * gemm.s) if gemm.groups == 1 else 1
        w_weight = w_weight + (0.65 + 7.05 * zeroed_taps / np.ceil(w_pitch / tiles.row_bytes))
    return tiles.bm * x_weight, gemm.weight_parts * filters * tiles.taps * row_weight * w_weight


def _memory_us(gemm: Gemm, device: Device) -> float:
    """Small operands are found in L2, and so is what a packing pass has just written."""
    moved = gemm.bytes
    written = gemm.n * gemm.p * gemm.q * gemm.groups * gemm.group_k * gemm.result_bytes
    spilled = 1 / (1 + (0.8 * device.cache_bytes / moved) ** 3)
    cold = spilled if gemm.follows_pass else 1 / (1 + (0.015 * device.cache_bytes / moved) ** 3)
    return ((moved - written) * (0.3 + 0.7 * cold) + written * (0.46 + 0.54 * spilled)) / device.bytes_per_us


def _terms(gemm: Gemm, tiles: Tiles, spread: Spread, device: Device) -> tuple[Floats, ...]:
    """The time, its compute and latency parts, and the last seven of DETAILS, with times for shares."""
    processors, per_cycle = device.processors, 1 / device.clock_mhz
    filters, is_split = gemm.groups * gemm.group_k / spread.columns, tiles.split > 1
    tensor, serial = _step_cycles(gemm, tiles)
    x_lines, w_lines = _step_lines(gemm, tiles, filters)
    w_loads = np.where(tiles.resident > 0, 1 / spread.block_tiles, 1)
    w_lines *= w_loads
    copy = (0.195 if gemm.pointwise else 0.84) * x_lines + 0.34 * w_lines
    copy += 23.5 + 23.5 * gemm.weight_parts * tiles.taps * w_loads

    results, written = tiles.bm * tiles.bn, gemm.result_bytes * tiles.bm * filters
    store = (
        194 + 0.0256 * gemm.result_bytes * results + 0.189 / (gemm.store_vector * gemm.result_bytes) * written
    )
    store = np.where(is_split, 56 + 0.333 * results, store)

    # Where a multiprocessor has room to spare, the next kernel starts early. But a launch that starts early
    # also puts two of its blocks on one while others idle, above all behind a packing pass.
    fitting = np.floor(
        (device.shared_bytes + SHARED_RESERVED_BYTES) / (spread.shared_bytes + SHARED_RESERVED_BYTES)
    )
    fitting, dealt = (
        np.minimum(fitting, tiles.most_blocks),
        np.ceil(spread.grid / (processors * tiles.usable)),
    )
    present, filled = np.minimum(fitting, dealt), np.minimum(spread.grid / processors, 1)
    early = filled * (fitting > present)
    crowding = 1 + (1.15 if gemm.follows_pass else 0.336) * early / present
    turns, rounds = spread.turns * crowding, np.where(is_split, np.ceil(dealt / present), spread.block_tiles)
    idle = 1 - spread.tiles * tiles.split / (processors * spread.turns)

    waits = serial + 168 / (spread.stages - (0.5 if wgmma_tiles.through_registers(gemm) else 1))
    turn_us = turns * per_cycle
    tensor_us, store_us = turn_us * spread.block_steps * tensor, turn_us * store
    compute_us = (tensor_us + store_us + per_cycle * spread.block_steps * rounds * waits) * (1 - 0.275 * idle)
    copy_us = turn_us * (spread.block_steps * copy + 0.0131 * written)
    straddles = (gemm.output_plane or gemm.groups * gemm.group_k) * gemm.result_bytes % 128 > 0
    lines = spread.steps * (x_lines + (0.58 - 0.172 * tiles.team) * w_lines) + (1 + straddles) / 128 * written
    cache_us, memory_us = spread.tiles * lines * (per_cycle / (0.338 * processors)), _memory_us(gemm, device)

    latency_us = 0.033 + 0.88 * tiles.team + 0.6 * (filled - early) + 0.29 * is_split
    latency_us += 1.15 * per_cycle * (copy + tensor)
    shared = (cache_us * cache_us * cache_us + memory_us**3) * (1 + 0.96 * idle)
    busy_us = np.cbrt(compute_us * compute_us * compute_us + copy_us * copy_us * copy_us + shared)
    time_us = latency_us + busy_us * (1 + 0.15 * is_split)
    return (
        time_us, compute_us, latency_us, fitting, filters / tiles.bn, tensor_us, store_us, copy_us,
        cache_us, crowding,
    )  # fmt: skip


def fastest(gemm: Gemm, tiles: Tiles, spread: Spread, device: Device, count: int) -> list[tuple[Tile, Cost]]:
    """The `count` best of `tiles`, in order, less those that have no chance."""
    terms = _terms(gemm, tiles, spread, device)
    best = terms[0].argsort(kind="stable")[:count]
    best = best[terms[0][best] <= _HOPELESS * terms[0][best[0]]]
    chosen = np.array((*tiles[:8], *spread, *terms)).take(best, axis=1).T
    moved, useful_flops, memory_us = gemm.bytes, gemm.useful_flops * gemm.products, _memory_us(gemm, device)

    costed = []
    for fields, values in zip(chosen[:, :8].astype(int).tolist(), chosen[:, 8:].tolist(), strict=True):
        tile = Tile(*fields)
        tile_count, _, steps, block_steps, grid, block_tiles, turns, stages, shared_bytes = values[:9]
        time_us, compute_us, latency_us, fitting, fill, tensor, store, copy, cache, crowding = values[9:]
        flops = tile_count * steps * tile.step_flops(gemm)
        jobs = int(tile_count) * tile.split
        cost = Cost(
            flops=flops, bytes=moved, workspace_bytes=0, launches=1, tiles=jobs,
            waves=jobs / (device.processors * tile.blocks), fill=useful_flops / flops,
            compute_us=compute_us, memory_us=memory_us, latency_us=latency_us, time_us=time_us,
            details=(
                stages, block_steps, turns, block_tiles, grid, shared_bytes, fitting, fill,
                tensor / time_us, store / time_us, copy / time_us, cache / time_us, crowding,
            ),
        )  # fmt: skip
        costed.append((tile, cost))
    return costed
