"""Few channels, few filters or narrow groups on tensor cores, from a halo in shared memory."""

from dataclasses import replace
from itertools import accumulate
from math import gcd

from algosel.algorithms.contract import Cost, ceil_div
from algosel.algorithms.cuda.common import (
    LAUNCH_US,
    SHARED_RESERVED_BYTES,
    CudaAlgorithm,
    divisor,
    element_defines,
    is_pointwise,
    overlapped,
    resident_blocks,
    shape_argument,
)
from algosel.algorithms.cuda.thin_tiling import (
    MOST_FILTERS,
    STEP_BYTES,
    Share,
    ThinConfig,
    Tiling,
    plane_of,
    share_of,
    tiling_of,
    window_of,
)
from algosel.backends.cuda.program import BIAS, INPUT, OUTPUT, WEIGHT, Kernel, Launch, Program
from algosel.device import Device
from algosel.problem import Problem

REGISTERS = 128  # the kernel's launch bounds
SMALLEST = ThinConfig(pixels=8, filters=16, shifts=1, warps=8)
RADIX_BITS = 15
SHORT_SUM_STEPS = 28  # over so few, truncating additions cost under half of the float32 bound
LOAD_US = 0.4  # one round of loads
PRODUCT_FLOPS = 2 * 16 * 8 * 16  # in 16-bit types
MMA_SHARE = 0.75  # of the tensor cores' rate that mma.sync reaches


def _shifts(problem: Problem, device: Device) -> list[int]:
    """How many neighbouring outputs should share a window: the best, and a second where that is close."""
    if window_of(problem, 1).across.dilation > 1 or (problem.group_k > 24 and problem.group_c > 2):
        return [1]
    ranked = []
    for shifts in (1, 2, 4):
        steps = window_of(problem, shifts).steps
        if shifts == 1 or (shifts <= problem.q and 2 * 16 * steps * STEP_BYTES < device.shared_bytes):
            # Loads from shared memory for one output; a wider window also has more filters to stage.
            ranked.append(((steps + 1) * (ceil_div(problem.group_k * shifts, 16) + 1) / shifts**0.7, shifts))
    ranked.sort()
    return [shifts for work, shifts in ranked[:2] if work < 1.35 * ranked[0][0]]


def _block_filters(problem: Problem, device: Device) -> tuple[int, int, int]:
    """The likeliest first."""
    if problem.output_bytes < 4096 * problem.element_bytes * device.processors:
        return 16, 32, 64  # staging the filters is most of the work
    if problem.groups == 1:
        return 64, MOST_FILTERS, 32
    # Only NHWC needs many groups to a block for its accesses to be wide.
    return (64, 32, 16) if problem.layout == "nhwc" else (problem.group_k, 32, 16)


