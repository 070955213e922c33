"""One product per filter tap, with no unrolled copy.

In a padded block taken as one long row of pixels, a tap is a shift, so its operand is a plain slice.
The sums that land on the padding are computed too, and dropped. A stride splits the input into phases,
on each of which the taps are shifts again.
"""

import numpy as np

from algosel.algorithms.contract import FORWARD_2D
from algosel.algorithms.cpu import estimates
from algosel.algorithms.cpu.blocks import Tile, gather, matrices, phases, planes, weight_floats, weights_in
from algosel.algorithms.cpu.common import ChunkedAlgorithm, Operands, Schedule
from algosel.algorithms.cpu.epilogue import finish
from algosel.algorithms.cpu.estimates import Fit, Work
from algosel.backends.cpu import blas
from algosel.backends.cpu.storage import Array
from algosel.device import Device
from algosel.problem import Problem, Sides


class ImplicitGemm(ChunkedAlgorithm):
    name = "implicit_gemm"
    family = "implicit_gemm"
    scope = FORWARD_2D
    sizes_kib = (1024, 4096)

    def pixel_floats(self, problem: Problem) -> int:
        return problem.group_c + problem.group_k

    def buffers(self, problem: Problem, tile: Tile, layout: str) -> tuple[int, ...]:
        pixels = tile.groups * _padded_pixels(problem, tile)
        return weight_floats(problem, "nhwc"), pixels * problem.group_c, pixels * problem.group_k

    def temporary_floats(self, problem: Problem, tile: Tile) -> int:
        term = tile.groups * problem.group_k * _padded_pixels(problem, tile)
        return max(0 if blas.accumulates_in_place() else term, super().temporary_floats(problem, tile))

    def work(self, problem: Problem, schedule: Schedule, device: Device) -> Work:
        tile, count, taps = schedule.tile, schedule.tile.count(problem), problem.r * problem.s
        height, width = _padded_size(problem, tile.rows, tile.columns)
        length = tile.images * height * width - (height - tile.rows) * width - (width - tile.columns)
        products = count * tile.groups * taps
        flops = 2 * products * length * problem.group_c * problem.group_k
        (row_phases, _), (column_phases, _) = _phases(problem)
        gathers = count * row_phases * column_phases
        product_us = estimates.product_us(device, max(2, problem.group_k), length, max(2, problem.group_c))
        copy_us = estimates.gather_us(
            problem, gathers * schedule.buffers[1], problem.layout, problem.stride[1]
        )
        copy_us += estimates.weights_us(problem, schedule.buffers[0])
        return Work(
            flops=flops,
            fill=problem.flops / flops,
            compute_us=products * (product_us + Fit.foreign_call_us),
            copy_us=copy_us + estimates.store_us(problem, problem.layout),
            steps=gathers + count * (taps + 1),
        )

    def run(self, problem: Problem, schedule: Schedule, buffers: list[Array], operands: Operands) -> None:
        weights = weights_in("nhwc", operands.w, buffers[0])
        weights = weights.reshape(problem.groups, problem.group_k, problem.r, problem.s, problem.group_c)
        (row_phases, row_gap), (column_phases, column_gap) = _phases(problem)
        for block in schedule.tile.blocks(problem):
            x, out = block.inputs(problem, operands.x), block.outputs(problem, operands.out)
            n, k, p, q = out.shape
            height, width = _padded_size(problem, p, q)
            staged = planes(buffers[1], problem.layout, n, x.shape[1], height, width)
            sums = planes(buffers[2], problem.layout, n, k, height, width)
            groups, length = k // problem.group_k, ((n - 1) * height + p - 1) * width + q
            pixels, totals = matrices(staged, groups), matrices(sums, groups)[:, :, :length]
            top, left = block.corner(problem)
            sums.fill(0)
            for r, s in np.ndindex(row_phases, column_phases):
                corner = top + r * problem.dilation[0], left + s * problem.dilation[1]
                gather(x, corner, problem.stride, staged)
                taps = weights[block.groups, :, r::row_phases, s::column_phases]
                for i, j in np.ndindex(taps.shape[2:4]):
                    shift = i * row_gap * width + j * column_gap
                    blas.accumulate(taps[:, :, i, j], pixels[:, :, shift : shift + length], totals)
            finish(problem, sums[:, :, :p, :q], operands.bias, block.filters(problem), out)


class ImplicitGemmPointwise(ChunkedAlgorithm):
    """A single tap that needs no staging: the input is the operand and the output is the result."""

    name = "implicit_gemm_pointwise"
    family = "implicit_gemm"
    scope = FORWARD_2D
    sizes_kib = (2048, 8192, 32768)

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if (problem.r, problem.s, problem.stride, problem.pad) != (1, 1, (1, 1), (0, 0)):
            return "needs a 1x1 filter with stride 1 and no padding"
        if problem.residual:
            return "sums in the result itself, and so cannot add a residual"
        return None if problem.element_bytes == 4 else f"needs float32 data, not {problem.precision}"

    def pixel_floats(self, problem: Problem) -> int:
        return problem.group_c + problem.group_k

    def buffers(self, problem: Problem, tile: Tile, layout: str) -> tuple[int, ...]:
        return ()

    def work(self, problem: Problem, schedule: Schedule, device: Device) -> Work:
        tile = schedule.tile
        pixels = tile.pixels if problem.layout == "nhwc" else tile.rows * tile.columns
        products = problem.groups * problem.n * problem.p * problem.q / pixels
        return Work(
            flops=problem.flops,
            compute_us=products * estimates.product_us(device, problem.group_k, pixels, problem.group_c),
            copy_us=0.0,
            steps=tile.count(problem),
        )

    def run(self, problem: Problem, schedule: Schedule, buffers: list[Array], operands: Operands) -> None:
        weights = operands.w.reshape(problem.groups, problem.group_k, problem.group_c)
        for block in schedule.tile.blocks(problem):
            x = block.inputs(problem, operands.x)[:, :, block.rows, block.columns]
            out, taps = block.outputs(problem, operands.out), weights[block.groups]
            if problem.layout == "nhwc":
                blas.multiply(taps, matrices(x, len(taps)), matrices(out, len(taps)))
            else:
                stack = len(x), len(taps), -1, x.shape[2] * x.shape[3]
                blas.multiply(taps, x.reshape(stack), out.reshape(stack))
            finish(problem, out, operands.bias, block.filters(problem), out)


def _phases(problem: Problem) -> tuple[Sides, Sides]:
    return (
        phases(problem.r, problem.stride[0], problem.dilation[0]),
        phases(problem.s, problem.stride[1], problem.dilation[1]),
    )


def _padded_size(problem: Problem, rows: int, columns: int) -> Sides:
    """The outputs, and beyond them the largest shift of any tap."""
    (row_phases, row_gap), (column_phases, column_gap) = _phases(problem)
    down, across = (problem.r - 1) // row_phases, (problem.s - 1) // column_phases
    return rows + down * row_gap, columns + across * column_gap


def _padded_pixels(problem: Problem, tile: Tile) -> int:
    height, width = _padded_size(problem, tile.rows, tile.columns)
    return tile.images * height * width
