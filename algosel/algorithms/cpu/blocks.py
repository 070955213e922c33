"""Cutting the output into blocks, and moving the data that a block needs.

Arrays keep their logical NCHW shape throughout; a layout is only a matter of strides.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from algosel.algorithms.contract import ceil_div
from algosel.backends.cpu import storage
from algosel.backends.cpu.storage import Array
from algosel.problem import Problem, Sides

_SHORT_RUN_BYTES = 1024  # beyond this, NumPy's cost per inner loop no longer shows
_SMALL_COPY = 8192  # elements; below this, looking for runs costs more than it saves


@dataclass(frozen=True, slots=True)
class Block:
    """A box of the output. Its pixels are consecutive: whole images, whole rows or part of one row."""

    groups: slice
    images: slice
    rows: slice
    columns: slice

    def inputs(self, problem: Problem, x: Array) -> Array:
        """The whole planes that it reads."""
        return x[self.images, _scaled(self.groups, problem.group_c)]

    def filters(self, problem: Problem) -> slice:
        return _scaled(self.groups, problem.group_k)

    def outputs(self, problem: Problem, out: Array) -> Array:
        return out[self.images, self.filters(problem), self.rows, self.columns]

    def corner(self, problem: Problem) -> Sides:
        """Where its first window starts in the input; negative in the padding."""
        return (
            self.rows.start * problem.stride[0] - problem.pad[0],
            self.columns.start * problem.stride[1] - problem.pad[1],
        )


@dataclass(frozen=True, slots=True)
class Tile:
    """The size of the blocks. The last one along each axis may be smaller."""

    groups: int
    images: int
    rows: int
    columns: int

    @property
    def pixels(self) -> int:
        return self.images * self.rows * self.columns

    def count(self, problem: Problem) -> int:
        per_image = ceil_div(problem.p, self.rows) * ceil_div(problem.q, self.columns)
        return ceil_div(problem.groups, self.groups) * ceil_div(problem.n, self.images) * per_image

    def blocks(self, problem: Problem, groups: slice | None = None) -> Iterator[Block]:
        """All blocks, or those of one range of groups."""
        for some_groups in [groups] if groups else pieces(problem.groups, self.groups):
            for images in pieces(problem.n, self.images):
                for rows in pieces(problem.p, self.rows):
                    for columns in pieces(problem.q, self.columns):
                        yield Block(some_groups, images, rows, columns)


def tile_of(problem: Problem, groups: int, pixels: int, granule: Sides = (1, 1)) -> Tile:
    """An even cut into about `pixels` or fewer, made of whole granules and at least one."""
    height, width = ceil_div(problem.p, granule[0]), ceil_div(problem.q, granule[1])
    cells = pixels // (granule[0] * granule[1])
    return Tile(
        even_share(problem.groups, groups),
        even_share(problem.n, cells // (height * width)),
        even_share(height, cells // width) * granule[0],
        even_share(width, cells) * granule[1],
    )


def even_share(total: int, most: int) -> int:
    """The size of the fewest near-equal pieces of at most `most`; never under one."""
    return ceil_div(total, ceil_div(total, max(1, most)))


def pieces(total: int, size: int) -> Iterator[slice]:
    for start in range(0, total, size):
        yield slice(start, min(total, start + size))


def _scaled(part: slice, factor: int) -> slice:
    return slice(part.start * factor, part.stop * factor)


def window_size(problem: Problem, rows: int, columns: int) -> Sides:
    """The padded input that `rows x columns` outputs read."""
    stride, span = problem.stride, problem.span
    return (rows - 1) * stride[0] + span[0], (columns - 1) * stride[1] + span[1]


def phases(taps: int, stride: int, dilation: int) -> Sides:
    """Along one axis: into how many phases the taps fall, and how far apart those of one phase lie.

    Taps `i, i + count, ...` read the same every-`stride`-th subsample of the input, at shifts that are
    `gap` apart. On those subsamples a strided convolution has stride 1.
    """
    common = math.gcd(stride, dilation)
    return min(taps, stride // common), dilation // common


def shaped(buffer: Array, *shape: int) -> Array:
    return buffer[: math.prod(shape)].reshape(shape)


def planes(buffer: Array, layout: str, n: int, c: int, h: int, w: int) -> Array:
    """The start of `buffer` as NCHW. Planar images lie CNHW, so that `matrices` can join them."""
    if layout == "nhwc":
        return shaped(buffer, n, h, w, c).transpose(0, 3, 1, 2)
    return shaped(buffer, c, n, h, w).transpose(1, 0, 2, 3)


def matrices(images: Array, groups: int) -> Array:
    """A view as groups x channels x pixels, of `planes` or of a block that is NHWC or one image."""
    return images.transpose(1, 0, 2, 3).reshape(groups, images.shape[1] // groups, -1)


def gather(x: Array, corner: Sides, step: Sides, target: Array) -> Array:
    """Fill `target` with every `step`-th pixel of `x` from `corner` on, and zeros where that is outside."""
    rows, from_rows = _overlap(corner[0], step[0], target.shape[2], x.shape[2])
    columns, from_columns = _overlap(corner[1], step[1], target.shape[3], x.shape[3])
    inside = target[:, :, rows, columns]
    if inside.size < target.size:
        target.fill(0)  # faster than four thin borders
    if inside.size:
        copy(x[:, :, from_rows, from_columns], inside)
    return target


def _overlap(start: int, step: int, count: int, size: int) -> tuple[slice, slice]:
    first = max(0, ceil_div(-start, step))
    stop = max(first, min(count, ceil_div(size - start, step)))
    return slice(first, stop), slice(start + first * step, start + stop * step, step)


def copy(source: Array, target: Array) -> None:
    """Copy any precision into float32. Short contiguous runs move as single elements, which is faster."""
    if source.dtype != target.dtype or target.size < _SMALL_COPY:
        storage.widen(source, target)
        return
    source, target = source.squeeze(), target.squeeze()
    order = sorted(range(target.ndim), key=target.strides.__getitem__, reverse=True)
    source, target = source.transpose(order), target.transpose(order)
    outer, run_bytes = target.ndim, target.itemsize
    while outer and source.strides[outer - 1] == target.strides[outer - 1] == run_bytes:
        outer -= 1
        run_bytes *= target.shape[outer]
    if target.itemsize < run_bytes <= _SHORT_RUN_BYTES:
        shape, run = (*target.shape[:outer], -1), np.dtype((np.void, run_bytes))
        source, target = source.reshape(shape).view(run), target.reshape(shape).view(run)
    target[...] = source


def weight_floats(problem: Problem, layout: str) -> int:
    """The scratch that `weights_in` needs."""
    same_order = layout == problem.weight_layout or 1 in (problem.group_c, problem.r * problem.s)
    return 0 if same_order and problem.element_bytes == 4 else problem.k * problem.terms


def weights_in(layout: str, w: Array, buffer: Array) -> Array:
    """The filters in float32, with the axes of `layout`: KCRS or KRSC, contiguous."""
    ordered = w if layout == "nchw" else w.transpose(0, 2, 3, 1)
    if not buffer.size:
        return ordered
    packed = shaped(buffer, *ordered.shape)
    storage.widen(ordered, packed)
    return packed
