"""Where a timed problem lies in the timer's pool, and the launches of kernels/timer.cu on it.

These programs take the pool as their scratch, and need no other address.
"""

from dataclasses import dataclass

import numpy as np

from algosel.backends.cuda.program import NULL, SCRATCH, Argument, Int64, Kernel, Launch, Program, aligned
from algosel.backends.timing import SAMPLED_OUTPUTS, spreads
from algosel.device import Device
from algosel.problem import PRECISIONS, Operand, Problem

FEWEST_CALLS, MOST_CALLS = 2, 16
GUARD_BYTES = 4096

# The start of the pool. All before `expected` is read back after each run; all after it is sent once.
REPORT = np.dtype(
    [
        ("readings", np.uint64),
        ("clock_ns", np.uint64, 15),
        ("not_finite", np.uint32),
        ("overrun", np.uint32),
        ("values", np.float32, SAMPLED_OUTPUTS),
        ("expected", np.float64, SAMPLED_OUTPUTS),
        ("offsets", np.int64, SAMPLED_OUTPUTS),  # of the sampled results, in elements
        ("positions", np.int32, (SAMPLED_OUTPUTS, 4)),
    ]
)
AT = {name: int(field[1]) for name, field in (REPORT.fields or {}).items()}

_THREADS = 256
_BLOCKS_PER_PROCESSOR = 8


@dataclass(frozen=True, kw_only=True, slots=True)
class Arena:
    """Offsets in bytes. The band is the result between its guards; the workspace follows it directly."""

    problem: Problem
    copies: int
    places: dict[str, range]  # by role, where each copy starts; the result is not among them
    band: int
    workspace: int
    size_bytes: int

    @classmethod
    def of(cls, problem: Problem, workspace_bytes: int, device: Device) -> "Arena":
        *others, result = problem.operands
        rotating = [each for each in others if each.role != "bias"]
        # Enough copies that the cache has lost one before its next turn, where 16 can do that.
        to_flush = -(-2 * device.cache_bytes // sum(aligned(each.size_bytes) for each in rotating))
        copies = max(FEWEST_CALLS, min(MOST_CALLS, to_flush))
        places, end = {}, aligned(REPORT.itemsize)
        for each in others:
            start, step = end, aligned(each.size_bytes)
            end += step * (copies if each in rotating else 1)
            places[each.role] = range(start, end, step)
        workspace = end + aligned(result.size_bytes) + 2 * GUARD_BYTES
        size = workspace + aligned(workspace_bytes)
        return cls(
            problem=problem, copies=copies, places=places, band=end, workspace=workspace, size_bytes=size
        )

    def offsets(self, copy: int) -> list[int]:
        """Of the problem's operands, in their order."""
        return [*(place[copy % len(place)] for place in self.places.values()), self.band + GUARD_BYTES]


def _kernel(entry: str, precision: str) -> Kernel:
    stored = "fp32" if precision == "tf32" else precision
    return Kernel.of("timer", entry, PRECISION=PRECISIONS.index(stored), ACTIVATION=0)


def _strides(operand: Operand) -> tuple[int, ...]:
    return tuple(word for stride in operand.strides for word in (stride & 0xFFFFFFFF, stride >> 32))


def _spread(kernel: Kernel, items: int, device: Device, *arguments: Argument) -> Launch:
    blocks = min(-(-items // _THREADS), _BLOCKS_PER_PROCESSOR * device.processors)
    return Launch(kernel, (blocks, 1, 1), _THREADS, arguments)


def clock() -> Program:
    return Program(steps=(Launch(_kernel("read_clock", "fp32"), (1, 1, 1), 1, (SCRATCH,)),))


def setup(arena: Arena, positions: int, device: Device) -> Program:
    """Draws the operands, and computes the expected outputs of their first copy."""
    problem = arena.problem
    steps = []
    for seed, (operand, spread) in enumerate(spreads(problem).items(), 1):
        place, fill = arena.places[operand.role], _kernel("fill_normal", operand.precision)
        pairs = (place.stop - place.start) // (2 * problem.element_bytes)
        steps.append(_spread(fill, pairs, device, SCRATCH + place.start, Int64(pairs), seed, spread))
    return Program(steps=(*steps, _forward_sums(arena, positions)))


def _forward_sums(arena: Arena, positions: int) -> Launch:
    problem, at = arena.problem, {role: SCRATCH + place.start for role, place in arena.places.items()}
    arrays = (
        at["input"],
        at["weight"],
        at.get("bias", NULL),
        SCRATCH + AT["positions"],
        SCRATCH + AT["expected"],
    )
    sizes = *problem.input_shape, problem.k, problem.r, problem.s, problem.p, problem.q
    shape = *sizes, *problem.stride, *problem.pad, *problem.dilation, problem.group_c, problem.group_k
    arguments = *arrays, shape, *map(_strides, problem.operands[:2])
    return Launch(_kernel("reference_at", problem.precision), (positions, 1, 1), 32, arguments)


def inspection(arena: Arena, positions: int, device: Device) -> Program:
    """Fills the report's flags and values from the result."""
    result, element_bytes = arena.problem.operands[-1], arena.problem.element_bytes
    vectors = (arena.workspace - arena.band) // 16
    band = SCRATCH + arena.band, Int64(vectors)
    inside = Int64(GUARD_BYTES // element_bytes), Int64(result.size_bytes // element_bytes)
    report = SCRATCH + AT["offsets"], positions, SCRATCH + AT["values"], SCRATCH + AT["not_finite"]
    kernel = _kernel("inspect", result.precision)
    return Program(steps=(_spread(kernel, vectors, device, *band, *inside, *report),))
