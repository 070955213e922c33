"""A strided input gradient as one launch of the portable implicit GEMM: see kernels/common/phases.cuh."""

from collections import namedtuple
from dataclasses import replace
from math import gcd, prod
from typing import NamedTuple

from algosel.algorithms.contract import INPUT_GRAD_2D, Algorithm, Candidate, ceil_div, round_up
from algosel.algorithms.cuda.common import NEEDS_TENSOR_CORES
from algosel.algorithms.cuda.gemm import packing
from algosel.algorithms.cuda.gemm.job import (
    MOST_ROWS,
    Gemm,
    Operands,
    even_chunk,
    packed_channels,
    weight_parts,
)
from algosel.algorithms.cuda.gemm.packing import Packing
from algosel.algorithms.cuda.gemm.passes import Passes, with_passes
from algosel.algorithms.cuda.gradients import turning
from algosel.algorithms.cuda.implicit_gemm_mma import ImplicitGemmMma, Tile
from algosel.backends.cuda.program import (
    BIAS,
    FILTERS,
    INPUT,
    OUTPUT,
    SCRATCH,
    SCRATCH_ALIGNMENT,
    Kernel,
    Launch,
    Program,
    Work,
    aligned,
    workspace_bytes,
)
from algosel.backends.cuda.structs import Struct, divisor, divisors, sides
from algosel.device import Device
from algosel.problem import Problem

_FORWARD = ImplicitGemmMma()

_Axis = namedtuple("_Axis", "taps dilation skip stride jump")
_Phases = namedtuple("_Phases", "down across fewer_columns")
_Output = namedtuple(
    "_Output",
    "rows k group_k vector pixels first_row q image_rows line_rows h w stride_h stride_w top left lines",
)


class _Job(NamedTuple):
    gemm: Gemm  # of the phase with the most taps, on the largest chunk of images
    images: Packing
    weights: Packing  # of the turned ones


def _jumps(problem: Problem) -> list[int]:
    return [
        stride // gcd(stride, each) for stride, each in zip(problem.stride, problem.dilation, strict=True)
    ]


