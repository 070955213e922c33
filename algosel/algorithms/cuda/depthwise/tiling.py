"""How the depthwise kernels cut a problem into one thread's tiles, and those into blocks."""

from collections import namedtuple
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from algosel.algorithms.contract import ceil_div, round_up
from algosel.algorithms.cuda.common import INT32_MAX
from algosel.algorithms.cuda.gradients import turning
from algosel.backends.cuda.structs import Struct, divisors
from algosel.problem import Problem, Sides

THREADS = 128
WINDOW_REGISTERS = 92  # a larger window is loaded while its first rows are being used
SLAB_BYTES = 64 << 10  # one block's filters in NHWC; what every supported GPU allows
SMALL_FILTER_TAPS = 12  # memory, not arithmetic, bounds these
MOST_UNROLLED_TAPS = 121
MOST_UNROLLED_PRODUCTS = 1600  # keeps a compilation under a second
LEAST_FILL = 0.65  # the share of the tiles that lies inside the output
PARTIAL_LINE_RATE = 0.93  # beside a whole line, which is one L1 access

# Height and width, by rising work per thread. NHWC's also have the bytes of a vector.
NCHW_TILES = ((1, 1), (2, 1), (2, 2), (7, 1), (4, 2), (7, 2), (4, 4), (7, 4), (4, 8))
NCHW_ROW_TILES = ((1, 1), (1, 2), (1, 4), (1, 8))  # for an output of one row
NHWC_SMALL_FILTER_TILES = ((1, 1, 4), (1, 2, 8), (2, 2, 4), (2, 2, 8), (2, 2, 16), (2, 4, 8), (4, 4, 8))
NHWC_TILES = ((1, 1, 4), (1, 2, 4), (2, 2, 4), (2, 4, 4), (4, 4, 4), (2, 4, 8), (4, 7, 4), (4, 4, 8))
NHWC_ROW_TILES = ((1, 1, 4), (1, 2, 4), (1, 2, 8), (1, 4, 8), (1, 8, 8))
NHWC_ROLLED_TILES = ((1, 1, 4), (1, 4, 4), (1, 8, 4), (1, 16, 4))

_Axis = namedtuple("_Axis", "tiles spacing")


@dataclass(frozen=True, slots=True)
class Tile:
    height: int
    width: int
    vector: int  # filters of one thread in NHWC, elements of one load in NCHW

    @property
    def id(self) -> str:
        return f"{self.height}x{self.width}v{self.vector}"


class Axis(NamedTuple):
    """One direction of a tile; common/depthwise.cuh explains the step and the spacing."""

    tiles: int
    step: int
    spacing: int
    window: int

    @property
    def argument(self) -> Struct:
        return _Axis(**divisors(tiles=self.tiles, spacing=self.spacing))


class Thread(NamedTuple):
    """What one thread does."""

    down: Axis
    across: Axis
    filters: int
    inputs: int  # channels that those filters read
    products: int
    window_registers: int
    registers: int


