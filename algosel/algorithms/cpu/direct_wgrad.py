"""The weight gradient in tiles of a fixed size: it accepts every problem and has no workspace.

Each tap is a product over the pixels. The tiles' products are added in float64, so that a sum of millions
of terms is as accurate as one tile's.
"""

from itertools import product

import numpy as np

from algosel.algorithms.contract import WEIGHT_GRAD_2D
from algosel.algorithms.cpu.blocks import Block, gather, matrices, pieces, planes, shaped
from algosel.algorithms.cpu.gradients import Cut, DirectGradient, within
from algosel.backends.cpu import blas, storage
from algosel.backends.cpu.storage import Array
from algosel.problem import Problem


class DirectWgrad(DirectGradient):
    name = "direct_wgrad"
    family = "direct"
    scope = WEIGHT_GRAD_2D

    def walked(self, problem: Problem) -> Problem:
        return problem

    def run(self, problem: Problem, cut: Cut, buffers: list[Array], arrays: dict[str, Array]) -> None:
        for groups, filters in product(
            pieces(problem.groups, cut.tile.groups), pieces(problem.group_k, cut.filters)
        ):
            which, blocks = within(groups, problem.group_k, filters), list(cut.tile.blocks(problem, groups))
            dy = arrays["output"][:, which]
            if problem.bias:
                parts = (_widened(problem, dy, each, buffers[1]) for each in blocks)
                total = sum(each.sum((0, 2, 3), np.float64) for each in parts)
                arrays["bias"][which] = storage.to_storage(total, problem.precision)
            for channels in pieces(problem.group_c, cut.channels):
                x = arrays["input"][:, within(groups, problem.group_c, channels)]
                for r, s in np.ndindex(problem.r, problem.s):
                    sums = _tap(problem, blocks, x, dy, (r, s), buffers)
                    arrays["weight"][which, channels, r, s] = storage.to_storage(sums, problem.precision)


def _widened(problem: Problem, dy: Array, block: Block, buffer: Array) -> Array:
    part = dy[block.images, :, block.rows, block.columns]
    return gather(part, (0, 0), (1, 1), planes(buffer, problem.layout, *part.shape))


def _tap(
    problem: Problem, blocks: list[Block], x: Array, dy: Array, tap: tuple[int, int], buffers: list[Array]
) -> Array:
    """Filters by channels, over all pixels."""
    groups = blocks[0].groups.stop - blocks[0].groups.start
    term = shaped(buffers[2], groups, dy.shape[1] // groups, x.shape[1] // groups)
    sums = np.zeros(term.shape)
    for block in blocks:
        part, (top, left) = _widened(problem, dy, block, buffers[1]), block.corner(problem)
        seen = planes(buffers[0], problem.layout, len(part), x.shape[1], *part.shape[2:])
        corner = top + tap[0] * problem.dilation[0], left + tap[1] * problem.dilation[1]
        gather(x[block.images], corner, problem.stride, seen)
        blas.multiply(matrices(part, groups), matrices(seen, groups).swapaxes(1, 2), term)
        sums += term
    return sums.reshape(dy.shape[1], -1)
