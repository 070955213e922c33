"""The CUDA driver: finding it, its errors, its devices and their contexts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from algosel.backends.cuda.hardware import device_of
from algosel.backends.cuda.packages import install_hint
from algosel.device import Device
from algosel.errors import BackendError


def require(module: str) -> Any:
    """Imports one of the optional CUDA packages."""
    try:
        return import_module(module)
    except ImportError as error:
        raise BackendError(f"the GPU back end needs {module} ({error}): {install_hint()}") from error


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


def graphs_overlap_launches() -> bool:
    """Only from CUDA 12.3 can a graph describe a launch that starts before the one ahead of it ends."""
    return int(check(api().cuDriverGetVersion(), "reading the driver's version")) >= 12030


@cache
def describe(index: int) -> Device:
    driver = api()
    handle = check(driver.cuDeviceGet(index), f"opening GPU {index}")

    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(driver.cuDeviceGetAttribute(which, handle), f"reading {name}"))

    name = check(driver.cuDeviceGetName(128, handle), "naming the GPU").split(b"\0")[0].decode().strip()
    return replace(device_of(name, attribute), portable_only=os.environ.get("ALGOSEL_PORTABLE") == "1")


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
