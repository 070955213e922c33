"""The host as a device. A CPU plan is a callable that takes the operands as NumPy arrays, by role."""

import math
import os
import platform
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

from algosel.backends.cpu.storage import Array
from algosel.device import Device

Plan = Callable[[Mapping[str, Array]], None]

# One AVX2 core. A model trained on the machine corrects these.
_THREAD_FLOPS_PER_US = 95e3
_BYTES_PER_US = 20e3
_CACHE_BYTES = 32 << 20


@cache
def describe() -> Device:
    """This machine, with as many processors as BLAS starts threads."""
    threads = _threads()
    return Device(
        key="cpu",
        name=_name(),
        kind="cpu",
        processors=threads,
        cache_bytes=_CACHE_BYTES,
        bytes_per_us=_BYTES_PER_US,
        flops_per_us=_THREAD_FLOPS_PER_US * threads,
    )


def memory_bytes() -> float:
    """Infinite where the system does not say."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


def _threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
        value = os.environ.get(variable, "")
        if value.isdecimal() and int(value) > 0:
            return min(cores, int(value))
    return cores


def _name() -> str:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        return platform.machine() or "CPU"
