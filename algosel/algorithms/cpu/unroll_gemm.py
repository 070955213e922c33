"""Unroll a block's windows into a matrix, and multiply it by the filters, straight into the output.

The matrix may lie in the input's order or in the filters'; BLAS writes either layout from both.
"""

from collections.abc import Sequence

from numpy.lib.stride_tricks import as_strided

from algosel.algorithms.contract import FORWARD_2D
from algosel.algorithms.cpu import estimates
from algosel.algorithms.cpu.blocks import (
    Tile,
    copy,
    gather,
    matrices,
    phases,
    planes,
    shaped,
    weight_floats,
    weights_in,
    window_size,
)
from algosel.algorithms.cpu.common import ChunkedAlgorithm, Operands, Schedule
from algosel.algorithms.cpu.epilogue import can_sum_in_output, finish
from algosel.algorithms.cpu.estimates import Work
from algosel.backends.cpu import blas
from algosel.backends.cpu.storage import Array
from algosel.device import Device
from algosel.problem import Problem, Sides


class UnrollGemm(ChunkedAlgorithm):
    name = "unroll_gemm"
    family = "unroll_gemm"
    scope = FORWARD_2D
    sizes_kib = (2048, 8192, 32768)

    def layouts(self, problem: Problem) -> Sequence[str]:
        if problem.r * problem.s == 1:
            return (problem.layout,)
        # With few channels to a group, only planar rows are long enough to copy fast.
        planar = ["nchw"] if problem.group_c <= 8 else []
        return list(dict.fromkeys([problem.layout, problem.weight_layout, *planar]))

    def pixel_floats(self, problem: Problem) -> int:
        return problem.terms + problem.group_c + problem.group_k

    def buffers(self, problem: Problem, tile: Tile, layout: str) -> tuple[int, ...]:
        height, width = _staged_size(problem, layout, tile.rows, tile.columns)
        staged = tile.images * tile.groups * problem.group_c * height * width
        in_output = can_sum_in_output(problem) and (problem.layout == "nhwc" or tile.images == 1)
        return (
            weight_floats(problem, layout),
            0 if problem.r * problem.s == 1 else staged,
            tile.groups * problem.terms * tile.pixels,
            0 if in_output else tile.groups * problem.group_k * tile.pixels,
        )

    def work(self, problem: Problem, schedule: Schedule, device: Device) -> Work:
        tile, layout, count = schedule.tile, schedule.layout, schedule.tile.count(problem)
        weights, staged, _, sums = schedule.buffers
        unrolled = problem.flops / (2 * problem.group_k)
        gathers = phases(problem.s, problem.stride[1], problem.dilation[1])[0] if layout == "nchw" else 1
        if staged:
            joined = problem.s if tile.groups == 1 == problem.dilation[1] else 1
            run, step = (
                (tile.columns, problem.stride[1]) if layout == "nchw" else (problem.group_c * joined, 1)
            )
            copy_us = estimates.gather_us(problem, count * gathers * staged, layout, step)
            copy_us += estimates.copy_us(unrolled, run)
        else:
            copy_us = estimates.gather_us(problem, unrolled, layout, problem.stride[1])
        copy_us += estimates.weights_us(problem, weights) + bool(sums) * estimates.store_us(problem, layout)
        products = unrolled / (problem.terms * tile.pixels)
        return Work(
            flops=problem.flops,
            compute_us=products * estimates.product_us(device, problem.group_k, tile.pixels, problem.terms),
            copy_us=copy_us,
            steps=count * (1 + gathers * (3 if staged else 1)),
        )

    def run(self, problem: Problem, schedule: Schedule, buffers: list[Array], operands: Operands) -> None:
        packed, staged, unrolled, spare = buffers
        weights = weights_in(schedule.layout, operands.w, packed).reshape(problem.groups, problem.group_k, -1)
        unroll = _unroll_planar if schedule.layout == "nchw" else _unroll_channels_last
        for block in schedule.tile.blocks(problem):
            x, out = block.inputs(problem, operands.x), block.outputs(problem, operands.out)
            groups = block.groups.stop - block.groups.start
            corner, size = block.corner(problem), out.shape[2:]
            if staged.size:
                matrix = unroll(problem, x, corner, size, staged, unrolled)
            else:
                pixels = planes(unrolled, schedule.layout, *x.shape[:2], *size)
                matrix = matrices(gather(x, corner, problem.stride, pixels), groups)
            sums = planes(spare, problem.layout, *out.shape) if spare.size else out
            blas.multiply(weights[block.groups], matrix, matrices(sums, groups))
            finish(problem, sums, operands.bias, block.filters(problem), out)


def _staged_size(problem: Problem, layout: str, rows: int, columns: int) -> Sides:
    height, width = window_size(problem, rows, columns)
    if layout == "nhwc":
        return height, width
    count, gap = phases(problem.s, problem.stride[1], problem.dilation[1])
    return height, columns + (problem.s - 1) // count * gap


def _unroll_planar(
    problem: Problem, x: Array, corner: Sides, size: Sides, staged: Array, buffer: Array
) -> Array:
    """Groups x CRS x pixels. Columns are staged a phase at a time, so that every copied row is contiguous."""
    n, c = x.shape[:2]
    unrolled = shaped(buffer, c, problem.r, problem.s, n, *size)
    window = planes(staged, "nchw", n, c, *_staged_size(problem, "nchw", *size))
    image, channel, row, column = window.strides
    count, gap = phases(problem.s, problem.stride[1], problem.dilation[1])
    strides = channel, row * problem.dilation[0], column * gap, image, row * problem.stride[0], column
    for phase in range(count):
        gather(x, (corner[0], corner[1] + phase * problem.dilation[1]), (1, problem.stride[1]), window)
        taps = unrolled[:, :, phase::count]
        copy(as_strided(window, taps.shape, strides), taps)
    return unrolled.reshape(c // problem.group_c, problem.terms, -1)


def _unroll_channels_last(
    problem: Problem, x: Array, corner: Sides, size: Sides, staged: Array, buffer: Array
) -> Array:
    """Groups x RSC x pixels, with the pixels outermost in each group."""
    n, c = x.shape[:2]
    groups = c // problem.group_c
    unrolled = shaped(buffer, groups, n, *size, problem.r, problem.s, problem.group_c)
    window = gather(x, corner, (1, 1), planes(staged, "nhwc", n, c, *window_size(problem, *size)))
    image, channel, row, column = window.strides
    pixel = image, row * problem.stride[0], column * problem.stride[1]
    term = row * problem.dilation[0], column * problem.dilation[1], channel
    copy(as_strided(window, unrolled.shape, (channel * problem.group_c, *pixel, *term)), unrolled)
    return unrolled.reshape(groups, -1, problem.terms).swapaxes(1, 2)
