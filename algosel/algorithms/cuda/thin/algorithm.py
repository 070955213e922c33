"""Few channels, few filters or narrow groups on tensor cores, from a halo in shared memory."""

from collections import namedtuple
from collections.abc import Sequence
from dataclasses import astuple, replace
from itertools import accumulate
from math import gcd

from algosel.algorithms.contract import FORWARD_2D, FORWARD_3D, Algorithm, Candidate, Cost, ceil_div
from algosel.algorithms.cuda.common import (
    NEEDS_TENSOR_CORES,
    SHARED_RESERVED_BYTES,
    and_residual,
    element_defines,
)
from algosel.algorithms.cuda.gemm.job import filter_taps, output_depth, output_pixels
from algosel.algorithms.cuda.gemm.views import flattened
from algosel.algorithms.cuda.thin.estimate import DETAILS, cost_of, walkers_of
from algosel.algorithms.cuda.thin.tiling import (
    LONGEST,
    MOST_FILTERS,
    SHARED_PARTS,
    STEP_BYTES,
    BundledConfig,
    Share,
    ThinConfig,
    Tiling,
    Window,
    bundled,
    is_huge,
    is_one_row,
    padded_sides,
    plane_of,
    share_of,
    tiling_of,
    window_of,
)
from algosel.backends.cuda.program import BIAS, INPUT, OUTPUT, WEIGHT, Argument, Kernel, Launch, Program
from algosel.backends.cuda.structs import Struct, divisors, extended, shape_argument, sides
from algosel.device import Device
from algosel.problem import Problem

SMALLEST = ThinConfig(pixels=8, filters=16, shifts=1, warps=8)
RADIX_BITS = 15
SHORT_SUM_STEPS = 28  # over so few, truncating additions cost under half of the float32 bound
_SHIFT_GAIN = 0.7  # the power of the shifts by which the loads for one output fall
_CLOSE_SHIFTS = 1.35  # times the least loads
_CLOSE_TIME = 1.03  # times the best estimate
_HALO_GROWTH = 1.2  # a typical halo, over the input right under its tile
_USUAL_PLANES = 4  # of a volume's tile

_Radix = namedtuple("_Radix", "value negated multiplier shift")
_Blocks = namedtuple("_Blocks", "per_group per_tile slices walkers groups all_groups group_filters")
_Tile = namedtuple(
    "_Tile", "across down rows width row_windows turns vectors count images pixels store_elements"
)
_Halo = namedtuple(
    "_Halo", "rows columns inner units pixel_bytes skip_h skip_w stride_h stride_w dilation_h dilation_w"
)
_Window = namedtuple("_Window", "columns channels slots steps weight_channel_stride weight_tap_stride")
_Places = namedtuple("_Places", "zeros filters filter_pitch results result_pitch chunks windows bias")


