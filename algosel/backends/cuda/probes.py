"""Where a timed problem lies in the timer's pool, and the launches of kernels/timer.cu on it.

These programs take the pool as their scratch, and need no other address.
"""

from dataclasses import dataclass

import numpy as np

from algosel.backends.cuda.program import NULL, SCRATCH, Argument, Int64, Kernel, Launch, Program, aligned
from algosel.backends.timing import SAMPLED_OUTPUTS
from algosel.device import Device
from algosel.problem import PRECISIONS, Problem, strides

FEWEST_CALLS, MOST_CALLS = 2, 16
GUARD_BYTES = 4096

# The start of the pool. All before `expected` is read back after each run.
REPORT = np.dtype(
    [
        ("readings", np.uint64),
        ("clock_ns", np.uint64, 15),
        ("not_finite", np.uint32),
        ("overrun", np.uint32),
        ("values", np.float32, SAMPLED_OUTPUTS),
        ("expected", np.float64, SAMPLED_OUTPUTS),
        ("positions", np.int32, (SAMPLED_OUTPUTS, 4)),
    ]
)
AT = {name: int(field[1]) for name, field in (REPORT.fields or {}).items()}

_THREADS = 256
_BLOCKS_PER_PROCESSOR = 8


@dataclass(frozen=True, kw_only=True, slots=True)
class Arena:
    """Offsets in bytes. The band is the output between its guards; the workspace follows it directly."""

    problem: Problem
    inputs: range  # one for each copy
    weights: range
    bias: int
    band: int
    output: int
    workspace: int
    size_bytes: int

    @classmethod
    def of(cls, problem: Problem, workspace_bytes: int, device: Device) -> "Arena":
        input_bytes, weight_bytes = aligned(problem.input_bytes), aligned(problem.weight_bytes)
        # Enough copies that the cache has lost one before its next turn, where 16 can do that.
        to_flush = -(-2 * device.cache_bytes // (input_bytes + weight_bytes))
        copies = max(FEWEST_CALLS, min(MOST_CALLS, to_flush))
        first = aligned(REPORT.itemsize)
        inputs = range(first, first + copies * input_bytes, input_bytes)
        weights = range(inputs.stop, inputs.stop + copies * weight_bytes, weight_bytes)
        band = weights.stop + aligned(problem.k * problem.element_bytes)
        workspace = band + aligned(problem.output_bytes) + 2 * GUARD_BYTES
        return cls(
            problem=problem, inputs=inputs, weights=weights, bias=weights.stop, band=band,
            output=band + GUARD_BYTES, workspace=workspace, size_bytes=workspace + aligned(workspace_bytes),
        )  # fmt: skip


def _kernel(entry: str, precision: str) -> Kernel:
    stored = "fp32" if precision == "tf32" else precision
    return Kernel.of("timer", entry, PRECISION=PRECISIONS.index(stored), ACTIVATION=0)


def _strides(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    return tuple(word for stride in strides(shape, layout) for word in (stride & 0xFFFFFFFF, stride >> 32))


def _spread(kernel: Kernel, items: int, device: Device, *arguments: Argument) -> Launch:
    blocks = min(-(-items // _THREADS), _BLOCKS_PER_PROCESSOR * device.processors)
    return Launch(kernel, (blocks, 1, 1), _THREADS, arguments)


def clock() -> Program:
    return Program(steps=(Launch(_kernel("read_clock", "fp32"), (1, 1, 1), 1, (SCRATCH,)),))


def setup(arena: Arena, positions: int, device: Device) -> Program:
    """Draws the operands, and computes the expected outputs of their first copy."""
    problem = arena.problem
    steps = []
    for seed, start, stop, scale in (
        (1, arena.inputs.start, arena.inputs.stop, 1.0),
        (2, arena.weights.start, arena.weights.stop, problem.terms**-0.5),
        (3, arena.bias, arena.band, 0.5),
    ):
        pairs = (stop - start) // (2 * problem.element_bytes)
        fill = _kernel("fill_normal", problem.precision)
        steps.append(_spread(fill, pairs, device, SCRATCH + start, Int64(pairs), seed, scale))
    arguments = (
        SCRATCH + arena.inputs.start, SCRATCH + arena.weights.start,
        SCRATCH + arena.bias if problem.bias else NULL, SCRATCH + AT["positions"], SCRATCH + AT["expected"],
        (*problem.input_shape, problem.k, problem.r, problem.s, problem.p, problem.q,
         *problem.stride, *problem.pad, *problem.dilation, problem.group_c, problem.group_k),
        _strides(problem.input_shape, problem.layout), _strides(problem.weight_shape, problem.weight_layout),
    )  # fmt: skip
    steps.append(Launch(_kernel("reference_at", problem.precision), (positions, 1, 1), 32, arguments))
    return Program(steps=tuple(steps))


def inspection(arena: Arena, positions: int, device: Device) -> Program:
    """Fills the report's flags and values from the output."""
    problem = arena.problem
    vectors = (arena.workspace - arena.band) // 16
    launch = _spread(
        _kernel("inspect", problem.precision), vectors, device,
        SCRATCH + arena.band, Int64(vectors), Int64(GUARD_BYTES // problem.element_bytes),
        Int64(problem.output_bytes // problem.element_bytes), SCRATCH + AT["positions"], positions,
        _strides(problem.output_shape, problem.layout), SCRATCH + AT["values"], SCRATCH + AT["not_finite"],
    )  # fmt: skip
    return Program(steps=(launch,))
