"""The weight gradient of a depthwise layer: each thread keeps the sums of a few filters in registers."""

from collections import namedtuple
from collections.abc import Iterable
from dataclasses import dataclass
from math import gcd
from operator import attrgetter
from typing import NamedTuple

from algosel.algorithms.contract import (
    WEIGHT_GRAD_2D,
    WEIGHT_GRAD_3D,
    Algorithm,
    Candidate,
    Cost,
    ceil_div,
    round_up,
)
from algosel.algorithms.cuda.common import INT32_MAX, cuda_core_defines, overlapped, transfer_us
from algosel.algorithms.cuda.depthwise import depth
from algosel.algorithms.cuda.depthwise.depth import FLAT, Runs, plane_of
from algosel.algorithms.cuda.depthwise.tiling import THREADS, Axis, along_channels, axis_of
from algosel.algorithms.cuda.gemm.passes import with_passes
from algosel.algorithms.cuda.gradients.weight_parts import Parts
from algosel.backends.cuda.program import INPUT, OUTPUT, SCRATCH, Kernel, Launch, Program, Work
from algosel.backends.cuda.structs import Struct, divisors, shape_argument
from algosel.device import Device
from algosel.problem import Problem

_MOST_FILTER_SIDE = 64
_MOST_SUMS = 100  # of a thread; a filter with more is cut into chunks of rows
_MOST_PRODUCTS = 1600  # of a tile, which keeps a compilation under a second
_MOST_THREAD_TERMS = 4096  # which it adds one after the other
_WINDOW_REGISTERS = 56
_RUN_PLANES = 8, 32
_SHORTLIST = 8
_SHAPES = (1, 1), (1, 4), (1, 8), (2, 2), (2, 4), (4, 2), (4, 4), (7, 1), (7, 2), (2, 7), (4, 7), (4, 8)

_Work = namedtuple("_Work", "tiles parts columns has_bias slabs multiplier")
_VolumeWork = namedtuple("_VolumeWork", "tiles parts columns has_bias slabs multiplier depth")


class Fit:
    tile_instructions: float = 8.47
    load_instructions: float = 6.88
    issue_cycles: float = 1.43
    line_cycles: float = 0.711  # a block's access to one cache line in each warp
    wait_cycles: float = 541  # for a tile's loads
    sum_cycles: float = 42.3  # adding one of a thread's sums across its block
    launch_us: float = 0.805


@dataclass(frozen=True, slots=True)
class WeightTile:
    height: int
    width: int
    channels: int  # of a thread
    waves: int  # of blocks, which sets the number of parts

    @property
    def id(self) -> str:
        return f"{self.height}x{self.width}v{self.channels}-{self.waves}waves"


_FLAT_TILES = {
    channels: [(WeightTile(*shape, channels, waves), FLAT) for shape in _SHAPES for waves in (1, 2)]
    for channels in (1, 2, 4)
}


@dataclass(frozen=True, slots=True)
class WeightRun(WeightTile):
    planes: int  # that a thread slides through at most, or 1 if it keeps the sums of one plane of the filter

    @property
    def id(self) -> str:
        return f"{self.planes}x{self.height}x{self.width}v{self.channels}-{self.waves}waves"


class _Tiling(NamedTuple):
    runs: Runs
    rows: int  # of the filter, in one chunk
    chunks: int  # of rows and of planes
    down: Axis
    across: Axis
    x_piece: int
    dy_piece: int
    lanes: int
    slabs: int
    tiles: int
    parts: int
    loads: int  # of a tile's step
    products: int
    registers: int

    @property
    def resident(self) -> int:
        return _resident(self.registers)

    @property
    def blocks(self) -> int:
        return self.slabs * self.parts * self.chunks

    @property
    def flops(self) -> int:
        return 2 * self.products * self.runs.steps * self.tiles * self.lanes * self.slabs * self.chunks


def _resident(registers: int) -> int:
    """The launch bound, which leaves a thread 128, 168 or 255 registers."""
    return 4 if registers <= 112 else 3 if registers <= 152 else 2


def _lanes(vectors: int) -> int:
    """The most that leave few threads idle."""
    return next(each for each in (32, 16, 8, 4, 2, 1) if round_up(vectors, each) <= 1.2 * vectors)


