"""Direct convolution from shared memory, on the CUDA cores, for layers too thin to fill a tensor core."""

from collections import namedtuple

from algosel.algorithms.contract import FORWARD_2D, Algorithm, Candidate, round_up
from algosel.algorithms.cuda.common import INT32_MAX, and_residual, cuda_core_defines
from algosel.algorithms.cuda.tiled.estimate import DETAILS, cost_of
from algosel.algorithms.cuda.tiled.tiling import (
    BATCH,
    MOST_THREADS,
    Tile,
    block_of,
    is_nhwc,
    store_width,
    tiles_of,
)
from algosel.backends.cuda.program import BIAS, INPUT, OUTPUT, WEIGHT, Kernel, Launch, Program
from algosel.backends.cuda.structs import divisors, shape_argument
from algosel.device import Device
from algosel.problem import Problem, strides

MOST_CHANNELS = 8
MOST_FILTERS = 16  # of a group; beyond this only strict float32 is slower on tensor cores
MOST_FP32_FILTERS = 64
LEAST_DEPTHWISE_TAPS = 64
MOST_TERMS = 8192  # one float32 sum keeps the error bound

_Blocks = namedtuple("_Blocks", "chunks groups across down")
_Patch = namedtuple("_Patch", "rows padded_rows pitch columns channels weave segments")
_Strides = namedtuple("_Strides", "channel row column")


def _strides(shape: tuple[int, ...], layout: str) -> _Strides:
    _, channel, row, column = strides(shape, layout)
    return _Strides(channel=channel, row=row, column=column)


def _input_strides(problem: Problem) -> _Strides:
    """A lone channel needs no step to the next, however large its plane."""
    steps = _strides(problem.input_shape, problem.layout)
    return steps if problem.c > 1 else steps._replace(channel=1)


class DirectTiled(Algorithm[Tile, Program]):
    name = "direct_tiled"
    family = "direct"
    scope = FORWARD_2D
    detail_names = DETAILS

    def refusal(self, problem: Problem, device: Device) -> str | None:
        most_filters = MOST_FP32_FILTERS if problem.precision == "fp32" else MOST_FILTERS
        if problem.group_c > MOST_CHANNELS or problem.group_k > most_filters:
            return f"is for groups of up to {MOST_CHANNELS} channels and {most_filters} filters"
        if problem.group_c == 1 and problem.groups > 1 and problem.terms < LEAST_DEPTHWISE_TAPS:
            return f"leaves depthwise filters of under {LEAST_DEPTHWISE_TAPS} taps to direct_depthwise"
        if problem.terms > MOST_TERMS:
            return f"sums at most {MOST_TERMS:,} products"
        reach = max(problem.h, problem.w) + 2 * max(problem.pad_after) + MOST_THREADS * max(problem.stride)
        if max(reach, *_input_strides(problem)) > INT32_MAX:
            return "its planes or rows are too long for 32-bit steps"
        if not tiles_of(problem):
            return "the input under one tile does not fit in registers and shared memory"
        return None

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        return [Candidate(self, tile, cost_of(problem, tile, device)) for tile in tiles_of(problem)]

    def plan(self, problem: Problem, config: Tile, device: Device) -> Program:
        block = block_of(problem, config)
        kernel = Kernel.of(
            self.name,
            **cuda_core_defines(problem),
            NHWC=is_nhwc(problem),
            S=problem.s,
            STRIDE_W=problem.stride[1],
            DILATION_W=problem.dilation[1],
            TILE_W=config.width,
            FILTERS=config.filters,
            STORE_WIDTH=store_width(problem, config),
            MANY_PASSES=config.passes > 1,
            BATCH=BATCH,
            MOST_THREADS=MOST_THREADS,
        )
        chunks, groups, across, down = block.counts
        blocks = _Blocks(**divisors(chunks=chunks, groups=groups, across=across, down=down))
        patch = _Patch(
            rows=block.patch_rows,
            padded_rows=round_up(block.patch_rows, BATCH),
            pitch=block.pitch,
            **divisors(columns=block.patch_columns, channels=problem.group_c),
            **divisors(weave=block.weave, segments=block.segments),
        )
        steps = _input_strides(problem), _strides(problem.weight_shape, problem.weight_layout)
        structs = shape_argument(problem), blocks, patch, *steps
        arguments = INPUT, WEIGHT, BIAS, OUTPUT, *structs, block.rows, block.pass_rows
        grid = block.blocks, 1, 1
        launch = Launch(kernel, grid, block.threads, (*arguments, *and_residual(problem)), block.shared_bytes)
        return Program(steps=(launch,))
