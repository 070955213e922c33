"""Direct convolution from shared memory, on the CUDA cores, for layers too thin to fill a tensor core."""

from collections import namedtuple
from math import gcd

from algosel.algorithms.contract import FORWARD_2D, Algorithm, Candidate, Cost, ceil_div, round_up
from algosel.algorithms.cuda.common import (
    INT32_MAX,
    crowding,
    cuda_core_defines,
    overlapped,
    resident_blocks,
    transfer_us,
)
from algosel.algorithms.cuda.tiled.tiling import (
    BATCH,
    MOST_THREADS,
    Block,
    Tile,
    block_of,
    is_nhwc,
    store_width,
    tiles_of,
    window_of,
)
from algosel.backends.cuda.program import BIAS, INPUT, OUTPUT, WEIGHT, Kernel, Launch, Program
from algosel.backends.cuda.structs import divisors, shape_argument
from algosel.device import Device
from algosel.problem import Problem, strides

MOST_CHANNELS = 8
MOST_FILTERS = 16  # of a group; beyond this only strict float32 is slower on tensor cores
MOST_FP32_FILTERS = 64
LEAST_DEPTHWISE_TAPS = 81
MOST_TERMS = 8192  # one float32 sum keeps the error bound

_Blocks = namedtuple("_Blocks", "chunks groups across down")
_Patch = namedtuple("_Patch", "rows padded_rows pitch columns channels weave segments")
_Strides = namedtuple("_Strides", "channel row column")


def _strides(shape: tuple[int, ...], layout: str) -> _Strides:
    _, channel, row, column = strides(shape, layout)
    return _Strides(channel=channel, row=row, column=column)


def _input_strides(problem: Problem) -> _Strides:
    """A lone channel needs no step to the next, however large its plane."""
    steps = _strides(problem.input_shape, problem.layout)
    return steps if problem.c > 1 else steps._replace(channel=1)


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


