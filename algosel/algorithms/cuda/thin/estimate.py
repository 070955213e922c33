"""The time of kernels/implicit_gemm_thin.cu, from its tiling."""

from math import gcd, hypot

from algosel.algorithms.contract import Cost, ceil_div
from algosel.algorithms.cuda.common import cache_rate, crowding, overlapped, resident_blocks, transfer_us
from algosel.algorithms.cuda.thin.tiling import ThinConfig, Tiling, plane_of
from algosel.device import Device
from algosel.problem import Problem

REGISTERS = 128  # the kernel's launch bounds
PRODUCT_FLOPS = 2 * 16 * 8 * 16  # in 16-bit types
DETAILS = (
    *("resident_blocks", "walked_tiles", "steps", "warp_tasks", "warp_products", "halo_rounds"),
    *("store_width", "written_run_bytes", "tensor_share", "shared_share"),
    *("cache_share", "chain_share", "filters_share"),
)


class Fit:
    # Bytes at L2's rate: for each byte, and for each run of neighbouring ones.
    read_byte: float = 0.154
    read_run: float = 19.6
    written_byte: float = 0.066
    written_run: float = 17.5
    ragged_byte: float = 0.46  # more, where runs end within sectors
    ragged_run: float = 10
    evicted_run: float = 113
    # Instructions of a warp.
    task: float = 39
    task_sum: float = 5.8
    halo_unit: float = 18
    store: float = 0.25
    tile: float = 83
    # A tile on a busy multiprocessor.
    unit_cycles: float = 6.6  # in shared memory
    mma_share: float = 0.63  # of the tensor cores' rate that these products reach
    idle_tensor_core: float = 1.64
    issue_cycles: float = 0.32  # an instruction
    idle_warp: float = 0.076
    # A tile as its block waits for it, in cycles where no unit is named.
    serial_instruction: float = 1.27
    serial_step: float = 32
    serial_move: float = 4.3
    serial_output_byte: float = 0.019
    halo_round_us: float = 0.65
    late_fetch_us: float = 0.15
    # Staging the filters, and the launch.
    strided_slot_cycles: float = 1.54
    slot_cycles: float = 1.24
    filter_trip_us: float = 0.2
    launch_us: float = 1.32
    crowding_us: float = 0.3
    any_tile: float = 0.03  # the share of it in which the activities do not overlap
    first_tile: float = 0.19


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
    writing = Fit.written_byte + Fit.written_run / (written * size)
    if gcd(written, pitch) * size % 32:
        # Two blocks each write part of a sector. If it leaves L2 in between, it is read back and merged.
        evicted = problem.output_bytes / (problem.output_bytes + device.cache_bytes)
        writing += Fit.ragged_byte + (Fit.ragged_run + Fit.evicted_run * evicted) / (written * size)
    reading = Fit.read_byte + Fit.read_run / (read * size)
    traffic = halo_bytes * reading + problem.output_bytes * writing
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
    task = steps * step + Fit.task + Fit.task_sum * sums
    moves = units * (Fit.halo_unit + loads) + Fit.store * outputs / tiling.store_elements
    moves += Fit.tile * warps
    conflicts = max(1, gcd(128, share.pixel_bytes * config.shifts * share.window.across.stride) // 32)
    reads = tasks * steps * (4 * m_tiles + 2 * n_tiles * conflicts)
    shared_us = (reads + units * (loads + Fit.unit_cycles)) / clock_mhz

    walkers, resident = walkers_of(config, tiling, device)
    tiles, walked = tiling.tiles * shares, ceil_div(tiling.tiles, walkers)
    neighbours = ceil_div(walkers * shares, device.processors)
    present, successive = min(neighbours, resident), ceil_div(neighbours, resident)
    # Tasks that do not go evenly among four tensor cores, or among the warps, leave some of them waiting
    # at the tile's barrier. Only other blocks can fill that time.
    warp_tasks = ceil_div(tasks, warps)
    tensor_us = products * PRODUCT_FLOPS * device.processors / (Fit.mma_share * device.tensor_flops_per_us)
    tensor_us *= 1 + Fit.idle_tensor_core * (-tasks % 4) / (tasks * present)
    tile_us = overlapped(tensor_us, Fit.issue_cycles * (tasks * task + moves) / clock_mhz, shared_us)
    tile_us *= 1 + Fit.idle_warp * warp_tasks * warps / (tasks * present)
    compute_us = min(walked * neighbours, ceil_div(tiles, device.processors) + 1) * tile_us

    # A block's own stages follow one another, and a warp issues every few cycles at best.
    rounds = ceil_div(tiling.halo_units, (128 if loads > 4 else 256) * warps)
    fetches_late = sums * (1 + strict) >= 12
    chain_cycles = (
        warp_tasks * (Fit.serial_instruction * task + Fit.serial_step * steps)
        + Fit.serial_move * moves / warps
    )
    chain_cycles += Fit.serial_output_byte * outputs * size
    waits_us = Fit.halo_round_us * (rounds - 1) + Fit.late_fetch_us * fetches_late
    chain_us = walked * successive * (waits_us + chain_cycles / clock_mhz)

    slots = share.filter_bytes // (16 * size)
    is_strided = problem.weight_layout == "nchw" and problem.t * problem.r * problem.s > 1
    slot_cycles = Fit.strided_slot_cycles if is_strided else Fit.slot_cycles
    filters_us = successive * ceil_div(slots, 64 * warps) * Fit.filter_trip_us
    filters_us += neighbours * slots * slot_cycles / clock_mhz
    latency_us = Fit.launch_us + Fit.crowding_us * crowding(walkers * shares, resident, device) + filters_us

    skipped = share.window.deep.skip * share.window.down.skip
    moved = (
        problem.input_bytes // skipped + problem.weight_bytes + (1 + problem.residual) * problem.output_bytes
    )
    memory_us, (cache_us, run_bytes) = transfer_us(moved, device), _cache_us(problem, tiling, device)
    busy_us = hypot(compute_us, memory_us, cache_us, chain_us)
    # On a block's first tile there is no other to overlap with.
    exposed = Fit.any_tile + Fit.first_tile / walked
    busy_us += exposed * (compute_us + memory_us + cache_us + chain_us - busy_us)
    time_us, flops = latency_us + busy_us, tiles * products * PRODUCT_FLOPS * 2 / size
    return Cost(
        flops=flops,
        bytes=moved,
        tiles=tiles,
        waves=tiles / (resident * device.processors),
        fill=problem.flops * (3 if strict else 1) / flops,
        compute_us=compute_us,
        memory_us=memory_us,
        latency_us=latency_us,
        time_us=time_us,
        details=(
            *(present, walked, steps, tasks / warps, sums, rounds),
            *(tiling.store_elements, run_bytes, tensor_us / tile_us, shared_us / tile_us),
            *(cache_us / time_us, chain_us / time_us, filters_us / time_us),
        ),
    )
