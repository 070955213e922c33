"""Unroll the windows into a matrix, multiply it by the weights, and permute the result.

The permutation into NCHW is the GEMM kernel's own store, so it costs no pass of its own.
"""

from collections import namedtuple
from dataclasses import dataclass, replace
from math import hypot
from operator import gt

from algosel.algorithms.contract import FORWARD_2D, FORWARD_3D, Algorithm, Candidate, ceil_div
from algosel.algorithms.cuda.common import transfer_us
from algosel.algorithms.cuda.gemm import packing
from algosel.algorithms.cuda.gemm.job import (
    SLAB_ROWS,
    Gemm,
    Operands,
    even_chunk,
    filter_taps,
    output_depth,
    output_pixels,
    output_plane,
    packed_channels,
    tensor_core_refusal,
)
from algosel.algorithms.cuda.gemm.passes import PASS_DETAILS, Passes, with_passes
from algosel.algorithms.cuda.matrix_product import PRODUCT_DETAILS, product_cost, product_launcher
from algosel.backends.cuda.program import (
    BIAS,
    INPUT,
    OUTPUT,
    SCRATCH,
    SCRATCH_ALIGNMENT,
    Kernel,
    Launch,
    Pointer,
    Program,
    Work,
    workspace_bytes,
)
from algosel.backends.cuda.structs import Struct, divisors, extended, shape_argument
from algosel.device import Device
from algosel.problem import Problem

_Work = namedtuple("_Work", "matrix first_pixel nhwc group_vectors group_c r s q p")


class Fit:
    scattered_cycles: float = 4760  # a block of one-byte elements
    gather_cycles: float = 3340
    launch_us: float = 1.8
    crowding_us: float = 1.1
    crowded_turns: float = 1.4  # blocks to a multiprocessor, from which all of `crowding_us` is paid


@dataclass(frozen=True, slots=True)
class Chunking:
    megabytes: int  # of the unrolled matrix at a time, if the workspace limit allows as many

    @property
    def id(self) -> str:
        return f"{self.megabytes}MB"


def _weights(problem: Problem) -> packing.Packing:
    """Left where they lie if they can be."""
    tight = packing.weight_packing(problem, taps=1, pitch=packed_channels(problem.terms, problem))
    return tight._replace(pitch=packed_channels(problem.terms, problem, True)) if tight.needed else tight


def _chunk(problem: Problem, config: Chunking, weights: packing.Packing, device: Device) -> Gemm:
    rows = problem.n * output_pixels(problem)
    spare = device.workspace_limit - weights.packed_bytes - SCRATCH_ALIGNMENT
    slab_bytes = SLAB_ROWS * problem.groups * weights.pitch * problem.element_bytes
    slabs = min(config.megabytes << 20, spare) // slab_bytes
    rows = min(rows, SLAB_ROWS * even_chunk(ceil_div(rows, SLAB_ROWS), slabs))
    return Gemm(
        precision=problem.precision,
        w=rows,
        q=rows,
        groups=problem.groups,
        group_c=weights.pitch,
        group_k=problem.group_k,
        output_plane=output_plane(problem),
        activation=problem.activation,
        residual=problem.residual,
    )


def _row_bytes(gemm: Gemm) -> int:
    return gemm.groups * gemm.group_c * gemm.element_bytes


def _moved_bytes(problem: Problem, gemm: Gemm) -> float:
    """By the unrolling of one chunk."""
    return gemm.rows * (_row_bytes(gemm) + problem.input_bytes / (problem.n * output_pixels(problem)))


