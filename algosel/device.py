"""What the algorithms may know about the hardware, as plain data."""

from dataclasses import dataclass, replace

DEFAULT_WORKSPACE_LIMIT = 1 << 30
MOST_PROCESSORS = 1 << 14  # that a stored file may claim


@dataclass(frozen=True, kw_only=True)
class Device:
    """Rates are per microsecond, so that a count over a rate is a time in microseconds."""

    key: str  # names the device's folder under datasets/ and models/
    name: str
    kind: str  # "cuda" or "cpu"
    processors: int  # multiprocessors, or threads
    cache_bytes: int  # the last level
    bytes_per_us: float
    flops_per_us: float  # float32 without tensor cores
    tensor_flops_per_us: float = 0.0  # dense fp16; TF32 runs at half of it
    clock_mhz: float = 0.0
    arch: int = 0  # compute capability: 90 for 9.0
    shared_bytes: int = 0  # the most that one block may ask for
    threads_per_processor: int = 0
    workspace_limit: int = DEFAULT_WORKSPACE_LIMIT  # scratch memory that one call may use
    portable_only: bool = False  # leave out what only Hopper has, to measure what other GPUs run

    @property
    def uses_wgmma(self) -> bool:
        return self.arch == 90 and not self.portable_only


H100 = Device(
    key="h100",
    name="NVIDIA H100 80GB HBM3",
    kind="cuda",
    processors=132,
    cache_bytes=50 << 20,
    bytes_per_us=3.0e6,
    flops_per_us=60e6,
    tensor_flops_per_us=790e6,
    clock_mhz=1755.0,
    arch=90,
    shared_bytes=227 << 10,
    threads_per_processor=2048,
)
H200 = replace(H100, key="h200", name="NVIDIA H200", cache_bytes=60 << 20, bytes_per_us=4.3e6)

KNOWN_GPUS = {device.key: device for device in (H100, H200)}
