"""Depthwise convolution of volumes: a thread has a tile of the plane, and steps through the depth."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from algosel.algorithms.contract import FORWARD_3D, INPUT_GRAD_3D, Algorithm, Candidate, Cost, ceil_div
from algosel.algorithms.cuda.common import INT32_MAX, and_residual, overlapped, resident_blocks, transfer_us
from algosel.algorithms.cuda.depthwise import depth, estimate, tiling
from algosel.algorithms.cuda.depthwise.algorithm import DirectDepthwise, DirectDepthwiseDgrad, plane_launch
from algosel.algorithms.cuda.depthwise.depth import Runs, plane_of
from algosel.algorithms.cuda.depthwise.tiling import THREADS, Thread, Tile, along_channels
from algosel.backends.cuda.program import Kernel, Launch, Program
from algosel.backends.cuda.structs import divisor
from algosel.device import Device
from algosel.problem import Problem

_MOST_TAPS = 2048
_SLAB_BYTES = 48 << 10  # of one block's filters as float32, so that four blocks leave room for L1
_MOST_REGISTERS = 240
_RUN_PLANES = 4, 8, 16, 32
_MOST_OF_A_KIND = 5
_MOST_OF_A_TILE = 2  # or the shortlist would be one tile with every length of run

# A sliding thread has sums for several planes, so it needs flatter tiles than a 2-D one.
_NCHW_SHAPES = (*tiling.NCHW_TILES, (1, 4), (1, 8), (2, 4), (2, 8))
_NHWC_SHAPES = (*tiling.NHWC_TILES, (1, 4, 4), (1, 2, 8), (2, 2, 8), (1, 2, 16), (2, 2, 16))


class Fit:
    """What the 2-D estimate lacks."""

    setup_instructions: float = 120
    step_instructions: float = 40
    staged_tap_instructions: float = 6
    launch_us: float = 1.0
    staging_us: float = 0.4
    step_us: float = 0.45  # that a step waits for its loads
    exposed_blocks: float = 0.3  # whose time nothing hides


@dataclass(frozen=True, slots=True)
class Run(Tile):
    planes: int  # that a thread slides through at most, or 1 if it does not slide

    @property
    def id(self) -> str:
        return f"{self.planes}x{self.height}x{self.width}v{self.vector}"


class _Grid(NamedTuple):
    lanes: int
    slabs: int
    blocks: int
    shared_bytes: int
    threads: int  # or tiles, or blocks: the highest number that the kernel counts to


def _registers(plane: Problem, tile: Tile, thread: Thread, runs: Runs) -> int:
    """The last term follows the assembler's own counts. In NHWC most loads in flight hold an address."""
    sums = (runs.slots + (plane.residual and runs.slides)) * tile.height * tile.width * thread.filters
    taps, window = plane.terms * thread.filters, thread.window_registers
    if runs.slides:
        taps *= runs.slots
    else:
        taps = min(taps, plane.s * thread.filters * ((tile.height - 1) * thread.down.step + 1))
        window = min(window, tiling.WINDOW_REGISTERS)
    others = 11 + thread.down.window * thread.across.window * 4 // 5 if along_channels(plane) else 22
    return sums + taps + window + thread.across.window * thread.inputs + others


def _launch_bound(registers: int) -> int:
    return 4 if registers <= 128 else 3 if registers <= 168 else 2


