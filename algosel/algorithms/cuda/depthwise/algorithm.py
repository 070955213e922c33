"""Depthwise convolution on the CUDA cores: each thread keeps a tile of outputs and its window in registers.

The layouts have a kernel each. They differ in which way a thread's vector loads run: along the channels
in NHWC, along the row in NCHW.
"""

from math import gcd
from typing import NamedTuple

from algosel.algorithms.contract import FORWARD_2D, Algorithm, Candidate, Cost, ceil_div
from algosel.algorithms.cuda.common import (
    INT32_MAX,
    crowding,
    cuda_core_defines,
    overlapped,
    resident_blocks,
    transfer_us,
)
from algosel.algorithms.cuda.depthwise.tiling import (
    MOST_UNROLLED_TAPS,
    THREADS,
    WINDOW_REGISTERS,
    Thread,
    Tile,
    along_channels,
    blocks_that_fit,
    grid_of,
    is_rolled,
    most_lanes,
    slab_of,
    thread_of,
    usable_tiles,
)
from algosel.backends.cuda.program import BIAS, INPUT, OUTPUT, WEIGHT, Kernel, Launch, Program
from algosel.backends.cuda.structs import Struct, divisor, shape_argument
from algosel.device import Device
from algosel.problem import Problem

MOST_ROLLED_TAPS = 2048
MOST_FILTER_WIDTH = 51
BUSY_THREADS = 48  # per multiprocessor: with fewer, a smaller tile is faster
MOST_CONFIGS = 5
_DISPATCH_CYCLES = 240  # a multiprocessor is handed blocks no faster than this


class _Demand(NamedTuple):
    instructions: float  # of a thread
    l1_cycles: float  # of a block
    l2_cycles: float
    waits_us: float  # for loads after the first


def _late_rows_us(thread: Thread) -> float:
    """Rows for which there are no registers at first take another trip."""
    return 0.6 * max(0.0, thread.window_registers / WINDOW_REGISTERS - 1)


def _nhwc_demand(problem: Problem, tile: Tile, thread: Thread) -> _Demand:
    size, terms, rolled = problem.element_bytes, problem.terms, is_rolled(problem)
    loads, vector_bytes = thread.down.window * thread.across.window, tile.vector * size
    arithmetic = thread.products + (size == 2) * 0.81 * (loads * thread.inputs + terms * thread.filters)
    if rolled:  # skips the rows in the padding
        arithmetic *= 1 - min(problem.pad[0] ** 2 / (problem.r * problem.p), 0.6)

    # A warp's access costs far more when its pixels' runs of channels are not whole cache lines.
    lanes, pixel_bytes = slab_of(problem, tile)[0], problem.k * size
    in_pieces = lanes * vector_bytes % 128 or pixel_bytes % 128
    access = 32 / lanes + 2.7 * vector_bytes if in_pieces else vector_bytes / 4
    tap_reads = terms * (thread.filters if rolled else max(1, vector_bytes / 4))
    store = 0.62 * access + (77 / lanes if pixel_bytes % 32 else 0)
    return _Demand(
        74 + 4 * loads + 0.6 * terms + arithmetic,
        loads * (0.81 + 0.42 * access * thread.inputs / thread.filters) + 3.8 * tap_reads,
        1.9 * loads * thread.inputs * size + tile.height * tile.width * store,
        0.06 * problem.r + terms * lanes / 6800 if rolled else _late_rows_us(thread),
    )


def _warp_lines(step_bytes: int, row_step_bytes: int, tiles: int) -> float:
    """The cache lines under one access of a warp, whose lanes go on to the next row after `tiles`."""
    gap = min(1, max(0, row_step_bytes - tiles * step_bytes) / 128)
    return min(32, step_bytes / 4 + 1 + max(0, 32 / tiles - 1) * gap)


