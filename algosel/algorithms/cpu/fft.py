"""Overlap-save: transform overlapping patches, sum over the channels at each frequency, transform back.

Frequencies are the outer axes of the scratch, so the sum is a stack of complex matrix products. A
stride is applied by dropping outputs. NaN or infinity spreads over the patches that contain it.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import as_strided

from algosel.algorithms.contract import FORWARD_2D, Candidate, ceil_div
from algosel.algorithms.cpu import epilogue, estimates
from algosel.algorithms.cpu.blocks import (
    copy,
    even_share,
    gather,
    pieces,
    planes,
    shaped,
    tile_of,
    window_size,
)
from algosel.algorithms.cpu.common import CpuAlgorithm, Operands, Schedule, shrunk_to_fit
from algosel.algorithms.cpu.estimates import Fit, Work
from algosel.backends.cpu import blas, storage
from algosel.backends.cpu.storage import Array
from algosel.device import Device
from algosel.problem import Problem, Sides

_BLOCK_BYTES = 8 << 20
_FILTER_SHARE = 4  # the filters' spectra may take this many times a block's memory


@dataclass(frozen=True)
class Config:
    side: int  # of a patch; grown for a long filter, and cut to a small image

    @property
    def id(self) -> str:
        return f"patch{self.side}"


@dataclass(frozen=True, kw_only=True, slots=True)
class FftSchedule(Schedule):
    size: Sides  # of a transform
    kept: Sides  # the outputs that one patch yields
    filters: int  # of one group, at a time; a tile of several groups holds them whole
    workers: int


class Fft(CpuAlgorithm[Config, FftSchedule]):
    name = "fft"
    family = "fft"
    scope = FORWARD_2D

    def refusal(self, problem: Problem, device: Device) -> str | None:
        # Rounding errors scale with all inputs of a patch, also with those that no output reads.
        if problem.stride[0] > problem.span[0] or problem.stride[1] > problem.span[1]:
            return "would transform input that a stride longer than the filter skips"
        if (problem.r > 1 and problem.dilation[0] > problem.h) or (
            problem.s > 1 and problem.dilation[1] > problem.w
        ):
            return "would transform mostly padding: the dilation is larger than the image"
        return None

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        distinct: dict[Sides, Config] = {}
        for side in (16, 40, 120):
            distinct.setdefault(_patch(problem, side)[0], Config(side))
        return [self.costed(problem, config, device) for config in distinct.values()]

    def schedule(self, problem: Problem, config: Config, device: Device) -> FftSchedule:
        size, kept = _patch(problem, config.side)
        spectrum = 2 * size[0] * (size[1] // 2 + 1)  # floats

        def schedule_for(budget: int) -> FftSchedule:
            spectra = budget // (4 * spectrum)
            room = _FILTER_SHARE * spectra // problem.group_c
            filters = even_share(problem.group_k, room)
            width = 2 * problem.group_c + 4 * filters  # spectra that one patch of one group works in
            groups = even_share(problem.groups, min(room // problem.group_k, spectra // width))
            tile = tile_of(problem, groups, spectra // (groups * width) * kept[0] * kept[1], kept)
            c, k, patches = groups * problem.group_c, groups * filters, tile.pixels // (kept[0] * kept[1])
            taps = k * problem.group_c
            staged = tile.images * c * math.prod(_staged_size(problem, size, kept, tile.rows, tile.columns))
            half_done = 2 * taps * problem.r * (size[1] // 2 + 1)
            sums = k * tile.pixels
            matrices = 2 * (size[0] * problem.r + size[1] * problem.s)
            for_filters = 2 * taps * problem.r * problem.s, half_done, taps * spectrum
            transformed = patches * spectrum * max(c, 2 * k)
            return FftSchedule(
                tile=tile,
                layout="nhwc",
                buffers=(*for_filters, staged, patches * k * spectrum, sums),
                temporary_floats=4 * matrices + max(transformed, epilogue.temporary_floats(problem, sums)),
                size=size,
                kept=kept,
                filters=filters,
                workers=device.processors,
            )

        return shrunk_to_fit(schedule_for, _BLOCK_BYTES, device)

    def work(self, problem: Problem, schedule: FftSchedule, device: Device) -> Work:
        tile, (height, width), kept = schedule.tile, schedule.size, schedule.kept
        points, frequencies = height * width, height * (width // 2 + 1)
        passes, taps = ceil_div(problem.group_k, schedule.filters), problem.k * problem.group_c
        blocks = passes * tile.count(problem)
        patches = problem.n * ceil_div(problem.p, kept[0]) * ceil_div(problem.q, kept[1])
        butterflies = patches * (passes * problem.c + problem.k) * points * math.log2(2 * points)
        filter_flops = 8 * taps * problem.r * (frequencies + problem.s * (width // 2 + 1))
        per_block = tile.pixels // (kept[0] * kept[1])
        product_us = 3 * estimates.product_us(device, per_block, schedule.filters, problem.group_c)
        compute_us = butterflies * Fit.point_us + blocks * tile.groups * frequencies * product_us
        compute_us += filter_flops / device.flops_per_us + 2 * taps * frequencies * Fit.arithmetic_us
        copy_us = estimates.gather_us(problem, blocks * schedule.buffers[3], "nhwc")
        copy_us += estimates.weights_us(problem, problem.k * problem.terms)
        return Work(
            flops=2.5 * butterflies + filter_flops + 8 * patches * frequencies * taps,
            fill=problem.n * problem.p * problem.q / (patches * points),
            compute_us=compute_us,
            copy_us=copy_us + 2 * estimates.store_us(problem, "nhwc"),
            steps=4 + 10 * blocks,
        )

    def run(self, problem: Problem, schedule: FftSchedule, buffers: list[Array], operands: Operands) -> None:
        height, width = schedule.size
        down = _dft_matrix(height, height, problem.r, problem.dilation[0])
        across = _dft_matrix(width, width // 2 + 1, problem.s, problem.dilation[1])
        for groups in pieces(problem.groups, schedule.tile.groups):
            for part in pieces(problem.group_k, schedule.filters):
                first, last = groups.start * problem.group_k, (groups.stop - 1) * problem.group_k
                filters = slice(first + part.start, last + part.stop)
                spectra = _filter_spectra(
                    operands.w[filters], groups.stop - groups.start, down, across, buffers
                )
                for block in schedule.tile.blocks(problem, groups):
                    out = operands.out[block.images, filters, block.rows, block.columns]
                    x, (p, q) = block.inputs(problem, operands.x), out.shape[2:]
                    size = _staged_size(problem, schedule.size, schedule.kept, p, q)
                    staged = planes(buffers[3], "nhwc", len(x), x.shape[1], *size)
                    gather(x, block.corner(problem), (1, 1), staged)
                    sums = _correlate(problem, schedule, staged, spectra, buffers)
                    epilogue.finish(problem, sums[:, :, :p, :q], operands.bias, filters, out)


@lru_cache(maxsize=1024)
def _fast_size(least: int) -> int:
    """The next product of 2, 3 and 5; SciPy has this too, but a cost must not wait for its import."""
    odd_parts = (3**threes * 5**fives for threes in range(5) for fives in range(4))
    return int(min(odd << (ceil_div(least, odd) - 1).bit_length() for odd in odd_parts))


def _patch(problem: Problem, side: int) -> tuple[Sides, Sides]:
    """The transform's size, and the outputs that it yields."""
    sizes, kept = [], []
    whole = window_size(problem, problem.p, problem.q)
    for outputs, stride, span, extent in zip(
        (problem.p, problem.q), problem.stride, problem.span, whole, strict=True
    ):
        most = (min(extent, max(side, 2 * span)) - span) // stride + 1
        kept.append(even_share(outputs, most))
        sizes.append(_fast_size((kept[-1] - 1) * stride + span))
    return (sizes[0], sizes[1]), (kept[0], kept[1])


