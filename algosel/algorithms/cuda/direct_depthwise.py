"""Depthwise convolution on the CUDA cores: each thread keeps a tile of outputs and its window in registers.

The layouts have a kernel each. They differ in which way a thread's vector loads run: along the channels
in NHWC, along the row in NCHW.
"""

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
    divisor,
    overlapped,
    resident_blocks,
    shape_argument,
)
from algosel.backends.cuda.program import BIAS, INPUT, OUTPUT, WEIGHT, Kernel, Launch, Program
from algosel.device import Device
from algosel.problem import Problem

THREADS = 128
WINDOW_REGISTERS = 92  # a larger window is loaded while its first rows are being used
SLAB_BYTES = 64 << 10  # one block's filters in NHWC; what every supported GPU allows
SMALL_FILTER_TAPS = 12  # memory, not arithmetic, bounds these
MOST_UNROLLED_TAPS = 121
MOST_UNROLLED_PRODUCTS = 1600  # keeps a compilation under a second
MOST_ROLLED_TAPS = 2048
MOST_FILTER_WIDTH = 51
BUSY_THREADS = 48  # per multiprocessor: with fewer, a smaller tile is faster
MOST_CONFIGS = 5

# Height and width, by rising work per thread. NHWC's also have the bytes of a vector.
NCHW_TILES = ((1, 1), (2, 1), (2, 2), (7, 1), (4, 2), (7, 2), (4, 4), (7, 4), (4, 8))
NHWC_SMALL_FILTER_TILES = ((1, 1, 4), (1, 2, 8), (2, 2, 4), (2, 2, 8), (2, 2, 16), (2, 4, 8), (4, 4, 8))
NHWC_TILES = ((1, 1, 4), (1, 2, 4), (2, 2, 4), (2, 4, 4), (4, 4, 4), (2, 4, 8), (4, 7, 4), (4, 4, 8))
NHWC_ROLLED_TILES = ((1, 1, 4), (1, 4, 4), (1, 8, 4), (1, 16, 4))


@dataclass(frozen=True, slots=True)
class Tile:
    height: int
    width: int
    vector: int  # filters of one thread in NHWC, elements of one load in NCHW

    @property
    def id(self) -> str:
        return f"{self.height}x{self.width}v{self.vector}"


@dataclass(frozen=True, slots=True)
class _Axis:
    """One direction of a tile; common/depthwise.cuh explains the step and the spacing."""

    tiles: int
    step: int
    spacing: int
    window: int

    @property
    def argument(self) -> tuple[int, ...]:
        return *divisor(self.tiles), *divisor(self.spacing)


@dataclass(frozen=True, slots=True)
class _Work:
    """What one thread does."""

    down: _Axis
    across: _Axis
    filters: int
    inputs: int  # channels that those filters read
    products: int
    window_registers: int
    registers: int


