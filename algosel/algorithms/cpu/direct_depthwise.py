"""Depthwise layers as one `einsum` over sliding windows, which multiplies and adds in a single pass.

The scratch is channels-last and the filters are repeated along a row, so that at stride 1 the inner
loop runs over a whole row of all channels, however small the image is.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from algosel.algorithms.contract import FORWARD_2D
from algosel.algorithms.cpu import estimates
from algosel.algorithms.cpu.blocks import Tile, gather, pieces, planes, shaped, window_size
from algosel.algorithms.cpu.common import ChunkedAlgorithm, Operands, Schedule
from algosel.algorithms.cpu.epilogue import can_sum_in_output, finish
from algosel.algorithms.cpu.estimates import Fit, Work
from algosel.backends.cpu import storage
from algosel.backends.cpu.storage import Array
from algosel.device import Device
from algosel.problem import Problem


class DirectDepthwise(ChunkedAlgorithm):
    name = "direct_depthwise"
    family = "direct"
    scope = FORWARD_2D
    sizes_kib = (1024, 4096)

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return None if problem.group_c == 1 else f"needs one channel per group, not {problem.group_c}"

    def layouts(self, problem: Problem) -> Sequence[str]:
        return ("nhwc",)

    def pixel_floats(self, problem: Problem) -> int:
        return problem.stride[0] * problem.stride[1] + 1

    def buffers(self, problem: Problem, tile: Tile, layout: str) -> tuple[int, ...]:
        height, width = window_size(problem, tile.rows, tile.columns)
        taps = problem.terms * tile.groups
        sums = 0 if _sums_in_output(problem) else tile.pixels * tile.groups
        return tile.images * height * width * tile.groups, taps, taps * _repeats(problem, tile), sums

    def work(self, problem: Problem, schedule: Schedule, device: Device) -> Work:
        tile = schedule.tile
        passes = tile.count(problem) * problem.group_k
        loop = tile.groups * _repeats(problem, tile)
        copy_us = estimates.gather_us(problem, passes * schedule.buffers[0], "nhwc")
        copy_us += estimates.copy_us(problem.k * problem.terms * _repeats(problem, tile), tile.groups)
        return Work(
            flops=problem.flops,
            compute_us=problem.flops / 2 * (Fit.term_us + Fit.loop_us / loop),
            copy_us=copy_us + (0 if _sums_in_output(problem) else estimates.store_us(problem, "nhwc")),
            steps=1 + 3 * passes,
        )

    def run(self, problem: Problem, schedule: Schedule, buffers: list[Array], operands: Operands) -> None:
        tile, multiplier = schedule.tile, problem.group_k
        for groups in pieces(problem.groups, tile.groups):
            count = groups.stop - groups.start
            taps = shaped(buffers[1], problem.r, problem.s, 1, count)
            repeated = shaped(buffers[2], problem.r, problem.s, _repeats(problem, tile), count)
            for first in range(multiplier):
                filters = slice(groups.start * multiplier + first, groups.stop * multiplier, multiplier)
                storage.widen(operands.w[filters].transpose(2, 3, 1, 0), taps)
                repeated[...] = taps
                for block in tile.blocks(problem, groups):
                    out = operands.out[block.images, filters, block.rows, block.columns]
                    size = window_size(problem, *out.shape[2:])
                    window = planes(buffers[0], "nhwc", len(out), count, *size)
                    gather(block.inputs(problem, operands.x), block.corner(problem), (1, 1), window)
                    sums = out if _sums_in_output(problem) else planes(buffers[3], "nhwc", *out.shape)
                    _slide(problem, window, repeated, sums)
                    finish(problem, sums, operands.bias, filters, out)


def _sums_in_output(problem: Problem) -> bool:
    return problem.layout == "nhwc" and can_sum_in_output(problem) and problem.group_k == 1


def _repeats(problem: Problem, tile: Tile) -> int:
    return tile.columns if problem.stride[1] == 1 else 1


def _slide(problem: Problem, window: Array, taps: Array, sums: Array) -> None:
    n, c, p, q = sums.shape
    image, channel, row, column = window.strides
    (stride_h, stride_w), (dilation_h, dilation_w) = problem.stride, problem.dilation
    strides = channel, column * stride_w, row * stride_h, image, column * dilation_w, row * dilation_h
    windows = as_strided(window, (c, q, p, n, problem.s, problem.r), strides)
    # Fortran order fixes the loops, innermost first; left to itself, einsum puts the short ones inside.
    np.einsum("cqpnsr,cqsr->cqpn", windows, taps[:, :, :q].T, out=sums.transpose(1, 3, 2, 0), order="F")
