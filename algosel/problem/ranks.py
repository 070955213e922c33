"""Between a call's own rank, which is the number of its sides, and a Problem's: 1-D has a height of 1."""

from collections.abc import Mapping, Sequence
from typing import Any

from algosel.problem.checks import as_sides
from algosel.problem.geometry import Problem

# What each is along a side that the call does not have, which is also the least that it can be.
NEUTRAL = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}


def planar(sides: Sequence[int], height: int = 1) -> tuple[int, ...]:
    """A number for each side, with `height` in front if there is only a length."""
    return (height, *sides) if len(sides) == 1 else tuple(sides)


def sizes(x: Sequence[int], w: Sequence[int]) -> dict[str, Any]:
    """Problem's sizes, from the shapes of a batch and of a weight."""
    return dict(zip("nchwkrs", (*x[:2], *planar(x[2:]), w[0], *planar(w[2:])), strict=True))


def widened(arguments: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """A call's stride, padding and the like as Problem takes them. Other arguments pass through."""
    result = dict(arguments)
    for name, neutral in NEUTRAL.items() if rank == 1 else ():
        if name in result and not (name == "padding" and isinstance(result[name], str)):
            result[name] = planar(as_sides(name, result[name], neutral, rank), neutral)
    return result


def window(problem: Problem, rank: int) -> dict[str, Any]:
    """The stride, padding, dilation and groups of the call of that rank."""
    padding = problem.padding if isinstance(problem.padding, str) else problem.padding[-rank:]
    stride, dilation = problem.stride[-rank:], problem.dilation[-rank:]
    return {"stride": stride, "padding": padding, "dilation": dilation, "groups": problem.groups}


def narrowed(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    """The shape or the strides of a problem's array, as the call of that rank has them."""
    return *shape[:2], *shape[2:][-rank:]


def least_rank(problem: Problem) -> int:
    """1 if a 1-D call gives this very problem. A single pixel stays an image."""
    across = problem.h, problem.r, problem.stride[0], problem.dilation[0], problem.pad[0]
    return 1 if problem.rank == 2 and across == (1, 1, 1, 1, 0) and problem.w > 1 else problem.rank
