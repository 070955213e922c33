"""Unroll the windows into a matrix, multiply it by the weights, and permute the result.

The permutation into NCHW is the GEMM kernel's own store, so it costs no pass of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from algosel.algorithms.contract import Cost, ceil_div
from algosel.algorithms.cuda import packing
from algosel.algorithms.cuda.common import CudaAlgorithm, divisors, shape_argument
from algosel.algorithms.cuda.gemm import (
    SLAB_ROWS,
    Gemm,
    Operands,
    even_chunk,
    output_plane,
    packed_channels,
    tensor_core_refusal,
    with_passes,
)
from algosel.algorithms.cuda.matrix_product import matrix_product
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
    workspace_bytes,
)
from algosel.device import Device
from algosel.problem import Problem


@dataclass(frozen=True, slots=True)
class Chunking:
    megabytes: int  # of the unrolled matrix at a time, if the workspace limit allows as many

    @property
    def id(self) -> str:
        return f"{self.megabytes}MB"


@lru_cache(maxsize=16)
def _weights(problem: Problem) -> packing.Packing:
    """Left where they lie if they can be."""
    tight = packing.weight_packing(problem, taps=1, pitch=packed_channels(problem.terms, problem))
    return replace(tight, pitch=packed_channels(problem.terms, problem, whole_lines=tight.needed))


def _row_bytes(problem: Problem) -> int:
    return problem.groups * _weights(problem).pitch * problem.element_bytes


def _chunk(problem: Problem, config: Chunking, device: Device) -> Gemm:
    rows = problem.n * problem.p * problem.q
    spare = device.workspace_limit - _weights(problem).packed_bytes - SCRATCH_ALIGNMENT
    slabs = min(config.megabytes << 20, spare) // (SLAB_ROWS * _row_bytes(problem))
    rows = min(rows, SLAB_ROWS * even_chunk(ceil_div(rows, SLAB_ROWS), slabs))
    return Gemm(
        precision=problem.precision, w=rows, q=rows, groups=problem.groups,
        group_c=_weights(problem).pitch, group_k=problem.group_k,
        output_plane=output_plane(problem), activation=problem.activation,
    )  # fmt: skip


def _unroll(problem: Problem, x: Pointer, first_pixel: int, rows: int) -> Launch:
    vectors, nhwc = _row_bytes(problem) // 16, problem.layout == "nhwc"
    krsc = problem.weight_layout == "nhwc"
    sizes = vectors // problem.groups, problem.group_c, problem.r, problem.s, problem.q, problem.p
    work = *packing.matrix_argument(rows, vectors, not nhwc), first_pixel, int(nhwc)
    return Launch(
        Kernel.of("unroll_gemm", None, **packing.copy_defines(problem.precision), KRSC=krsc),
        grid=(packing.matrix_blocks(rows, vectors), 1, 1),
        threads=packing.THREADS,
        arguments=(x, SCRATCH, shape_argument(problem), work + divisors(*sizes)),
    )


class UnrollGemm(CudaAlgorithm[Chunking]):
    name = family = "unroll_gemm"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.groups * problem.terms >= 2**30:
            return "one row of the unrolled matrix is too long for 32-bit indices"
        return tensor_core_refusal(problem, device)

    def configs(self, problem: Problem, device: Device) -> Sequence[Chunking]:
        megabytes = problem.n * problem.p * problem.q * _row_bytes(problem) >> 20
        stays_in_cache = [Chunking(16)] if 16 <= megabytes <= 1024 else []
        return [Chunking(512), *stays_in_cache]

    def cost(self, problem: Problem, config: Chunking, device: Device) -> Cost:
        gemm, weights = _chunk(problem, config, device), _weights(problem)
        chunks = ceil_div(problem.n * problem.p * problem.q, gemm.rows)
        scratch_bytes = gemm.rows * _row_bytes(problem)
        # Index arithmetic, not memory, bounds the unrolling: an element costs as much as 8 bytes.
        unrolled_bytes = chunks * scratch_bytes * 8 // problem.element_bytes
        return with_passes(
            matrix_product(gemm, device).cost,
            device,
            chunks=chunks,
            launches=chunks + weights.needed,
            moved_bytes=problem.input_bytes + unrolled_bytes + 2 * weights.packed_bytes,
            workspace_bytes=workspace_bytes(scratch_bytes, weights.packed_bytes),
        )

    def plan(self, problem: Problem, config: Chunking, device: Device) -> Program:
        gemm, weights = _chunk(problem, config, device), _weights(problem)
        product = matrix_product(gemm, device)
        filter_steps, w = packing.filter_steps(weights)
        pixels, steps = problem.p * problem.q, []
        for first in range(0, problem.n * pixels, gemm.rows):
            rows = min(gemm.rows, problem.n * pixels - first)
            image, pixel = divmod(first, pixels)
            first_row = pixel if gemm.output_plane else 0
            y = OUTPUT + (first - first_row) * problem.k * problem.element_bytes
            steps += [
                _unroll(problem, INPUT + image * (problem.input_bytes // problem.n), pixel, rows),
                product.launch(
                    replace(gemm, w=rows, q=rows), Operands(SCRATCH, w, BIAS, y, first_row), device
                ),
            ]
        return Program(
            steps=tuple(steps),
            filter_steps=filter_steps,
            scratch_bytes=gemm.rows * _row_bytes(problem),
            filter_bytes=weights.packed_bytes,
        )
