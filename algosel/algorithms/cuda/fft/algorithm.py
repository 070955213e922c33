"""Overlap-save convolution: cuFFT transforms tiles, and a kernel multiplies their spectra by the filters'."""

import math
from collections import namedtuple
from functools import lru_cache

from algosel.algorithms.contract import FORWARD_2D, Algorithm, Candidate, Cost, ceil_div
from algosel.algorithms.cuda.common import INT32_MAX, and_residual, cuda_core_defines, without_epilogue
from algosel.algorithms.cuda.fft.tiling import (
    SIZES,
    Chunks,
    FftTile,
    axes_of,
    chunks_of,
    padded_batch,
    sizes_of,
)
from algosel.backends.cuda.program import (
    BIAS,
    FILTERS,
    INPUT,
    OUTPUT,
    SCRATCH,
    WEIGHT,
    Argument,
    Kernel,
    Launch,
    Pointer,
    Program,
    Step,
    Work,
)
from algosel.backends.cuda.structs import divisor, divisors, shape_argument, sides
from algosel.backends.cuda.transforms import Transforms
from algosel.device import Device
from algosel.problem import Problem

THREADS = 256
_MOST_FILTER_BYTES = 2 << 30  # keeps thread indices and cuFFT's sizes within 32 bits
_CACHED_MIB, _LARGE_MIB = 16, 256
_MOST_CACHED_CHUNKS = 64

_Tiling = namedtuple("_Tiling", "height width outputs_h outputs_w down across")
_Order = namedtuple("_Order", "near_channels columns rows far_channels count")


class Fit:
    product_slowdown: float = 2.1  # beside the cycles that are counted
    cached_speedup: float = 1.73  # over main memory's rate, where a chunk fits L2
    uncached_speedup: float = 1.15  # much of the traffic stays in L2 even so
    own_launch_us: float = 1.2
    library_launch_us: float = 2.3
    channel_cycles: float = 460  # a trip to L2


def _register_tile(problem: Problem, tiles: int) -> tuple[int, int]:
    """The tiles and the filters of one thread of the product."""
    return 4 if tiles > 2 else 1, 4 if problem.group_k > 2 else 1


