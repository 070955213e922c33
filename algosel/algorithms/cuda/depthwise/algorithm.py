"""Depthwise convolution on the CUDA cores: each thread keeps a tile of outputs and its window in registers.

The layouts have a kernel each. They differ in which way a thread's vector loads run: along the channels
in NHWC, along the row in NCHW.
"""

from algosel.algorithms.contract import FORWARD_2D, INPUT_GRAD_2D, Algorithm, Candidate
from algosel.algorithms.cuda.common import INT32_MAX, and_residual, cuda_core_defines
from algosel.algorithms.cuda.depthwise.estimate import DETAILS, cost_of
from algosel.algorithms.cuda.depthwise.tiling import (
    MOST_UNROLLED_TAPS,
    THREADS,
    WINDOW_REGISTERS,
    Thread,
    Tile,
    along_channels,
    blocks_that_fit,
    grid_of,
    is_rolled,
    most_lanes,
    multiplier_of,
    slab_of,
    sources_of,
    store_width,
    taps_of,
    thread_of,
    usable_tiles,
    walk_of,
)
from algosel.backends.cuda.program import BIAS, INPUT, OUTPUT, WEIGHT, Argument, Kernel, Launch, Program
from algosel.backends.cuda.structs import Struct, divisor, shape_argument, sides
from algosel.device import Device
from algosel.problem import Problem

MOST_ROLLED_TAPS = 2048
MOST_FILTER_WIDTH = 51
MOST_GRADIENT_STRIDE = 4
MOST_SOURCES = 4
BUSY_THREADS = 48  # per multiprocessor: with fewer, a smaller tile is faster
MOST_CONFIGS = 5


def plane_launch(
    problem: Problem, tile: Tile, thread: Thread, resident: int
) -> tuple[dict[str, int], tuple[Argument, ...]]:
    """The macros and the first arguments, which say how a plane is walked."""
    down, across = thread.down, thread.across
    defines = cuda_core_defines(problem) | {
        "R": problem.r,
        "S": problem.s,
        "TILE_H": tile.height,
        "TILE_W": tile.width,
        "STEP_H": down.step,
        "STEP_W": across.step,
        "WIDTH": tile.vector,
        "THREADS": THREADS,
        "BLOCKS": resident,
        "WINDOW_REGISTERS": WINDOW_REGISTERS,
    }
    walk, read, written = walk_of(problem), INPUT, OUTPUT
    if problem.direction == "input_grad":
        read, written = OUTPUT, INPUT
        defines["TURNED"] = 1
        defines |= {name.upper(): value for name, value in sides(up=walk.up, skip=walk.skip).items()}
    if (sources := sources_of(problem)) > 1:
        defines["SOURCES"] = sources
    if along_channels(problem):
        defines["INPUTS"] = thread.inputs
    else:
        defines |= {
            "LEAD": -walk.pad[1] % tile.vector,
            "DILATION_W": problem.dilation[1],
            "SPACING_W": across.spacing,
            "STORE_WIDTH": store_width(problem, tile, thread),
        }
    shape = shape_argument(problem)._replace(
        c=problem.c * sources,
        h=walk.h,
        w=walk.w,
        p=walk.p,
        q=walk.q,
        **sides(stride=walk.stride, pad=walk.pad),
    )
    return defines, (read, WEIGHT, BIAS, written, shape, down.argument, across.argument)


class DirectDepthwise(Algorithm[Tile, Program]):
    name = "direct_depthwise"
    family = "direct"
    scope = FORWARD_2D
    detail_names = DETAILS

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.group_c != 1:
            return f"needs one input channel per group, not {problem.group_c}"
        most_taps = MOST_ROLLED_TAPS if along_channels(problem) else MOST_UNROLLED_TAPS
        if taps_of(problem) > most_taps or problem.s > MOST_FILTER_WIDTH:
            return f"takes filters of up to {most_taps} taps and {MOST_FILTER_WIDTH} columns in this layout"
        height, width = problem.h + 2 * problem.pad_after[0], problem.w + 2 * problem.pad_after[1]
        dilation = max(problem.dilation)
        reach = max(height, width) + 16 * max(problem.stride) * dilation
        pixel_bytes = problem.element_bytes * (problem.k if along_channels(problem) else 1)
        step_bytes = dilation * pixel_bytes * (width if height > 1 else 1)  # a lone row has no next one
        if max(reach, step_bytes, problem.k * taps_of(problem)) > INT32_MAX:
            return "its rows or filters are too long for 32-bit steps"
        if problem.least_bytes > INT32_MAX and not usable_tiles(problem):
            return "needs more than 2^31 threads"
        return None

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        """The largest tiles that still give every multiprocessor work, or else the three smallest."""
        busy, usable = BUSY_THREADS * device.processors, enumerate(usable_tiles(problem))
        kept = [(tile, thread) for rank, (tile, thread, threads) in usable if rank < 3 or threads >= busy]
        del kept[:-MOST_CONFIGS]
        return [Candidate(self, tile, cost_of(problem, tile, thread, device)) for tile, thread in kept]

    def plan(self, problem: Problem, config: Tile, device: Device) -> Program:
        thread = thread_of(problem, config)
        defines, arguments = plane_launch(problem, config, thread, blocks_that_fit(thread))
        multiplier = divisor(multiplier_of(problem))
        own: tuple[Struct | int, ...]
        if along_channels(problem):
            source = "direct_depthwise_nhwc"
            defines |= {"ROLLED": is_rolled(problem), "MOST_LANES": most_lanes(problem, config)}
            lanes, slabs = slab_of(problem, config)
            own = divisor(slabs), divisor(lanes), multiplier, THREADS // lanes
        else:
            source, own = "direct_depthwise_nchw", (divisor(problem.k // sources_of(problem)), multiplier)
        blocks, shared_bytes = grid_of(problem, config, thread)
        kernel = Kernel.of(source, **defines)
        arguments = *arguments, *own, *and_residual(problem)
        return Program(steps=(Launch(kernel, (blocks, 1, 1), THREADS, arguments, shared_bytes),))


class DirectDepthwiseDgrad(DirectDepthwise):
    """The same kernels, which then reverse the taps and skip those that meet no pixel."""

    name = "direct_depthwise_dgrad"
    scope = INPUT_GRAD_2D

    def refusal(self, problem: Problem, device: Device) -> str | None:
        sources = problem.group_k
        if sources > MOST_SOURCES or (along_channels(problem) and MOST_SOURCES % sources):
            return f"takes 1, 2 or 4 filters per group, and 3 in NCHW, not {sources}"
        for stride, dilation, taps in zip(
            problem.stride, problem.dilation, (problem.r, problem.s), strict=True
        ):
            if stride > 1 and (
                stride > min(taps, MOST_GRADIENT_STRIDE) or dilation > 1 or is_rolled(problem)
            ):
                return (
                    f"takes strides up to {MOST_GRADIENT_STRIDE} and the filter's side, "
                    f"with no dilation and up to {MOST_UNROLLED_TAPS} taps"
                )
        return super().refusal(problem, device)