def _staged_size(problem: Problem, size: Sides, kept: Sides, rows: int, columns: int) -> Sides:
    return (
        (ceil_div(rows, kept[0]) - 1) * kept[0] * problem.stride[0] + size[0],
        (ceil_div(columns, kept[1]) - 1) * kept[1] * problem.stride[1] + size[1],
    )


def _dft_matrix(size: int, frequencies: int, taps: int, dilation: int) -> Array:
    """Conjugated, because a network's convolution is a correlation."""
    turns = np.outer(np.arange(frequencies), np.arange(taps) * dilation) % size
    roots: Array = np.exp(2j * np.pi / size * np.arange(size)).astype(np.complex64)
    return roots.take(turns)


def _complex(buffer: Array, *shape: int) -> Array:
    return shaped(buffer.view(np.complex64), *shape)


def _filter_spectra(w: Array, groups: int, down: Array, across: Array, buffers: list[Array]) -> Array:
    """Frequencies x groups x channels x filters. Two small products beat transforming the padding."""
    k, c, r, s = w.shape
    taps = _complex(buffers[0], r, s, k, c)
    taps.fill(0)
    storage.widen(w.transpose(2, 3, 0, 1), taps.real)
    half_done = _complex(buffers[1], r, len(across), k * c)
    blas.multiply(across, taps.reshape(r, s, -1), half_done)
    spectra = _complex(buffers[2], len(down), len(across) * k * c)
    blas.multiply(down, half_done.reshape(r, -1), spectra)
    return spectra.reshape(-1, groups, k // groups, c).swapaxes(2, 3)


def _correlate(
    problem: Problem, schedule: FftSchedule, staged: Array, spectra: Array, buffers: list[Array]
) -> Array:
    """The sums of all patches of `staged`, as NCHW."""
    from scipy import fft  # slow to import

    size, kept, stride = schedule.size, schedule.kept, problem.stride
    n, c, height, width = staged.shape
    step = kept[0] * stride[0], kept[1] * stride[1]
    grid = n, (height - size[0]) // step[0] + 1, (width - size[1]) // step[1] + 1
    image, channel, row, column = staged.strides
    patches = as_strided(
        staged, (*size, *grid, c), (row, column, image, row * step[0], column * step[1], channel)
    )
    frequencies, groups, group_c, filters = spectra.shape
    inputs = fft.rfft2(patches, axes=(0, 1), workers=schedule.workers).reshape(
        frequencies, -1, groups, group_c
    )
    products = _complex(buffers[4], frequencies, math.prod(grid), groups, filters)
    blas.multiply(inputs.swapaxes(1, 2), spectra, products.swapaxes(1, 2))
    del inputs  # the workspace counts one transform's result at a time
    k = groups * filters
    # One axis at a time, so that the rows which are dropped need no second transform.
    rows = fft.ifft(
        products.reshape(size[0], -1, *grid, k), axis=0, overwrite_x=True, workers=schedule.workers
    )
    results = fft.irfft(rows[: step[0] : stride[0]], size[1], axis=1, workers=schedule.workers)
    sums = shaped(buffers[5], n, grid[1], kept[0], grid[2], kept[1], k)
    copy(results[:, : step[1] : stride[1]].transpose(2, 3, 0, 4, 1, 5), sums)
    return sums.reshape(n, grid[1] * kept[0], grid[2] * kept[1], k).transpose(0, 3, 1, 2)