@lru_cache(maxsize=4096)
def axis_of(
    outputs: int, tile: int, taps: int, stride: int, dilation: int, up: int = 1, skip: int = 0
) -> Axis:
    shared = gcd(stride, dilation)
    step, spacing = (stride // shared, dilation // shared) if tile > 1 else (1, 1)
    window = ((tile - 1) * step + taps - 1 - skip) // up + 1
    return Axis(spacing * ceil_div(outputs, spacing * tile), step, spacing, window)


class Walk(NamedTuple):
    """A plane as the kernels see it. For an input gradient they read the output and write the input."""

    h: int  # read
    w: int
    p: int  # written
    q: int
    stride: Sides
    pad: Sides
    up: Sides = (1, 1)  # common/depthwise.cuh explains this and the next
    skip: Sides = (0, 0)


@lru_cache(maxsize=16)
def walk_of(problem: Problem) -> Walk:
    if problem.direction == "forward":
        return Walk(problem.h, problem.w, problem.p, problem.q, problem.stride, problem.pad)
    pad, skip = zip(*turning.padding(problem), strict=True)
    return Walk(problem.p, problem.q, problem.h, problem.w, (1, 1), pad, problem.stride, skip)


def along_channels(problem: Problem) -> bool:
    """With a single filter the two layouts are the same bytes."""
    return problem.layout == "nhwc" and problem.k > 1


def taps_of(problem: Problem) -> int:
    return problem.r * problem.s


def sources_of(problem: Problem) -> int:
    """The channels read that add up to one written."""
    return problem.group_k if problem.direction == "input_grad" else 1


def multiplier_of(problem: Problem) -> int:
    """The channels written from one that is read."""
    return problem.group_k // sources_of(problem)


def is_rolled(problem: Problem) -> bool:
    return taps_of(problem) > MOST_UNROLLED_TAPS


def thread_of(problem: Problem, tile: Tile) -> Thread:
    r, s, (_, _, p, q, stride, _, up, skip) = problem.r, problem.s, walk_of(problem)
    down = axis_of(p, tile.height, r, stride[0], problem.dilation[0], up[0], skip[0])
    across = axis_of(q, tile.width, s, stride[1], problem.dilation[1], up[1], skip[1])
    filters, sources = tile.vector if along_channels(problem) else 1, sources_of(problem)
    inputs = filters if multiplier_of(problem) == 1 else 1
    rows = 1 if is_rolled(problem) else down.window
    window = rows * across.window * inputs * problem.element_bytes // 4
    if tile.vector == 1 or inputs < filters:  # a lone 16-bit value takes a whole register
        window = rows * across.window
    taps = filters * s * min(r, (tile.height - 1) * down.step + 1)
    if not along_channels(problem):  # no shared memory to come back to
        taps = max(taps, min(r * s, 49))
    sums = filters * tile.width * min(tile.height, 2 if up[0] == 1 else r)
    products = filters * tile.height * tile.width * r * s // (up[0] * up[1])
    if sources > 1 and not along_channels(problem):  # no sum is complete before the last source
        products, sums = products * sources, tile.height * tile.width
    if problem.residual:  # which all the sums start from; in NHWC its loads also hold addresses
        sums = filters * tile.height * tile.width + 16 * along_channels(problem)
    registers = min(window, WINDOW_REGISTERS) + taps + sums
    if along_channels(problem) and taps_of(problem) > 49 and registers > 100:
        # These need more than counted, and spill unless `blocks_that_fit` gives them its second bound.
        registers = max(registers, 128)
    return Thread(down, across, filters, inputs, products, window, registers)


def threads_of(problem: Problem, thread: Thread) -> int:
    filters = thread.filters if along_channels(problem) else sources_of(problem)
    return problem.n * problem.k // filters * thread.down.tiles * thread.across.tiles


def _shapes(problem: Problem) -> Sequence[Sides]:
    walk = walk_of(problem)
    has_rows = walk.p > walk.up[0]
    if not along_channels(problem):
        return NCHW_TILES if has_rows else NCHW_ROW_TILES
    shapes = NHWC_SMALL_FILTER_TILES if taps_of(problem) <= SMALL_FILTER_TAPS else NHWC_TILES
    return NHWC_ROLLED_TILES if is_rolled(problem) else shapes if has_rows else NHWC_ROW_TILES


def tiles_of(problem: Problem, shapes: Sequence[Sides]) -> list[Tile]:
    """Each with the widest vector that the shape keeps aligned."""
    size, walk = problem.element_bytes, walk_of(problem)
    down, across = walk.up
    if along_channels(problem):
        run = problem.k if multiplier_of(problem) == 1 else problem.group_k
        return [
            Tile(height * down, width * across, max(sources_of(problem), gcd(run, vector_bytes // size, 4)))
            for height, width, vector_bytes in shapes
        ]
    run = gcd(walk.w, 16 // size) if problem.dilation[1] == 1 else 1
    stride = walk.stride[1]
    # Neighbouring lanes must stay close, or each of a warp's loads touches many cache lines.
    # A tall single column is only for rows that allow no vectors.
    return [
        Tile(height * down, width * across, gcd(run, width * stride))
        for height, width in shapes
        if (width * stride <= 2 * run if width > 1 else height <= 2 or run == 1)
    ]


def is_worthwhile(problem: Problem, tile: Tile, thread: Thread) -> bool:
    covered = thread.down.tiles * tile.height * thread.across.tiles * tile.width
    unrolled = thread.products // problem.r if is_rolled(problem) else thread.products
    walk, windows = walk_of(problem), 1.1 if taps_of(problem) <= SMALL_FILTER_TAPS else 2
    return (tile.height, tile.width) == walk.up or (
        walk.p * walk.q >= LEAST_FILL * covered
        and max(thread.down.step, thread.across.step) <= 4
        and unrolled <= MOST_UNROLLED_PRODUCTS
        and thread.window_registers <= windows * WINDOW_REGISTERS
        and thread.registers <= 160
    )


def store_width(problem: Problem, tile: Tile, thread: Thread) -> int:
    """NCHW: the elements of one store."""
    return (
        gcd(walk_of(problem).q, tile.width, 16 // problem.element_bytes) if thread.across.spacing == 1 else 1
    )


def most_lanes(problem: Problem, tile: Tile) -> int:
    vector_bytes = tile.vector * problem.element_bytes
    return min(widest_slab(vector_bytes), SLAB_BYTES // (vector_bytes * taps_of(problem)))


def widest_slab(vector_bytes: int) -> int:
    """The lanes of a block whose filters have room."""
    return max(16, min(32, 160 // vector_bytes))


@lru_cache(maxsize=4096)
def best_lanes(vectors: int, vector_bytes: int, most: int) -> int:
    """Vectors of channels in one block: all, or whole sectors that leave the fewest threads idle."""
    if vectors <= most:
        return vectors

    def utilisation(lanes: int) -> float:
        busy = vectors / round_up(vectors, lanes) * (THREADS // lanes * lanes)
        return busy * (1.0 if lanes * vector_bytes == 128 else PARTIAL_LINE_RATE)

    sector = 32 // vector_bytes
    return max(reversed(range(2 * sector, most + 1, sector)), key=utilisation, default=most)


def slab_of(problem: Problem, tile: Tile) -> tuple[int, int]:
    """NHWC: the lanes of a block, and how many such slabs cover the filters."""
    vectors = problem.k // tile.vector
    lanes = best_lanes(vectors, tile.vector * problem.element_bytes, most_lanes(problem, tile))
    return lanes, ceil_div(vectors, lanes)


def grid_of(problem: Problem, tile: Tile, thread: Thread) -> tuple[int, int]:
    """Blocks, and the shared memory of each."""
    if not along_channels(problem):
        return ceil_div(threads_of(problem, thread), THREADS), 0
    lanes, slabs = slab_of(problem, tile)
    blocks = slabs * ceil_div(problem.n * thread.down.tiles * thread.across.tiles, THREADS // lanes)
    pieces = round_up(most_lanes(problem, tile) * taps_of(problem), THREADS)
    return blocks, pieces * tile.vector * problem.element_bytes


def blocks_that_fit(thread: Thread) -> int:
    """The launch bound, which leaves a thread 128, 168 or 255 registers."""
    return 4 if thread.registers <= 120 else 3 if thread.registers <= 160 else 2


def usable_tiles(problem: Problem) -> list[tuple[Tile, Thread, int]]:
    """With their numbers of threads, which the kernels count in 32 bits."""
    usable = []
    for tile in dict.fromkeys(tiles_of(problem, _shapes(problem))):
        thread = thread_of(problem, tile)
        threads = threads_of(problem, thread)
        if threads <= INT32_MAX - THREADS and is_worthwhile(problem, tile, thread):
            usable.append((tile, thread, threads))
    return usable
