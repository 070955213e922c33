"""Between a call's own rank, which is the number of its sides, and a Problem's.

A 1-D call is a 2-D problem with a height of 1. A 3-D call on one plane, with no padding in depth, is 2-D too.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from algosel.errors import ArgumentError
from algosel.problem.checks import as_sides
from algosel.problem.geometry import Problem, has_depth

# What each is along a side that the call does not have, which is also the least that it can be.
NEUTRAL = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}


def planar(sides: Sequence[int], height: int = 1) -> tuple[int, ...]:
    """A number for each side, with `height` in front if there is only a length."""
    return (height, *sides) if len(sides) == 1 else tuple(sides)


def sizes(x: Sequence[int], w: Sequence[int]) -> dict[str, Any]:
    """Problem's sizes, from the shapes of a batch and of a weight."""
    depths = {"d": x[2], "t": w[2]} if len(w) == 5 else {}
    planes = *x[:2], *planar(x[2:])[-2:], w[0], *planar(w[2:])[-2:]
    return dict(zip("nchwkrs", planes, strict=True)) | depths


def widened(arguments: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """A call's stride, padding and the like as Problem takes them. Other arguments pass through.

    Those of a 3-D call include `d` and `t`, unless they are 1.
    """
    result = dict(arguments)
    names = [name for name in NEUTRAL if name in result]
    if isinstance(result.get("padding"), str):
        names.remove("padding")
    for name in names:
        result[name] = planar(as_sides(name, result[name], NEUTRAL[name], rank), NEUTRAL[name])
    if rank == 3 and not has_depth(result.get("d", 1), result.get("t", 1), result.get("padding", 0)):
        if result.get("padding") == "same" and result.get("stride", (1,))[0] > 1:
            raise ArgumentError(f"padding='same' needs stride 1, got stride {result['stride']}")
        result.update({name: result[name][1:] for name in names})
    return result


def window(problem: Problem, rank: int) -> dict[str, Any]:
    """The stride, padding, dilation and groups of the call of that rank."""
    padding = problem.padding if isinstance(problem.padding, str) else (0, *problem.padding)[-rank:]
    stride, dilation = (1, *problem.stride)[-rank:], (1, *problem.dilation)[-rank:]
    return {"stride": stride, "padding": padding, "dilation": dilation, "groups": problem.groups}


def narrowed(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    """The shape or the strides of a problem's array, as the call of that rank has them."""
    return *shape[:2], *(1, *shape[2:])[-rank:]


def least_rank(problem: Problem) -> int:
    """1 if a 1-D call gives this very problem. A single pixel stays an image."""
    across = problem.h, problem.r, problem.stride[0], problem.dilation[0], problem.pad[0]
    return 1 if problem.rank == 2 and across == (1, 1, 1, 1, 0) and problem.w > 1 else problem.rank