def _tiles(problem: Problem, share: Share, shifts: int, device: Device) -> tuple[tuple[int, int], ...]:
    """Pixels and warps, from the largest tile that leaves room for two blocks and no multiprocessor idle."""
    room = device.shared_bytes // 2 - SHARED_RESERVED_BYTES - share.filter_bytes
    if 2 * room < share.filter_bytes:
        room = device.shared_bytes - share.filter_bytes
    halo_bytes = 1.2 * share.pixel_bytes * share.window.down.stride * share.window.across.stride
    most = room / (halo_bytes + share.groups * share.group_filters * problem.element_bytes + 4 / shifts)
    spread = 1.5 * problem.n * problem.p * problem.q * share.per_group * share.per_tile / device.processors
    pixels = 1 << int(max(8 * shifts, min(most, max(spread, 32), 1024 * shifts))).bit_length() - 1
    if most < spread:
        return (pixels, 8), (pixels // 2, 4), (pixels, 4), (pixels // 2, 8)
    return (pixels, 8), (pixels // 2, 8), (pixels // 2, 4)


def _fits(tiling: Tiling, device: Device) -> bool:
    return tiling.shared_bytes <= device.shared_bytes and tiling.largest_index < 1 << RADIX_BITS


def _walkers(config: ThinConfig, tiling: Tiling, device: Device) -> tuple[int, int]:
    """How many blocks take turns at the tiles with the same filters, and how many fit a multiprocessor."""
    resident = resident_blocks(device, 32 * config.warps, tiling.shared_bytes, REGISTERS)
    most = resident * device.processors // (tiling.share.per_group * tiling.share.per_tile)
    return max(1, min(tiling.tiles, most)), resident


class ImplicitGemmThin(CudaAlgorithm[ThinConfig]):
    name = "implicit_gemm_thin"
    family = "implicit_gemm"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if device.arch < 80:
            return "needs the tensor cores of compute capability 8.0 or later"
        if problem.group_c == 1 and problem.groups > 1:
            return "a depthwise layer leaves the tensor cores almost empty"
        if problem.group_c > 64 and problem.group_k > 32:
            return "needs groups of at most 64 channels or at most 32 filters"
        height, width = problem.h + 2 * problem.pad_after[0], problem.w + 2 * problem.pad_after[1]
        if max(problem.c, problem.k) * height * width >= 2**30 or problem.n * problem.p * problem.q >= 2**30:
            return "needs fewer than 2^30 elements in a padded sample, and as few outputs to a filter"
        if max(problem.stride) > 2**16:
            return "needs a stride of at most 65,536"
        if not _fits(tiling_of(problem, SMALLEST), device):
            return "16 filters and their input do not fit in shared memory"
        return None

    def configs(self, problem: Problem, device: Device) -> list[ThinConfig]:
        best, *others = _shifts(problem, device)
        widths = _block_filters(problem, device)
        plans = [
            (widths[0], best),
            *((widths[0], shifts) for shifts in others),
            *((w, best) for w in widths[1:]),
        ]
        found: list[ThinConfig] = []
        shares, tilings = set(), set()
        for filters, shifts in plans:
            least = 16 // shifts
            filters = 1 << (max(min(filters, problem.k, MOST_FILTERS), least) - 1).bit_length()
            share = share_of(problem, filters, shifts)
            while filters > least and 3 * share.filter_bytes > 2 * device.shared_bytes:
                filters //= 2
                share = share_of(problem, filters, shifts)
            if (share, shifts) in shares:
                continue
            shares.add((share, shifts))
            for pixels, warps in _tiles(problem, share, shifts, device)[: (4, 2, 1, 1)[len(shares) - 1]]:
                while pixels >= 8 * shifts:
                    config = ThinConfig(pixels, filters, shifts, warps)
                    tiling = tiling_of(problem, config)
                    if _fits(tiling, device):
                        if (tiling, warps) not in tilings:
                            tilings.add((tiling, warps))
                            found.append(config)
                        break
                    pixels //= 2
        return found or [SMALLEST]

    def cost(self, problem: Problem, config: ThinConfig, device: Device) -> Cost:
        tiling, size, strict = tiling_of(problem, config), problem.element_bytes, problem.precision == "fp32"
        share, m_tiles, n_tiles = tiling.share, tiling.m_tiles, tiling.n_tiles
        steps, threads = share.window.steps, 32 * config.warps
        walkers, resident = _walkers(config, tiling, device)
        shares = share.per_group * share.per_tile
        tasks = share.groups * share.products // m_tiles * tiling.turns
        products = tasks * steps * m_tiles * n_tiles * (3 if strict else 1)

        # One tile's instructions, counted by the warp, and its cycles in shared memory.
        outputs = tiling.images * tiling.rows * tiling.width * share.groups * share.group_filters
        units, stores = tiling.halo_units / 32, outputs / tiling.store_elements / 32
        loads = share.unit_elements // share.load_elements
        step = m_tiles + 2 * n_tiles + 3 + strict * (8 * m_tiles + 4 * n_tiles + 2 * m_tiles * n_tiles)
        instructions: float = (
            products + tasks * (steps * step + 70 + 10 * m_tiles * n_tiles) + 150 * config.warps
        )
        instructions += units * (30 + 4 * loads) + stores * (35 if problem.layout == "nhwc" else 13)
        conflicts = max(1, gcd(128, share.pixel_bytes * config.shifts * share.window.across.stride) // 32)
        shared_cycles: float = tasks * steps * (4 * m_tiles + 2 * n_tiles * conflicts + 1)
        shared_cycles += units * (2 * loads + 4) + stores + outputs * size / 40
        tensor_us = products * PRODUCT_FLOPS * device.processors / (MMA_SHARE * device.tensor_flops_per_us)
        tile_us = 1.2 * overlapped(tensor_us, max(instructions / 3, shared_cycles) / device.clock_mhz)

        walked, blocks = ceil_div(tiling.tiles, walkers), walkers * shares
        neighbours = ceil_div(blocks, device.processors)
        compute_us = walked * neighbours * tile_us
        # A block's own stages follow one another, and a warp issues every few cycles at best.
        rounds = ceil_div(tiling.halo_units, (4 if loads > 4 else 8) * threads)
        chain_cycles = 3 * instructions / config.warps + 30 * steps * ceil_div(tasks, config.warps)
        chain_us = walked * ((rounds - 1) * LOAD_US + chain_cycles / device.clock_mhz)
        filter_rounds = ceil_div(share.filter_bytes // (16 * size), 2 * threads)
        latency_us = LAUNCH_US + ceil_div(neighbours, resident) * filter_rounds * LOAD_US
        moved = problem.input_bytes // share.window.down.skip + problem.weight_bytes + problem.output_bytes
        memory_us = moved / (0.9 * device.bytes_per_us)
        flops = tiling.tiles * shares * products * PRODUCT_FLOPS * 2 / size
        return Cost(
            flops=flops,
            bytes=moved,
            workspace_bytes=0,
            launches=1,
            tiles=tiling.tiles * shares,
            waves=tiling.tiles * shares / (resident * device.processors),
            fill=problem.flops * (3 if strict else 1) / flops,
            compute_us=compute_us,
            memory_us=memory_us,
            latency_us=latency_us,
            time_us=latency_us + overlapped(compute_us, memory_us, chain_us * ceil_div(neighbours, resident)),
        )

    def plan(self, problem: Problem, config: ThinConfig, device: Device) -> Program:
        tiling = tiling_of(problem, config)
        share, window, nhwc = tiling.share, tiling.share.window, problem.layout == "nhwc"
        walkers, _ = _walkers(config, tiling, device)
        only_unit = share.pixel_units == share.groups == 1
        kernel = Kernel.of(
            self.name,
            None,
            **element_defines(problem),
            NHWC=nhwc,
            SHIFTS=config.shifts,
            LONG_SUM=problem.precision == "fp32" and window.steps > SHORT_SUM_STEPS,
            M_TILES=tiling.m_tiles,
            N_TILES=tiling.n_tiles,
            UNIT_ELEMENTS=share.unit_elements,
            LOAD_ELEMENTS=share.load_elements,
            ONLY_CHANNELS=problem.group_c if only_unit else 0,
            RAGGED=not only_unit and gcd(problem.c, share.groups * problem.group_c) % share.unit_elements > 0,
        )

        # The kernel's structs, field by field.
        p, q = plane_of(problem)
        shape = shape_argument(replace(problem, h=p, w=q) if is_pointwise(problem) else problem)
        pixels = tiling.images * tiling.rows * tiling.width
        blocks = (
            *divisor(share.per_group),
            *divisor(share.per_tile),
            *_radices(share.products // tiling.m_tiles),
            *(walkers, share.groups, problem.groups, share.group_filters),
        )
        tile = (
            *divisor(ceil_div(q, tiling.width)),
            *divisor(ceil_div(p, tiling.rows)),
            *_radices(tiling.rows, tiling.width, tiling.width // config.shifts, tiling.turns),
            *_radices((share.groups * share.group_filters if nhwc else pixels) // tiling.store_elements),
            *(tiling.tiles, tiling.images, pixels, tiling.store_elements),
        )
        halo = (
            *_radices(tiling.halo_rows, tiling.halo_columns),
            *_radices(share.pixel_units if nhwc else tiling.halo_units // share.pixel_units),
            *(tiling.halo_units, share.pixel_bytes, window.down.skip, window.across.skip),
            *(window.down.stride, window.across.stride, window.down.dilation, window.across.dilation),
        )
        reduction = (
            *_radices(window.columns, window.channels, window.steps * STEP_BYTES // problem.element_bytes),
            window.steps,
            *((1, problem.group_c) if problem.weight_layout == "nhwc" else (problem.r * problem.s, 1)),
        )
        zeros, filters, results, chunks, windows, bias, _ = accumulate(tiling.sizes_bytes)
        places = (
            *(zeros, filters, share.filter_pitch_bytes, results, tiling.result_pitch_bytes),
            *(chunks, windows, bias),
        )
        arguments = INPUT, WEIGHT, BIAS, OUTPUT, shape, blocks, tile, halo, reduction, places
        grid = walkers * share.per_group * share.per_tile, 1, 1
        return Program(steps=(Launch(kernel, grid, 32 * config.warps, arguments, tiling.shared_bytes),))


def _radices(*values: int) -> list[int]:
    """The fields of the kernel's `Radix`, for each value."""
    fields: list[int] = []
    for value in values:
        shift = RADIX_BITS + (value - 1).bit_length()
        fields += value, -value, ceil_div(1 << shift, value), shift
    return fields
