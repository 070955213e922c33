"""How kernels/implicit_gemm_thin.cu cuts a problem up. Its header explains the words.

These are named tuples because several are built for every new problem, and a frozen dataclass of
this size takes longer to fill than to compute.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

from algosel.algorithms.contract import ceil_div, round_up
from algosel.algorithms.cuda.common import INT32_MAX, is_pointwise
from algosel.algorithms.cuda.gemm.job import even_chunk, output_depth
from algosel.problem import Problem

CHUNK_BYTES = 8
STEP_BYTES = 32
LONGEST = 2**30  # of a side, of a count of tiles, and of a sample whose offsets take 32 bits
MOST_FILTERS = 128  # of a block: each takes a thread to load its bias
_WIDEST_MEMBER = 8  # of a bundle, in channels
SHARED_PARTS = "halo", "zeros", "filters", "results", "chunks", "windows", "bias"  # of shared memory


@dataclass(frozen=True, slots=True)
class ThinConfig:
    pixels: int  # the most outputs of one filter in a tile
    filters: int  # the most in a block, over all its groups
    shifts: int
    warps: int

    @property
    def id(self) -> str:
        return f"{self.pixels}x{self.filters}s{self.shifts}w{self.warps}"


class BundledConfig(ThinConfig):
    """Of the problem as `bundled` sees it."""

    __slots__ = ()

    @property
    def id(self) -> str:
        return f"{super().id}-bundled"


class Axis(NamedTuple):
    """The halo keeps every `skip`th input; stride and dilation count those."""

    skip: int
    stride: int
    dilation: int


class Window(NamedTuple):
    """What one column of the product reads."""

    deep: Axis
    down: Axis
    across: Axis
    depth: int  # in halo pixels
    height: int
    width: int
    columns: int
    channels: int  # of a group, padded
    steps: int


class Share(NamedTuple):
    """The filters and channels of one block, and how it reads the channels."""

    window: Window
    groups: int
    group_filters: int
    products: int  # of 16 rows, to a group
    per_group: int  # blocks that share a group
    per_tile: int  # sets of groups
    filter_pitch_bytes: int
    filter_bytes: int
    pixel_bytes: int
    pixel_units: int
    unit_elements: int
    load_elements: int


class Tiling(NamedTuple):
    share: Share
    images: int  # or planes of a volume
    rows: int
    width: int
    tiles: int
    halo_rows: int
    halo_columns: int
    halo_units: int
    m_tiles: int
    n_tiles: int
    turns: int
    store_elements: int
    result_pitch_bytes: int
    sizes_bytes: tuple[int, ...]  # of SHARED_PARTS
    shared_bytes: int
    largest_index: int  # that the kernel takes apart with a Radix


_FLAT = Axis(1, 1, 1)  # the depth of an image


def _axis(taps: int, stride: int, dilation: int) -> Axis:
    if taps == 1:
        return Axis(stride, 1, 1)
    skip = gcd(stride, dilation)
    return Axis(skip, stride // skip, dilation // skip)


def _odd_multiple(size: int, unit: int) -> int:
    """Rows of such a pitch start in different banks."""
    return (ceil_div(size, unit) | 1) * unit


def bundled(problem: Problem) -> Problem:
    """With as many narrow groups taken as one as fill the 16 rows of a product.

    Only in NHWC: in NCHW a narrow group's accesses are wide as they are.
    """
    is_narrow = 16 % problem.group_k == 0 and problem.group_c <= _WIDEST_MEMBER
    if problem.layout != "nhwc" or not is_narrow:
        return problem
    return replace(problem, groups=problem.groups // gcd(problem.groups, 16 // problem.group_k))


@lru_cache(maxsize=64)
def window_of(problem: Problem, shifts: int) -> Window:
    """More than one shift needs a filter whose taps are neighbours across the halo."""
    deep = _axis(problem.t, problem.stride[0], problem.dilation[0]) if problem.rank == 3 else _FLAT
    down = _axis(problem.r, problem.stride[-2], problem.dilation[-2])
    across = _axis(problem.s, problem.stride[-1], problem.dilation[-1])
    chunk = CHUNK_BYTES // problem.element_bytes
    channels, columns = round_up(problem.group_c, chunk), problem.s + (shifts - 1) * across.stride
    if problem.group_c <= chunk // 2 and across.dilation == 1:
        # A chunk may hold several pixels, as long as every window starts at one.
        channels = max(problem.group_c, chunk // gcd(chunk, shifts * across.stride))
        columns = round_up(columns, chunk // channels)
    height, width = (problem.r - 1) * down.dilation + 1, (columns - 1) * across.dilation + 1
    steps = ceil_div(problem.t * problem.r * columns * channels, 4 * chunk)
    return Window(
        deep, down, across, (problem.t - 1) * deep.dilation + 1, height, width, columns, channels, steps
    )


@lru_cache(maxsize=64)
def share_of(problem: Problem, filters: int, shifts: int) -> Share:
    window, size = window_of(problem, shifts), problem.element_bytes
    group_c, group_k, nhwc = problem.group_c, problem.group_k, problem.layout == "nhwc"
    groups = 1
    # Groups that share a block lie unpadded, so each must be whole chunks and whole products.
    if filters > group_k and group_c * size % CHUNK_BYTES == 0 and group_k * shifts % 16 == 0:
        groups = min(problem.groups, filters // group_k)
    per_group = ceil_div(group_k, filters)
    products = ceil_div(group_k, per_group * 16 // shifts)
    group_filters = min(group_k, products * 16 // shifts)

    used_bytes = pixel_bytes = groups * window.channels * size
    apart = shifts * window.across.stride  # pixels from one window to the next
    if used_bytes > 16 and used_bytes * apart > STEP_BYTES:
        # Four windows are read at once, a step of each: they meet in no bank at an odd number of steps apart.
        pixel_bytes = _odd_multiple(used_bytes, STEP_BYTES // gcd(4, apart))
    unit = gcd(16, pixel_bytes, used_bytes) // size
    load = gcd(unit, problem.c, groups * group_c) if nhwc else 1
    if nhwc and load < unit and used_bytes > 16:
        unit = min(unit, CHUNK_BYTES // size)  # narrow loads of a wide unit would scatter
    pitch = window.steps * STEP_BYTES + 16
    blocks = ceil_div(group_k, group_filters), ceil_div(problem.groups, groups)
    staged = pitch, groups * products * 16 * pitch
    pixel = pixel_bytes, used_bytes // (unit * size), unit, load
    return Share(window, groups, group_filters, products, *blocks, *staged, *pixel)


def is_one_row(problem: Problem) -> bool:
    """Whether the kernel takes each image as one long row, which leaves no ragged edges."""
    return problem.rank == 2 and is_pointwise(problem) and problem.p * problem.q < LONGEST


def padded_sides(problem: Problem) -> list[int]:
    return [side + 2 * after for side, after in zip(problem.input_shape[2:], problem.pad_after, strict=True)]


def is_huge(problem: Problem) -> bool:
    """Whether offsets within a sample take 64 bits."""
    return max(problem.c, problem.k) * prod(padded_sides(problem)) >= LONGEST


def plane_of(problem: Problem) -> tuple[int, int]:
    """The height and width of the output, as it is tiled."""
    return (1, problem.p * problem.q) if is_one_row(problem) else (problem.p, problem.q)


def _tile_shape(problem: Problem, p: int, q: int, config: ThinConfig, share: Share) -> tuple[int, int, int]:
    """Images, rows and width: whole images if they fit, or else the shape that moves the least."""
    pixels, full = config.pixels, round_up(q, config.shifts)
    if problem.rank == 3:
        return _volume_shape(problem, pixels, full, share)
    if p * full <= pixels:
        sample = max(problem.c * problem.h * problem.w, problem.k * p * q)
        most = min(pixels // (p * full), max(1, INT32_MAX // sample))
        return ceil_div(problem.n, ceil_div(problem.n, most)), p, full
    if p == 1:
        return 1, 1, min(pixels, round_up(ceil_div(full, ceil_div(full, pixels)), 16))
    return min(_shapes(problem, 1, p, full, pixels, share))[1:]


def _volume_shape(problem: Problem, pixels: int, full: int, share: Share) -> tuple[int, int, int]:
    """Deeper tiles share more of their halo's planes."""
    o, most = output_depth(problem), pixels // min(full, 8)
    depths = {1, 2, 4, 8, max(1, pixels // (problem.p * full))}
    shapes = []
    for planes in {even_chunk(o, min(each, most)) for each in depths}:
        for moved, *shape in _shapes(problem, planes, problem.p, full, pixels // planes, share):
            shapes.append((ceil_div(o, planes) * moved, *shape))
    _, planes, rows, width = min(shapes)
    return planes, rows, width


def _shapes(
    problem: Problem, planes: int, p: int, full: int, pixels: int, share: Share
) -> list[tuple[int, int, int, int]]:
    """The bytes that so many planes move in tiles of up to `pixels` to each, and those tiles' shapes."""
    window, out_bytes = share.window, planes * share.groups * share.group_filters * problem.element_bytes
    in_bytes = ((planes - 1) * window.deep.stride + window.depth) * share.pixel_bytes
    # An NCHW row of a tile is a run of its own in each plane, and the ends of a run waste a sector.
    end = 0 if problem.layout == "nhwc" else 32 // problem.element_bytes
    shapes = []
    for width in (full, 128, 32, 16, 8):
        if width > pixels or width > full:
            continue
        across = -(-full // width)
        if across > 1:
            width = -(-full // (across * 8)) * 8
        down = -(-p // (pixels // width))
        rows = -(-p // down)
        halo_rows = (rows - 1) * window.down.stride + window.height
        halo = halo_rows * ((width - 1) * window.across.stride + window.width + end // 2)
        out = (pixels + rows * width) // 2 + end * (rows if across > 1 else 1)
        shapes.append((across * down * (halo * in_bytes + out * out_bytes), planes, rows, width))
    return shapes


def _warp_tile(share: Share, windows: int, warps: int, strict: bool) -> tuple[int, int]:
    """The largest that leaves few warps idle. Strict float32 has two sums to an output."""
    wide = [(1, 6)] * strict  # splits the filters once for more windows
    for m_tiles, n_tiles in ((4, 4), (3, 4), (2, 4), *wide, (1, 4), (1, 2)):
        if share.products % m_tiles == 0 and not (strict and m_tiles > 2):
            tasks = share.groups * share.products // m_tiles * -(-windows // (8 * n_tiles))
            if 4 * tasks >= 3 * warps and windows > 4 * n_tiles:
                return m_tiles, n_tiles
    return 1, 1


@lru_cache(maxsize=64)
def tiling_of(problem: Problem, config: ThinConfig) -> Tiling:
    shifts, size = config.shifts, problem.element_bytes
    share = share_of(problem, config.filters, shifts)
    window, filters = share.window, share.groups * share.group_filters
    p, q = plane_of(problem)
    images, rows, width = _tile_shape(problem, p, q, config, share)
    stacks = (
        ceil_div(problem.n, images)
        if problem.rank == 2
        else problem.n * ceil_div(output_depth(problem), images)
    )
    tiles = stacks * ceil_div(p, rows) * ceil_div(q, width)
    halo_rows = (rows - 1) * window.down.stride + window.height
    halo_columns = (width - shifts) * window.across.stride + window.width
    halo_pixels = ((images - 1) * window.deep.stride + window.depth) * halo_rows * halo_columns

    windows = images * rows * width // shifts
    m_tiles, n_tiles = _warp_tile(share, windows, config.warps, problem.precision == "fp32")
    turns = ceil_div(windows, 8 * n_tiles)
    windows = turns * 8 * n_tiles
    padded_filters = share.groups * share.products * 16 // shifts
    if problem.layout == "nhwc":
        store = gcd(16 // size, problem.k, filters, problem.group_k * share.groups)
        pitch = padded_filters * size
        pitch = _odd_multiple(pitch, 16) if pitch > 16 else pitch
        result_bytes = windows * shifts * pitch
    else:
        runs = (p * q, rows * q) if width == q else (q, width)
        store = gcd(16 // size, *runs)
        pitch = _odd_multiple(windows * shifts * size, 8 * size)
        result_bytes = padded_filters * pitch
    halo_bytes = round_up(halo_pixels * share.pixel_bytes, 16)
    sizes = halo_bytes, 16, share.filter_bytes, result_bytes, window.steps * 16, windows * 4, MOST_FILTERS * 4
    units = halo_pixels * share.pixel_units
    largest = max(units, windows * shifts * filters // store, share.filter_bytes // 32) + 64 * config.warps
    tile, halo = (images, rows, width, tiles), (halo_rows, halo_columns, units)
    return Tiling(share, *tile, *halo, m_tiles, n_tiles, turns, store, pitch, sizes, sum(sizes), largest)
