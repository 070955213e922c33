"""Launches of kernels/packing.cu, which brings inputs and weights into a GEMM's packed form."""

from collections import namedtuple
from collections.abc import Sequence
from math import hypot
from typing import NamedTuple

from algosel.algorithms.contract import ceil_div
from algosel.algorithms.cuda.common import transfer_us
from algosel.algorithms.cuda.gemm.job import Gemm, weight_parts
from algosel.algorithms.cuda.gemm.passes import Passes
from algosel.backends.cuda.program import FILTERS, WEIGHT, Kernel, Launch, Pointer, Work, aligned
from algosel.backends.cuda.structs import Struct, divisor, divisors, extended
from algosel.device import Device
from algosel.problem import ELEMENT_BYTES, PRECISIONS, Problem

THREADS = 256

_Matrix = namedtuple("_Matrix", "rows vectors along_rows column_blocks")
_Job = namedtuple("_Job", "matrix channels group_c split plane group_vectors")


class Fit:
    gather_cycles: float = 630  # a block of one-byte elements
    launch_us: float = 1.1
    crowding_us: float = 0.84
    crowded_turns: float = 1.4  # blocks to a multiprocessor, from which all of `crowding_us` is paid


def copy_defines(precision: str) -> dict[str, int]:
    """The macros of a kernel that only moves elements, so that all of one size share a binary."""
    return {
        "PRECISION": PRECISIONS.index("fp16" if ELEMENT_BYTES[precision] == 2 else "fp32"),
        "ACTIVATION": 0,
    }


def matrix_blocks(rows: int, vectors: int) -> int:
    return ceil_div(rows, 64) * ceil_div(vectors, 8)


def matrix_argument(rows: int, vectors: int, along_rows: bool) -> Struct:
    """The `Matrix` of common/matrix_writer.cuh."""
    column_blocks = divisor(ceil_div(vectors, 8))
    return _Matrix(rows=rows, vectors=vectors, along_rows=along_rows, column_blocks=column_blocks)


class Packing(NamedTuple):
    """From `[outer][groups x group_c][plane]` to the first `rows` of `[outer x plane][groups][pitch]`."""

    precision: str
    rows: int
    groups: int
    group_c: int
    pitch: int  # group_c with its padding
    plane: int
    split: bool = False  # into TF32 high and low parts
    outer_pitch: int = 0  # the channels of the source, where only the first of them are taken
    run: int = 1  # after each so many rows, `gap` of the source's are left out
    gap: int = 0

    def of_chunk(self, chunk: Gemm, whole: Gemm) -> "Packing":
        """The input of a chunk. A band of a volume's rows is a run in each of its planes."""
        rows, run = chunk.n * chunk.input_pixels, chunk.h * chunk.w
        if chunk.d == 1 or chunk.h == whole.h:
            return self._replace(rows=rows)
        return self._replace(rows=rows, run=run, gap=whole.h * whole.w - run)

    @property
    def needed(self) -> bool:
        return self.split or self.plane > 1 or self.pitch != self.group_c or self.outer_pitch > 0

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.precision]

    @property
    def group_vectors(self) -> int:
        return self.pitch * self.element_bytes // 16

    @property
    def packed_bytes(self) -> int:
        """0 if the source is fit for use as it is."""
        return self.needed * (1 + self.split) * self.rows * self.groups * self.group_vectors * 16

    @property
    def moved_bytes(self) -> int:
        """Read and written."""
        source_bytes = self.rows * self.groups * self.group_c * self.element_bytes
        return self.needed * source_bytes + self.packed_bytes

    @property
    def blocks(self) -> int:
        return matrix_blocks(self.rows, self.groups * self.group_vectors)

    def argument(self, banded: bool) -> Struct:
        job = _Job(
            matrix=matrix_argument(self.rows, self.groups * self.group_vectors, self.plane > 1),
            channels=self.outer_pitch or self.groups * self.group_c,
            group_c=self.group_c,
            split=self.split,
            **divisors(plane=self.plane, group_vectors=self.group_vectors),
        )
        return extended(job, run=divisor(self.run), gap=self.gap) if banded else job


def weight_packing(problem: Problem, *, taps: int, pitch: int) -> Packing:
    """Into KRSC, taking each filter as `taps` taps: its own, or 1 to keep its terms in their order."""
    turned = problem.weight_layout == "nchw"
    return Packing(
        precision=problem.precision,
        rows=problem.k * taps,
        groups=1,
        group_c=problem.terms // taps,
        pitch=pitch,
        plane=taps if turned else 1,
        split=weight_parts(problem.precision) == 2,
    )


def times_us(blocks: int, moved_bytes: int, problem: Problem, device: Device) -> tuple[float, float]:
    """How long a launch is busy, and its latency. It gathers element by element, which may bound it."""
    turns = blocks / device.processors
    gather_us = turns * Fit.gather_cycles / (problem.element_bytes * device.clock_mhz)
    latency_us = Fit.launch_us + Fit.crowding_us * min(1.0, turns / Fit.crowded_turns)
    return hypot(transfer_us(moved_bytes, device), gather_us), latency_us


def passes(
    images: Sequence[Packing], chunks: int, weights: Packing | None, problem: Problem, device: Device
) -> Passes:
    """Of a launch for each chunk's `images`, the first of which packs the weights too."""
    launches = blocks = moved = needed_bytes = 0
    if weights and weights.needed:
        launches, blocks, moved, needed_bytes = 1, weights.blocks, weights.moved_bytes, weights.packed_bytes
    for each in images:
        if each.needed:
            launches, blocks, moved = chunks, blocks + chunks * each.blocks, moved + chunks * each.moved_bytes
            needed_bytes += aligned(each.packed_bytes)
    if not launches:
        return Passes()
    busy_us, latency_us = times_us(blocks, moved, problem, device)
    return Passes(launches, moved, busy_us, launches * latency_us, needed_bytes, blocks)


Job = tuple[Packing, Pointer, Pointer]  # what, from where, to where


def launch(*jobs: Job) -> Launch:
    """One job or two."""
    (first, *first_pointers), (second, *second_pointers) = jobs[0], jobs[-1]
    banded = bool(first.gap or second.gap)
    structs = first.argument(banded), second.argument(banded)
    return Launch(
        Kernel.of("packing", **copy_defines(first.precision), **({"BANDED": 1} if banded else {})),
        grid=(sum(job.blocks for job, _, _ in jobs), 1, 1),
        threads=THREADS,
        arguments=(*first_pointers, structs[0], *second_pointers, structs[1], first.blocks),
        work=Work(0, sum(job.moved_bytes for job, _, _ in jobs)),
    )


def filter_steps(weights: Packing) -> tuple[tuple[Launch, ...], Pointer]:
    """The steps that pack the weights, if any are needed, and where the GEMM then finds them."""
    return ((launch((weights, WEIGHT, FILTERS)),), FILTERS) if weights.needed else ((), WEIGHT)
