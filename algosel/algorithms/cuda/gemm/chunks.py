"""Cuts a job whose packed copy would not fit the workspace: into runs of images, or into bands of one.

An image's bands are of rows, or of columns if it is a single row. A volume's are of planes. Where even the
planes under one plane of the output are too many, each such band is cut again, into rows.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import gcd, prod
from typing import NamedTuple

from algosel.algorithms.contract import ceil_div
from algosel.algorithms.cuda.gemm.job import Gemm, even_chunk
from algosel.backends.cuda.program import UNROLLING_BITS
from algosel.problem import ELEMENT_BYTES, Operand, Sides

_ALIGNED_PIXELS = 8  # a band's output then starts on 16 bytes, in either layout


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


class Cut(NamedTuple):
    axis: int
    band: int  # outputs along it


class Chunks(NamedTuple):
    images: int  # in all
    whole: Gemm  # a run of them
    cuts: tuple[Cut, ...] = ()  # of each image, from its outermost axis

    @property
    def number(self) -> int:
        number = ceil_div(self.images, self.whole.n)
        for axis, band in self.cuts:
            number *= ceil_div(self.whole.outputs[axis], band)
        return number

    @property
    def largest(self) -> Gemm:
        gemm = self.whole
        for axis, band in self.cuts:
            inputs = (band - 1) * gemm.stride[axis] + gemm.reach[axis]
            gemm = _cut(gemm, axis, min(inputs, gemm.inputs[axis]), band, 0, 0)
        return gemm

    def each(self) -> Iterator[Chunk]:
        for image in range(0, self.images, self.whole.n):
            run = replace(self.whole, n=min(self.whole.n, self.images - image))
            yield from self._bands(Chunk(run, image), self.cuts)

    def _bands(self, chunk: Chunk, cuts: tuple[Cut, ...]) -> Iterator[Chunk]:
        """One that lies wholly on padding is given the nearest input, which it does not read."""
        if not cuts:
            yield chunk
            return
        gemm, (axis, band) = chunk.gemm, cuts[0]
        inputs, outputs = gemm.inputs[axis], gemm.outputs[axis]
        input_line, output_line = _lines(self.whole, axis)
        for first in range(0, outputs, band):
            size, start = min(band, outputs - first), first * gemm.stride[axis] - gemm.pad[axis]
            low = min(max(start, 0), inputs - 1)
            high = max(min(start + (size - 1) * gemm.stride[axis] + gemm.reach[axis], inputs), low + 1)
            piece = chunk._replace(
                gemm=_cut(gemm, axis, high - low, size, low - start, first),
                first_input=chunk.first_input + low * input_line,
                first_output=chunk.first_output + first * output_line,
            )
            yield from self._bands(piece, cuts[1:])


def chunks_of(images: int, whole: Gemm, most_pixels: int | None) -> Chunks:
    """Bands are equal and read at most `most_pixels`, or else are the smallest that can be cut."""
    if most_pixels is None or most_pixels >= whole.input_pixels:
        return Chunks(images, whole)
    if not whole.is_volume:
        axis = int(whole.h == (whole.phases.result[0] if whole.phases else whole.p) == 1)
        return Chunks(images, whole, _aligned_cut(whole, axis, most_pixels))
    if not _unrolls_unpadded(whole, 0):
        return Chunks(images, whole)
    # Bands of several planes each, to start aligned, could be far too large. So their stores are narrower.
    whole = replace(whole, aligned_pixels=gcd(_ALIGNED_PIXELS, whole.p * whole.q))
    if (fitting := _fitting(whole, 0, most_pixels)) > 0:
        return Chunks(images, whole, (Cut(0, even_chunk(whole.o, fitting)),))
    plane_pixels = most_pixels // min(whole.reach[0], whole.d)
    return Chunks(images, whole, (Cut(0, 1), *_aligned_cut(whole, 1, plane_pixels)))


def aligned_chunks_of(images: int, whole: Gemm, most_pixels: int) -> Chunks:
    """For kernels that read both arrays' bands in vectors: a volume's are aligned runs of whole planes."""
    if whole.is_volume and most_pixels < whole.input_pixels:
        return Chunks(images, whole, _aligned_cut(whole, 0, most_pixels))
    return chunks_of(images, whole, most_pixels)


def _aligned_cut(gemm: Gemm, axis: int, most_pixels: int) -> tuple[Cut, ...]:
    """None if the axis cannot be cut."""
    outputs, unit = gemm.outputs[axis], _ALIGNED_PIXELS // gcd(_ALIGNED_PIXELS, _lines(gemm, axis)[1])
    band = unit * even_chunk(ceil_div(outputs, unit), _fitting(gemm, axis, most_pixels) // unit)
    return (Cut(axis, band),) * (band < outputs and _unrolls_unpadded(gemm, axis))


def _fitting(gemm: Gemm, axis: int, most_pixels: int) -> int:
    """The outputs along the axis that read no more."""
    return (most_pixels // _lines(gemm, axis)[0] - gemm.reach[axis]) // gemm.stride[axis] + 1


def _unrolls_unpadded(gemm: Gemm, axis: int) -> bool:
    """Whether TMA's corners reach back over a window that has no padding after it, as in a band."""
    return gemm.reach[axis] <= 1 << UNROLLING_BITS[len(gemm.stride)] - 1


def _lines(gemm: Gemm, axis: int) -> tuple[int, int]:
    """The input's and the result's pixels in one step along the axis."""
    result, spread = (gemm.phases.result, gemm.phases.stride[axis]) if gemm.phases else (gemm.outputs, 1)
    return prod(gemm.inputs[axis + 1 :]), spread * prod(result[axis + 1 :])


def _cut(gemm: Gemm, axis: int, inputs: int, outputs: int, before: int, first: int) -> Gemm:
    def along(sides: Sides, value: int) -> Sides:
        return *sides[:axis], value, *sides[axis + 1 :]

    if phases := gemm.phases:
        left = phases.result[axis] - first * phases.stride[axis]
        phases = phases._replace(result=along(phases.result, min(left, outputs * phases.stride[axis])))
    after = (outputs - 1) * gemm.stride[axis] + gemm.span[axis] - inputs - before
    d, h, w = (1, *along(gemm.inputs, inputs))[-3:]
    o, p, q = (1, *along(gemm.outputs, outputs))[-3:]
    pad, pad_after = along(gemm.pad, before), along(gemm.pad_after, after)
    return replace(gemm, d=d, h=h, w=w, o=o, p=p, q=q, pad=pad, pad_after=pad_after, phases=phases)


def _offset_bytes(operand: Operand, image: int, pixel: int) -> int:
    strides = operand.strides
    return (image * strides[0] + pixel * strides[-1]) * ELEMENT_BYTES[operand.precision]
