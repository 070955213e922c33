"""The time of the depthwise kernels, from a thread's tile."""

from typing import NamedTuple

from algosel.algorithms.contract import Cost, ceil_div
from algosel.algorithms.cuda.common import crowding, overlapped, resident_blocks, transfer_us
from algosel.algorithms.cuda.depthwise.tiling import (
    THREADS,
    WINDOW_REGISTERS,
    Thread,
    Tile,
    along_channels,
    blocks_that_fit,
    grid_of,
    is_rolled,
    slab_of,
    sources_of,
    store_width,
    taps_of,
    walk_of,
)
from algosel.device import Device
from algosel.problem import Problem

DETAILS = (
    *("resident_blocks", "registers", "window_registers", "row_tiles", "instructions"),
    *("l1_share", "cache_share", "chain_share"),
)


class Fit:
    # Instructions: a thread's fixed ones, and those for a tap and for a conversion from 16 bits.
    nhwc_fixed: float = 74
    nhwc_tap: float = 0.6
    nhwc_conversion: float = 0.81
    nchw_fixed: float = 53
    nchw_tap: float = 2.8
    nchw_conversion: float = 0.22
    most_skipped: float = 0.6  # of the arithmetic, for rows in the padding
    # Cycles in L1.
    ragged_access: float = 2.7  # what a vector's byte adds to an access that is not whole lines
    nhwc_load: float = 0.81
    nhwc_load_access: float = 0.42
    nhwc_tap_read: float = 3.8
    nchw_load: float = 4.9
    nchw_load_line: float = 1.56
    nchw_tap_read: float = 4.1
    nchw_tap_line: float = 0.44
    # Cycles in L2.
    nhwc_loaded_byte: float = 1.9
    nhwc_store_access: float = 0.62
    nhwc_partial_sector: float = 77
    nchw_store_line: float = 13.2
    # One block's time.
    late_rows_us: float = 0.6
    rolled_row_us: float = 0.06
    rolled_taps_per_us: float = 6800
    serial_instruction: float = 0.43  # cycles
    serial_l1: float = 0.26  # the share of its L1 cycles that a block waits for
    block_us: float = 0.28
    # The launch's time.
    issue_cycles: float = 1.33  # an instruction; each of a block's four warps has a scheduler
    dispatch_cycles: float = 240  # a multiprocessor is handed blocks no faster than this
    transfer: float = 0.97
    cache_in_memory: float = 0.12  # the share of L2's time that also holds up main memory
    launch_us: float = 0.16
    crowding_us: float = 0.43
    exposed_blocks: float = 1.19  # whose time nothing hides


class Repeats(NamedTuple):
    """How often a thread does each part of a plane's work."""

    windows: float = 1
    filters: float = 1
    stores: int = 1


_ONCE = Repeats()


class _Counts(NamedTuple):
    instructions: float  # of a thread
    l1_cycles: float  # of a block
    l2_cycles: float
    waits_us: float  # for loads after the first


def _late_rows_us(thread: Thread) -> float:
    """Rows for which there are no registers at first take another trip."""
    return Fit.late_rows_us * max(0.0, thread.window_registers / WINDOW_REGISTERS - 1)


def nhwc_counts(problem: Problem, tile: Tile, thread: Thread, repeats: Repeats = _ONCE) -> _Counts:
    size, terms, rolled = problem.element_bytes, taps_of(problem) * repeats.filters, is_rolled(problem)
    loads, vector_bytes = thread.down.window * thread.across.window * repeats.windows, tile.vector * size
    conversions = loads * thread.inputs + terms * thread.filters
    arithmetic = thread.products + (size == 2) * Fit.nhwc_conversion * conversions
    if rolled:  # skips the rows in the padding
        walk = walk_of(problem)
        arithmetic *= 1 - min(walk.pad[0] ** 2 / (problem.r * walk.p), Fit.most_skipped)

    # A warp's access costs far more when its pixels' runs of channels are not whole cache lines.
    lanes, pixel_bytes = slab_of(problem, tile)[0], problem.k * size
    in_pieces = lanes * vector_bytes % 128 or pixel_bytes % 128
    access = 32 / lanes + Fit.ragged_access * vector_bytes if in_pieces else vector_bytes / 4
    tap_reads = terms * (thread.filters if rolled else max(1, vector_bytes / 4))
    store = Fit.nhwc_store_access * access + (Fit.nhwc_partial_sector / lanes if pixel_bytes % 32 else 0)
    load = Fit.nhwc_load + Fit.nhwc_load_access * access * thread.inputs / thread.filters
    rolled_us = Fit.rolled_row_us * problem.r + terms * lanes / Fit.rolled_taps_per_us
    return _Counts(
        Fit.nhwc_fixed + 4 * loads + Fit.nhwc_tap * terms + arithmetic,
        loads * load + Fit.nhwc_tap_read * tap_reads,
        Fit.nhwc_loaded_byte * loads * thread.inputs * size
        + repeats.stores * tile.height * tile.width * store,
        rolled_us if rolled else _late_rows_us(thread),
    )