class DirectTiled(Algorithm[Tile, Program]):
    name = "direct_tiled"
    family = "direct"
    scope = FORWARD_2D
    detail_names = (
        "resident_warps", "shared_bytes", "passes", "bank_conflicts", "store_width", "staging_share",
        "shared_share", "cache_share", "chain_share",
    )  # fmt: skip

    def refusal(self, problem: Problem, device: Device) -> str | None:
        most_filters = MOST_FP32_FILTERS if problem.precision == "fp32" else MOST_FILTERS
        if problem.group_c > MOST_CHANNELS or problem.group_k > most_filters:
            return f"is for groups of up to {MOST_CHANNELS} channels and {most_filters} filters"
        if problem.group_c == 1 and problem.groups > 1 and problem.terms < LEAST_DEPTHWISE_TAPS:
            return f"leaves depthwise filters of under {LEAST_DEPTHWISE_TAPS} taps to direct_depthwise"
        if problem.terms > MOST_TERMS:
            return f"sums at most {MOST_TERMS:,} products"
        reach = max(problem.h, problem.w) + 2 * max(problem.pad_after) + MOST_THREADS * max(problem.stride)
        if max(reach, *_input_strides(problem)) > INT32_MAX:
            return "its planes or rows are too long for 32-bit steps"
        if not tiles_of(problem):
            return "the input under one tile does not fit in registers and shared memory"
        return None

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        return [Candidate(self, tile, self._cost(problem, tile, device)) for tile in tiles_of(problem)]

    def _cost(self, problem: Problem, config: Tile, device: Device) -> Cost:
        block, size, clock_mhz = block_of(problem, config), problem.element_bytes, device.clock_mhz
        outputs, warps, down = config.width * config.filters, block.threads // 32, block.counts[3]
        filter_rows, passes = problem.group_c * problem.r, ceil_div(problem.p, block.pass_rows) / down
        window_quads = ceil_div(window_of(problem, config.width), 4)
        tap_quads = ceil_div(problem.s * config.filters, 4)
        patch_items = ceil_div(block.patch_rows, BATCH) * problem.group_c * block.patch_columns
        filter_items = filter_rows * config.filters

        # Cycles of a scheduler: for one warp's products, and for its part in staging a block.
        work = 16 + 0.93 * passes * (
            filter_rows * (problem.s * outputs + window_quads + tap_quads + 2) + outputs
        )
        staging = 0.49 * patch_items + 5.6 * ceil_div(filter_items, 32) * (5 + problem.s)

        # A block's cycles in shared memory and L1, and in L2, which takes each line and sector of a store.
        nhwc, conflicts, stored = (
            is_nhwc(problem),
            _bank_conflicts(problem, config, block),
            store_width(problem, config),
        )
        lines = (
            patch_items
            * min(1, problem.h / (block.patch_rows * down))
            * min(1, problem.w / block.patch_columns)
        )
        if nhwc and problem.groups > 1:
            lines *= min(32 / problem.group_c, problem.c * size / 4)
        shared = warps * passes * filter_rows * (1.8 * window_quads * conflicts + 3.3 * tap_quads)
        shared += 0.11 * patch_items + 0.36 * lines
        stores = problem.output_bytes / (32 * stored * size * block.blocks)
        apart_bytes = config.width * size * (problem.k if nhwc else 1)
        cache = stores * (2.76 * min(32, apart_bytes / 4) + 0.23 * min(32, apart_bytes)) + 0.24 * lines

        resident = resident_blocks(
            device, block.threads, block.shared_bytes, _registers(config, window_quads)
        )
        turns = ceil_div(block.blocks, device.processors)
        rounds, issue = max(1, turns / resident), ceil_div(turns * warps, 4) * work + turns * staging
        compute_us, cache_us = max(issue, turns * shared) / clock_mhz, turns * cache / clock_mhz
        memory_us = transfer_us(problem.least_bytes, device)
        # A block computes only once its loads are back, and the first blocks all do each in step.
        trips_us = 0.27 * ceil_div(patch_items, block.threads) + 0.14 * ceil_div(filter_items, block.threads)
        chain_us = (trips_us + (0.18 * work + 0.25 * (shared + cache)) / clock_mhz) * (1.5 * rounds - 0.5)
        busy_us = overlapped(compute_us, memory_us, cache_us)
        busy_us += 0.53 / rounds * (compute_us + memory_us + cache_us - busy_us)
        latency_us = 0.85 + 1.23 * crowding(block.blocks, resident, device) + chain_us
        time_us, flops = (
            latency_us + busy_us,
            2 * block.blocks * block.threads * passes * outputs * problem.terms,
        )
        return Cost(
            flops=flops,
            bytes=problem.least_bytes,
            workspace_bytes=0,
            launches=1,
            tiles=block.blocks,
            waves=block.blocks / (device.processors * resident),
            fill=problem.flops / flops,
            compute_us=compute_us,
            memory_us=memory_us,
            latency_us=latency_us,
            time_us=time_us,
            details=(
                min(turns, resident) * warps, block.shared_bytes, passes, conflicts, stored,
                turns * staging / issue, turns * shared / issue, cache_us / time_us, chain_us / time_us,
            ),
        )  # fmt: skip

    def plan(self, problem: Problem, config: Tile, device: Device) -> Program:
        block = block_of(problem, config)
        kernel = Kernel.of(
            self.name,
            **cuda_core_defines(problem),
            NHWC=is_nhwc(problem),
            S=problem.s,
            STRIDE_W=problem.stride[1],
            DILATION_W=problem.dilation[1],
            TILE_W=config.width,
            FILTERS=config.filters,
            STORE_WIDTH=store_width(problem, config),
            MANY_PASSES=config.passes > 1,
            BATCH=BATCH,
            MOST_THREADS=MOST_THREADS,
        )
        chunks, groups, across, down = block.counts
        blocks = _Blocks(**divisors(chunks=chunks, groups=groups, across=across, down=down))
        patch = _Patch(
            rows=block.patch_rows,
            padded_rows=round_up(block.patch_rows, BATCH),
            pitch=block.pitch,
            **divisors(columns=block.patch_columns, channels=problem.group_c),
            **divisors(weave=block.weave, segments=block.segments),
        )
        steps = _input_strides(problem), _strides(problem.weight_shape, problem.weight_layout)
        structs = shape_argument(problem), blocks, patch, *steps
        arguments = INPUT, WEIGHT, BIAS, OUTPUT, *structs, block.rows, block.pass_rows
        return Program(
            steps=(Launch(kernel, (block.blocks, 1, 1), block.threads, arguments, block.shared_bytes),)
        )
