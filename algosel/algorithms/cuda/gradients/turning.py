"""Launches of kernels/turn_filters.cu, which makes an input gradient's filters from the forward ones."""

from collections import namedtuple
from dataclasses import replace
from functools import lru_cache
from math import prod
from operator import lt

from algosel.algorithms.contract import ceil_div
from algosel.algorithms.cuda.common import INT32_MAX
from algosel.algorithms.cuda.gemm import packing
from algosel.algorithms.cuda.gemm.job import filter_taps, output_depth
from algosel.algorithms.cuda.gemm.passes import Passes
from algosel.backends.cuda.program import WEIGHT, Kernel, Launch, Pointer, Work, aligned
from algosel.backends.cuda.structs import divisors
from algosel.device import Device
from algosel.problem import Problem

_SIDE, _THREADS = 32, 256

_Work = namedtuple("_Work", "group_k group_c taps channels_last inner filter_tiles term_tiles")


def refusal(problem: Problem) -> str | None:
    if prod(problem.weight_shape) > INT32_MAX // 2:
        return "the weights are too large for 32-bit indices"
    return None


def padding(problem: Problem) -> list[tuple[int, int]]:
    """That of the turned problem on each axis, which may be negative: in whole strides, and what is left."""
    axes = zip(problem.span, problem.pad, problem.stride, strict=True)
    return [divmod(span - 1 - pad, stride) for span, pad, stride in axes]


def keeps_padding(problem: Problem) -> bool:
    """Whether a Problem can state the padding of the turned problem."""
    return problem.pad == problem.pad_after and all(map(lt, problem.pad, problem.span))


@lru_cache(maxsize=8)
def forward_view(problem: Problem) -> Problem:
    """The forward problem with the same result."""
    return replace(
        problem,
        direction="forward",
        c=problem.k,
        d=output_depth(problem),
        h=problem.p,
        w=problem.q,
        k=problem.c,
        padding=tuple(span - 1 - pad for span, pad in zip(problem.span, problem.pad, strict=True)),
        weight_layout="nhwc",
    )


def _tiles(problem: Problem) -> tuple[int, int]:
    """Of one group: along its filters, and along a filter."""
    return ceil_div(problem.group_k, _SIDE), ceil_div(prod(problem.weight_shape[1:]), _SIDE)


def workspace_bytes(problem: Problem) -> int:
    return aligned(problem.weight_bytes)


def passes(problem: Problem, device: Device) -> Passes:
    moved = 2 * problem.weight_bytes
    busy_us, latency_us = packing.times_us(problem.groups * prod(_tiles(problem)), moved, problem, device)
    return Passes(1, moved, busy_us, latency_us, workspace_bytes(problem))


def launch(problem: Problem, to: Pointer) -> Launch:
    (filter_tiles, term_tiles), taps = _tiles(problem), filter_taps(problem)
    channels_last = problem.weight_layout == "nhwc"
    work = _Work(
        group_k=problem.group_k,
        group_c=problem.group_c,
        taps=taps,
        channels_last=int(channels_last),
        **divisors(inner=problem.group_c if channels_last else taps),
        **divisors(filter_tiles=filter_tiles, term_tiles=term_tiles),
    )
    return Launch(
        Kernel.of("turn_filters", **packing.copy_defines(problem.precision)),
        grid=(problem.groups * filter_tiles * term_tiles, 1, 1),
        threads=_THREADS,
        arguments=(WEIGHT, to, work),
        work=Work(0, 2 * problem.weight_bytes),
    )
