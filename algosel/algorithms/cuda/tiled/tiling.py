"""How kernels/direct_tiled.cu cuts a problem into blocks, each with its patch of the input."""

from dataclasses import dataclass
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from algosel.algorithms.contract import ceil_div, round_up
from algosel.algorithms.cuda.common import INT32_MAX
from algosel.problem import Problem

MOST_WINDOW = 80  # registers
MOST_UNROLLED_PRODUCTS = 1024
MOST_THREADS = 320
MANY_OUTPUTS = 1 << 22  # from here on, fewer and larger blocks still fill a GPU
BLOCK_COLUMNS = 128
LEAST_FILL = 0.7  # the share of a row's tiles that lies inside the output
HALO_ROW_WEIGHT = 0.2  # beside a row of threads
BATCH = 8  # rows that a thread loads at once
SHARED_BYTES = 64 << 10  # what every supported GPU allows; Hopper then holds three blocks


@dataclass(frozen=True, slots=True)
class Tile:
    width: int
    filters: int
    threads: int  # at most
    passes: int = 1  # over one staged patch, at most

    @property
    def id(self) -> str:
        return f"{self.width}x{self.filters}t{self.threads}" + (f"p{self.passes}" if self.passes > 1 else "")


class Block(NamedTuple):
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
    counts: tuple[int, int, int, int]  # of blocks: chunks of filters, groups, across, down
    blocks: int


def window_of(problem: Problem, width: int) -> int:
    return (width - 1) * problem.stride[1] + problem.span[1]


@lru_cache(maxsize=64)
def _block(problem: Problem, tile: Tile) -> Block | None:
    """The block that wastes the fewest threads, or None if not even a few rows fit in shared memory."""
    p, stride_h, span_h = problem.p, problem.stride[0], problem.span[0]
    thread_step = tile.width * problem.stride[1]
    across = ceil_div(ceil_div(problem.q, tile.width), max(4, BLOCK_COLUMNS // thread_step))
    segments = ceil_div(problem.q, across * tile.width)
    columns = (segments - 1) * thread_step + window_of(problem, tile.width)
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
        return ceil_div(p, rows) * (round_up(rows * segments, 32) + HALO_ROW_WEIGHT * span_h * segments)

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
    return Block(
        rows, pass_rows, segments, weave, threads, patch_rows, columns, pitch, shared_bytes, counts, blocks
    )


def block_of(problem: Problem, tile: Tile) -> Block:
    block = _block(problem, tile)
    assert block is not None, "`candidates` offers only tiles that fit"
    return block


@lru_cache(maxsize=1)  # `refusal` and `candidates` both ask
def tiles_of(problem: Problem) -> list[Tile]:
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
        if window_of(problem, width) <= MOST_WINDOW - width * filters // 2
        and width * filters * problem.s <= MOST_UNROLLED_PRODUCTS
        and (width == 4 or problem.q >= LEAST_FILL * round_up(problem.q, width))
    ]
    # The last shape has the most work per thread, and is worth a second size of block.
    tiles = [Tile(*shape, MOST_THREADS // 2) for shape in shapes]
    tiles += [Tile(*shape, MOST_THREADS) for shape in shapes[-1:]]
    if problem.output_bytes >= MANY_OUTPUTS * problem.element_bytes:
        tiles += [Tile(*shape, MOST_THREADS // 2, passes) for shape in shapes[-1:] for passes in (3, 6)]
    distinct = {(tile.width, tile.filters, _block(problem, tile)): tile for tile in reversed(tiles)}
    return [tile for (_, _, block), tile in distinct.items() if block is not None]


def is_nhwc(problem: Problem) -> bool:
    """With one channel and one filter the layouts are the same bytes, and NCHW's stores are wider."""
    return problem.layout == "nhwc" and problem.c * problem.k > 1


def store_width(problem: Problem, tile: Tile) -> int:
    runs = (tile.filters, problem.group_k) if is_nhwc(problem) else (tile.width, problem.q)
    return gcd(*runs, 16 // problem.element_bytes)
