"""The matrix product inside `unroll_gemm` and `winograd`: the device's best GEMM kernel and tile."""

from collections.abc import Callable
from dataclasses import replace
from math import hypot
from typing import Any

from algosel.algorithms.contract import Cost, ceil_div, round_up
from algosel.algorithms.cuda.common import cache_rate
from algosel.algorithms.cuda.gemm.implicit import ImplicitGemm
from algosel.algorithms.cuda.gemm.job import SLAB_ROWS, Gemm, Operands
from algosel.algorithms.cuda.implicit_gemm_mma import ImplicitGemmMma
from algosel.algorithms.cuda.wgmma.algorithm import ImplicitGemmWgmma
from algosel.backends.cuda.program import Launch
from algosel.device import Device

PRODUCT_DETAILS = "steps", "tensor_share", "cache_share", "chain_share", "store_share"
_MOST_SPLIT = 8


class Fit:
    fp32_tensor: float = 0.95  # on the tensor cores' time at their peak
    tensor: float = 0.76
    line_cycles: float = 1.9  # a line from L2
    fp32_step_us: float = 0.28
    step_us: float = 0.17
    narrow_store: float = 0.56  # on the results' time at L2's rate
    wide_store: float = 0.17
    launch_us: float = 1.55


def product_launcher(gemm: Gemm, device: Device) -> Callable[[Gemm, Operands], Launch]:
    """For chunks of at most the rows of `gemm`, all on the tile that is best for it."""
    kernel: ImplicitGemm[Any] = ImplicitGemmWgmma() if device.uses_wgmma else ImplicitGemmMma()
    tile, _ = kernel.best_tiles(gemm, device)[0]
    return lambda chunk, operands: kernel.launch(chunk, tile, operands, device)


def product_cost(gemm: Gemm, device: Device) -> Cost:
    """The portable kernel's own cost, so that a product never looks cheaper here than in `implicit_gemm`."""
    on_hopper = _wgmma_cost(gemm, device)
    if device.uses_wgmma:
        return on_hopper
    return replace(ImplicitGemmMma().best_tiles(gemm, device)[0][1], details=on_hopper.details)


def _wgmma_cost(gemm: Gemm, device: Device) -> Cost:
    """What the best tile achieves, without the search among hundreds, which only a plan needs."""
    size, strict, groups = gemm.element_bytes, gemm.precision == "fp32", gemm.groups
    rows, columns = round_up(gemm.rows, SLAB_ROWS), round_up(gemm.group_k, 16)
    steps, slabs = ceil_div(gemm.group_c * size, 128), rows // SLAB_ROWS * groups * ceil_div(columns, 64)
    column_work = rows * groups * steps * 128 * gemm.products

    # A narrow product is bound by reading its rows from shared memory.
    tensor_us = column_work * max(columns, 32 + columns / 2) / device.tensor_flops_per_us
    tensor_us *= Fit.fp32_tensor if strict else Fit.tensor
    step_lines = rows * ceil_div(columns, 128) + columns * gemm.weight_parts * ceil_div(rows, 128)
    cache_us = Fit.line_cycles * groups * steps * step_lines / (device.processors * device.clock_mhz)
    split = min(_MOST_SPLIT, max(1, device.processors / slabs))
    chain_us = steps / split * (Fit.fp32_step_us if strict else Fit.step_us)
    store_us = rows * groups * gemm.group_k * gemm.result_bytes / cache_rate(device)
    store_us *= Fit.narrow_store if gemm.store_vector * gemm.result_bytes < 8 else Fit.wide_store

    compute_us, moved = hypot(tensor_us, cache_us, chain_us) + store_us, gemm.bytes
    memory_us, latency_us = moved / device.bytes_per_us, Fit.launch_us
    time_us = latency_us + hypot(compute_us, memory_us)
    flops = 2 * column_work * columns // size
    return Cost(
        flops=flops,
        bytes=moved,
        tiles=slabs,
        waves=slabs / (4 * device.processors),
        fill=gemm.useful_flops * gemm.products / flops,
        compute_us=compute_us,
        memory_us=memory_us,
        latency_us=latency_us,
        time_us=time_us,
        details=(steps, tensor_us / time_us, cache_us / time_us, chain_us / time_us, store_us / time_us),
    )
