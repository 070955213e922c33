"""Where a sweep measures: this machine, or a cluster."""

import os
import platform
from typing import Protocol

import numpy as np

from algosel.backends.cpu import timer as cpu_timer
from algosel.backends.cuda import driver, timer
from algosel.device import Device
from algosel.measurements import Manifest
from algosel.sweep.worker import Station, Worker


class Site(Protocol):
    manifest: Manifest
    compiles_ahead: bool  # its workers load kernels from this process's cache

    def stations(self) -> list[Station]:
        """Starts the workers, which the caller closes."""


def manifest_of(device: Device) -> Manifest:
    if device.kind == "cuda":
        return Manifest(device=device, driver=f"CUDA {driver.driver_version()}", method=timer.METHOD)
    libraries = f"Python {platform.python_version()}, NumPy {np.__version__}"
    return Manifest(device=device, driver=libraries, method=cpu_timer.METHOD)


def slots(device: Device) -> list[str | None]:
    """A CUDA_VISIBLE_DEVICES for each GPU of the device's model. A CPU is one slot, however many cores."""
    count = driver.check(driver.api().cuDeviceGetCount(), "counting GPUs") if device.kind == "cuda" else 1
    if count == 1:
        return [None]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(count)]
    model = device.name, device.processors
    gpus = (driver.describe(index) for index in range(count))
    return [
        name.strip() for name, gpu in zip(names, gpus, strict=False) if (gpu.name, gpu.processors) == model
    ]


class Machine:
    """The `Site` that this process runs on."""

    def __init__(self, device: Device) -> None:
        self.manifest = manifest_of(device)
        self.compiles_ahead = device.kind == "cuda"

    def stations(self) -> list[Station]:
        device = self.manifest.device
        return [Worker(device, gpu) for gpu in slots(device) or [None]]
