"""Where a timed problem lies in the timer's pool, and the launches of the timer's kernels on it.

These programs take the pool as their scratch, and need no other address.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from algosel.backends.cuda.program import NULL, SCRATCH, Argument, Int64, Kernel, Launch, Program, aligned
from algosel.backends.cuda.structs import shape_argument, volume_argument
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
        ("positions", np.int32, (SAMPLED_OUTPUTS, 4)),  # the same as indices, for a 2-D problem
    ]
)
AT = {name: int(field[1]) for name, field in (REPORT.fields or {}).items()}

_THREADS = 256
_BLOCKS_PER_PROCESSOR = 8
_WARP, _TERMS_FOR_A_WARP = 32, 4096  # a longer sum gets a whole block

Samples = Mapping[Operand, slice]  # which of the report's samples are of each written operand


@dataclass(frozen=True, kw_only=True, slots=True)
class Arena:
    """Offsets in bytes. A band is a written operand between its guards; the workspace follows the last."""

    problem: Problem
    copies: int
    places: dict[str, range]  # by role, where each copy of an operand that is read starts
    bands: dict[Operand, range]
    written: int  # where the first band starts
    workspace: int
    size_bytes: int

    @classmethod
    def of(cls, problem: Problem, workspace_bytes: int, device: Device) -> "Arena":
        read = [each for each in problem.operands if not each.written]
        rotating = [each for each in read if each.role != "bias"]
        # Enough copies that the cache has lost one before its next turn, where 16 can do that.
        to_flush = -(-2 * device.cache_bytes // sum(aligned(each.size_bytes) for each in rotating))
        copies = max(FEWEST_CALLS, min(MOST_CALLS, to_flush))
        places, end = {}, aligned(REPORT.itemsize)
        for each in read:
            start, step = end, aligned(each.size_bytes)
            end += step * (copies if each in rotating else 1)
            places[each.role] = range(start, end, step)
        bands, written = {}, end
        for each in problem.operands[len(read) :]:
            bands[each] = range(end, end + aligned(each.size_bytes) + 2 * GUARD_BYTES)
            end = bands[each].stop
        return cls(
            problem=problem,
            copies=copies,
            places=places,
            bands=bands,
            written=written,
            workspace=end,
            size_bytes=end + aligned(workspace_bytes),
        )

    def offsets(self, copy: int) -> list[int]:
        """Of the problem's operands, in their order."""
        read = [place[copy % len(place)] for place in self.places.values()]
        return read + [band.start + GUARD_BYTES for band in self.bands.values()]


def _kernel(entry: str, precision: str, source: str = "timer") -> Kernel:
    stored = "fp32" if precision == "tf32" else precision
    return Kernel.of(source, entry, PRECISION=PRECISIONS.index(stored), ACTIVATION=0)


def _strides(operand: Operand) -> tuple[int, ...]:
    return tuple(word for stride in operand.strides for word in (stride & 0xFFFFFFFF, stride >> 32))


def _spread(kernel: Kernel, items: int, device: Device, *arguments: Argument) -> Launch:
    blocks = min(-(-items // _THREADS), _BLOCKS_PER_PROCESSOR * device.processors)
    return Launch(kernel, (blocks, 1, 1), _THREADS, arguments)


def clock() -> Program:
    return Program(steps=(Launch(_kernel("read_clock", "fp32"), (1, 1, 1), 1, (SCRATCH,)),))


def setup(arena: Arena, samples: Samples, device: Device) -> Program:
    """Draws the operands, and computes the expected results of their first copy."""
    problem = arena.problem
    steps = []
    for seed, (operand, spread) in enumerate(spreads(problem).items(), 1):
        place, fill = arena.places[operand.role], _kernel("fill_normal", operand.precision)
        pairs = (place.stop - place.start) // (2 * problem.element_bytes)
        steps.append(_spread(fill, pairs, device, SCRATCH + place.start, Int64(pairs), seed, spread))
    steps += [_sums(arena, result, own) for result, own in samples.items()]
    if problem.residual:
        (own,), residual = samples.values(), SCRATCH + arena.places["residual"].start
        arguments = residual, _entry_at("offsets", own.start), _entry_at("expected", own.start)
        steps.append(
            Launch(_kernel("add_residual", problem.precision), (own.stop - own.start, 1, 1), 1, arguments)
        )
    return Program(steps=tuple(steps))


def _entry_at(field: str, sample: int) -> Argument:
    return SCRATCH + (AT[field] + sample * REPORT[field].itemsize // SAMPLED_OUTPUTS)


def _sums(arena: Arena, result: Operand, own: slice) -> Launch:
    problem, at = arena.problem, {role: SCRATCH + place.start for role, place in arena.places.items()}
    first, second = problem.operands[:2]
    arrays = at[first.role], at[second.role], at.get("bias", NULL)
    expected, strides = _entry_at("expected", own.start), (_strides(first), _strides(second))
    arguments: tuple[Argument, ...]
    if problem.rank == 2:
        kernel = _kernel(f"expected_{result.role}", problem.precision)
        arguments = *arrays, _entry_at("positions", own.start), expected, shape_argument(problem), *strides
    else:
        kernel = _kernel(f"expected_{result.role}", problem.precision, "timer_3d")
        places = _entry_at("offsets", own.start), int(result.layout == "nhwc")
        arguments = *arrays, *places, expected, volume_argument(problem), *strides
    threads = _WARP if problem.terms <= _TERMS_FOR_A_WARP else _THREADS
    return Launch(kernel, (own.stop - own.start, 1, 1), threads, arguments)


def inspection(arena: Arena, samples: Samples, device: Device) -> Program:
    """Fills the report's flags and values from the written operands."""
    element_bytes, steps = arena.problem.element_bytes, []
    for result, own in samples.items():
        vectors = len(arena.bands[result]) // 16
        band = SCRATCH + arena.bands[result].start, Int64(vectors)
        inside = Int64(GUARD_BYTES // element_bytes), Int64(result.size_bytes // element_bytes)
        report = _entry_at("offsets", own.start), own.stop - own.start, _entry_at("values", own.start)
        kernel = _kernel("inspect", result.precision)
        steps.append(_spread(kernel, vectors, device, *band, *inside, *report, SCRATCH + AT["not_finite"]))
    return Program(steps=tuple(steps))
