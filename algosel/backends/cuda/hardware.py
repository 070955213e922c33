"""A `Device` from what the driver says about a GPU, with the rates that it does not tell."""

import re
from collections.abc import Callable
from dataclasses import replace

from algosel.device import KNOWN_GPUS, Device

# The shares of the peaks that real kernels reach.
_ARITHMETIC_SHARE = 0.85
_BANDWIDTH_SHARE = 0.9

# Dense fp16 operations with float32 sums, per multiprocessor and cycle. From sm_100 to sm_110 the data
# sheets have twice as many, through instructions that our kernels do not use.
_TENSOR_FLOPS_BY_ARCH = {80: 2048, 87: 2048, 90: 4096, 121: 512} | dict.fromkeys((100, 101, 103, 110), 4096)
_USUAL_TENSOR_FLOPS = 1024
# Products whose tensor cores are held below their architecture's rate, by a word of their names.
_TENSOR_FLOPS_BY_PRODUCT = {"GeForce": 512, "L20": 512, "L40": 512, "H20": 1024}

# A GPU that shares the CPU's memory may report 0 for its clocks, bus and cache. These are Jetson Thor's,
# whose 20 multiprocessors read 273 GB/s.
_UNTOLD_BYTES_PER_PROCESSOR_US = 273e3 / 20
_UNTOLD_CLOCK_MHZ = 1575.0
_UNTOLD_CACHE_BYTES = 32 << 20


def device_of(name: str, attribute: Callable[[str], int]) -> Device:
    """`attribute` reads a CU_DEVICE_ATTRIBUTE by the rest of its name."""
    processors = attribute("MULTIPROCESSOR_COUNT")
    for known in KNOWN_GPUS.values():
        if (known.name, known.processors) == (name, processors):
            return known
    arch = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    clock_mhz = attribute("CLOCK_RATE") / 1000 or _UNTOLD_CLOCK_MHZ
    cycles_per_us = _ARITHMETIC_SHARE * clock_mhz * processors
    # Two transfers a cycle, of 8 bits a byte.
    bytes_per_us = attribute("MEMORY_CLOCK_RATE") / 1000 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 4
    return Device(
        key=_key(name, processors),
        name=name,
        kind="cuda",
        processors=processors,
        cache_bytes=attribute("L2_CACHE_SIZE") or _UNTOLD_CACHE_BYTES,
        bytes_per_us=_BANDWIDTH_SHARE * (bytes_per_us or _UNTOLD_BYTES_PER_PROCESSOR_US * processors),
        flops_per_us=cycles_per_us * (128 if arch <= 80 else 256),
        tensor_flops_per_us=cycles_per_us * _tensor_flops_per_cycle(name, arch),
        clock_mhz=clock_mhz,
        arch=arch,
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        threads_per_processor=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
    )


def with_product_rate(stored: Device) -> Device:
    """Release 0.1.0 stored the architecture's tensor rate for products such as the H20, which have less."""
    if _TENSOR_FLOPS_BY_PRODUCT.keys().isdisjoint(re.findall(r"\w+", stored.name)):
        return stored
    cycles_per_us = _ARITHMETIC_SHARE * stored.clock_mhz * stored.processors
    per_cycle = _tensor_flops_per_cycle(stored.name, stored.arch)
    return replace(stored, tensor_flops_per_us=cycles_per_us * per_cycle)


def _key(name: str, processors: int) -> str:
    key = re.sub(r"[^a-z0-9]+", "-", name.lower().removeprefix("nvidia")).strip("-")
    is_part_of_known = key in KNOWN_GPUS or any(known.name == name for known in KNOWN_GPUS.values())
    return f"{key}-{processors}sm" if is_part_of_known else key


def _tensor_flops_per_cycle(name: str, arch: int) -> int:
    for word in re.findall(r"\w+", name):
        if word in _TENSOR_FLOPS_BY_PRODUCT:
            return _TENSOR_FLOPS_BY_PRODUCT[word]
    return _TENSOR_FLOPS_BY_ARCH.get(arch, _USUAL_TENSOR_FLOPS)
