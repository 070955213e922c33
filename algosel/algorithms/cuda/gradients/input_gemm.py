"""An input gradient of any stride as one launch of a forward implicit GEMM: see kernels/common/phases.cuh."""

from collections import namedtuple
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import gcd, prod
from operator import floordiv
from typing import ClassVar, NamedTuple

from algosel.algorithms.contract import (
    INPUT_GRAD_2D,
    INPUT_GRAD_3D,
    Algorithm,
    Candidate,
    ConfigT,
    Cost,
    ceil_div,
    round_up,
)
from algosel.algorithms.cuda import implicit_gemm_mma as mma
from algosel.algorithms.cuda.common import NEEDS_HOPPER, NEEDS_TENSOR_CORES
from algosel.algorithms.cuda.gemm import packing
from algosel.algorithms.cuda.gemm.chunks import Chunks, chunks_of
from algosel.algorithms.cuda.gemm.implicit import ImplicitGemm, Reading
from algosel.algorithms.cuda.gemm.job import (
    MOST_ROWS,
    Gemm,
    Operands,
    Phases,
    even_chunk,
    filter_taps,
    input_pixels,
    output_depth,
    output_pixels,
    packed_channels,
    tile_refusal,
    weight_parts,
)
from algosel.algorithms.cuda.gemm.packing import Packing
from algosel.algorithms.cuda.gemm.passes import with_passes
from algosel.algorithms.cuda.gemm.views import flattened, pointwise_view
from algosel.algorithms.cuda.gradients import turning
from algosel.algorithms.cuda.wgmma import algorithm as wgmma
from algosel.algorithms.cuda.wgmma.table import Tile
from algosel.backends.cuda.program import (
    BIAS,
    FILTERS,
    INPUT,
    OUTPUT,
    SCRATCH,
    SCRATCH_ALIGNMENT,
    WEIGHT,
    Program,
    aligned,
)
from algosel.backends.cuda.structs import divisor, divisors, extended
from algosel.device import Device
from algosel.problem import Problem

_TERM_BYTES_PER_STORED = 700  # whose products take twice as long as the stores to a byte of a sector

# By the number of sides: how far TMA's corners, to which a halo may add, and its windows reach.
_MOST_CORNER, _MOST_REACH = {1: 32000, 2: 116, 3: 15}, {1: 32000, 2: 255, 3: 31}

_Axis = namedtuple("_Axis", "taps dilation skip stride jump")
_Phases = namedtuple("_Phases", "down across fewer_columns")


class _Job(NamedTuple):
    chunks: Chunks
    gemm: Gemm  # the largest of them
    images: Packing
    weights: Packing  # of the turned ones, unless the kernel turns them itself


@lru_cache(maxsize=8)
def _simplest(problem: Problem) -> Problem:
    """Along an axis with one output the stride is free. That of the filter's span gives each tap a phase."""
    problem = flattened(problem)
    stride = list(problem.stride)
    for axis, outputs in enumerate(problem.output_shape[2:]):
        if outputs == 1 and problem.pad_after[axis] == 0 and problem.padding != "same":
            stride[axis] = max(stride[axis], problem.span[axis])
    return problem if tuple(stride) == problem.stride else replace(problem, stride=tuple(stride))


def _jumps(problem: Problem) -> list[int]:
    """From one of a phase's taps to the next."""
    return [
        stride // gcd(stride, each) for stride, each in zip(problem.stride, problem.dilation, strict=True)
    ]


def _phases(problem: Problem) -> Phases | None:
    if max(problem.stride) == 1:
        return None
    taps, jumps = problem.weight_shape[2:], _jumps(problem)
    window = zip(taps, problem.dilation, turning.padding(problem), problem.stride, jumps, strict=True)
    *deep, down, across = axes = [
        _Axis(taps=count, dilation=dilation, skip=skip, **divisors(stride=stride, jump=jump))
        for count, dilation, (_, skip), stride, jump in window
    ]
    most_taps, count = list(map(ceil_div, taps, jumps)), prod(problem.stride)
    argument = _Phases(down, across, fewer_columns=divisor(max(1, most_taps[-1] - 1)))
    return Phases(
        result=problem.input_shape[2:],
        stride=problem.stride,
        reach=tuple(
            ceil_div(span - 1 - axis.skip, stride) + 1
            for span, axis, stride in zip(problem.span, axes, problem.stride, strict=True)
        ),
        taps=prod(taps),
        most_work=prod(most_taps) * count / max(prod(taps), count),
        argument=extended(argument, deep=deep[0], fewer_rows=divisor(max(1, most_taps[-2] - 1)))
        if deep
        else argument,
        plane_pixels=problem.h * problem.w,
    )


