"""Winograd's F(2x2,3x3): 16 multiplications for a patch of four outputs instead of 36.

The scratch is channels-last with even and odd columns apart, so that every step of the input
transform runs over whole rows. The filter and output transforms are matrix products themselves.
"""

from collections.abc import Sequence

import numpy as np

from algosel.algorithms.contract import FORWARD_2D, ceil_div
from algosel.algorithms.cpu import estimates
from algosel.algorithms.cpu.blocks import Tile, copy, gather, shaped, weight_floats, weights_in
from algosel.algorithms.cpu.common import ChunkedAlgorithm, Operands, Schedule
from algosel.algorithms.cpu.epilogue import finish
from algosel.algorithms.cpu.estimates import Fit, Work
from algosel.backends.cpu import blas
from algosel.backends.cpu.storage import Array
from algosel.device import Device
from algosel.problem import Problem, Sides

_G = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
_A_T = np.array([[1, 1, 1, 0], [0, 1, -1, -1]], np.float32)
_FILTER_TRANSFORM = np.kron(_G, _G)
_OUTPUT_TRANSFORM = np.kron(_A_T, _A_T)


class Winograd(ChunkedAlgorithm):
    name = "winograd"
    family = "winograd"
    scope = FORWARD_2D
    sizes_kib = (2048, 8192, 32768)
    granule = (2, 2)

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if (problem.r, problem.s, problem.stride, problem.dilation) != (3, 3, (1, 1), (1, 1)):
            return "needs a 3x3 filter with stride 1 and dilation 1"
        return None

    def layouts(self, problem: Problem) -> Sequence[str]:
        return ("nhwc",)

    def pixel_floats(self, problem: Problem) -> int:
        return 8 * max(problem.group_c, problem.group_k)

    def buffers(self, problem: Problem, tile: Tile, layout: str) -> tuple[int, ...]:
        # The steps write to the last two in turn, which keeps a block's footprint small.
        c, k = tile.groups * problem.group_c, tile.groups * problem.group_k
        return (
            weight_floats(problem, problem.weight_layout),
            16 * problem.k * problem.group_c,
            tile.pixels * max(4 * c, k),
            tile.pixels * 4 * max(c, k),
        )

    def work(self, problem: Problem, schedule: Schedule, device: Device) -> Work:
        tile, count = schedule.tile, schedule.tile.count(problem)
        patches = problem.n * ceil_div(problem.p, 2) * ceil_div(problem.q, 2)
        inputs, outputs, filters = patches * problem.c, patches * problem.k, problem.k * problem.group_c
        per_block = patches * ceil_div(problem.groups, tile.groups) / count
        products = 16 * count * tile.groups
        halo = 1 + 2 / tile.rows
        compute_us = products * estimates.product_us(device, per_block, problem.group_k, problem.group_c)
        compute_us += estimates.product_us(device, 16, filters, 9) + estimates.product_us(
            device, 4, outputs, 16
        )
        copy_us = estimates.gather_us(problem, 4 * halo * inputs, "nhwc", 2)
        copy_us += estimates.copy_us(4 * outputs, problem.k) + estimates.store_us(problem, "nhwc")
        return Work(
            flops=32 * outputs * problem.group_c + 288 * filters + 128 * outputs + (16 + 8 * halo) * inputs,
            fill=problem.n * problem.p * problem.q / (4 * patches),
            compute_us=compute_us + (16 + 8 * halo) * inputs * Fit.arithmetic_us,
            copy_us=copy_us + estimates.weights_us(problem, schedule.buffers[0]),
            steps=1 + 10 * count,
        )

    def run(self, problem: Problem, schedule: Schedule, buffers: list[Array], operands: Operands) -> None:
        filters = _transform_filters(problem, operands.w, buffers[0], buffers[1])
        first, second = buffers[2:]
        for block in schedule.tile.blocks(problem):
            out = block.outputs(problem, operands.out)
            n, k, p, q = out.shape
            rows, columns, groups = ceil_div(p, 2), ceil_div(q, 2), k // problem.group_k
            x = block.inputs(problem, operands.x)
            inputs = _transform_input(x, block.corner(problem), (rows, columns), first, second)
            products = shaped(second, 16, n * rows * columns, groups, problem.group_k)
            by_group = inputs.reshape(16, -1, groups, problem.group_c).swapaxes(1, 2)
            blas.multiply(by_group, filters[:, block.groups], products.swapaxes(1, 2))
            corners = shaped(first, 2, 2, n, rows, columns, k)
            blas.multiply(_OUTPUT_TRANSFORM, products.reshape(16, -1), corners.reshape(4, -1))
            patches = shaped(second, n, rows, 2, columns, 2, k)
            copy(corners.transpose(2, 3, 0, 4, 1, 5), patches)
            sums = patches.reshape(n, 2 * rows, 2 * columns, k).transpose(0, 3, 1, 2)[:, :, :p, :q]
            finish(problem, sums, operands.bias, block.filters(problem), out)


def _transform_filters(problem: Problem, w: Array, packed: Array, buffer: Array) -> Array:
    """16 x groups x channels x filters."""
    weights = weights_in(problem.weight_layout, w, packed)
    transformed = shaped(buffer, 16, problem.k, problem.group_c)
    if problem.weight_layout == "nchw" or problem.group_c == 1:
        blas.multiply(_FILTER_TRANSFORM, weights.reshape(-1, 9).T, transformed.reshape(16, -1))
    else:
        blas.multiply(_FILTER_TRANSFORM, weights.reshape(problem.k, 9, -1), transformed.swapaxes(0, 1))
    return transformed.reshape(16, problem.groups, problem.group_k, -1).swapaxes(2, 3)


def _transform_input(x: Array, corner: Sides, patches: Sides, first: Array, second: Array) -> Array:
    """4 x 4 x images x rows x columns x channels, in `first`."""
    (n, c), (rows, columns) = x.shape[:2], patches
    even, odd = shaped(first, 2, n, 2 * rows + 2, columns + 1, c)
    gather(x, corner, (1, 2), even.transpose(0, 3, 1, 2))
    gather(x, (corner[0], corner[1] + 1), (1, 2), odd.transpose(0, 3, 1, 2))
    across = shaped(second, 4, n, 2 * rows + 2, columns, c)
    _combine(even[:, :, :-1], odd[:, :, :-1], even[:, :, 1:], odd[:, :, 1:], across)
    both = shaped(first, 4, 4, n, rows, columns, c)
    _combine(across[:, :, :-2:2], across[:, :, 1:-2:2], across[:, :, 2::2], across[:, :, 3::2], both)
    return both


def _combine(d0: Array, d1: Array, d2: Array, d3: Array, out: Array) -> None:
    """The input transform along one axis."""
    np.subtract(d0, d2, out=out[0])
    np.add(d1, d2, out=out[1])
    np.subtract(d2, d1, out=out[2])
    np.subtract(d1, d3, out=out[3])