def _tiling(problem: Problem, runs: Runs, tile: WeightTile, device: Device) -> _Tiling:
    """`problem` is a plane."""
    size, is_nhwc = problem.element_bytes, along_channels(problem)
    chunks = ceil_div(problem.r, max(1, _MOST_SUMS // (problem.s * tile.channels)))
    rows, chunks = ceil_div(problem.r, chunks), chunks * runs.taps // runs.slots
    down = axis_of(problem.p, tile.height, rows, problem.stride[0], problem.dilation[0])
    across = axis_of(problem.q, tile.width, problem.s, problem.stride[1], problem.dilation[1])
    most = 1 if is_nhwc or problem.dilation[1] > 1 else 16 // size
    x_piece, dy_piece = gcd(most, problem.w, tile.width * problem.stride[1]), gcd(most, problem.q, tile.width)
    lanes = _lanes(problem.k // tile.channels) if is_nhwc else 1
    slabs = ceil_div(problem.k, lanes * tile.channels)
    tiles = problem.n * runs.number * down.tiles * across.tiles

    row_loads, outputs = (
        ceil_div(-problem.pad[1] % x_piece + across.window, x_piece),
        tile.height * tile.width,
    )
    window = down.window * row_loads * ceil_div(tile.channels * x_piece * size, 4)
    sums = (runs.slots * rows * problem.s + 1) * tile.channels
    widened = (size == 2) * across.window * tile.channels
    registers = sums + runs.slots * outputs * tile.channels + min(window, _WINDOW_REGISTERS) + widened + 16
    if runs.length > 1:
        registers += 12  # for the inner loop's addresses and counts

    rounds = ceil_div(tiles, THREADS // lanes)
    wanted = max(1, tile.waves * _resident(registers) * device.processors // (slabs * chunks))
    parts = ceil_div(rounds, min(ceil_div(rounds, wanted), _MOST_THREAD_TERMS // (outputs * runs.length)))
    loads, products = (
        down.window * row_loads + outputs // dy_piece,
        outputs * runs.slots * rows * problem.s * tile.channels,
    )
    return _Tiling(
        runs,
        rows,
        chunks,
        down,
        across,
        x_piece,
        dy_piece,
        lanes,
        slabs,
        tiles,
        parts,
        loads,
        products,
        registers,
    )


def _is_worthwhile(problem: Problem, tile: WeightTile, tiling: _Tiling) -> bool:
    """The smallest tile always is."""
    return tile.height * tile.width * tile.channels * tiling.runs.length == 1 or (
        tiling.products <= _MOST_PRODUCTS
        and tiling.registers <= (220 if tiling.runs.length > 1 else 208)
        and max(tiling.down.step, tiling.across.step) <= 4
        and problem.flops * tiling.runs.steps >= 0.55 * tiling.flops * tiling.runs.length
    )


def _parts(problem: Problem, tiling: _Tiling) -> Parts:
    return Parts(tiling.parts, columns=problem.t * problem.r * problem.s + problem.bias, pitch=1)


def _cost(problem: Problem, tile: WeightTile, tiling: _Tiling, device: Device) -> Cost:
    runs, blocks, resident, flops = tiling.runs, tiling.blocks, tiling.resident, tiling.flops
    size, turns = problem.element_bytes, ceil_div(blocks, device.processors)
    rounds = ceil_div(tiling.tiles, tiling.parts * THREADS // tiling.lanes) * runs.steps
    values = (tiling.down.window * tiling.across.window + tile.height * tile.width) * tile.channels
    instructions = Fit.tile_instructions + Fit.load_instructions * tiling.loads + tiling.products
    instructions += (size == 2) * values + (runs.slots - 1) * tile.height * tile.width * tile.channels
    if along_channels(problem):
        lines = 32 / tiling.lanes * ceil_div(tiling.lanes * tile.channels * size, 128)
    else:
        lines = min(32, tile.width * problem.stride[-1] * size / 4 + 32 / tiling.across.tiles)
    ending = Fit.sum_cycles * (runs.slots * tiling.rows * problem.s + 1) * tile.channels
    busy = overlapped(Fit.issue_cycles * instructions, Fit.line_cycles * tiling.loads * lines)
    compute_us = turns * (rounds * busy + ending) / device.clock_mhz
    waits = rounds * (Fit.wait_cycles + instructions) + ending
    chain_us = max(1, turns / resident) * waits / device.clock_mhz
    moved = problem.input_bytes + problem.output_bytes
    memory_us = transfer_us(moved, device)
    if runs is not FLAT:
        reads = runs.steps / runs.length * runs.taps / runs.slots
        read_bytes = reads * (problem.input_bytes / problem.stride[0] + problem.output_bytes)
        memory_us = max(memory_us, depth.cache_us(read_bytes, device))
    cost = Cost(
        flops=flops,
        bytes=moved,
        tiles=blocks,
        waves=blocks / (resident * device.processors),
        fill=problem.flops / flops,
        compute_us=compute_us,
        memory_us=memory_us,
        latency_us=Fit.launch_us,
        time_us=Fit.launch_us + overlapped(compute_us, memory_us, chain_us),
        details=(min(turns, resident), tiling.registers, instructions, rounds, tiling.parts),
    )
    return with_passes(cost, 1, _parts(problem, tiling).passes(problem, device))


class DirectDepthwiseWgrad(Algorithm[WeightTile, Program]):
    name = "direct_depthwise_wgrad"
    family = "direct"
    scope = WEIGHT_GRAD_2D
    detail_names = "passes_share", "resident_blocks", "registers", "instructions", "steps", "parts"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.group_c != 1:
            return f"needs one input channel per group, not {problem.group_c}"
        if max(problem.r, problem.s) > _MOST_FILTER_SIDE:
            return f"takes filters of up to {_MOST_FILTER_SIDE} taps a side"
        height, width = problem.h + 2 * problem.pad_after[0], problem.w + 2 * problem.pad_after[1]
        reach = max(height, width) + 2 * _MOST_FILTER_SIDE * max(problem.stride) * max(problem.dilation)
        step_bytes = max(problem.dilation) * problem.element_bytes * problem.k * width
        if max(reach, step_bytes, problem.k * (problem.r * problem.s + 1), 4 * problem.terms) > INT32_MAX:
            return "its rows or sums are too long for 32-bit steps"
        return None

    def _tiles(self, problem: Problem, channels: int) -> Iterable[tuple[WeightTile, Runs]]:
        return _FLAT_TILES[channels]

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        run = problem.k if along_channels(problem) and problem.k == problem.c else 1
        plane, costed = plane_of(problem), {}
        for channels in (each for each in (1, 2, 4) if run % each == 0):
            for tile, runs in self._tiles(problem, channels):
                tiling = _tiling(plane, runs, tile, device)
                launch = tile.height, tile.width, channels, runs.length, tiling.parts
                if launch not in costed and _is_worthwhile(problem, tile, tiling):
                    costed[launch] = Candidate(self, tile, _cost(problem, tile, tiling, device))
        return sorted(costed.values(), key=attrgetter("cost.time_us"))[:_SHORTLIST]

    def plan(self, problem: Problem, config: WeightTile, device: Device) -> Program:
        runs = depth.runs_of(problem, config.planes) if isinstance(config, WeightRun) else FLAT
        plane = plane_of(problem)
        tiling = _tiling(plane, runs, config, device)
        parts, plane_chunks = _parts(problem, tiling), runs.taps // runs.slots
        kernel = Kernel.of(
            "direct_depthwise_wgrad",
            **cuda_core_defines(problem),
            R=tiling.rows,
            S=problem.s,
            TILE_H=config.height,
            TILE_W=config.width,
            STEP_H=tiling.down.step,
            STEP_W=tiling.across.step,
            CHANNELS_LAST=along_channels(problem),
            CHANNELS=config.channels,
            LANES=tiling.lanes,
            X_PIECE=tiling.x_piece,
            DY_PIECE=tiling.dy_piece,
            LEAD=-plane.pad[1] % tiling.x_piece,
            THREADS=THREADS,
            BLOCKS=tiling.resident,
            WINDOW_REGISTERS=_WINDOW_REGISTERS,
            **({} if runs is FLAT else {"VOLUMES": 1, **runs.defines}),
        )
        work: Struct = _Work(
            tiles=tiling.tiles,
            parts=tiling.parts,
            columns=parts.columns,
            has_bias=int(problem.bias),
            **divisors(slabs=tiling.slabs, multiplier=problem.group_k),
        )
        if runs is not FLAT:
            work = _VolumeWork._make((*work, depth.argument(problem, runs)))
        axes = tiling.down.argument, tiling.across.argument
        summing = Launch(
            kernel,
            grid=(plane_chunks * tiling.slabs * tiling.parts, tiling.chunks // plane_chunks, 1),
            threads=THREADS,
            arguments=(INPUT, OUTPUT, SCRATCH, shape_argument(plane), *axes, work),
            work=Work(tiling.flops, problem.input_bytes + problem.output_bytes + parts.stored_bytes(problem)),
        )
        adding = parts.launch(problem)
        return Program(steps=(summing, adding), scratch_bytes=parts.stored_bytes(problem))


class DirectDepthwise3dWgrad(DirectDepthwiseWgrad):
    name = "direct_depthwise_3d_wgrad"
    scope = WEIGHT_GRAD_3D

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if reason := super().refusal(plane_of(problem), device) or depth.refusal(problem):
            return reason
        if 4 * problem.terms > INT32_MAX:
            return "its sums are too long for 32-bit steps"
        return None

    def _tiles(self, problem: Problem, channels: int) -> Iterable[tuple[WeightTile, Runs]]:
        may_slide = problem.t > 1 and problem.t * problem.r * problem.s * channels <= _MOST_SUMS
        for planes, runs in depth.choices(problem, _RUN_PLANES if may_slide else ()):
            for shape in _SHAPES:
                yield from ((WeightRun(*shape, channels, waves, planes), runs) for waves in (1, 2))
