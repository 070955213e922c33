"""What the kernels of a step ask of the GPU. They are read from a captured graph, so cuFFT's show too."""

import math
import re
from collections.abc import Callable
from typing import Any

from algosel.backends.cuda import capture, driver
from algosel.backends.cuda.driver import check
from algosel.device import Device
from algosel.profiling.results import KernelUse

_DOING = "inspecting a kernel"


def kernels_of(enqueue: Callable[[], None], stream: int, device: Device) -> tuple[KernelUse, ...]:
    """Those that `enqueue` launches on `stream`. None of them runs."""
    api = driver.api()
    with capture.graph_of(enqueue, stream) as graph:
        _, count = check(api.cuGraphGetNodes(graph), _DOING)
        nodes, _ = check(api.cuGraphGetNodes(graph, count), _DOING)
        return tuple(
            _use(check(api.cuGraphKernelNodeGetParams(node), _DOING), device)
            for node in nodes
            if check(api.cuGraphNodeGetType(node), _DOING) == api.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL
        )


def _use(launch: Any, device: Device) -> KernelUse:
    api = driver.api()
    function = launch.func if int(launch.func) else check(api.cuKernelGetFunction(launch.kern), _DOING)

    def attribute(name: str) -> int:
        which = getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        return int(check(api.cuFuncGetAttribute(which, function), _DOING))

    grid = launch.gridDimX, launch.gridDimY, launch.gridDimZ
    threads = launch.blockDimX * launch.blockDimY * launch.blockDimZ
    fitting = api.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, launch.sharedMemBytes)
    resident = max(1, check(fitting, _DOING))
    return KernelUse(
        name=_name(function),
        grid=grid,
        threads=threads,
        registers=attribute("NUM_REGS"),
        local_bytes=attribute("LOCAL_SIZE_BYTES"),
        shared_bytes=attribute("SHARED_SIZE_BYTES") + launch.sharedMemBytes,
        resident_blocks=resident,
        occupancy=resident * math.ceil(threads / 32) * 32 / device.threads_per_processor,
        waves=math.prod(grid) / (resident * device.processors),
    )


def _name(function: Any) -> str:
    """Of a mangled C++ name, the first identifier."""
    try:
        name: str = check(driver.api().cuFuncGetName(function), _DOING).decode()
    except RuntimeError:  # drivers before CUDA 12.3 cannot tell
        return "unnamed"
    mangled = re.match(r"_ZN?(\d+)(.*)", name)
    return mangled[2][: int(mangled[1])] if mangled else name