def _gemm(problem: Problem) -> Gemm:
    """Of one image, whose channels are as yet unpadded."""
    outputs = list(map(ceil_div, problem.input_shape[2:], problem.stride))
    taps = list(map(ceil_div, problem.weight_shape[2:], _jumps(problem)))
    pad = tuple([whole for whole, _ in turning.padding(problem)])
    dilation = tuple(map(floordiv, problem.dilation, map(gcd, problem.dilation, problem.stride)))
    axes = zip(outputs, problem.output_shape[2:], pad, taps, dilation, strict=True)
    pad_after = tuple(
        [side - inputs - before + (count - 1) * step for side, inputs, before, count, step in axes]
    )
    (o, p, q), (t, r, s), pixels = (1, *outputs)[-3:], (1, *taps)[-3:], input_pixels(problem)
    return Gemm(
        precision=problem.precision,
        d=output_depth(problem),
        h=problem.p,
        w=problem.q,
        o=o,
        p=p,
        q=q,
        groups=problem.groups,
        group_c=problem.group_k,
        group_k=problem.group_c,
        t=t,
        r=r,
        s=s,
        stride=(1,) * problem.rank,
        pad=pad,
        pad_after=pad_after,
        dilation=dilation,
        output_plane=pixels if problem.layout == "nchw" and pixels > 1 else 0,
        activation=problem.activation,
        residual=problem.residual,
        phases=_phases(problem),
    )


def _spread(problem: Problem) -> int:
    """How many phases to store together in NCHW. More fill a sector better, but share the registers."""
    stride, size, spread = problem.stride[-1], problem.element_bytes, 1
    term_bytes = problem.terms * size / prod(problem.stride)
    most = 1 if problem.precision == "fp32" else gcd(stride, 4, 2 * problem.w)
    while spread < most and min(32, stride * size) / spread * _TERM_BYTES_PER_STORED > term_bytes:
        spread *= 2
    return spread


def _is_pointwise(problem: Problem) -> bool:
    """Whether each phase reads only the pixel under it."""
    sides = zip(problem.input_shape[2:], problem.output_shape[2:], problem.span, problem.stride, strict=True)
    tiled = all(span <= stride and side <= outputs * stride for side, outputs, span, stride in sides)
    return tiled and not any(problem.pad_after)


def _pointwise_view(problem: Problem) -> Problem:
    """With the planes one under the other."""
    return pointwise_view(problem, problem.k, output_depth(problem) * problem.p, problem.q, problem.c)


def _image_tiles(problem: Problem) -> int:
    """A bound on what one image adds to any 32-bit index."""
    padded = 2 * prod(map(round_up, problem.input_shape[2:], problem.stride)) + 512 * prod(problem.stride)
    columns = problem.groups * ceil_div(max(problem.group_c, problem.group_k), 16)
    return max(padded, output_pixels(problem)) * ceil_div(columns, 64)


def _size_refusal(problem: Problem) -> str | None:
    reach = max(problem.span) + max(problem.stride) + max(problem.pad)
    packed_weights = 2 * problem.groups * (problem.group_c + 8) * filter_taps(problem) * (problem.group_k + 8)
    if max(_image_tiles(problem), packed_weights, reach, 16 * problem.k) > MOST_ROWS // 2:
        return "one image or the weights are too large for 32-bit tile indices"
    return None


