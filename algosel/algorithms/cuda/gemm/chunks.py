"""Cuts a job whose packed copy would not fit the workspace: into runs of images, or into bands of one."""

from collections.abc import Iterator
from dataclasses import replace
from math import gcd
from typing import NamedTuple

from algosel.algorithms.contract import ceil_div
from algosel.algorithms.cuda.gemm.job import Gemm, even_chunk
from algosel.problem import ELEMENT_BYTES, Operand, Sides

_ALIGNED_PIXELS = 8  # a band's output then starts on 16 bytes, in either layout
_LONGEST_REACH = 128  # what TMA unrolls with no padding after it


class Chunk(NamedTuple):
    gemm: Gemm
    first_image: int
    first_input: int = 0  # pixels into that image
    first_output: int = 0

    def input_at(self, operand: Operand) -> int:
        """Bytes into the array that the windows lie on."""
        return _offset_bytes(operand, self.first_image, self.first_input)

    def output_at(self, operand: Operand) -> int:
        return _offset_bytes(operand, self.first_image, self.first_output)


class Chunks(NamedTuple):
    images: int  # in all
    whole: Gemm  # a run of them
    band: int = 0  # output rows, or columns if the image is a single row; 0 if images are not cut

    @property
    def number(self) -> int:
        runs = ceil_div(self.images, self.whole.n)
        return runs * ceil_div(_outputs(self.whole), self.band) if self.band else runs

    @property
    def largest(self) -> Gemm:
        gemm, axis = self.whole, _axis(self.whole)
        if not self.band:
            return gemm
        inputs = (self.band - 1) * gemm.stride[axis] + gemm.reach[axis]
        return _cut(gemm, min(inputs, (gemm.h, gemm.w)[axis]), self.band, 0, 0)

    def each(self) -> Iterator[Chunk]:
        for image in range(0, self.images, self.whole.n):
            if self.band:
                yield from (self._band(image, first) for first in range(0, _outputs(self.whole), self.band))
            else:
                yield Chunk(replace(self.whole, n=min(self.whole.n, self.images - image)), image)

    def _band(self, image: int, first: int) -> Chunk:
        """One that lies wholly on padding is given the nearest input, which it does not read."""
        gemm, axis = self.whole, _axis(self.whole)
        inputs, size = (gemm.h, gemm.w)[axis], min(self.band, _outputs(gemm) - first)
        start = first * gemm.stride[axis] - gemm.pad[axis]
        low = min(max(start, 0), inputs - 1)
        high = max(min(start + (size - 1) * gemm.stride[axis] + gemm.reach[axis], inputs), low + 1)
        input_line, output_line = _lines(gemm)
        return Chunk(
            _cut(gemm, high - low, size, low - start, first), image, low * input_line, first * output_line
        )


def chunks_of(images: int, whole: Gemm, most_pixels: int | None) -> Chunks:
    """Bands are equal and read at most `most_pixels`, or else are the smallest that can be cut."""
    if most_pixels is None or most_pixels >= whole.h * whole.w:
        return Chunks(images, whole)
    axis, outputs, (input_line, output_line) = _axis(whole), _outputs(whole), _lines(whole)
    reach, unit = whole.reach[axis], _ALIGNED_PIXELS // gcd(_ALIGNED_PIXELS, output_line)
    fitting = (most_pixels // input_line - reach) // whole.stride[axis] + 1
    size = unit * even_chunk(ceil_div(outputs, unit), fitting // unit)
    return Chunks(images, whole, size if size < outputs and reach <= _LONGEST_REACH else 0)


def _axis(gemm: Gemm) -> int:
    return int(gemm.h == (gemm.phases.result[0] if gemm.phases else gemm.p) == 1)


def _outputs(gemm: Gemm) -> int:
    return (gemm.p, gemm.q)[_axis(gemm)]


def _lines(gemm: Gemm) -> tuple[int, int]:
    """The input's and the result's pixels in one step along the axis."""
    width, spread = (gemm.phases.result[1], gemm.phases.stride) if gemm.phases else (gemm.q, (1, 1))
    return (1, spread[1]) if _axis(gemm) else (gemm.w, spread[0] * width)


def _cut(gemm: Gemm, inputs: int, outputs: int, before: int, first: int) -> Gemm:
    axis, phases = _axis(gemm), gemm.phases

    def along(sides: Sides, value: int) -> tuple[int, int]:
        return (sides[0], value) if axis else (value, sides[1])

    if phases:
        left = phases.result[axis] - first * phases.stride[axis]
        phases = phases._replace(result=along(phases.result, min(left, outputs * phases.stride[axis])))
    after = (outputs - 1) * gemm.stride[axis] + gemm.span[axis] - inputs - before
    (h, w), (p, q) = along((gemm.h, gemm.w), inputs), along((gemm.p, gemm.q), outputs)
    pad, pad_after = along(gemm.pad, before), along(gemm.pad_after, after)
    return replace(gemm, h=h, w=w, p=p, q=q, pad=pad, pad_after=pad_after, phases=phases)


def _offset_bytes(operand: Operand, image: int, pixel: int) -> int:
    strides = operand.strides
    return (image * strides[0] + pixel * strides[-1]) * ELEMENT_BYTES[operand.precision]