def _shifts(problem: Problem, device: Device) -> list[int]:
    """How many neighbouring outputs should share a window: the best, and a second where that is close."""
    if window_of(problem, 1).across.dilation > 1 or (problem.group_k > 24 and problem.group_c > 2):
        return [1]
    ranked = []
    for shifts in (1, 2, 4):
        steps = window_of(problem, shifts).steps
        if shifts == 1 or (shifts <= problem.q and 2 * 16 * steps * STEP_BYTES < device.shared_bytes):
            # Loads from shared memory for one output; a wider window also has more filters to stage.
            loads = (steps + 1) * (ceil_div(problem.group_k * shifts, 16) + 1)
            ranked.append((loads / shifts**_SHIFT_GAIN, shifts))
    ranked.sort()
    return [shifts for work, shifts in ranked[:2] if work < _CLOSE_SHIFTS * ranked[0][0]]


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
    halo_bytes = _HALO_GROWTH * share.pixel_bytes * share.window.down.stride * share.window.across.stride
    halo_bytes *= share.window.deep.stride + (share.window.depth - 1) / _USUAL_PLANES
    most = room / (halo_bytes + share.groups * share.group_filters * problem.element_bytes + 4 / shifts)
    spread = 1.5 * problem.n * output_pixels(problem) * share.per_group * share.per_tile / device.processors
    pixels = 1 << int(max(8 * shifts, min(most, max(spread, 32), 1024 * shifts))).bit_length() - 1
    if most < spread and problem.precision == "fp32":  # small blocks feed its products best
        return (pixels, 8), (pixels // 2, 4), (pixels, 4), (pixels // 4, 4)
    if most < spread:
        return (pixels, 8), (pixels // 2, 4), (pixels, 4), (pixels // 2, 8)
    return (pixels, 8), (pixels // 2, 8), (pixels // 2, 4)


def _fits(tiling: Tiling, device: Device) -> bool:
    countable = tiling.largest_index < 1 << RADIX_BITS and tiling.tiles < LONGEST
    return countable and tiling.shared_bytes <= device.shared_bytes


def _first_choices(problem: Problem, all_shifts: Sequence[int], device: Device) -> list[ThinConfig]:
    best, *others = all_shifts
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


def _shortlist(problem: Problem, shifts: Sequence[int], device: Device) -> list[tuple[ThinConfig, Cost]]:
    """Tiles of powers of two, and the best of them half as large again if that looks as good."""
    tilings = {config: tiling_of(problem, config) for config in _first_choices(problem, shifts, device)}
    costed = [(config, cost_of(problem, config, tiling, device)) for config, tiling in tilings.items()]
    best, least = min(costed, key=lambda pair: pair[1].time_us)
    if best.pixels >= 32:
        larger = ThinConfig(best.pixels * 3 // 2, best.filters, best.shifts, warps=8)
        tiling = tiling_of(problem, larger)
        if _fits(tiling, device) and tiling not in tilings.values():
            cost = cost_of(problem, larger, tiling, device)
            if cost.time_us < _CLOSE_TIME * least.time_us:
                costed.append((larger, cost))
    return costed


def _bundles(problem: Problem, device: Device) -> list[tuple[ThinConfig, Cost]]:
    view = bundled(problem)
    if view.groups == problem.groups or not _fits(tiling_of(view, SMALLEST), device):
        return []
    useful = view.groups / problem.groups
    return [
        (BundledConfig(*astuple(config)), replace(cost, fill=useful * cost.fill))
        for config, cost in _shortlist(view, [1], device)
    ]


class ImplicitGemmThin(Algorithm[ThinConfig, Program]):
    name = "implicit_gemm_thin"
    family = "implicit_gemm"
    scope = FORWARD_2D
    detail_names = DETAILS

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if device.arch < 80:
            return NEEDS_TENSOR_CORES
        problem = flattened(problem)
        if problem.group_c == 1 and problem.groups > 1:
            return "a depthwise layer leaves the tensor cores almost empty"
        if problem.group_c > 64 and problem.group_k > 32:
            return "needs groups of at most 64 channels or at most 32 filters"
        if max(*padded_sides(problem), problem.c, problem.k) >= LONGEST:
            return "needs fewer than 2^30 channels, filters, and pixels to a padded side"
        if max(problem.stride) > 2**16:
            return "needs a stride of at most 65,536"
        if not _fits(tiling_of(problem, SMALLEST), device):
            return "16 filters and their input do not fit in shared memory, or there are 2^30 tiles"
        return None

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        problem = flattened(problem)
        costed = _shortlist(problem, _shifts(problem, device), device) + _bundles(problem, device)
        return [Candidate(self, config, cost) for config, cost in costed]

    def plan(self, problem: Problem, config: ThinConfig, device: Device) -> Program:
        layer, is_bundled = flattened(problem), isinstance(config, BundledConfig)
        problem = bundled(layer) if is_bundled else layer
        tiling = tiling_of(problem, config)
        share, window, nhwc = tiling.share, tiling.share.window, problem.layout == "nhwc"
        walkers, _ = walkers_of(config, tiling, device)
        only_unit = share.pixel_units == share.groups == 1
        kernel = Kernel.of(
            "implicit_gemm_thin",
            **element_defines(problem),
            NHWC=nhwc,
            HUGE_SAMPLE=is_huge(problem),
            SHIFTS=config.shifts,
            LONG_SUM=problem.precision == "fp32" and window.steps > SHORT_SUM_STEPS,
            M_TILES=tiling.m_tiles,
            N_TILES=tiling.n_tiles,
            UNIT_ELEMENTS=share.unit_elements,
            LOAD_ELEMENTS=share.load_elements,
            ONLY_CHANNELS=problem.group_c if only_unit else 0,
            RAGGED=not only_unit and gcd(problem.c, share.groups * problem.group_c) % share.unit_elements > 0,
            **({"VOLUME": 1} if problem.rank == 3 else {}),
            **({"BUNDLED": 1} if is_bundled else {}),
        )
        arguments = (
            INPUT,
            WEIGHT,
            BIAS,
            OUTPUT,
            *_structs(problem, layer, config, tiling, walkers),
            *and_residual(problem),
        )
        grid = walkers * share.per_group * share.per_tile, 1, 1
        return Program(steps=(Launch(kernel, grid, 32 * config.warps, arguments, tiling.shared_bytes),))


class ImplicitGemmThin3d(ImplicitGemmThin):
    name = "implicit_gemm_thin_3d"
    scope = FORWARD_3D


def _structs(
    problem: Problem, layer: Problem, config: ThinConfig, tiling: Tiling, walkers: int
) -> tuple[Argument, ...]:
    """`problem` is the layer, or its view in bundles."""
    share, window, nhwc = tiling.share, tiling.share.window, problem.layout == "nhwc"
    (p, q), pixels = plane_of(problem), tiling.images * tiling.rows * tiling.width
    shape = shape_argument(replace(problem, h=p, w=q) if is_one_row(problem) else problem)
    blocks = _Blocks(
        **divisors(per_group=share.per_group, per_tile=share.per_tile),
        **_radices(slices=share.products // tiling.m_tiles),
        walkers=walkers,
        groups=share.groups,
        all_groups=problem.groups,
        group_filters=share.group_filters,
    )
    tile = _Tile(
        **divisors(across=ceil_div(q, tiling.width), down=ceil_div(p, tiling.rows)),
        **_radices(rows=tiling.rows, width=tiling.width),
        **_radices(row_windows=tiling.width // config.shifts, turns=tiling.turns),
        **_radices(vectors=(share.groups * share.group_filters if nhwc else pixels) // tiling.store_elements),
        count=tiling.tiles,
        images=tiling.images,
        pixels=pixels,
        store_elements=tiling.store_elements,
    )
    down, across = window.down, window.across
    halo = _Halo(
        **_radices(rows=tiling.halo_rows, columns=tiling.halo_columns),
        **_radices(inner=share.pixel_units if nhwc else tiling.halo_units // share.pixel_units),
        units=tiling.halo_units,
        pixel_bytes=share.pixel_bytes,
        **sides(skip=(down.skip, across.skip), stride=(down.stride, across.stride)),
        **sides(dilation=(down.dilation, across.dilation)),
    )
    reduction = _reduction(layer, config, window)
    starts = dict(zip(SHARED_PARTS[1:], accumulate(tiling.sizes_bytes[:-1]), strict=True))
    places = _Places(**starts, filter_pitch=share.filter_pitch_bytes, result_pitch=tiling.result_pitch_bytes)
    if problem.rank == 2:
        return shape, blocks, tile, halo, reduction, places
    o, depth = (
        output_depth(problem),
        dict(zip(("skip_d", "stride_d", "dilation_d"), window.deep, strict=True)),
    )
    return (
        shape._replace(r=problem.t * problem.r),
        blocks,
        extended(tile, o=o, **divisors(deep=ceil_div(o, tiling.images))),
        extended(halo, **depth, d=problem.d, pad_d=problem.pad[0]),
        reduction,
        places,
    )


def _reduction(layer: Problem, config: ThinConfig, window: Window) -> Struct:
    krsc, slots = layer.weight_layout == "nhwc", window.steps * STEP_BYTES // layer.element_bytes
    fields: Struct = _Window(
        **_radices(columns=window.columns, channels=window.channels, slots=slots),
        steps=window.steps,
        weight_channel_stride=1 if krsc else filter_taps(layer),
        weight_tap_stride=layer.group_c if krsc else 1,
    )
    if layer.rank == 3:
        fields = extended(fields, **_radices(rows=layer.r))
    if isinstance(config, BundledConfig):
        fields = extended(fields, **_radices(member_c=layer.group_c), member_k=layer.group_k)
    return fields


def _radices(**values: int) -> dict[str, _Radix]:
    fields = {}
    for name, value in values.items():
        shift = RADIX_BITS + (value - 1).bit_length()
        multiplier = ceil_div(1 << shift, value)
        fields[name] = _Radix(value=value, negated=-value, multiplier=multiplier, shift=shift)
    return fields
