"""How `fft` cuts images into overlapping tiles, and takes those in chunks that fit the workspace."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from algosel.algorithms.contract import ceil_div, round_up
from algosel.backends.cuda.program import aligned, workspace_bytes
from algosel.problem import Problem

# Few, because each costs cuFFT plans.
SIZES = 16, 32, 48, 64, 128, 256, 512, 1024, 2048, 4096, 16384, 65536, 262144, 1048576
_USUAL_SIZE, _MOST_SPANS = 4096, 16  # a longer transform is for a filter that fills a good part of it
_CHEAP_PADDING_BYTES = 2 << 20  # transforming this much takes about as long as another batch's launches


@dataclass(frozen=True, slots=True)
class FftTile:
    height: int
    width: int
    chunk_mib: int  # the planes in flight: few enough to stay in L2, or enough to need few launches

    @property
    def id(self) -> str:
        return f"{self.height}x{self.width}-{self.chunk_mib}m"


class Axis(NamedTuple):
    outputs: int
    stride: int
    span: int
    whole: int  # the shortest transform that yields every output

    def per_tile(self, size: int) -> int:
        return self.outputs if size >= self.whole else (size - self.span) // self.stride + 1

    def tiles(self, size: int) -> int:
        return ceil_div(self.outputs, self.per_tile(size))


@lru_cache(maxsize=16)
def axes_of(problem: Problem) -> tuple[Axis, Axis]:
    def axis(length: int, outputs: int, stride: int, span: int, pad: int) -> Axis:
        # Windows that run off the end wrap around into the zeros at the start, which saves one padding.
        last = (outputs - 1) * stride
        whole = max(span, last + 1, last + span - pad, min(last + span, length + pad))
        return Axis(outputs, stride, span, whole)

    down, across = map(
        axis, (problem.h, problem.w), (problem.p, problem.q), problem.stride, problem.span, problem.pad
    )
    return down, across


def sizes_of(problem: Problem) -> list[tuple[int, int]]:
    """From the smallest tile that holds the filter to the smallest that holds the image."""
    down, across = axes_of(problem)
    least = max(problem.span)
    sizes = [size for size in SIZES if size <= max(_USUAL_SIZE, _MOST_SPANS * least)]
    tallest = next((size for size in (1, *sizes) if size >= down.whole), sizes[-1])
    widest = next((size for size in sizes if size >= across.whole), sizes[-1])
    return [
        (min(size, tallest), min(size, widest)) for size in sizes if least <= size <= max(tallest, widest)
    ]


def padded_batch(planes: int, plane_bytes: int) -> int:
    """Rounds a batch up to a sum of few powers of two. What lies in the extra planes is never used."""
    ceiling = 1 << (planes - 1).bit_length()
    cheap = 1 << (_CHEAP_PADDING_BYTES // plane_bytes).bit_length() >> 1
    return round_up(planes, min(ceiling, max(1, ceiling // 8, cheap)))


class Chunks(NamedTuple):
    """The scratch holds a chunk's input planes, then its output planes, then cuFFT's work area."""

    tiles: int
    per_chunk: int
    outputs_at: int
    work_at: int
    work_bytes: int
    filter_bytes: int

    @property
    def workspace_bytes(self) -> int:
        return workspace_bytes(self.work_at + self.work_bytes, self.filter_bytes)


@lru_cache(maxsize=16)
def chunks_of(problem: Problem, tile: FftTile, limit_bytes: int) -> Chunks:
    down, across = axes_of(problem)
    tiles = problem.n * down.tiles(tile.height) * across.tiles(tile.width)
    plane_bytes = 4 * tile.height * tile.width
    filter_bytes = padded_batch(problem.k * problem.group_c, plane_bytes) * plane_bytes
    in_place = problem.c == problem.k == problem.groups
    tile_bytes = plane_bytes * (problem.c if in_place else problem.c + problem.k)
    # A power of two, so that the batches of the usual channel counts need no padding.
    most = 1 << max(1, (tile.chunk_mib << 20) // tile_bytes).bit_length() - 1
    while True:
        per_chunk = min(tiles, most)
        input_bytes = aligned(padded_batch(per_chunk * problem.c, plane_bytes) * plane_bytes)
        output_bytes = aligned(padded_batch(per_chunk * problem.k, plane_bytes) * plane_bytes)
        outputs_at = 0 if in_place else input_bytes
        # cuFFT seldom wants more than the data's size, and documents at most eight times that.
        work_bytes = max(input_bytes, output_bytes, filter_bytes // 8, 8 * plane_bytes)
        chunks = Chunks(tiles, per_chunk, outputs_at, outputs_at + output_bytes, work_bytes, filter_bytes)
        if per_chunk == 1 or chunks.workspace_bytes <= limit_bytes:
            return chunks
        most = 1 << (per_chunk - 1).bit_length() - 1
