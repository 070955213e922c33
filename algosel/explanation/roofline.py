"""The least time that some work can take on a device."""

from dataclasses import asdict, dataclass
from math import prod
from operator import mul
from typing import Any

from algosel.algorithms.contract import Candidate
from algosel.device import Device
from algosel.problem import Problem

FP32_PRODUCTS = 3  # the TF32 products that make one of float32's accuracy
_TENSOR_CORE_FAMILIES = ("unroll_gemm", "implicit_gemm", "winograd")


@dataclass(frozen=True)
class Roofline:
    """Work, and the device's ceilings for it."""

    flops: float
    bytes: float
    peak_flops_per_us: float
    peak_bytes_per_us: float

    @property
    def floor_us(self) -> float:
        return max(self.flops / self.peak_flops_per_us, self.bytes / self.peak_bytes_per_us)

    @property
    def intensity(self) -> float:
        return self.flops / self.bytes

    @property
    def limit(self) -> str:
        return "compute" if self.intensity * self.peak_bytes_per_us > self.peak_flops_per_us else "memory"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"floor_us": self.floor_us, "limit": self.limit}


def uses_tensor_cores(device: Device, family: str) -> bool:
    return device.arch >= 80 and family in _TENSOR_CORE_FAMILIES


def peak_flops_per_us(device: Device, precision: str, family: str) -> float:
    """Of the units that the family computes on, counting each product that they perform."""
    if not uses_tensor_cores(device, family):
        return device.flops_per_us
    return device.tensor_flops_per_us / (1 if precision in ("fp16", "bf16") else 2)


def of_problem(problem: Problem, device: Device) -> Roofline:
    """The textbook's multiplications on the fastest units, and each needed byte moved once."""
    products = FP32_PRODUCTS if problem.precision == "fp32" else 1
    peak = max(device.flops_per_us, peak_flops_per_us(device, problem.precision, "implicit_gemm") / products)
    moved = problem.least_bytes
    if problem.direction != "input_grad":  # a stride longer than the filter leaves input unread
        sides, reached = problem.input_shape[2:], map(mul, problem.output_shape[2:], problem.weight_shape[2:])
        pixels, read = prod(sides), prod(map(min, sides, reached))
        moved -= problem.input_bytes // pixels * (pixels - read)
    return Roofline(problem.flops, moved, peak, device.bytes_per_us)


def of_candidate(candidate: Candidate, problem: Problem, device: Device) -> Roofline:
    """The work that it really does, with its padding, transforms and copies."""
    peak = peak_flops_per_us(device, problem.precision, candidate.family)
    return Roofline(candidate.cost.flops, candidate.cost.bytes, peak, device.bytes_per_us)
