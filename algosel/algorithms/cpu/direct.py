"""The sum as it is written, in tiles of a fixed size: it accepts every problem and has no workspace."""

from dataclasses import dataclass

import numpy as np

from algosel.algorithms.contract import FORWARD_2D, Candidate, ceil_div
from algosel.algorithms.cpu import estimates
from algosel.algorithms.cpu.blocks import Block, even_share, gather, matrices, pieces, planes, shaped, tile_of
from algosel.algorithms.cpu.common import CpuAlgorithm, Operands, Schedule
from algosel.algorithms.cpu.epilogue import finish
from algosel.algorithms.cpu.estimates import Fit, Work
from algosel.backends.cpu import blas, storage
from algosel.backends.cpu.storage import Array
from algosel.device import Device
from algosel.problem import Problem


@dataclass(frozen=True)
class Config:
    channels: int  # the most input or output channels in a tile
    pixels: int  # in a tile of that many channels

    @property
    def id(self) -> str:
        return f"{self.channels}x{self.pixels}"


@dataclass(frozen=True, kw_only=True, slots=True)
class DirectSchedule(Schedule):
    channels: int  # of one group, at a time
    filters: int  # likewise; a tile of several groups holds them whole


class Direct(CpuAlgorithm[Config, DirectSchedule]):
    name = "direct"
    family = "direct"
    scope = FORWARD_2D

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        candidate = self.costed(problem, Config(128, 384), device)
        # The tiles stay under 1 MiB whatever the problem: they are to this what registers are to a kernel.
        candidate.cost.workspace_bytes = 0
        return [candidate]

    def schedule(self, problem: Problem, config: Config, device: Device) -> DirectSchedule:
        channels = even_share(problem.group_c, config.channels)
        filters = even_share(problem.group_k, config.channels)
        groups = even_share(problem.groups, config.channels // max(problem.group_c, problem.group_k))
        tile = tile_of(problem, groups, config.channels * config.pixels // (groups * max(channels, filters)))
        sums = groups * filters * tile.pixels
        return DirectSchedule(
            tile=tile,
            layout=problem.layout,
            buffers=(groups * channels * tile.pixels, groups * filters * channels, sums, sums),
            temporary_floats=0,
            channels=channels,
            filters=filters,
        )

    def work(self, problem: Problem, schedule: DirectSchedule, device: Device) -> Work:
        tile, channels, filters = schedule.tile, schedule.channels, schedule.filters
        passes = ceil_div(problem.group_k, filters) * ceil_div(problem.group_c, channels)
        taps = tile.count(problem) * passes * problem.r * problem.s
        seen, weights, sums, _ = schedule.buffers
        product_us = tile.groups * estimates.product_us(device, filters, tile.pixels, channels)
        gather_us = estimates.gather_us(problem, seen, problem.layout, problem.stride[1])
        return Work(
            flops=problem.flops,
            compute_us=taps * (product_us + sums * Fit.arithmetic_us),
            copy_us=taps * (gather_us + estimates.weights_us(problem, weights))
            + estimates.store_us(problem, problem.layout),
            steps=2 * taps + tile.count(problem),
        )

    def run(
        self, problem: Problem, schedule: DirectSchedule, buffers: list[Array], operands: Operands
    ) -> None:
        for block in schedule.tile.blocks(problem):
            for filters in pieces(problem.group_k, schedule.filters):
                which = _within(block.groups, problem.group_k, filters)
                out = operands.out[block.images, which, block.rows, block.columns]
                sums = planes(buffers[3], problem.layout, *out.shape)
                sums.fill(0)
                for channels in pieces(problem.group_c, schedule.channels):
                    x = operands.x[block.images, _within(block.groups, problem.group_c, channels)]
                    _add_taps(problem, block, x, operands.w[which, channels], buffers, sums)
                finish(problem, sums, operands.bias, which, out)


def _within(groups: slice, group_size: int, part: slice) -> slice:
    """The channels of part of one group, or of several whole ones."""
    return slice(groups.start * group_size + part.start, (groups.stop - 1) * group_size + part.stop)


def _add_taps(problem: Problem, block: Block, x: Array, w: Array, buffers: list[Array], sums: Array) -> None:
    groups = block.groups.stop - block.groups.start
    seen = planes(buffers[0], problem.layout, *x.shape[:2], *sums.shape[2:])
    tap = shaped(buffers[1], *w.shape[:2])
    term = planes(buffers[2], problem.layout, *sums.shape)
    product = tap.reshape(groups, -1, w.shape[1]), matrices(seen, groups), matrices(term, groups)
    top, left = block.corner(problem)
    for r, s in np.ndindex(problem.r, problem.s):
        gather(x, (top + r * problem.dilation[0], left + s * problem.dilation[1]), problem.stride, seen)
        storage.widen(w[:, :, r, s], tap)
        blas.multiply(*product)
        sums += term
