"""The CUDA driver: finding it, its errors, its devices and their contexts."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from algosel.device import KNOWN_GPUS, Device
from algosel.errors import BackendError

INSTALL_HINT = "install algosel's `cuda13` extra, or `cuda12` for a driver older than 580"

# Dense fp16 operations with float32 sums, per multiprocessor and cycle; the driver does not tell.
_TENSOR_FLOPS_PER_CYCLE = {80: 2048, 90: 4096, 100: 4096, 103: 4096, 121: 512}
_OTHER_TENSOR_FLOPS_PER_CYCLE = 1024  # of which GeForce cards allow half


def require(module: str) -> Any:
    """Imports one of the optional CUDA packages."""
    try:
        return import_module(module)
    except ImportError as error:
        raise BackendError(f"the GPU back end needs {module} ({error}): {INSTALL_HINT}") from error


def check(result: tuple[Any, ...], doing: str) -> Any:
    """The value of a `cuda.bindings` call, which returns its status first."""
    if result[0]:
        raise BackendError(f"CUDA failed while {doing}: {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


@cache
def api() -> Any:
    """`cuda.bindings.driver`, initialised."""
    driver = require("cuda.bindings.driver")
    try:
        result = driver.cuInit(0)
    except RuntimeError as error:
        raise BackendError("no NVIDIA driver was found; install one, or use the CPU") from error
    check(result, "starting the driver")
    return driver


def missing() -> str | None:
    """Why no GPU can be used, or None if one can."""
    try:
        api()
    except BackendError as error:
        return str(error)
    return None


def driver_version() -> str:
    """The newest CUDA version that the driver supports."""
    version = check(api().cuDriverGetVersion(), "reading the driver's version")
    return f"{version // 1000}.{version % 1000 // 10}"


@cache
def describe(index: int) -> Device:
    driver = api()
    handle = check(driver.cuDeviceGet(index), f"opening GPU {index}")

    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(driver.cuDeviceGetAttribute(which, handle), f"reading {name}"))

    name = check(driver.cuDeviceGetName(128, handle), "naming the GPU").split(b"\0")[0].decode().strip()
    processors = attribute("MULTIPROCESSOR_COUNT")
    portable_only = os.environ.get("ALGOSEL_PORTABLE") == "1"
    for known in KNOWN_GPUS.values():
        if (known.name, known.processors) == (name, processors):
            return replace(known, portable_only=portable_only)
    arch = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    clock_mhz = attribute("CLOCK_RATE") / 1000
    cycles_per_us = 0.85 * clock_mhz * processors  # the share of the peak that real kernels reach
    key = re.sub(r"[^a-z0-9]+", "-", name.lower().removeprefix("nvidia")).strip("-")
    is_part_of_known = key in KNOWN_GPUS or any(known.name == name for known in KNOWN_GPUS.values())
    tensor_flops = _TENSOR_FLOPS_PER_CYCLE.get(
        arch, _OTHER_TENSOR_FLOPS_PER_CYCLE // (1 + ("GeForce" in name))
    )
    return Device(
        key=f"{key}-{processors}sm" if is_part_of_known else key,
        name=name,
        kind="cuda",
        processors=processors,
        cache_bytes=attribute("L2_CACHE_SIZE"),
        bytes_per_us=0.9 * attribute("MEMORY_CLOCK_RATE") / 1000 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 4,
        flops_per_us=cycles_per_us * (128 if arch <= 80 else 256),
        tensor_flops_per_us=cycles_per_us * tensor_flops,
        clock_mhz=clock_mhz,
        arch=arch,
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        threads_per_processor=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        portable_only=portable_only,
    )


@cache
def primary_context(index: int) -> Any:
    """The context that PyTorch and CuPy use on this device."""
    driver = api()
    handle = check(driver.cuDeviceGet(index), f"opening GPU {index}")
    return check(driver.cuDevicePrimaryCtxRetain(handle), f"opening GPU {index}")


@contextmanager
def current(index: int) -> Iterator[None]:
    """Makes the device current in this thread, which may have another one or none."""
    driver = api()
    check(driver.cuCtxPushCurrent(primary_context(index)), f"switching to GPU {index}")
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()