def _warp_lines(step_bytes: int, row_step_bytes: int, tiles: int) -> float:
    """The cache lines under one access of a warp, whose lanes go on to the next row after `tiles`."""
    gap = min(1, max(0, row_step_bytes - tiles * step_bytes) / 128)
    return min(32, step_bytes / 4 + 1 + max(0, 32 / tiles - 1) * gap)


def nchw_counts(problem: Problem, tile: Tile, thread: Thread, repeats: Repeats = _ONCE) -> _Counts:
    size, down, across, walk = problem.element_bytes, thread.down, thread.across, walk_of(problem)
    terms, rows = taps_of(problem) * repeats.filters, down.window * repeats.windows
    loads = rows * ceil_div(-walk.pad[1] % tile.vector + across.window, tile.vector)
    conversions = (size == 2) * (rows * across.window + terms)
    step_bytes, row_step_bytes = tile.width * size, tile.height * size
    load_lines = _warp_lines(
        step_bytes * walk.stride[1], row_step_bytes * walk.stride[0] * walk.w, across.tiles
    )
    store_lines = _warp_lines(step_bytes, row_step_bytes * walk.q, across.tiles)
    plane_tiles = down.tiles * across.tiles
    tap_lines = (1 + 32 / plane_tiles) * min(1, terms * size / 128)  # a warp may span several filters
    stores = repeats.stores * walk.p * walk.q / (plane_tiles * store_width(problem, tile, thread))
    overhead = Fit.nchw_fixed + 4 * loads + Fit.nchw_tap * terms
    load, tap = (
        Fit.nchw_load + Fit.nchw_load_line * load_lines,
        Fit.nchw_tap_read + Fit.nchw_tap_line * tap_lines,
    )
    return _Counts(
        overhead + thread.products + Fit.nchw_conversion * conversions,
        loads * load + terms * tap,
        stores * (Fit.nchw_store_line * store_lines + step_bytes),
        _late_rows_us(thread),
    )


def cost_of(problem: Problem, tile: Tile, thread: Thread, device: Device) -> Cost:
    if along_channels(problem):
        counts = nhwc_counts(problem, tile, thread)
    else:
        counts = nchw_counts(problem, tile, thread, Repeats(sources_of(problem), sources_of(problem)))
    instructions, l1_cycles, l2_cycles, waits_us = counts
    blocks, shared_bytes = grid_of(problem, tile, thread)
    registers = min(thread.registers * 8 // 7 + 12, 512 // blocks_that_fit(thread) // 8 * 8)
    resident = resident_blocks(device, THREADS, shared_bytes, registers)
    turns, clock_mhz = ceil_div(blocks, device.processors), device.clock_mhz

    issue = Fit.issue_cycles * instructions
    compute_us = turns * max(issue, l1_cycles, Fit.dispatch_cycles) / clock_mhz
    cache_us = turns * l2_cycles / clock_mhz
    read_bytes = problem.input_bytes * min(1, problem.r / walk_of(problem).stride[0])
    moved = read_bytes + problem.weight_bytes + problem.output_bytes
    if problem.residual:
        moved += problem.operands[-1].size_bytes
    memory_us = Fit.transfer * transfer_us(moved, device) + Fit.cache_in_memory * cache_us
    block_cycles = Fit.serial_instruction * instructions + Fit.serial_l1 * l1_cycles
    block_us = Fit.block_us + waits_us + block_cycles / clock_mhz
    chain_us = max(1, turns / resident) * block_us
    latency_us = (
        Fit.launch_us + Fit.crowding_us * crowding(blocks, resident, device) + Fit.exposed_blocks * block_us
    )
    time_us = latency_us + overlapped(compute_us, memory_us, cache_us, chain_us)
    flops = 2 * blocks * THREADS * thread.products
    return Cost(
        flops=flops,
        bytes=moved,
        tiles=blocks,
        waves=blocks / (device.processors * resident),
        fill=min(1.0, problem.flops / flops),
        compute_us=compute_us,
        memory_us=memory_us,
        latency_us=latency_us,
        time_us=time_us,
        details=(
            *(min(turns, resident), registers, thread.window_registers, thread.across.tiles, instructions),
            *(l1_cycles / issue, cache_us / time_us, chain_us / time_us),
        ),
    )
