"""Direct convolution from shared memory, on the CUDA cores, for layers too thin to fill a tensor core."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import gcd

from algosel.algorithms.contract import Cost, ceil_div, round_up
from algosel.algorithms.cuda.common import (
    INT32_MAX,
    LAUNCH_US,
    CudaAlgorithm,
    cuda_core_defines,
    divisors,
    overlapped,
    resident_blocks,
    shape_argument,
)
from algosel.backends.cuda.program import BIAS, INPUT, OUTPUT, WEIGHT, Kernel, Launch, Program
from algosel.device import Device
from algosel.problem import Problem, strides

MOST_CHANNELS = 8
MOST_FILTERS = 16  # of a group; beyond this only strict float32 is slower on tensor cores
MOST_FP32_FILTERS = 64
LEAST_DEPTHWISE_TAPS = 81
MOST_TERMS = 8192  # one float32 sum keeps the error bound
MOST_WINDOW = 80  # registers
MOST_UNROLLED_PRODUCTS = 1024
MOST_THREADS = 320
MANY_OUTPUTS = 1 << 22  # from here on, fewer and larger blocks still fill a GPU
BLOCK_COLUMNS = 128
BATCH = 8  # rows that a thread loads at once
SHARED_BYTES = 64 << 10  # what every supported GPU allows; Hopper then holds three blocks
ROUND_TRIP_US = 0.5  # a dependent load from main memory


@dataclass(frozen=True, slots=True)
class Tile:
    width: int
    filters: int
    threads: int  # at most
    passes: int = 1  # over one staged patch, at most

    @property
    def id(self) -> str:
        return f"{self.width}x{self.filters}t{self.threads}" + (f"p{self.passes}" if self.passes > 1 else "")


@dataclass(frozen=True, slots=True)
class _Block:
    """The outputs of one block, and the input patch under them."""

    rows: int
    pass_rows: int
    segments: int  # threads along a row
    weave: int
    threads: int
    patch_rows: int
    patch_columns: int
    pitch: int
    shared_bytes: int
    counts: tuple[int, int, int, int]  # the kernel's `Blocks`
    blocks: int


def _window(problem: Problem, width: int) -> int:
    return (width - 1) * problem.stride[1] + problem.span[1]


@lru_cache(maxsize=64)
def _block(problem: Problem, tile: Tile) -> _Block | None:
    """The block that wastes the fewest threads, or None if not even a few rows fit in shared memory."""
    p, stride_h, span_h = problem.p, problem.stride[0], problem.span[0]
    thread_step = tile.width * problem.stride[1]
    across = ceil_div(ceil_div(problem.q, tile.width), max(4, BLOCK_COLUMNS // thread_step))
    segments = ceil_div(problem.q, across * tile.width)
    columns = (segments - 1) * thread_step + _window(problem, tile.width)
    pitch = (ceil_div(columns, 4) | 1) * 4
    filter_bytes = 4 * problem.group_c * problem.r * round_up(problem.s * tile.filters, 4)
    row_bytes = 4 * problem.group_c * pitch

    fitting = ((SHARED_BYTES - filter_bytes) // row_bytes // BATCH * BATCH - span_h) // stride_h + 1
    most = min(fitting, tile.threads // segments)
    if most < 1:
        return None
    weave = gcd(thread_step // 4, 8) if min(most, p) >= 8 else 1
    fewest = ceil_div(p, most // weave * weave)

    def slots(rows: int) -> float:
        """Threads launched; the halo's rows count a little."""
        return ceil_div(p, rows) * (round_up(rows * segments, 32) + 0.2 * span_h * segments)

    pass_rows = min((round_up(ceil_div(p, fewest + more), weave) for more in range(3)), key=slots)
    all_passes = ceil_div(p, pass_rows)
    rows = pass_rows * ceil_div(
        all_passes, ceil_div(all_passes, max(1, min(tile.passes, fitting // pass_rows)))
    )
    patch_rows = (rows - 1) * stride_h + span_h
    counts = ceil_div(problem.group_k, tile.filters), problem.groups, across, ceil_div(p, rows)
    blocks = problem.n * counts[0] * counts[1] * counts[2] * counts[3]
    if blocks > INT32_MAX:
        return None
    shared_bytes = filter_bytes + round_up(patch_rows, BATCH) * row_bytes
    threads = round_up(pass_rows * segments, 32)
    return _Block(
        rows, pass_rows, segments, weave, threads, patch_rows, columns, pitch, shared_bytes, counts, blocks
    )


def _block_of(problem: Problem, tile: Tile) -> _Block:
    block = _block(problem, tile)
    assert block is not None, "configs offers only tiles that fit"
    return block


def _tiles(problem: Problem) -> list[Tile]:
    count = problem.group_k
    filters = count if count <= 4 else 4 if count <= 12 and count % 8 in (1, 2, 3, 4) else 8
    shapes = [(4, filters), (8, filters)]
    if filters <= 2:
        shapes.append((16, filters))
    if filters == 8 and round_up(count, 16) == round_up(count, 8):
        shapes.append((4, 16))
    shapes = [
        (width, filters)
        for width, filters in shapes
        if _window(problem, width) <= MOST_WINDOW - width * filters // 2
        and width * filters * problem.s <= MOST_UNROLLED_PRODUCTS
        and (width == 4 or problem.q >= 0.7 * round_up(problem.q, width))
    ]
    # The last shape has the most work per thread, and is worth a second size of block.
    tiles = [Tile(*shape, MOST_THREADS // 2) for shape in shapes]
    tiles += [Tile(*shape, MOST_THREADS) for shape in shapes[-1:]]
    if problem.output_bytes >= MANY_OUTPUTS * problem.element_bytes:
        tiles += [Tile(*shape, MOST_THREADS // 2, passes) for shape in shapes[-1:] for passes in (3, 6)]
    distinct = {(tile.width, tile.filters, _block(problem, tile)): tile for tile in reversed(tiles)}
    return [tile for (_, _, block), tile in distinct.items() if block is not None]


def _nhwc(problem: Problem) -> bool:
    """With one channel and one filter the layouts are the same bytes, and NCHW's stores are wider."""
    return problem.layout == "nhwc" and problem.c * problem.k > 1


def _store_width(problem: Problem, tile: Tile) -> int:
    runs = (tile.filters, problem.group_k) if _nhwc(problem) else (tile.width, problem.q)
    return gcd(*runs, 16 // problem.element_bytes)


class DirectTiled(CudaAlgorithm[Tile]):
    name = "direct_tiled"
    family = "direct"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        most_filters = MOST_FP32_FILTERS if problem.precision == "fp32" else MOST_FILTERS
        if problem.group_c > MOST_CHANNELS or problem.group_k > most_filters:
            return f"is for groups of up to {MOST_CHANNELS} channels and {most_filters} filters"
        if problem.group_c == 1 and problem.groups > 1 and problem.terms < LEAST_DEPTHWISE_TAPS:
            return f"leaves depthwise filters of under {LEAST_DEPTHWISE_TAPS} taps to direct_depthwise"
        if problem.terms > MOST_TERMS:
            return f"sums at most {MOST_TERMS:,} products"
        reach = max(problem.h, problem.w) + 2 * max(problem.pad_after) + MOST_THREADS * max(problem.stride)
        if max(reach, *strides(problem.input_shape, problem.layout)[1:]) > INT32_MAX:
            return "its planes or rows are too long for 32-bit steps"
        if not _tiles(problem):
            return "the input under one tile does not fit in registers and shared memory"
        return None

    def configs(self, problem: Problem, device: Device) -> Sequence[Tile]:
        return _tiles(problem)

    def cost(self, problem: Problem, config: Tile, device: Device) -> Cost:
        block = _block_of(problem, config)
        size, outputs = problem.element_bytes, config.width * config.filters
        filter_rows, passes = problem.group_c * problem.r, block.rows // block.pass_rows
        window_quads = ceil_div(_window(problem, config.width), 4)
        tap_quads = ceil_div(problem.s * config.filters, 4)
        patch_items = ceil_div(block.patch_rows, BATCH) * problem.group_c * block.patch_columns
        patch_turns = ceil_div(patch_items, block.threads)
        filter_turns = ceil_div(filter_rows * config.filters, block.threads)
        stores = outputs // _store_width(problem, config)

        # Instructions of one thread, and cycles of L1 and shared memory for one warp.
        instructions = (
            passes * filter_rows * (problem.s * outputs + window_quads + tap_quads + 6)
            + patch_turns * 100
            + filter_turns * (30 + 6 * problem.s)
            + 130 + passes * (outputs + 4 * stores)
        )  # fmt: skip
        scattered = _nhwc(problem) and problem.groups > 1
        load_lines = 32 / problem.group_c if scattered else 2
        store_lines = min(32, config.width * (problem.k if _nhwc(problem) else 1) * size / 4)
        l1_cycles = (
            passes * filter_rows * (4 * window_quads + 2 * tap_quads)
            + patch_turns * BATCH * (1 + load_lines)
            + passes * stores * store_lines
        )

        warps = ceil_div(block.blocks, device.processors) * block.threads // 32
        compute_us = warps * max(instructions / 3.6, l1_cycles) / device.clock_mhz
        moved = problem.least_bytes
        memory_us = moved / (0.85 * device.bytes_per_us)
        registers = min(96, outputs + 4 * window_quads + 32)
        resident = resident_blocks(device, block.threads, block.shared_bytes, registers)
        waves = block.blocks / (device.processors * resident)
        staging_us = (patch_turns + filter_turns) * ROUND_TRIP_US
        latency_us = LAUNCH_US + staging_us + instructions / device.clock_mhz
        flops = 2.0 * block.blocks * block.threads * passes * outputs * problem.terms
        return Cost(
            flops=flops,
            bytes=moved,
            workspace_bytes=0,
            launches=1,
            tiles=block.blocks,
            waves=waves,
            fill=problem.flops / flops,
            compute_us=compute_us,
            memory_us=memory_us,
            latency_us=latency_us,
            time_us=latency_us + overlapped(compute_us, memory_us, max(0.0, waves - 1) * staging_us),
        )

    def plan(self, problem: Problem, config: Tile, device: Device) -> Program:
        block = _block_of(problem, config)
        kernel = Kernel.of(
            "direct_tiled",
            "direct_tiled",
            **cuda_core_defines(problem),
            NHWC=_nhwc(problem),
            S=problem.s,
            STRIDE_W=problem.stride[1],
            DILATION_W=problem.dilation[1],
            TILE_W=config.width,
            FILTERS=config.filters,
            STORE_WIDTH=_store_width(problem, config),
            MANY_PASSES=config.passes > 1,
            BATCH=BATCH,
            MOST_THREADS=MOST_THREADS,
        )
        divided = block.patch_columns, problem.group_c, block.weave, block.segments
        patch = block.patch_rows, round_up(block.patch_rows, BATCH), block.pitch, *divisors(*divided)
        arguments = (
            *(INPUT, WEIGHT, BIAS, OUTPUT),
            shape_argument(problem),
            divisors(*block.counts),
            patch,
            strides(problem.input_shape, problem.layout)[1:],
            strides(problem.weight_shape, problem.weight_layout)[1:],
            block.rows,
            block.pass_rows,
        )
        return Program(
            steps=(Launch(kernel, (block.blocks, 1, 1), block.threads, arguments, block.shared_bytes),)
        )
