"""The terms of the CPU estimates. BLAS uses every thread; NumPy's own loops use one."""

from dataclasses import dataclass

from algosel.device import Device
from algosel.problem import Problem

STREAM_US = 0.15e-3  # per element of a contiguous copy
ARITHMETIC_US = 0.3e-3  # per element of a ufunc
_RUN_US = 3e-3  # per contiguous run of a copy
_STRIDED_US = 0.9e-3  # per element of a copy that has no runs
_PACK_US = 0.25e-3  # per element that BLAS packs or writes
_PRODUCT_US = 0.2  # per BLAS call
_THREAD_FLOPS = 1e6  # BLAS wakes another thread for about this much work
_THREAD_EFFICIENCY = 0.8
_WIDEN_US = {"fp32": 0.0, "tf32": 0.0, "fp16": 2.0e-3, "bf16": 0.6e-3}
_NARROW_US = {"fp32": 0.0, "tf32": 0.0, "fp16": 3.5e-3, "bf16": 2.0e-3}
_ACTIVATION_US = {None: 0.0, "relu": 0.3e-3, "relu6": 0.3e-3, "silu": 2.5e-3, "gelu": 18e-3}


@dataclass(frozen=True, kw_only=True, slots=True)
class Work:
    """What an algorithm does for a whole problem, apart from bias, activation and rounding."""

    flops: float
    fill: float = 1.0
    compute_us: float
    copy_us: float
    steps: int  # gathers, products and the like that Python starts


def product_us(device: Device, gemm_m: float, gemm_n: float, gemm_k: float) -> float:
    """One matrix product."""
    if gemm_k == 1:
        return 2 * ARITHMETIC_US * gemm_m * gemm_n
    elements = (gemm_m + gemm_n) * gemm_k + gemm_m * gemm_n
    if min(gemm_m, gemm_n) == 1:
        return _PRODUCT_US + STREAM_US * elements
    flops = 2 * gemm_m * gemm_n * gemm_k
    alone_us = flops * device.processors / device.flops_per_us + _PACK_US * elements
    helpers = max(0.0, min(device.processors, flops / _THREAD_FLOPS) - 1)
    return _PRODUCT_US + alone_us / (1 + _THREAD_EFFICIENCY * helpers)


def copy_us(elements: float, run: int) -> float:
    """A float32 copy whose contiguous runs have `run` elements."""
    return elements * min(_STRIDED_US, STREAM_US + _RUN_US / run)


def gather_us(problem: Problem, elements: float, layout: str, column_step: int = 1) -> float:
    """Reading input elements into float32 scratch in `layout`."""
    if layout != problem.layout and problem.c > 1:
        run = 1
    elif layout == "nhwc":
        run = problem.c * (problem.w if column_step == 1 else 1)
    else:
        run = problem.w if column_step == 1 else 1
    return copy_us(elements, run) + widen_us(problem, elements)


def widen_us(problem: Problem, elements: float) -> float:
    return elements * _WIDEN_US[problem.precision]


def weights_us(problem: Problem, floats: int) -> float:
    """Repacking the filters into so many floats of scratch."""
    return copy_us(floats, 1) + widen_us(problem, floats)


def store_us(problem: Problem, layout: str) -> float:
    """Copying all sums from scratch in `layout` to the output."""
    run = 1 if layout != problem.layout else problem.k if layout == "nhwc" else problem.q
    return copy_us(problem.output_bytes / problem.element_bytes, run)


def epilogue_us(problem: Problem) -> float:
    each_us = (
        problem.bias * ARITHMETIC_US + _ACTIVATION_US[problem.activation] + _NARROW_US[problem.precision]
    )
    return problem.output_bytes / problem.element_bytes * each_us
