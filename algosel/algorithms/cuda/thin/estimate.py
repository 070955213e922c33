"""The time of kernels/implicit_gemm_thin.cu, from its tiling."""

from math import gcd, hypot

from algosel.algorithms.contract import Cost, ceil_div
from algosel.algorithms.cuda.common import cache_rate, crowding, overlapped, resident_blocks, transfer_us
from algosel.algorithms.cuda.thin.tiling import ThinConfig, Tiling, plane_of
from algosel.device import Device
from algosel.problem import Problem

REGISTERS = 128  # the kernel's launch bounds
PRODUCT_FLOPS = 2 * 16 * 8 * 16  # in 16-bit types
MMA_SHARE = 0.63  # of the tensor cores' rate that these products reach
DETAILS = (
    "resident_blocks", "walked_tiles", "steps", "warp_tasks", "warp_products", "halo_rounds", "store_width",
    "written_run_bytes", "tensor_share", "shared_share", "cache_share", "chain_share", "filters_share",
)  # fmt: skip


def walkers_of(config: ThinConfig, tiling: Tiling, device: Device) -> tuple[int, int]:
    """How many blocks take turns at the tiles with the same filters, and how many fit a multiprocessor."""
    resident = resident_blocks(device, 32 * config.warps, tiling.shared_bytes, REGISTERS)
    most = resident * device.processors // (tiling.share.per_group * tiling.share.per_tile)
    return max(1, min(tiling.tiles, most)), resident


def _cache_us(problem: Problem, tiling: Tiling, device: Device) -> tuple[float, int]:
    """What L2 adds for short runs of neighbouring bytes, and the length of those that are written."""
    share, size = tiling.share, problem.element_bytes
    shares = share.per_group * share.per_tile
    if problem.layout == "nhwc":
        read = share.groups * problem.group_c if share.per_tile > 1 else problem.c * tiling.halo_columns
        written = share.groups * share.group_filters if shares > 1 else problem.k * tiling.width
        pitch = problem.k
    else:
        read, written, pitch = tiling.halo_columns, tiling.width, plane_of(problem)[1]
        if tiling.width >= pitch:
            read, written, pitch = read * tiling.halo_rows, written * tiling.rows, problem.p * problem.q
    halo_bytes = tiling.tiles * shares * tiling.halo_units * share.unit_elements * size
    writing = 0.066 + 17.5 / (written * size)
    if gcd(written, pitch) * size % 32:
        # Two blocks each write part of a sector. If it leaves L2 in between, it is read back and merged.
        evicted = problem.output_bytes / (problem.output_bytes + device.cache_bytes)
        writing += 0.46 + (10 + 113 * evicted) / (written * size)
    traffic = halo_bytes * (0.154 + 19.6 / (read * size)) + problem.output_bytes * writing
    return traffic / cache_rate(device), written * size


def cost_of(problem: Problem, config: ThinConfig, tiling: Tiling, device: Device) -> Cost:
    size, strict, clock_mhz = problem.element_bytes, problem.precision == "fp32", device.clock_mhz
    share, m_tiles, n_tiles, warps = tiling.share, tiling.m_tiles, tiling.n_tiles, config.warps
    steps, shares = share.window.steps, share.per_group * share.per_tile
    tasks, sums = share.groups * share.products // m_tiles * tiling.turns, m_tiles * n_tiles
    step_products = 3 * sums if strict else sums
    products = tasks * steps * step_products

    # One tile's instructions, counted by the warp, and its cycles in shared memory.
    outputs = tiling.images * tiling.rows * tiling.width * share.groups * share.group_filters
    units, loads = tiling.halo_units / 32, share.unit_elements // share.load_elements
    step = step_products + m_tiles + 2 * n_tiles + 3 + strict * (8 * m_tiles + 4 * n_tiles + 2 * sums)
    task = steps * step + 39 + 5.8 * sums
    moves = units * (18 + loads) + 0.25 * outputs / tiling.store_elements + 83 * warps
    conflicts = max(1, gcd(128, share.pixel_bytes * config.shifts * share.window.across.stride) // 32)
    shared_us = (tasks * steps * (4 * m_tiles + 2 * n_tiles * conflicts) + units * (loads + 6.6)) / clock_mhz

    walkers, resident = walkers_of(config, tiling, device)
    tiles, walked = tiling.tiles * shares, ceil_div(tiling.tiles, walkers)
    neighbours = ceil_div(walkers * shares, device.processors)
    present, successive = min(neighbours, resident), ceil_div(neighbours, resident)
    # Tasks that do not go evenly among four tensor cores, or among the warps, leave some of them waiting
    # at the tile's barrier. Only other blocks can fill that time.
    warp_tasks = ceil_div(tasks, warps)
    tensor_us = products * PRODUCT_FLOPS * device.processors / (MMA_SHARE * device.tensor_flops_per_us)
    tensor_us *= 1 + 1.64 * (-tasks % 4) / (tasks * present)
    tile_us = overlapped(tensor_us, 0.32 * (tasks * task + moves) / clock_mhz, shared_us)
    tile_us *= 1 + 0.076 * warp_tasks * warps / (tasks * present)
    compute_us = min(walked * neighbours, ceil_div(tiles, device.processors) + 1) * tile_us

    # A block's own stages follow one another, and a warp issues every few cycles at best.
    rounds = ceil_div(tiling.halo_units, (128 if loads > 4 else 256) * warps)
    fetches_late = sums * (1 + strict) >= 12
    chain_cycles = warp_tasks * (1.27 * task + 32 * steps) + 4.3 * moves / warps + 0.019 * outputs * size
    chain_us = walked * successive * (0.65 * (rounds - 1) + 0.15 * fetches_late + chain_cycles / clock_mhz)

    slots = share.filter_bytes // (16 * size)
    slot_cycles = 1.54 if problem.weight_layout == "nchw" and problem.r * problem.s > 1 else 1.24
    filters_us = successive * ceil_div(slots, 64 * warps) * 0.2 + neighbours * slots * slot_cycles / clock_mhz
    latency_us = 1.32 + 0.3 * crowding(walkers * shares, resident, device) + filters_us

    moved = problem.input_bytes // share.window.down.skip + problem.weight_bytes + problem.output_bytes
    memory_us, (cache_us, run_bytes) = transfer_us(moved, device), _cache_us(problem, tiling, device)
    busy_us = hypot(compute_us, memory_us, cache_us, chain_us)
    # On a block's first tile there is no other to overlap with.
    busy_us += (0.03 + 0.19 / walked) * (compute_us + memory_us + cache_us + chain_us - busy_us)
    time_us, flops = latency_us + busy_us, tiles * products * PRODUCT_FLOPS * 2 / size
    return Cost(
        flops=flops,
        bytes=moved,
        workspace_bytes=0,
        launches=1,
        tiles=tiles,
        waves=tiles / (resident * device.processors),
        fill=problem.flops * (3 if strict else 1) / flops,
        compute_us=compute_us,
        memory_us=memory_us,
        latency_us=latency_us,
        time_us=time_us,
        details=(
            present, walked, steps, tasks / warps, sums, rounds, tiling.store_elements,
            run_bytes, tensor_us / tile_us, shared_us / tile_us, cache_us / time_us, chain_us / time_us,
            filters_us / time_us,
        ),
    )  # fmt: skip