@lru_cache(maxsize=4096)
def _axis(outputs: int, tile: int, taps: int, stride: int, dilation: int) -> _Axis:
    shared = gcd(stride, dilation)
    step, spacing = (stride // shared, dilation // shared) if tile > 1 else (1, 1)
    return _Axis(spacing * ceil_div(outputs, spacing * tile), step, spacing, (tile - 1) * step + taps)


def _along_channels(problem: Problem) -> bool:
    """With a single filter the two layouts are the same bytes."""
    return problem.layout == "nhwc" and problem.k > 1


def _rolled(problem: Problem) -> bool:
    return problem.terms > MOST_UNROLLED_TAPS


def _work(problem: Problem, tile: Tile) -> _Work:
    r, s = problem.r, problem.s
    down = _axis(problem.p, tile.height, r, problem.stride[0], problem.dilation[0])
    across = _axis(problem.q, tile.width, s, problem.stride[1], problem.dilation[1])
    filters = tile.vector if _along_channels(problem) else 1
    inputs = filters if problem.k == problem.c else 1
    rows = 1 if _rolled(problem) else down.window
    window = rows * across.window * inputs * problem.element_bytes // 4
    if tile.vector == 1 or inputs < filters:  # a lone 16-bit value takes a whole register
        window = rows * across.window
    taps = filters * s * min(r, (tile.height - 1) * down.step + 1)
    if not _along_channels(problem):  # no shared memory to come back to
        taps = max(taps, min(r * s, 49))
    sums = filters * tile.width * min(tile.height, 2)
    products = filters * tile.height * tile.width * r * s
    return _Work(down, across, filters, inputs, products, window, min(window, WINDOW_REGISTERS) + taps + sums)


def _threads(problem: Problem, work: _Work) -> int:
    return problem.n * problem.k // work.filters * work.down.tiles * work.across.tiles


def _tiles(problem: Problem) -> list[Tile]:
    """Each with the widest vector that the shape keeps aligned."""
    size = problem.element_bytes
    if _along_channels(problem):
        run = problem.k if problem.k == problem.c else problem.group_k
        shapes = NHWC_SMALL_FILTER_TILES if problem.terms <= SMALL_FILTER_TAPS else NHWC_TILES
        return [
            Tile(height, width, gcd(run, vector_bytes // size, 4))
            for height, width, vector_bytes in (NHWC_ROLLED_TILES if _rolled(problem) else shapes)
        ]
    run = gcd(problem.w, 16 // size) if problem.dilation[1] == 1 else 1
    stride = problem.stride[1]
    # Neighbouring lanes must stay close, or each of a warp's loads touches many cache lines.
    # A tall single column is only for rows that allow no vectors.
    return [
        Tile(height, width, gcd(run, width * stride))
        for height, width in NCHW_TILES
        if (width * stride <= 2 * run if width > 1 else height <= 2 or run == 1)
    ]


def _is_worthwhile(problem: Problem, tile: Tile, work: _Work) -> bool:
    covered = work.down.tiles * tile.height * work.across.tiles * tile.width
    unrolled = work.products // problem.r if _rolled(problem) else work.products
    return (
        problem.p * problem.q >= 0.65 * covered
        and max(work.down.step, work.across.step) <= 4
        and unrolled <= MOST_UNROLLED_PRODUCTS
        and work.window_registers <= (1.1 if problem.terms <= SMALL_FILTER_TAPS else 2) * WINDOW_REGISTERS
        and work.registers <= 160
    )


def _most_lanes(problem: Problem, tile: Tile) -> int:
    vector_bytes = tile.vector * problem.element_bytes
    return min(max(16, min(32, 160 // vector_bytes)), SLAB_BYTES // (vector_bytes * problem.terms))


@lru_cache(maxsize=4096)
def _lanes(vectors: int, vector_bytes: int, most: int) -> int:
    """Vectors of channels in one block: all, or whole sectors that leave the fewest threads idle."""
    if vectors <= most:
        return vectors

    def merit(lanes: int) -> float:
        busy = vectors / round_up(vectors, lanes) * (THREADS // lanes * lanes)
        return busy * (1.0 if lanes * vector_bytes == 128 else 0.93)  # a whole line is one L1 access

    sector = 32 // vector_bytes
    return max(reversed(range(2 * sector, most + 1, sector)), key=merit, default=most)


def _slab(problem: Problem, tile: Tile) -> tuple[int, int]:
    """NHWC: the lanes of a block, and how many such slabs cover the filters."""
    vectors = problem.k // tile.vector
    lanes = _lanes(vectors, tile.vector * problem.element_bytes, _most_lanes(problem, tile))
    return lanes, ceil_div(vectors, lanes)


def _grid(problem: Problem, tile: Tile, work: _Work) -> tuple[int, int]:
    """Blocks, and the shared memory of each."""
    if not _along_channels(problem):
        return ceil_div(_threads(problem, work), THREADS), 0
    lanes, slabs = _slab(problem, tile)
    blocks = slabs * ceil_div(problem.n * work.down.tiles * work.across.tiles, THREADS // lanes)
    pieces = round_up(_most_lanes(problem, tile) * problem.terms, THREADS)
    return blocks, pieces * tile.vector * problem.element_bytes


def _blocks_that_fit(work: _Work) -> int:
    """The launch bound, which leaves a thread 128, 168 or 255 registers."""
    return 4 if work.registers <= 120 else 3 if work.registers <= 160 else 2


def _usable(problem: Problem) -> list[tuple[Tile, int]]:
    """Tiles with their numbers of threads, which the kernels count in 32 bits."""
    usable = {}
    for tile in _tiles(problem):
        work = _work(problem, tile)
        threads = _threads(problem, work)
        if threads <= INT32_MAX - THREADS and (
            tile.height * tile.width == 1 or _is_worthwhile(problem, tile, work)
        ):
            usable[tile] = threads
    return list(usable.items())


class DirectDepthwise(CudaAlgorithm[Tile]):
    name = "direct_depthwise"
    family = "direct"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.group_c != 1:
            return f"needs one input channel per group, not {problem.group_c}"
        most_taps = MOST_ROLLED_TAPS if _along_channels(problem) else MOST_UNROLLED_TAPS
        if problem.terms > most_taps or problem.s > MOST_FILTER_WIDTH:
            return f"takes filters of up to {most_taps} taps and {MOST_FILTER_WIDTH} columns in this layout"
        side = max(problem.h, problem.w) + 2 * max(problem.pad_after)
        dilation = max(problem.dilation)
        reach = side + 16 * max(problem.stride) * dilation
        row_step_bytes = (
            dilation * side * problem.element_bytes * (problem.k if _along_channels(problem) else 1)
        )
        if max(reach, row_step_bytes, problem.k * problem.terms) > INT32_MAX:
            return "its rows or filters are too long for 32-bit steps"
        if problem.output_bytes > INT32_MAX and not _usable(problem):
            return "needs more than 2^31 threads"
        return None

    def configs(self, problem: Problem, device: Device) -> Sequence[Tile]:
        """The largest tiles that still give every multiprocessor work, or else the three smallest."""
        busy = BUSY_THREADS * device.processors
        tiles = [tile for rank, (tile, threads) in enumerate(_usable(problem)) if rank < 3 or threads >= busy]
        return tiles[-MOST_CONFIGS:]

    def cost(self, problem: Problem, config: Tile, device: Device) -> Cost:
        work = _work(problem, config)
        blocks, shared_bytes = _grid(problem, config, work)
        size, pixels = problem.element_bytes, config.height * config.width
        rows, columns = work.down.window, work.across.window

        # Instructions of one thread, and cycles of L1 for one warp, fitted to the compiled kernels.
        if _along_channels(problem):
            loads = rows * columns
            instructions = 170 + 5 * loads + 2 * problem.terms + 7 * pixels
            l1_cycles = (loads + pixels + problem.terms) * max(1.5, config.vector * size / 4)
        else:
            loads = rows * (ceil_div(columns - 1, config.vector) + 1)
            instructions = 90 + 3 * loads + 3 * rows + problem.terms + 6 * config.height + pixels
            lines = max(2.0, min(32, config.width * problem.stride[1] * size / 3))
            l1_cycles = (loads + config.height) * lines + 1.5 * problem.terms
        instructions += work.products
        if size == 2:
            instructions += rows * columns * work.inputs + problem.terms * work.filters

        warps = ceil_div(blocks, device.processors) * THREADS // 32
        compute_us = warps * max(instructions / 3.2, l1_cycles) / device.clock_mhz
        moved = problem.least_bytes
        memory_us = moved / (0.9 * device.bytes_per_us)
        latency_us = LAUNCH_US + instructions / device.clock_mhz  # a lone warp issues every other cycle
        registers = min(work.registers + 24, 512 // _blocks_that_fit(work))
        flops = 2.0 * blocks * THREADS * work.products
        return Cost(
            flops=flops,
            bytes=moved,
            workspace_bytes=0,
            launches=1,
            tiles=blocks,
            waves=blocks / (device.processors * resident_blocks(device, THREADS, shared_bytes, registers)),
            fill=problem.flops / flops,
            compute_us=compute_us,
            memory_us=memory_us,
            latency_us=latency_us,
            time_us=latency_us + overlapped(compute_us, memory_us),
        )

    def plan(self, problem: Problem, config: Tile, device: Device) -> Program:
        work = _work(problem, config)
        down, across = work.down, work.across
        defines = cuda_core_defines(problem) | {
            "R": problem.r,
            "S": problem.s,
            "TILE_H": config.height,
            "TILE_W": config.width,
            "STEP_H": down.step,
            "STEP_W": across.step,
            "WIDTH": config.vector,
            "THREADS": THREADS,
            "BLOCKS": _blocks_that_fit(work),
            "WINDOW_REGISTERS": WINDOW_REGISTERS,
        }
        arguments = INPUT, WEIGHT, BIAS, OUTPUT, shape_argument(problem), down.argument, across.argument
        own: tuple[tuple[int, ...] | int, ...]
        if _along_channels(problem):
            source = "direct_depthwise_nhwc"
            defines |= {
                "INPUTS": work.inputs,
                "ROLLED": _rolled(problem),
                "MOST_LANES": _most_lanes(problem, config),
            }
            lanes, slabs = _slab(problem, config)
            own = divisor(slabs), divisor(lanes), divisor(problem.group_k), THREADS // lanes
        else:
            source = "direct_depthwise_nchw"
            stored = gcd(problem.q, config.width, 16 // problem.element_bytes) if across.spacing == 1 else 1
            defines |= {
                "LEAD": -problem.pad[1] % config.vector,
                "DILATION_W": problem.dilation[1],
                "SPACING_W": across.spacing,
                "STORE_WIDTH": stored,
            }
            own = divisor(problem.k), divisor(problem.group_k)
        blocks, shared_bytes = _grid(problem, config, work)
        kernel = Kernel.of(source, source, **defines)
        return Program(steps=(Launch(kernel, (blocks, 1, 1), THREADS, (*arguments, *own), shared_bytes),))