def _stored(problem: Problem, tile: Tile, thread: Thread) -> int:
    """NCHW: the elements of one store."""
    return gcd(problem.q, tile.width, 16 // problem.element_bytes) if thread.across.spacing == 1 else 1


def _nchw_demand(problem: Problem, tile: Tile, thread: Thread) -> _Demand:
    size, terms, down, across = problem.element_bytes, problem.terms, thread.down, thread.across
    loads = down.window * ceil_div(-problem.pad[1] % tile.vector + across.window, tile.vector)
    conversions = (size == 2) * (down.window * across.window + terms)
    step_bytes, row_step_bytes = tile.width * size, tile.height * size
    load_lines = _warp_lines(
        step_bytes * problem.stride[1], row_step_bytes * problem.stride[0] * problem.w, across.tiles
    )
    store_lines = _warp_lines(step_bytes, row_step_bytes * problem.q, across.tiles)
    plane_tiles = down.tiles * across.tiles
    tap_lines = (1 + 32 / plane_tiles) * min(1, terms * size / 128)  # a warp may span several filters
    stores = problem.p * problem.q / (plane_tiles * _stored(problem, tile, thread))
    return _Demand(
        53 + 4 * loads + 2.8 * terms + thread.products + 0.22 * conversions,
        loads * (4.9 + 1.56 * load_lines) + terms * (4.1 + 0.44 * tap_lines),
        stores * (13.2 * store_lines + step_bytes),
        _late_rows_us(thread),
    )


def _cost(problem: Problem, tile: Tile, thread: Thread, device: Device) -> Cost:
    demand = _nhwc_demand if along_channels(problem) else _nchw_demand
    instructions, l1_cycles, l2_cycles, waits_us = demand(problem, tile, thread)
    blocks, shared_bytes = grid_of(problem, tile, thread)
    registers = min(thread.registers * 8 // 7 + 12, 512 // blocks_that_fit(thread) // 8 * 8)
    resident = resident_blocks(device, THREADS, shared_bytes, registers)
    turns, clock_mhz = ceil_div(blocks, device.processors), device.clock_mhz

    issue = 1.33 * instructions  # each of a block's four warps has a scheduler
    compute_us = turns * max(issue, l1_cycles, _DISPATCH_CYCLES) / clock_mhz
    cache_us = turns * l2_cycles / clock_mhz
    read_bytes = problem.input_bytes * min(1, problem.r / problem.stride[0])
    moved = read_bytes + problem.weight_bytes + problem.output_bytes
    memory_us = 0.97 * transfer_us(moved, device) + 0.12 * cache_us
    block_us = 0.28 + waits_us + (0.43 * instructions + 0.26 * l1_cycles) / clock_mhz
    chain_us = max(1, turns / resident) * block_us
    latency_us = 0.16 + 0.43 * crowding(blocks, resident, device) + 1.19 * block_us
    time_us = latency_us + overlapped(compute_us, memory_us, cache_us, chain_us)
    flops = 2 * blocks * THREADS * thread.products
    return Cost(
        flops=flops,
        bytes=moved,
        workspace_bytes=0,
        launches=1,
        tiles=blocks,
        waves=blocks / (device.processors * resident),
        fill=problem.flops / flops,
        compute_us=compute_us,
        memory_us=memory_us,
        latency_us=latency_us,
        time_us=time_us,
        details=(
            min(turns, resident), registers, thread.window_registers, thread.across.tiles, instructions,
            l1_cycles / issue, cache_us / time_us, chain_us / time_us,
        ),
    )  # fmt: skip


class DirectDepthwise(Algorithm[Tile, Program]):
    name = "direct_depthwise"
    family = "direct"
    scope = FORWARD_2D
    detail_names = (
        "resident_blocks", "registers", "window_registers", "row_tiles", "instructions", "l1_share",
        "cache_share", "chain_share",
    )  # fmt: skip

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.group_c != 1:
            return f"needs one input channel per group, not {problem.group_c}"
        most_taps = MOST_ROLLED_TAPS if along_channels(problem) else MOST_UNROLLED_TAPS
        if problem.terms > most_taps or problem.s > MOST_FILTER_WIDTH:
            return f"takes filters of up to {most_taps} taps and {MOST_FILTER_WIDTH} columns in this layout"
        height, width = problem.h + 2 * problem.pad_after[0], problem.w + 2 * problem.pad_after[1]
        dilation = max(problem.dilation)
        reach = max(height, width) + 16 * max(problem.stride) * dilation
        pixel_bytes = problem.element_bytes * (problem.k if along_channels(problem) else 1)
        step_bytes = dilation * pixel_bytes * (width if height > 1 else 1)  # a lone row has no next one
        if max(reach, step_bytes, problem.k * problem.terms) > INT32_MAX:
            return "its rows or filters are too long for 32-bit steps"
        if problem.output_bytes > INT32_MAX and not usable_tiles(problem):
            return "needs more than 2^31 threads"
        return None

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        """The largest tiles that still give every multiprocessor work, or else the three smallest."""
        busy, usable = BUSY_THREADS * device.processors, enumerate(usable_tiles(problem))
        kept = [(tile, thread) for rank, (tile, thread, threads) in usable if rank < 3 or threads >= busy]
        return [
            Candidate(self, tile, _cost(problem, tile, each, device)) for tile, each in kept[-MOST_CONFIGS:]
        ]

    def plan(self, problem: Problem, config: Tile, device: Device) -> Program:
        thread = thread_of(problem, config)
        down, across = thread.down, thread.across
        defines = cuda_core_defines(problem) | {
            "R": problem.r,
            "S": problem.s,
            "TILE_H": config.height,
            "TILE_W": config.width,
            "STEP_H": down.step,
            "STEP_W": across.step,
            "WIDTH": config.vector,
            "THREADS": THREADS,
            "BLOCKS": blocks_that_fit(thread),
            "WINDOW_REGISTERS": WINDOW_REGISTERS,
        }
        arguments = INPUT, WEIGHT, BIAS, OUTPUT, shape_argument(problem), down.argument, across.argument
        own: tuple[Struct | int, ...]
        if along_channels(problem):
            source = "direct_depthwise_nhwc"
            defines |= {
                "INPUTS": thread.inputs,
                "ROLLED": is_rolled(problem),
                "MOST_LANES": most_lanes(problem, config),
            }
            lanes, slabs = slab_of(problem, config)
            own = divisor(slabs), divisor(lanes), divisor(problem.group_k), THREADS // lanes
        else:
            source = "direct_depthwise_nchw"
            defines |= {
                "LEAD": -problem.pad[1] % config.vector,
                "DILATION_W": problem.dilation[1],
                "SPACING_W": across.spacing,
                "STORE_WIDTH": _stored(problem, config, thread),
            }
            own = divisor(problem.k), divisor(problem.group_k)
        blocks, shared_bytes = grid_of(problem, config, thread)
        kernel = Kernel.of(source, **defines)
        return Program(steps=(Launch(kernel, (blocks, 1, 1), THREADS, (*arguments, *own), shared_bytes),))
