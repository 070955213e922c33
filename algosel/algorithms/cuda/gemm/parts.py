"""A reduction cut into parts, where a job has too few tiles to fill the GPU: kernels/add_parts.cu ends it."""

from collections import namedtuple
from dataclasses import replace
from math import gcd

from algosel.algorithms.contract import ceil_div
from algosel.algorithms.cuda.common import and_residual, element_defines
from algosel.algorithms.cuda.gemm.job import Gemm
from algosel.backends.cuda.program import BIAS, Int64, Kernel, Launch, Pointer, Work, aligned
from algosel.backends.cuda.structs import divisors

_THREADS = 128

_Work = namedtuple("_Work", "parts results pixels k")


def unfinished(gemm: Gemm) -> Gemm:
    """The job of one part."""
    return replace(gemm, float_output=True, activation=None, residual=False)


def stored_bytes(gemm: Gemm, count: int) -> int:
    return aligned(4 * count * gemm.results) if count > 1 else 0


def launch(gemm: Gemm, count: int, parts: Pointer, y: Pointer, bias: Pointer | Int64 = BIAS) -> Launch:
    results = gemm.results
    vector = gcd(4, results // gemm.n)  # keeps every image's start aligned
    places = divisors(pixels=gemm.output_plane or 1, k=gemm.groups * gemm.group_k)
    return Launch(
        Kernel.of("add_parts", **element_defines(gemm), VECTOR=vector, THREADS=_THREADS),
        grid=(ceil_div(results, vector * _THREADS), 1, 1),
        threads=_THREADS,
        arguments=(parts, bias, y, _Work(parts=count, results=results, **places), *and_residual(gemm, y)),
        work=Work(count * results, results * (4 * count + (1 + gemm.residual) * gemm.element_bytes)),
    )
