"""The terms of the CPU estimates. BLAS uses every thread; NumPy's own loops use one."""

from dataclasses import dataclass

from algosel.device import Device
from algosel.problem import Problem

_WIDEN_US = {"fp32": 0.0, "tf32": 0.0, "fp16": 2.0e-3, "bf16": 0.6e-3}
_NARROW_US = {"fp32": 0.0, "tf32": 0.0, "fp16": 3.5e-3, "bf16": 2.0e-3}
_ACTIVATION_US = {None: 0.0, "relu": 0.3e-3, "relu6": 0.3e-3, "silu": 2.5e-3, "gelu": 18e-3}
_ACTIVATION_US |= dict.fromkeys(("hardswish", "leaky_relu"), 4 * _ACTIVATION_US["relu"])  # four such passes


class Fit:
    """Those of all CPU algorithms, so that a refit edits no module that computes."""

    stream_us: float = 0.15e-3  # per element of a contiguous copy
    arithmetic_us: float = 0.3e-3  # per element of a ufunc
    run_us: float = 3e-3  # per contiguous run of a copy
    strided_us: float = 0.9e-3  # per element of a copy that has no runs
    pack_us: float = 0.25e-3  # per element that BLAS packs or writes
    product_us: float = 0.2  # per BLAS call
    foreign_call_us: float = 2.0  # more, where that goes through ctypes
    thread_flops: float = 1e6  # BLAS wakes another thread for about this much work
    thread_efficiency: float = 0.8
    term_us: float = 0.19e-3  # per product of an einsum
    loop_us: float = 12e-3  # per inner loop of an einsum
    point_us: float = 0.45e-3  # per real point and halving of an FFT
    call_us: float = 10.0
    step_us: float = 10.0  # for each of `Work.steps`


@dataclass(frozen=True, kw_only=True, slots=True)
class Work:
    """What an algorithm does for a whole problem, apart from the epilogue."""

    flops: float
    fill: float = 1.0
    compute_us: float
    copy_us: float
    steps: int  # gathers, products and the like that Python starts


def product_us(device: Device, gemm_m: float, gemm_n: float, gemm_k: float) -> float:
    """One matrix product."""
    if gemm_k == 1:
        return 2 * Fit.arithmetic_us * gemm_m * gemm_n
    elements = (gemm_m + gemm_n) * gemm_k + gemm_m * gemm_n
    if min(gemm_m, gemm_n) == 1:
        return Fit.product_us + Fit.stream_us * elements
    flops = 2 * gemm_m * gemm_n * gemm_k
    alone_us = flops * device.processors / device.flops_per_us + Fit.pack_us * elements
    helpers = max(0.0, min(device.processors, flops / Fit.thread_flops) - 1)
    return Fit.product_us + alone_us / (1 + Fit.thread_efficiency * helpers)


def copy_us(elements: float, run: int) -> float:
    """A float32 copy whose contiguous runs have `run` elements."""
    return elements * min(Fit.strided_us, Fit.stream_us + Fit.run_us / run)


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
        problem.bias * Fit.arithmetic_us
        + _ACTIVATION_US[problem.activation_kind]
        + _NARROW_US[problem.precision]
    )
    if problem.residual:
        each_us += Fit.stream_us + Fit.arithmetic_us + _WIDEN_US[problem.precision]
    return problem.output_bytes / problem.element_bytes * each_us
