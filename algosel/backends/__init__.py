"""What runs a plan: CUDA and the CPU behind one interface, and the array libraries that hold the data."""

from algosel.backends.cpu.backend import CpuBackend
from algosel.backends.cuda.backend import CudaBackend
from algosel.backends.interface import Backend
from algosel.device import Device

BY_KIND: dict[str, Backend] = {"cpu": CpuBackend(), "cuda": CudaBackend()}


def of(device: Device) -> Backend:
    return BY_KIND[device.kind]
