"""Cuts an image whose packed copy would not fit the workspace into bands, which are convolved in turn."""

from collections.abc import Iterator
from dataclasses import replace
from math import gcd
from typing import NamedTuple

from algosel.algorithms.contract import ceil_div
from algosel.algorithms.cuda.gemm.job import Gemm, even_chunk
from algosel.problem import Problem

_ALIGNED_PIXELS = 8  # a band's output then starts on 16 bytes, in either layout
_LONGEST_SPAN = 128  # what TMA unrolls with no padding after it


class Band(NamedTuple):
    gemm: Gemm
    first_input: int  # pixels into the image
    first_output: int


class Bands(NamedTuple):
    """Runs of `size` output rows, or of `size` columns if the image is a single row."""

    axis: int
    size: int
    number: int

    def largest(self, problem: Problem, whole: Gemm) -> Gemm:
        reach = (self.size - 1) * problem.stride[self.axis] + problem.span[self.axis]
        return self._cut(whole, min(reach, (problem.h, problem.w)[self.axis]), self.size, 0, 0)

    def each(self, problem: Problem, whole: Gemm) -> Iterator[Band]:
        """`whole` is the job of one image."""
        axis = self.axis
        inputs, outputs = (problem.h, problem.w)[axis], (problem.p, problem.q)[axis]
        input_line, output_line = _lines(problem, axis)
        for first in range(0, outputs, self.size):
            size = min(self.size, outputs - first)
            start = first * problem.stride[axis] - problem.pad[axis]
            end = start + (size - 1) * problem.stride[axis] + problem.span[axis]
            low, high = max(start, 0), min(end, inputs)
            gemm = self._cut(whole, high - low, size, low - start, end - high)
            yield Band(gemm, low * input_line, first * output_line)

    def _cut(self, whole: Gemm, inputs: int, outputs: int, before: int, after: int) -> Gemm:
        if self.axis == 0:
            pad, pad_after = (before, whole.pad[1]), (after, whole.pad_after[1])
            return replace(whole, h=inputs, p=outputs, pad=pad, pad_after=pad_after)
        pad, pad_after = (whole.pad[0], before), (whole.pad_after[0], after)
        return replace(whole, w=inputs, q=outputs, pad=pad, pad_after=pad_after)


def _lines(problem: Problem, axis: int) -> tuple[int, int]:
    """The input's and the output's pixels in one step along the axis."""
    return (problem.w, problem.q) if axis == 0 else (1, 1)


def bands_of(problem: Problem, most_pixels: int) -> Bands | None:
    """Equal ones that read at most `most_pixels`, or else the smallest; None if the image cannot be cut."""
    axis = int(problem.h == problem.p == 1)
    outputs, span = (problem.p, problem.q)[axis], problem.span[axis]
    if problem.pad_after[axis] >= span or span > _LONGEST_SPAN:  # a band might hold nothing but padding
        return None
    input_line, output_line = _lines(problem, axis)
    unit = _ALIGNED_PIXELS // gcd(_ALIGNED_PIXELS, output_line)
    fitting = (most_pixels // input_line - span) // problem.stride[axis] + 1
    size = unit * even_chunk(ceil_div(outputs, unit), fitting // unit)
    return Bands(axis, size, ceil_div(outputs, size)) if size < outputs else None
