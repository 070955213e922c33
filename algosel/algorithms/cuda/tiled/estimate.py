"""The time of kernels/direct_tiled.cu, from its blocks."""

from math import gcd

from algosel.algorithms.contract import Cost, ceil_div
from algosel.algorithms.cuda.common import crowding, overlapped, resident_blocks, transfer_us
from algosel.algorithms.cuda.tiled.tiling import BATCH, Block, Tile, block_of, is_nhwc, store_width, window_of
from algosel.device import Device
from algosel.problem import Problem

DETAILS = (
    *("resident_warps", "shared_bytes", "passes", "bank_conflicts", "store_width"),
    *("staging_share", "shared_share", "cache_share", "chain_share"),
)


class Fit:
    # Cycles of a scheduler.
    warp_cycles: float = 16
    instruction_cycles: float = 0.93
    stage_patch: float = 0.49
    stage_filters: float = 5.6
    # Cycles in shared memory and L1.
    window_read: float = 1.8
    tap_read: float = 3.3
    patch_write: float = 0.11
    l1_line: float = 0.36
    # Cycles in L2.
    stored_line: float = 2.76
    stored_sector: float = 0.23
    loaded_line: float = 0.24
    # What nothing hides.
    patch_trip_us: float = 0.27
    filter_trip_us: float = 0.14
    serial_work: float = 0.18  # the share of its cycles that a block waits for
    serial_memory: float = 0.25
    later_round: float = 1.5  # beside the first round of blocks
    first_round: float = 0.53  # the share of it in which the activities do not overlap
    launch_us: float = 0.85
    crowding_us: float = 1.23


def _bank_conflicts(problem: Problem, tile: Tile, block: Block) -> float:
    """How often a window's read is replayed: eight lanes read at once, and the weave spreads them."""
    wanted, along_row = gcd(tile.width * problem.stride[1] // 4, 8), 8 // block.weave
    unspread = wanted / block.weave * (gcd(problem.stride[0], 2) if block.weave > 1 else 1)
    return unspread + (min(1, along_row / block.segments) if block.segments % along_row else 0)


def _registers(tile: Tile, window_quads: int) -> int:
    """Under the kernel's launch bounds."""
    outputs, looped = tile.width * tile.filters, tile.passes > 1
    most = 64 if looped and outputs <= 32 and window_quads <= 4 else 96
    return min(most, outputs + 4 * window_quads + 30 + 20 * looped)


def cost_of(problem: Problem, config: Tile, device: Device) -> Cost:
    block, size, clock_mhz = block_of(problem, config), problem.element_bytes, device.clock_mhz
    outputs, warps, down = config.width * config.filters, block.threads // 32, block.counts[3]
    filter_rows, passes = problem.group_c * problem.r, ceil_div(problem.p, block.pass_rows) / down
    window_quads = ceil_div(window_of(problem, config.width), 4)
    tap_quads = ceil_div(problem.s * config.filters, 4)
    patch_items = ceil_div(block.patch_rows, BATCH) * problem.group_c * block.patch_columns
    filter_items = filter_rows * config.filters

    # Cycles of a scheduler: for one warp's products, and for its part in staging a block.
    per_pass = filter_rows * (problem.s * outputs + window_quads + tap_quads + 2) + outputs
    work = Fit.warp_cycles + Fit.instruction_cycles * passes * per_pass
    staging = Fit.stage_patch * patch_items + Fit.stage_filters * ceil_div(filter_items, 32) * (5 + problem.s)

    # A block's cycles in shared memory and L1, and in L2, which takes each line and sector of a store.
    nhwc, stored = is_nhwc(problem), store_width(problem, config)
    conflicts = _bank_conflicts(problem, config, block)
    lines = patch_items * min(1, problem.h / (block.patch_rows * down))
    lines *= min(1, problem.w / block.patch_columns)
    if nhwc and problem.groups > 1:
        lines *= min(32 / problem.group_c, problem.c * size / 4)
    row_reads = Fit.window_read * window_quads * conflicts + Fit.tap_read * tap_quads
    shared = warps * passes * filter_rows * row_reads
    shared += Fit.patch_write * patch_items + Fit.l1_line * lines
    stores = problem.output_bytes / (32 * stored * size * block.blocks)
    apart_bytes = config.width * size * (problem.k if nhwc else 1)
    store = Fit.stored_line * min(32, apart_bytes / 4) + Fit.stored_sector * min(32, apart_bytes)
    cache = stores * store + Fit.loaded_line * lines

    resident = resident_blocks(device, block.threads, block.shared_bytes, _registers(config, window_quads))
    turns = ceil_div(block.blocks, device.processors)
    rounds, issue = max(1, turns / resident), ceil_div(turns * warps, 4) * work + turns * staging
    compute_us, cache_us = max(issue, turns * shared) / clock_mhz, turns * cache / clock_mhz
    memory_us = transfer_us(problem.least_bytes, device)
    # A block computes only once its loads are back, and the first blocks all do each in step.
    trips_us = Fit.patch_trip_us * ceil_div(patch_items, block.threads)
    trips_us += Fit.filter_trip_us * ceil_div(filter_items, block.threads)
    block_us = trips_us + (Fit.serial_work * work + Fit.serial_memory * (shared + cache)) / clock_mhz
    chain_us = block_us * (Fit.later_round * rounds - (Fit.later_round - 1))
    busy_us = overlapped(compute_us, memory_us, cache_us)
    busy_us += Fit.first_round / rounds * (compute_us + memory_us + cache_us - busy_us)
    latency_us = Fit.launch_us + Fit.crowding_us * crowding(block.blocks, resident, device) + chain_us
    time_us = latency_us + busy_us
    flops = 2 * block.blocks * block.threads * passes * outputs * problem.terms
    return Cost(
        flops=flops,
        bytes=problem.least_bytes,
        tiles=block.blocks,
        waves=block.blocks / (device.processors * resident),
        fill=problem.flops / flops,
        compute_us=compute_us,
        memory_us=memory_us,
        latency_us=latency_us,
        time_us=time_us,
        details=(
            *(min(turns, resident) * warps, block.shared_bytes, passes, conflicts, stored),
            *(turns * staging / issue, turns * shared / issue, cache_us / time_us, chain_us / time_us),
        ),
    )