class _InputGemm(Algorithm[ConfigT, Program]):
    """Packs the output's gradient where it must, a chunk at a time, and turns the filters."""

    family = "implicit_gemm"
    forward: ImplicitGemm[ConfigT]
    turns_16_bits: ClassVar[bool] = False  # as the kernel reads them
    spreads: ClassVar[bool] = False

    def best_tiles(self, gemm: Gemm, device: Device) -> Sequence[tuple[ConfigT, Cost]]:
        return self.forward.best_tiles(gemm, device)

    def _readings(self, problem: Problem) -> tuple[Reading, ...]:
        return (
            self.forward.readings(_pointwise_view(problem)) if _is_pointwise(problem) else (Reading.PIXELS,)
        )

    def _job(self, problem: Problem, reading: Reading, device: Device) -> _Job:
        precision, pixels, taps = problem.precision, output_pixels(problem), filter_taps(problem)
        plane = pixels if problem.layout == "nchw" and reading is Reading.PIXELS else 1
        is_padded = packed_channels(problem.group_k, problem) > problem.group_k
        is_copied = reading is Reading.PIXELS and (plane > 1 or is_padded)
        whole_lines = self.forward.wants_whole_lines
        pitch = packed_channels(problem.group_k, problem, whole_lines and (is_copied or is_padded))
        image = Packing(
            precision, pixels, problem.groups, problem.group_k, pitch if is_copied else problem.group_k, plane
        )

        if self.turns_16_bits and problem.element_bytes == 2:
            is_turned = taps > 1 and problem.weight_layout == "nchw"
            columns = packed_channels(problem.group_c, problem, whole_lines and is_turned)
            weights = Packing(
                precision, problem.k * taps, 1, problem.group_c, columns, taps if is_turned else 1
            )
            forward_weights, turned_bytes = (problem.group_k, columns), 0
        else:
            split = weight_parts(precision) == 2
            weights = Packing(precision, problem.c * taps, 1, problem.group_k, pitch, 1, split)
            forward_weights, turned_bytes = None, turning.workspace_bytes(problem)

        most, most_pixels = MOST_ROWS // _image_tiles(problem), None
        if is_copied:
            spare_bytes = device.workspace_limit - turned_bytes - weights.packed_bytes - 2 * SCRATCH_ALIGNMENT
            most_pixels = spare_bytes * pixels // image.packed_bytes
            most = min(most, most_pixels // pixels)
        whole = replace(
            _gemm(problem),
            n=even_chunk(problem.n, most),
            group_c=pitch,
            **reading.fields(problem.group_k),
            follows_pass=is_copied or weights.needed or not forward_weights,
            forward_weights=forward_weights,
        )
        if self.spreads and whole.phases and whole.output_plane:
            whole = replace(whole, phases=whole.phases._replace(spread=_spread(problem)))
        chunks = chunks_of(problem.n, whole, most_pixels)
        gemm = chunks.largest
        return _Job(chunks, gemm, image._replace(rows=gemm.n * gemm.input_pixels), weights)

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        problem = _simplest(problem)
        return [
            each for reading in self._readings(problem) for each in self._costed(problem, reading, device)
        ]

    def _costed(self, problem: Problem, reading: Reading, device: Device) -> list[Candidate]:
        chunks, gemm, images, weights = self._job(problem, reading, device)
        passes = packing.passes([images], chunks.number, weights, problem, device)
        if not gemm.forward_weights:
            passes = turning.passes(problem, device).and_then(passes)
        useful, costed = problem.flops * gemm.products / chunks.number, []
        for tile, cost in self.best_tiles(gemm, device):
            cost = replace(cost, fill=min(1.0, useful / cost.flops))
            costed.append(Candidate(self, tile, with_passes(cost, chunks.number, passes)))
        return costed

    def plan(self, problem: Problem, config: ConfigT, device: Device) -> Program:
        problem = _simplest(problem)
        reading = self.forward.reading_of(config, self._readings(problem))
        chunks, gemm, images, weights = self._job(problem, reading, device)
        source, scratch_bytes, steps = WEIGHT, aligned(images.packed_bytes), []
        if not gemm.forward_weights:
            source, scratch_bytes = SCRATCH + scratch_bytes, scratch_bytes + problem.weight_bytes
            steps.append(turning.launch(problem, source))
        w, read, written = FILTERS if weights.needed else source, problem.operands[0], problem.operands[-1]
        for number, chunk in enumerate(chunks.each()):
            gemm, dy, dx = chunk.gemm, OUTPUT + chunk.input_at(read), INPUT + chunk.output_at(written)
            jobs = [(images.of_chunk(gemm, chunks.whole), dy, SCRATCH)] * images.needed
            if jobs := jobs + [(weights, source, FILTERS)] * (weights.needed and number == 0):
                steps.append(packing.launch(*jobs))
            operands = Operands(SCRATCH if images.needed else dy, w, BIAS, dx)
            steps.append(self.forward.launch(gemm, config, operands, device))
        return Program(steps=tuple(steps), scratch_bytes=scratch_bytes, filter_bytes=weights.packed_bytes)


class PhasedDgrad(_InputGemm[mma.Tile]):
    """On the portable kernel, for what `Turned` cannot take."""

    name = "implicit_gemm_phased_dgrad"
    scope = INPUT_GRAD_2D
    forward: mma.ImplicitGemmMma = mma.ImplicitGemmMma()
    detail_names = forward.detail_names

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if device.arch < 80:
            return NEEDS_TENSOR_CORES
        problem = _simplest(problem)
        if max(problem.stride) == 1 and turning.keeps_padding(problem):
            return "with stride 1 there is one phase, which the forward kernels take"
        return _size_refusal(problem)

    def best_tiles(self, gemm: Gemm, device: Device) -> Sequence[tuple[mma.Tile, Cost]]:
        return self.forward.shortlist(gemm, device, 4 if device.uses_wgmma else 7)


class ImplicitGemmWgmmaDgrad(_InputGemm[Tile]):
    name = "implicit_gemm_wgmma_dgrad"
    scope = INPUT_GRAD_2D
    forward = wgmma.ImplicitGemmWgmma()
    detail_names = forward.detail_names
    turns_16_bits = spreads = True

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if not device.uses_wgmma:
            return NEEDS_HOPPER
        problem = _simplest(problem)
        gemm = _gemm(problem)
        (lower, upper), most = gemm.corners, _MOST_CORNER[gemm.sides]
        if max(map(abs, lower + upper)) > most or max(gemm.reach) > _MOST_REACH[gemm.sides]:
            return f"TMA unrolls filters that reach at most {most} pixels past their padding"
        return _size_refusal(problem) or tile_refusal(problem)


class Phased3dDgrad(PhasedDgrad):
    name = "implicit_gemm_phased_3d_dgrad"
    scope = INPUT_GRAD_3D


class ImplicitGemmWgmma3dDgrad(ImplicitGemmWgmmaDgrad):
    name = "implicit_gemm_wgmma_3d_dgrad"
    scope = INPUT_GRAD_3D
