"""The problems that a model was trained on, and how far another one lies from them."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from algosel.problem import LAYOUTS, PRECISIONS, Problem

if TYPE_CHECKING:  # a dispatch needs none of the workloads' readers
    from algosel.workloads import LayerKey

# c h w k r s, stride, pad and dilation as pairs, groups, then n, precision and layout.
_FIELDS, _LAYER_FIELDS = 16, 13
_BEYOND = 1.5  # times the most, or under the least, in training
_FAR = 3.0  # doublings, as a straight line over `_SIZES`
_COMPARED_AT_ONCE = 4096
_SIZES = (
    "batch size", "image height", "image width", "number of channels in a group",
    "number of filters in a group", "number of groups", "filter height", "filter width", "stride", "dilation",
    "number of multiplications",
)  # fmt: skip


def _row(problem: Problem) -> tuple[int, ...]:
    return (
        problem.c, problem.h, problem.w, problem.k, problem.r, problem.s, *problem.stride, *problem.pad,
        *problem.dilation, problem.groups, problem.n, PRECISIONS.index(problem.precision),
        LAYOUTS.index(problem.layout),
    )  # fmt: skip


def _sizes(table: NDArray[Any]) -> NDArray[np.float64]:
    """A row for each of `_SIZES`."""
    c, h, w, k, r, s, stride_h, stride_w, _, _, dilation_h, dilation_w, groups, n, *_ = table.astype(float)
    products = n * np.ceil(h / stride_h) * np.ceil(w / stride_w) * k * c / groups * r * s
    stride, dilation = np.maximum(stride_h, stride_w), np.maximum(dilation_h, dilation_w)
    return np.array([n, h, w, c / groups, k / groups, groups, r, s, stride, dilation, products])


class Seen:
    """`table` has a column for each problem, since it compresses best that way."""

    def __init__(self, table: NDArray[np.int32]) -> None:
        if table.dtype != np.int32 or table.ndim != 2 or len(table) != _FIELDS or not table.size:
            raise ValueError("its table of problems has the wrong shape")
        if table.min() < 0 or not (table[:8].all() and table[10:14].all()):
            raise ValueError("its table of problems holds impossible sizes")
        self.table = table

    @staticmethod
    def of(problems: Iterable[Problem], earlier: "Seen | None" = None) -> "Seen":
        rows = np.array([*map(_row, problems), *(earlier.table.T if earlier else ())], np.int32)
        return Seen(np.ascontiguousarray(np.unique(rows, axis=0).T))

    @cached_property
    def layers(self) -> frozenset["LayerKey"]:
        return frozenset(
            (c, h, w, k, r, s, (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w), groups)
            for c, h, w, k, r, s, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, groups in (
                self.table[:_LAYER_FIELDS].T.tolist()
            )
        )

    def novelty(self, problem: Problem) -> tuple[str, ...]:
        row = np.array(_row(problem))
        sizes, reasons = _sizes(row), []
        if tuple(row[-2:].tolist()) not in self._modes:
            reasons.append(f"the model was trained on no {problem.precision} problem in {problem.layout}")
        for name, size, least, most in zip(_SIZES, sizes, *self._ranges, strict=True):
            if not least / _BEYOND <= size <= most * _BEYOND:
                reasons.append(
                    f"the {name}, {_spelled(size)}, is outside the model's training data "
                    f"({_spelled(least)} to {_spelled(most)})"
                )
        if not reasons and self._is_far(sizes):
            reasons.append("the model was trained on no problem that combines sizes like these")
        return tuple(reasons)

    def _is_far(self, sizes: NDArray[np.float64]) -> bool:
        own = np.log2(sizes[:-1, None], dtype=np.float32)
        for doublings in self._doublings:
            apart = doublings - own
            if np.einsum("ij,ij->j", apart, apart).min() <= _FAR**2:
                return False
        return True

    @cached_property
    def _modes(self) -> set[tuple[int, int]]:
        return set(zip(*self.table[-2:].tolist(), strict=True))

    @cached_property
    def _ranges(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        sizes = _sizes(self.table)
        return sizes.min(axis=1), sizes.max(axis=1)

    @cached_property
    def _doublings(self) -> list[NDArray[np.float32]]:
        """In interleaved parts, since the first nearly always holds a neighbour."""
        doublings = np.log2(_sizes(self.table)[:-1], dtype=np.float32)
        parts = -(-doublings.shape[1] // _COMPARED_AT_ONCE)
        return [doublings[:, part::parts].copy() for part in range(parts)]


def _spelled(size: float) -> str:
    return f"{size:,.0f}" if size < 1e7 else f"{size:.1e}"