def _grid(problem: Problem, thread: Thread, runs: Runs) -> _Grid:
    tiles = problem.n * runs.number * thread.down.tiles * thread.across.tiles
    if not along_channels(problem):
        return _Grid(1, problem.k, ceil_div(tiles * problem.k, THREADS), 0, tiles * problem.k)
    lane_bytes = 4 * thread.filters * (problem.terms | 1)
    vectors, vector_bytes = problem.k // thread.filters, thread.filters * problem.element_bytes
    most = min(tiling.widest_slab(vector_bytes), _SLAB_BYTES // lane_bytes)
    lanes = tiling.best_lanes(vectors, vector_bytes, most)
    slabs = ceil_div(vectors, lanes)
    blocks = slabs * ceil_div(tiles, THREADS // lanes)
    return _Grid(lanes, slabs, blocks, lanes * lane_bytes, max(tiles, blocks))


def _cost(problem: Problem, run: Run, thread: Thread, runs: Runs, device: Device) -> Cost:
    plane, grid, fit = plane_of(problem), _grid(problem, thread, runs), estimate.Fit
    is_turned = problem.direction == "input_grad"
    if runs.slides:
        repeats = estimate.Repeats(runs.steps, runs.slots, runs.length)
    else:
        steps = problem.t / (problem.stride[0] if is_turned else 1)
        repeats = estimate.Repeats(steps, steps, 1)
    products = round(thread.products * runs.slots * repeats.windows)
    count = estimate.nhwc_counts if along_channels(problem) else estimate.nchw_counts
    instructions, l1_cycles, l2_cycles, _ = count(plane, run, thread._replace(products=products), repeats)
    instructions += Fit.setup_instructions + Fit.step_instructions * repeats.windows
    instructions += Fit.staged_tap_instructions * grid.shared_bytes / (4 * THREADS)

    registers = _registers(plane, run, thread, runs)
    resident = resident_blocks(device, THREADS, grid.shared_bytes, registers)
    turns, clock_mhz = ceil_div(grid.blocks, device.processors), device.clock_mhz
    issue = fit.issue_cycles * instructions
    compute_us = turns * max(issue, l1_cycles, fit.dispatch_cycles) / clock_mhz
    cache_us = turns * l2_cycles / clock_mhz
    if not along_channels(problem):  # whose 2-D count has only the stores
        read = (
            problem.output_bytes / problem.output_shape[2] if is_turned else problem.input_bytes / problem.d
        )
        cache_us += depth.cache_us(read * runs.number * repeats.windows, device)
    memory_us = fit.transfer * transfer_us(problem.least_bytes, device) + fit.cache_in_memory * cache_us
    block_us = Fit.step_us * repeats.windows + (issue + fit.serial_l1 * l1_cycles) / clock_mhz
    block_us += Fit.staging_us * along_channels(problem)
    chain_us = max(1, turns / resident) * block_us
    latency_us = Fit.launch_us + Fit.exposed_blocks * block_us
    time_us = latency_us + overlapped(compute_us, memory_us, cache_us, chain_us)
    flops = 2 * grid.blocks * THREADS * max(1, products)
    return Cost(
        flops=flops,
        bytes=problem.least_bytes,
        tiles=grid.blocks,
        waves=grid.blocks / (device.processors * resident),
        fill=min(1.0, problem.flops / flops),
        compute_us=compute_us,
        memory_us=memory_us,
        latency_us=latency_us,
        time_us=time_us,
        details=(
            *(min(turns, resident), registers, thread.window_registers, thread.across.tiles, instructions),
            *(l1_cycles / issue, cache_us / time_us, chain_us / time_us, repeats.windows),
        ),
    )


def usable_runs(problem: Problem) -> list[tuple[Run, Thread, Runs]]:
    """A single plane of the smallest tile always is, unless its threads are too many to count."""
    plane, choices, usable = plane_of(problem), depth.choices(problem, _RUN_PLANES), []
    shapes = _NHWC_SHAPES if along_channels(problem) else _NCHW_SHAPES
    for rank, tile in enumerate(dict.fromkeys(tiling.tiles_of(plane, shapes))):
        thread = tiling.thread_of(plane, tile)
        if not tiling.is_worthwhile(plane, tile, thread):
            continue
        for planes, runs in choices:
            is_small = (
                _registers(plane, tile, thread, runs) <= _MOST_REGISTERS
                and thread.products * runs.slots <= tiling.MOST_UNROLLED_PRODUCTS
            )
            is_least = rank == 0 and not runs.slides
            if (is_small or is_least) and _grid(problem, thread, runs).threads <= INT32_MAX - THREADS:
                usable.append((Run(tile.height, tile.width, tile.vector, planes), thread, runs))
    return usable


class DirectDepthwise3d(Algorithm[Run, Program]):
    name = "direct_depthwise_3d"
    family = "direct"
    scope = FORWARD_3D
    detail_names = (*estimate.DETAILS, "steps")
    _on_planes = DirectDepthwise()

    def refusal(self, problem: Problem, device: Device) -> str | None:
        plane = plane_of(problem)
        if problem.group_c == 1 and (
            tiling.is_rolled(plane) or problem.t * problem.r * problem.s > _MOST_TAPS
        ):
            return f"takes filters of up to {_MOST_TAPS} taps, and {tiling.MOST_UNROLLED_TAPS} in a plane"
        if reason := self._on_planes.refusal(plane, device) or depth.refusal(problem):
            return reason
        if problem.least_bytes > INT32_MAX and not usable_runs(problem):
            return "needs more than 2^31 threads"
        return None

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        """The best that slide and the best that do not, as the estimate knows least about that choice."""
        costed = [
            (_cost(problem, run, thread, runs, device), run) for run, thread, runs in usable_runs(problem)
        ]
        kept, seen = [], Counter[object]()
        for cost, run in sorted(costed, key=lambda pair: pair[0].time_us):
            tile, slides = (run.height, run.width, run.vector), run.planes > 1
            if seen[tile, slides] < _MOST_OF_A_TILE and seen[slides] < _MOST_OF_A_KIND:
                seen.update([(tile, slides), slides])
                kept.append(Candidate(self, run, cost))
        return kept

    def plan(self, problem: Problem, config: Run, device: Device) -> Program:
        plane, runs = plane_of(problem), depth.runs_of(problem, config.planes)
        thread = tiling.thread_of(plane, config)
        bound = _launch_bound(_registers(plane, config, thread, runs))
        defines, arguments = plane_launch(plane, config, thread, bound)
        up = problem.stride[0] if problem.direction == "input_grad" else 1
        kernel = Kernel.of(
            "direct_depthwise_3d", **defines, **runs.defines, UP_D=up, CHANNELS_LAST=along_channels(problem)
        )
        grid = _grid(problem, thread, runs)
        slab = map(divisor, (grid.slabs, grid.lanes, problem.group_k))
        arguments = (
            *arguments,
            depth.argument(problem, runs),
            *slab,
            THREADS // grid.lanes,
            *and_residual(problem),
        )
        return Program(steps=(Launch(kernel, (grid.blocks, 1, 1), THREADS, arguments, grid.shared_bytes),))


class DirectDepthwise3dDgrad(DirectDepthwise3d):
    """The same kernel, which then reverses the taps and skips those that meet no voxel."""

    name = "direct_depthwise_3d_dgrad"
    scope = INPUT_GRAD_3D
    _on_planes = DirectDepthwiseDgrad()

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.group_k != 1:
            return f"needs one filter per group, not {problem.group_k}"
        if problem.stride[0] > 1 and problem.span[0] > problem.t:
            return "takes a stride in depth only with no dilation there"
        return super().refusal(problem, device)