def _unroll(problem: Problem, gemm: Gemm, x: Pointer, first_pixel: int) -> Launch:
    rows, vectors, nhwc = gemm.rows, _row_bytes(gemm) // 16, problem.layout == "nhwc"
    krsc = problem.weight_layout == "nhwc"
    work: Struct = _Work(
        matrix=packing.matrix_argument(rows, vectors, not nhwc),
        first_pixel=first_pixel,
        nhwc=nhwc,
        **divisors(group_vectors=vectors // problem.groups, group_c=problem.group_c),
        **divisors(r=problem.r, s=problem.s, q=problem.q, p=problem.p),
    )
    defines = packing.copy_defines(problem.precision) | {"KRSC": krsc}
    if problem.rank == 3:
        window = {"stride_d": problem.stride[0], "pad_d": problem.pad[0], "dilation_d": problem.dilation[0]}
        work = extended(work, d=problem.d, **window, **divisors(t=problem.t, o=output_depth(problem)))
        defines["VOLUME"] = 1
    return Launch(
        Kernel.of("unroll_gemm", **defines),
        grid=(packing.matrix_blocks(rows, vectors), 1, 1),
        threads=packing.THREADS,
        arguments=(x, SCRATCH, shape_argument(problem), work),
        work=Work(0, _moved_bytes(problem, gemm)),
    )


class UnrollGemm(Algorithm[Chunking, Program]):
    name = family = "unroll_gemm"
    scope = FORWARD_2D
    detail_names = *PASS_DETAILS, *PRODUCT_DETAILS

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.groups * problem.terms >= 2**30:
            return "one row of the unrolled matrix is too long for 32-bit indices"
        return tensor_core_refusal(problem, device)

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        config = Chunking(512)  # chunks small enough for L2 lose more to their launches than they gain
        weights = _weights(problem)
        gemm = _chunk(problem, config, weights, device)
        rows, row_bytes, filter_bytes = gemm.rows, _row_bytes(gemm), weights.packed_bytes
        chunks, moved = ceil_div(problem.n * output_pixels(problem), rows), _moved_bytes(problem, gemm)

        # Index arithmetic bounds the unrolling more often than memory does.
        turns = packing.matrix_blocks(rows, row_bytes // 16) / device.processors
        scattered = problem.layout == "nhwc" != problem.weight_layout and filter_taps(problem) > 1
        gather_us = (
            turns
            * (Fit.scattered_cycles if scattered else Fit.gather_cycles)
            / (problem.element_bytes * device.clock_mhz)
        )
        busy_us = chunks * hypot(gather_us, transfer_us(moved, device))
        latency_us = chunks * (Fit.launch_us + Fit.crowding_us * min(1.0, turns / Fit.crowded_turns))
        launches, moved = chunks, chunks * moved
        if filter_bytes:
            weights_busy_us, launch_us = packing.times_us(
                weights.blocks, weights.moved_bytes, problem, device
            )
            launches, moved = launches + 1, moved + weights.moved_bytes
            busy_us, latency_us = busy_us + weights_busy_us, latency_us + launch_us
        passes = Passes(launches, moved, busy_us, latency_us, workspace_bytes(rows * row_bytes, filter_bytes))
        return [Candidate(self, config, with_passes(product_cost(gemm, device), chunks, passes))]

    def plan(self, problem: Problem, config: Chunking, device: Device) -> Program:
        weights = _weights(problem)
        gemm = _chunk(problem, config, weights, device)
        multiply = product_launcher(gemm, device)
        filter_steps, w = packing.filter_steps(weights)
        pixels, steps = output_pixels(problem), []
        for first in range(0, problem.n * pixels, gemm.rows):
            rows = min(gemm.rows, problem.n * pixels - first)
            image, pixel = divmod(first, pixels)
            first_row = pixel if gemm.output_plane else 0
            y = OUTPUT + (first - first_row) * problem.k * problem.element_bytes
            chunk = replace(gemm, w=rows, q=rows)
            steps += [
                _unroll(problem, chunk, INPUT + image * (problem.input_bytes // problem.n), pixel),
                multiply(chunk, Operands(SCRATCH, w, BIAS, y, first_row)),
            ]
        return Program(
            steps=tuple(steps),
            filter_steps=filter_steps,
            scratch_bytes=gemm.rows * _row_bytes(gemm),
            filter_bytes=weights.packed_bytes,
        )


class UnrollGemm3d(UnrollGemm):
    """For patch embeddings, whose unrolled matrix is their input in another order."""

    name = "unroll_gemm_3d"
    scope = FORWARD_3D

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if any(map(gt, problem.weight_shape[2:], problem.stride)):
            return "unrolls a volume only under filters that are no larger than their stride"
        return super().refusal(problem, device)