def _frequency_blocks(tile: FftTile) -> int:
    return ceil_div((tile.height // 2 + 1) * tile.width // 2, 32)


def _launch(kernel: Kernel, threads: int, work: Work, *arguments: Argument) -> Launch:
    return Launch(kernel, (ceil_div(threads, THREADS), 1, 1), THREADS, arguments, work=work)


class _Planner:
    def __init__(self, problem: Problem, tile: FftTile, chunks: Chunks) -> None:
        self.problem, self.tile, self.chunks = problem, tile, chunks
        down, across = axes_of(problem)
        self.outputs = down.per_tile(tile.height), across.per_tile(tile.width)
        counts = divisors(down=down.tiles(tile.height), across=across.tiles(tile.width))
        tiling = _Tiling(height=tile.height, width=tile.width, **sides(outputs=self.outputs), **counts)
        self.geometry = shape_argument(problem), tiling

    def filter_steps(self) -> tuple[Step, ...]:
        problem, tile = self.problem, self.tile
        # The inverse transform is unscaled, and each of the product's three conversions doubles.
        scale = 1 / (8 * tile.height * tile.width // 2)
        extent = problem.k, problem.group_c, tile.height, tile.width // 4
        return (
            self._move("fft_filters", (WEIGHT, FILTERS), extent, problem.weight_layout, scale),
            self._transform(FILTERS, problem.k * problem.group_c, inverse=False),
        )

    def chunk_steps(self, first: int) -> tuple[Step, ...]:
        problem, tile = self.problem, self.tile
        tiles = min(self.chunks.per_chunk, self.chunks.tiles - first)
        results = SCRATCH + self.chunks.outputs_at
        gathered = tiles, problem.c, tile.height, tile.width // 4
        scattered = tiles, problem.k, ceil_div(self.outputs[0], 4), self.outputs[1]
        return (
            self._move("fft_gather", (INPUT, SCRATCH), gathered, problem.layout, first),
            self._transform(SCRATCH, tiles * problem.c, inverse=False),
            self._multiply(tiles, results),
            self._transform(results, tiles * problem.k, inverse=True),
            self._move("fft_scatter", (results, BIAS, OUTPUT), scattered, problem.layout, first),
        )

    def _move(
        self, entry: str, pointers: tuple[Pointer, ...], extent: tuple[int, ...], layout: str, last: Argument
    ) -> Launch:
        count, channels, rows, columns = extent
        near = min(channels, 32 // self.problem.element_bytes) if layout == "nhwc" else 1
        far = ceil_div(channels, near)
        order = _Order(
            **divisors(near_channels=near, columns=columns, rows=rows, far_channels=far), count=count
        )
        share = count / self.chunks.tiles
        plain_bytes = {
            "fft_filters": self.problem.weight_bytes,
            "fft_gather": share * self.problem.input_bytes,
            "fft_scatter": share * (1 + self.problem.residual) * self.problem.output_bytes,
        }[entry]
        work = Work(0, plain_bytes + 16 * math.prod(extent))  # a thread moves four floats of a plane
        arguments = *pointers, *self.geometry, order, int(layout == "nhwc"), last
        defines = cuda_core_defines(self.problem)
        if entry == "fft_scatter":
            arguments += and_residual(self.problem)
        else:
            defines = without_epilogue(defines)
        return _launch(
            Kernel.of("fft", entry, **defines), count * near * far * rows * columns, work, *arguments
        )

    def _transform(self, data: Pointer, planes: int, inverse: bool) -> Transforms:
        height, width = self.tile.height, self.tile.width
        shape = (height, width // 2) if height > 1 else (width // 2,)
        count = padded_batch(planes, 4 * height * width)
        return Transforms(data, shape, count, inverse, SCRATCH + self.chunks.work_at, self.chunks.work_bytes)

    def _multiply(self, tiles: int, results: Pointer) -> Launch:
        problem, tile = self.problem, self.tile
        tiles_each, filters_each = _register_tile(problem, self.chunks.per_chunk)
        defines = {"PRODUCT_TILES": tiles_each, "PRODUCT_FILTERS": filters_each}
        kernel = Kernel.of("fft", "fft_multiply", PRECISION=0, ACTIVATION=0, **defines)
        blocks = _frequency_blocks(tile), ceil_div(tiles, tiles_each), ceil_div(problem.group_k, filters_each)
        counts = map(divisor, (tile.width // 2, *blocks))
        threads, shape = 32 * math.prod(blocks) * problem.groups, shape_argument(problem)
        planes = tiles * (problem.c + problem.k) + problem.k * problem.group_c
        flops = 16 * threads * problem.group_c * tiles_each * filters_each
        work = Work(flops, 4 * tile.height * tile.width * planes)
        return _launch(kernel, threads, work, SCRATCH, FILTERS, results, shape, tile.height, *counts, tiles)


class Fft(Algorithm[FftTile, Program]):
    name = "fft"
    family = "fft"
    scope = FORWARD_2D

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.r == problem.s == 1:
            return "a 1x1 filter leaves nothing for a transform to save"
        if max(problem.span) > SIZES[-1]:
            return f"the dilated filter is longer than the longest transform, {SIZES[-1]}"
        if not self._ranked(problem, device):
            return f"the filters' spectra would exceed {_MOST_FILTER_BYTES >> 30} GiB, or the tiles 2^31"
        return None

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        ranked = self._ranked(problem, device)
        # A small filter saves too little arithmetic to pay for the planes, whatever the tile.
        large_filter = problem.r * problem.s >= 49 * math.prod(problem.stride)
        sizes = ranked[: 3 if large_filter else 1]
        tiles = [
            FftTile(height, width, _LARGE_MIB) for work, _, height, width in sizes if work < 3 * sizes[0][0]
        ]
        for tile in tiles[: 2 if large_filter else 0]:
            cached = FftTile(tile.height, tile.width, _CACHED_MIB)
            small, large = (chunks_of(problem, each, device.workspace_limit) for each in (cached, tile))
            if small.tiles / _MOST_CACHED_CHUNKS <= small.per_chunk < large.per_chunk:
                tiles.append(cached)
        return [Candidate(self, tile, self._cost(problem, tile, device)) for tile in tiles]

    @staticmethod
    @lru_cache(maxsize=16)
    def _ranked(problem: Problem, device: Device) -> list[tuple[float, int, int, int]]:
        """Work, plane bytes, height and width of the tiles that fit the workspace, or of the smallest."""
        down, across = axes_of(problem)
        filters, ranked = problem.k * problem.group_c, []
        for height, width in sizes_of(problem):
            tiles, plane_bytes = problem.n * down.tiles(height) * across.tiles(width), 4 * height * width
            if filters * plane_bytes <= _MOST_FILTER_BYTES and tiles <= INT32_MAX:
                planes = tiles * (problem.c + problem.k + filters / 20) + filters
                ranked.append((planes * plane_bytes, plane_bytes, height, width))
        least_planes = 1.5 * filters + 4 * (problem.c + problem.k) + 8
        return (
            sorted(each for each in ranked if least_planes * each[1] <= device.workspace_limit) or ranked[:1]
        )

    def _cost(self, problem: Problem, config: FftTile, device: Device) -> Cost:
        chunks = chunks_of(problem, config, device.workspace_limit)
        count, points = ceil_div(chunks.tiles, chunks.per_chunk), config.height * config.width
        plane_bytes, passes = 4 * points, 2 if config.height > 1 else 1
        inputs, outputs = (
            padded_batch(chunks.per_chunk * size, plane_bytes) for size in (problem.c, problem.k)
        )
        filters = chunks.filter_bytes // plane_bytes
        planes = (inputs + outputs) * chunks.tiles / chunks.per_chunk

        tiles_each, filters_each = _register_tile(problem, chunks.per_chunk)
        warps = ceil_div(chunks.per_chunk, tiles_each) * ceil_div(problem.group_k, filters_each)
        warps *= problem.groups * _frequency_blocks(config)
        steps = count * warps * problem.group_c
        product_flops = 32 * 16 * steps * tiles_each * filters_each
        transform_flops = (planes + filters) * 2.5 * points * math.log2(points)
        # A step of a warp issues its products and separations, and waits for 512 bytes a plane from L2.
        step_cycles = max(2 * tiles_each * filters_each + 4 * (tiles_each + filters_each), 10 * tiles_each)
        compute_us = Fit.product_slowdown * steps * step_cycles / (device.processors * device.clock_mhz)

        # A plane is written, goes in and out for each pass of its transform, and is read.
        cached = 2 * chunks.work_at <= device.cache_bytes
        plane_traffic = (planes + filters) * plane_bytes * (2 + 2 * passes)
        plane_traffic += (count - 1) * chunks.filter_bytes
        moved = problem.least_bytes + plane_traffic
        memory_us = moved / (device.bytes_per_us * (Fit.cached_speedup if cached else Fit.uncached_speedup))

        library_launches = passes * (filters.bit_count() + count * (inputs.bit_count() + outputs.bit_count()))
        own_launches = 1 + 3 * count
        latency_us = own_launches * Fit.own_launch_us + library_launches * Fit.library_launch_us
        chain_us = count * problem.group_c * Fit.channel_cycles / device.clock_mhz
        blocks = ceil_div(32 * warps, THREADS)
        return Cost(
            flops=product_flops + transform_flops,
            bytes=moved,
            workspace_bytes=chunks.workspace_bytes,
            launches=own_launches + library_launches,
            tiles=blocks,
            waves=blocks / (2 * device.processors),
            fill=problem.n * problem.p * problem.q / (chunks.tiles * points),
            compute_us=compute_us,
            memory_us=memory_us,
            latency_us=latency_us + chain_us,
            time_us=latency_us + memory_us + compute_us + chain_us,
        )

    def plan(self, problem: Problem, config: FftTile, device: Device) -> Program:
        chunks = chunks_of(problem, config, device.workspace_limit)
        planner = _Planner(problem, config, chunks)
        firsts = range(0, chunks.tiles, chunks.per_chunk)
        return Program(
            filter_steps=planner.filter_steps(),
            steps=tuple(step for first in firsts for step in planner.chunk_steps(first)),
            scratch_bytes=chunks.work_at + chunks.work_bytes,
            filter_bytes=chunks.filter_bytes,
        )