def _job(problem: Problem, device: Device) -> _Job:
    precision, pitch, pixels = (
        problem.precision,
        packed_channels(problem.group_k, problem),
        problem.p * problem.q,
    )
    rows, split = problem.c * problem.r * problem.s, weight_parts(precision) == 2
    weights = Packing(precision, rows, 1, problem.group_k, pitch, 1, split)
    image = Packing(
        precision, pixels, problem.groups, problem.group_k, pitch, pixels if problem.layout == "nchw" else 1
    )
    most = MOST_ROWS // _image_tiles(problem)
    if image.needed:
        spare_bytes = device.workspace_limit - turning.workspace_bytes(problem) - weights.packed_bytes
        most = min(most, (spare_bytes - SCRATCH_ALIGNMENT) // image.packed_bytes)
    n, jumps = even_chunk(problem.n, most), _jumps(problem)
    gemm = Gemm(
        precision=precision,
        n=n,
        h=problem.p,
        w=problem.q,
        p=ceil_div(problem.h, problem.stride[0]),
        q=ceil_div(problem.w, problem.stride[1]),
        groups=problem.groups,
        group_c=pitch,
        group_k=problem.group_c,
        r=ceil_div(problem.r, jumps[0]),
        s=ceil_div(problem.s, jumps[1]),
        pad=tuple(whole for whole, _ in turning.padding(problem)),
        dilation=tuple(
            each // gcd(each, stride) for each, stride in zip(problem.dilation, problem.stride, strict=True)
        ),
        output_plane=problem.h * problem.w * (problem.layout == "nchw"),
        activation=problem.activation,
    )
    return _Job(gemm, image._replace(rows=n * pixels), weights)


def _image_tiles(problem: Problem) -> int:
    """A bound on what one image adds to any 32-bit index."""
    padded = prod(map(round_up, (problem.h, problem.w), problem.stride)) + 64 * prod(problem.stride)
    columns = problem.groups * ceil_div(max(problem.group_c, problem.group_k), 16)
    return max(padded, problem.p * problem.q) * ceil_div(columns, 64)


def _average(problem: Problem, gemm: Gemm) -> Gemm:
    """A plain job that takes as long: each phase as more images, with the mean number of terms."""
    phases = prod(problem.stride)
    terms = round_up(ceil_div(problem.r * problem.s * gemm.group_c, phases), 16 // problem.element_bytes)
    plane = int(gemm.output_plane > 0)  # NCHW is stored value by value
    return replace(gemm, n=gemm.n * phases, r=1, s=1, group_c=terms, output_plane=plane)


def _phases_argument(problem: Problem, gemm: Gemm) -> Struct:
    axes = zip(
        (problem.r, problem.s),
        problem.dilation,
        turning.padding(problem),
        problem.stride,
        _jumps(problem),
        strict=True,
    )
    down, across = (
        _Axis(taps=taps, dilation=dilation, skip=skip, **divisors(stride=stride, jump=jump))
        for taps, dilation, (_, skip), stride, jump in axes
    )
    return _Phases(down=down, across=across, fewer_columns=divisor(max(1, gemm.s - 1)))


def _launch(problem: Problem, gemm: Gemm, tile: Tile, operands: Operands, device: Device) -> Launch:
    plain = _FORWARD.launch(gemm, tile, operands, device)
    output = _Output(
        rows=gemm.rows,
        k=problem.c,
        group_k=problem.group_c,
        vector=1 if gemm.output_plane else gemm.store_vector,
        pixels=problem.h * problem.w,
        first_row=0,
        q=gemm.q,
        h=problem.h,
        w=problem.w,
        top=0,  # each block sets its own phase
        left=0,
        **sides(stride=problem.stride),
        **divisors(image_rows=1, line_rows=gemm.q, lines=gemm.p),
    )
    mean = _FORWARD.launch(_average(problem, gemm), tile, operands, device).work
    assert mean is not None
    return replace(
        plain,
        kernel=Kernel.of(plain.kernel.source, **dict(plain.kernel.defines, PADDED_LINES=1, PHASED=1)),
        grid=(plain.grid[0] * prod(problem.stride), 1, 1),
        arguments=(*plain.arguments[:-1], output, _phases_argument(problem, gemm)),
        work=Work(mean.flops, _moved_bytes(problem, gemm), tensor_cores=True),
    )


def _moved_bytes(problem: Problem, gemm: Gemm) -> int:
    return (problem.input_bytes + problem.output_bytes) // problem.n * gemm.n + problem.weight_bytes


class PhasedDgrad(Algorithm[Tile, Program]):
    name = "implicit_gemm_phased_dgrad"
    family = "implicit_gemm"
    scope = INPUT_GRAD_2D
    detail_names = _FORWARD.detail_names

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if device.arch < 80:
            return NEEDS_TENSOR_CORES
        if problem.stride == (1, 1) and turning.keeps_padding(problem):
            return "with stride 1 there is one phase, which the forward kernels take"
        reach = max(problem.span) + max(problem.stride) + max(problem.pad)
        packed_weights = 2 * problem.c * problem.r * problem.s * (problem.group_k + 8)
        if max(_image_tiles(problem), packed_weights, reach, 16 * problem.k) > MOST_ROWS // 2:
            return "one image or the weights are too large for 32-bit tile indices"
        return None

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        gemm, images, weights = _job(problem, device)
        chunks = ceil_div(problem.n, gemm.n)
        blocks = chunks * images.needed * images.blocks + weights.needed * weights.blocks
        moved = chunks * images.moved_bytes + weights.moved_bytes
        launches = chunks if images.needed else int(weights.needed)
        busy_us, latency_us = packing.times_us(blocks, moved, problem, device)
        needed_bytes = workspace_bytes(images.packed_bytes, weights.packed_bytes)
        packs = Passes(launches, moved, busy_us, launches * latency_us, needed_bytes, blocks)
        passes = turning.passes(problem, device).and_then(packs)
        costed = []
        for tile, cost in _FORWARD.shortlist(_average(problem, gemm), device):
            useful = problem.flops * gemm.n / problem.n * gemm.products
            cost = replace(cost, bytes=_moved_bytes(problem, gemm), fill=min(1.0, useful / cost.flops))
            costed.append(Candidate(self, tile, with_passes(cost, chunks, passes)))
        return costed

    def plan(self, problem: Problem, config: Tile, device: Device) -> Program:
        gemm, images, weights = _job(problem, device)
        turned = SCRATCH + aligned(images.packed_bytes)
        steps = [turning.launch(problem, turned)]
        for first in range(0, problem.n, gemm.n):
            chunk = replace(gemm, n=min(gemm.n, problem.n - first))
            dy = OUTPUT + first * (problem.output_bytes // problem.n)
            jobs = [(images._replace(rows=chunk.n * chunk.h * chunk.w), dy, SCRATCH)] * images.needed
            if jobs := jobs + [(weights, turned, FILTERS)] * (weights.needed and first == 0):
                steps.append(packing.launch(*jobs))
            dx = INPUT + first * (problem.input_bytes // problem.n)
            operands = Operands(
                SCRATCH if images.needed else dy, FILTERS if weights.needed else turned, BIAS, dx
            )
            steps.append(_launch(problem, chunk, config, operands, device))
        scratch_bytes = turned.offset_bytes + problem.weight_bytes
        return Program(steps=tuple(steps), scratch_bytes=scratch_bytes, filter_bytes=weights.packed_bytes)
