"""What the GPU algorithms share: the host side of kernels/common, and the terms of their estimates.

The estimates count instructions, cycles and bytes from the kernels' geometry. Each keeps the numbers that
were fitted to H100 timings in a class named `Fit`, where tools/refit.py finds them.
"""

from ctypes import c_float, c_uint32
from math import cbrt
from typing import Protocol

from algosel.backends.cuda.program import OUTPUT, RESIDUAL, Pointer
from algosel.device import Device
from algosel.problem import ACTIVATIONS, PRECISIONS, Problem
from algosel.problem.activations import kind_and_slope

INT32_MAX = 2**31 - 1
NEEDS_HOPPER = "needs Hopper's own instructions, which this device lacks or has switched off"
NEEDS_TENSOR_CORES = "needs the tensor cores of compute capability 8.0 or later"
SHARED_RESERVED_BYTES = 1024  # what the driver keeps for each resident block


class Fit:
    kept_divisor: float = 12  # L2 over the bytes that it keeps from the launch before
    kept_saving: float = 0.4  # of the time, for a layer far smaller than that
    cache_bytes_per_cycle: float = 13  # between L2 and one multiprocessor


class Epilogue(Protocol):
    """What happens to a sum on its way out, as a problem or a part of one states it."""

    @property
    def precision(self) -> str: ...
    @property
    def activation(self) -> str | None: ...
    @property
    def residual(self) -> bool: ...


def element_defines(job: Epilogue) -> dict[str, int]:
    """The macros that common/element.cuh reads."""
    kind, slope = kind_and_slope(job.activation)
    defines = {"PRECISION": PRECISIONS.index(job.precision), "ACTIVATION": ACTIVATIONS.index(kind)}
    if kind == "leaky_relu":
        defines["SLOPE_BITS"] = c_uint32.from_buffer(c_float(slope)).value
    return defines | {"RESIDUAL": 1} if job.residual else defines


def without_epilogue(defines: dict[str, int]) -> dict[str, int]:
    """For a pass that writes no results, so that all layers share its binary."""
    return {"PRECISION": defines["PRECISION"], "ACTIVATION": 0}


def and_residual(job: Epilogue, results: Pointer = OUTPUT) -> tuple[Pointer, ...]:
    """The last argument of a kernel that is pointed at `results`, if it has one: see AND_RESIDUAL."""
    return (RESIDUAL + results.offset_bytes,) * job.residual


def cuda_core_defines(problem: Problem) -> dict[str, int]:
    """The same without tensor cores, where tf32 is computed as fp32 and shares its binary."""
    return element_defines(problem) | ({"PRECISION": 0} if problem.precision == "tf32" else {})


def is_pointwise(problem: Problem) -> bool:
    """Each output pixel reads the input pixel under it, and no other."""
    return problem.t == problem.r == problem.s == 1 == max(problem.stride) and not any(problem.pad)


def resident_blocks(device: Device, threads: int, shared_bytes: int, registers: int) -> int:
    """How many blocks fit on one multiprocessor."""
    by_shared = (device.shared_bytes + SHARED_RESERVED_BYTES) // (shared_bytes + SHARED_RESERVED_BYTES)
    return max(1, min(32, by_shared, device.threads_per_processor // threads, 65536 // (threads * registers)))


def crowding(blocks: int, resident: int, device: Device) -> float:
    """The share of the GPU that a launch takes. The next launch can start early only in the rest."""
    return min(1.0, blocks / (resident * device.processors))


def transfer_us(moved_bytes: float, device: Device) -> float:
    """To and from main memory. Part of a small layer is still in L2."""
    kept = device.cache_bytes / Fit.kept_divisor
    return moved_bytes * (1 - Fit.kept_saving * kept / (kept + moved_bytes)) / device.bytes_per_us


def cache_rate(device: Device) -> float:
    """Bytes a microsecond, for costs in L2, which faster main memory does not lower."""
    return Fit.cache_bytes_per_cycle * device.processors * device.clock_mhz


def overlapped(*times_us: float) -> float:
    """The time of activities that run at once: the longest, and a little more when others come close."""
    cubes = 0.0
    for time_us in times_us:  # this runs for every candidate, and a generator takes twice as long
        cubes += time_us * time_us * time_us
    return cbrt(cubes)
