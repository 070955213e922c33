"""The input gradient in tiles of a fixed size: it accepts every problem and has no workspace.

The pixels that lie a stride apart form a phase. One phase meets the same taps everywhere, so it is a
convolution with stride 1 over the output's gradient. A phase that meets no tap is zero, plus the bias.
"""

from itertools import product

from algosel.algorithms.contract import INPUT_GRAD_2D, ceil_div
from algosel.algorithms.cpu.blocks import gather, matrices, pieces, planes, shaped
from algosel.algorithms.cpu.epilogue import finish
from algosel.algorithms.cpu.gradients import Cut, DirectGradient, within
from algosel.backends.cpu import blas, storage
from algosel.backends.cpu.storage import Array
from algosel.problem import Problem

Taps = list[tuple[int, int]]  # along one axis: a tap, and how far the gradient's pixel is from the phase's


class DirectDgrad(DirectGradient):
    name = "direct_dgrad"
    family = "direct"
    scope = INPUT_GRAD_2D

    def walked(self, problem: Problem) -> Problem:
        """The largest phase."""
        h, w = ceil_div(problem.h, problem.stride[0]), ceil_div(problem.w, problem.stride[1])
        return Problem(n=problem.n, c=problem.c, h=h, w=w, k=problem.k, r=1, s=1, groups=problem.groups)

    def run(self, problem: Problem, cut: Cut, buffers: list[Array], arrays: dict[str, Array]) -> None:
        for (top, rows), (left, columns) in product(_phases(problem, 0), _phases(problem, 1)):
            phase = arrays["input"][:, :, top :: problem.stride[0], left :: problem.stride[1]]
            for block, channels in product(
                cut.tile.blocks(cut.walked), pieces(problem.group_c, cut.channels)
            ):
                which = within(block.groups, problem.group_c, channels)
                out = phase[block.images, which, block.rows, block.columns]
                if not out.size:  # later phases can be a row or a column short
                    continue
                sums = planes(buffers[0], problem.layout, *out.shape)
                sums.fill(0)
                for filters in pieces(problem.group_k, cut.filters):
                    some = within(block.groups, problem.group_k, filters)
                    dy, w = arrays["output"][block.images, some], arrays["weight"][some, channels]
                    for (r, down), (s, across) in product(rows, columns):
                        seen = planes(buffers[1], problem.layout, *dy.shape[:2], *out.shape[2:])
                        gather(dy, (block.rows.start + down, block.columns.start + across), (1, 1), seen)
                        _add_tap(problem, w[:, :, r, s], seen, buffers, sums)
                finish(problem, sums, arrays.get("bias"), which, out)


def _phases(problem: Problem, axis: int) -> list[tuple[int, Taps]]:
    """Each phase's first pixel, with its taps."""
    stride = problem.stride[axis]
    taps: list[Taps] = [[] for _ in range(min(stride, problem.input_shape[2 + axis]))]
    for tap in range(problem.weight_shape[2 + axis]):
        steps, first = divmod(tap * problem.dilation[axis] - problem.pad[axis], stride)
        if first < len(taps):
            taps[first].append((tap, -steps))
    return list(enumerate(taps))


def _add_tap(problem: Problem, w: Array, seen: Array, buffers: list[Array], sums: Array) -> None:
    groups = sums.shape[1] // w.shape[1]
    tap, term = shaped(buffers[2], *w.shape), planes(buffers[3], problem.layout, *sums.shape)
    storage.widen(w, tap)
    transposed = tap.reshape(groups, -1, w.shape[1]).swapaxes(1, 2)
    blas.multiply(transposed, matrices(seen, groups), matrices(term, groups))
    sums += term
