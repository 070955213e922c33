"""What a profile holds, as plain data."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from algosel.decision import Decision
from algosel.device import Device
from algosel.workloads import Layer

# In the order in which a program meets them.
ONE_OFFS = {
    "context": "Start the driver and a context",
    "choice": "Load the model and choose",
    "compile": "Compile kernels",
    "load": "Load NVRTC and cached kernels",
    "fft_plans": "Load cuFFT and plan",
    "allocate": "Allocate on the GPU",
    "copy_in": "Copy operands to the GPU",
    "first_call": "First call, start to finish",
    "copy_out": "Copy results to the host",
}

_NEAR_CEILING = 0.5
_SHORT_LAUNCH_US = 3.0  # about twice what a kernel takes to load and store once


@dataclass(frozen=True, kw_only=True, slots=True)
class KernelUse:
    """What one launch asks of the GPU, as the driver reports it."""

    name: str
    grid: tuple[int, int, int]
    threads: int
    registers: int  # of a thread
    local_bytes: int  # of a thread: spilled registers and indexed arrays
    shared_bytes: int  # of a block, static and dynamic
    resident_blocks: int  # the most that one multiprocessor can hold
    occupancy: float  # their threads, over the most that it can hold
    waves: float  # the grid, over what all multiprocessors hold at once


@dataclass(frozen=True, kw_only=True, slots=True)
class StepProfile:
    """A launch, a batch of FFTs, or a call on the CPU. Time and work are those of all its runs in a call."""

    name: str
    runs: int
    time_us: float
    flops: float | None  # None where the plan does not say
    bytes: float | None
    peak_flops_per_us: float  # of the units that do its arithmetic
    peak_bytes_per_us: float
    kernels: tuple[KernelUse, ...] = ()

    @property
    def compute_share(self) -> float | None:
        return None if self.flops is None else self.flops / self.time_us / self.peak_flops_per_us

    @property
    def memory_share(self) -> float | None:
        return None if self.bytes is None else self.bytes / self.time_us / self.peak_bytes_per_us

    @property
    def limit(self) -> str | None:
        """The likeliest reason that it is no faster."""
        if self.compute_share is None or self.memory_share is None:
            return None
        share, ceiling = max((self.compute_share, "compute"), (self.memory_share, "memory"))
        if share >= _NEAR_CEILING:
            return ceiling
        if self.kernels and self.time_us < _SHORT_LAUNCH_US * self.runs * len(self.kernels):
            return "launch"
        if self.kernels and all(each.waves * each.resident_blocks < _NEAR_CEILING for each in self.kernels):
            return "small grid"
        return "stalls" if self.kernels else "overhead"

    def to_dict(self) -> dict[str, Any]:
        derived = {name: getattr(self, name) for name in ("compute_share", "memory_share", "limit")}
        return asdict(self) | derived


@dataclass(frozen=True, slots=True)
class LayerProfile:
    layer: Layer
    decision: Decision
    floor_us: float  # of the problem, on the device's roofline
    time_us: float  # of a whole call, in which launches overlap as they cannot when each is timed
    steps: tuple[StepProfile, ...]

    def share(self, step: StepProfile) -> float:
        return step.time_us / sum(each.time_us for each in self.steps)

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.layer.name,
            "count": self.layer.count,
            "problem": self.decision.problem.to_dict(),
            "chosen": self.decision.chosen,
            "predicted_us": self.decision.candidates[0].predicted_us,
            "time_us": self.time_us,
            "floor_us": self.floor_us,
            "steps": [step.to_dict() | {"share": self.share(step)} for step in self.steps],
        }


@dataclass(slots=True)
class OneOffs:
    """Host time that only a first call pays, and what it copies."""

    times_us: dict[str, float] = field(default_factory=dict)
    sizes_bytes: dict[str, int] = field(default_factory=dict)

    @contextmanager
    def timing(self, name: str, size_bytes: int = 0) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.times_us[name] = self.times_us.get(name, 0.0) + (time.perf_counter() - began) * 1e6
        if size_bytes:
            self.sizes_bytes[name] = self.sizes_bytes.get(name, 0) + size_bytes

    def entries(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "time_us": self.times_us[name], "bytes": self.sizes_bytes.get(name)}
            for name in ONE_OFFS
            if name in self.times_us
        ]


@dataclass(frozen=True, kw_only=True, slots=True)
class Profile:
    device: Device
    layers: tuple[LayerProfile, ...]
    one_offs: OneOffs

    @property
    def total_us(self) -> float:
        return sum(each.layer.count * each.time_us for each in self.layers)

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        return {
            "device": self.device.key,
            "total_us": self.total_us,
            "layers": [each.to_dict() for each in self.layers],
            "one_off": self.one_offs.entries(),
        }
