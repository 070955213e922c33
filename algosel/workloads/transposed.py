"""A transposed layer as a `Problem`, which states the convolution that the layer undoes."""

from typing import Any

from algosel.errors import ArgumentError
from algosel.problem import DIRECTIONS, Problem, Sides, check_choice, ranks
from algosel.problem.checks import as_sides, as_size
from algosel.problem.geometry import transposed_sides

KIND = "transposed"  # the family of such a layer starts so

# The layer's result is the convolution's input gradient, and the other way round.
SWAPPED = {"forward": "input_grad", "input_grad": "forward", "weight_grad": "weight_grad"}


def problem_of(
    *, rank: int = 2, transposed: bool = False, output_padding: Any = 0, **arguments: Any
) -> Problem:
    """From Problem's arguments. With `transposed` they are the layer's own, as ConvTranspose2d takes them.

    So `c`, `h` and `w` are then those of its input, `k` is its output's, and "forward" is the layer itself.
    `rank` is the layer's, 2 or 3.
    """
    extra = as_sides("output_padding", output_padding, 0, rank)
    if not transposed:
        if any(extra):
            raise ArgumentError("only a transposed layer has an output_padding")
        return Problem(**ranks.widened(arguments, rank))
    direction, padding = arguments.get("direction", "forward"), arguments.get("padding", 0)
    check_choice("direction", direction, DIRECTIONS)
    if padding == "same":
        raise ArgumentError("the padding of a transposed layer must be given in numbers, not as 'same'")
    pad = as_sides("padding", 0 if padding == "valid" else padding, 0, rank)
    stride, dilation = (as_sides(name, arguments.get(name, 1), 1, rank) for name in ("stride", "dilation"))
    _check_output_padding(extra, stride, dilation)
    c, k, *sizes = (as_size(name, arguments.get(name, 1), 1) for name in "ckdhwtrs")
    sides = transposed_sides(sizes[:3], sizes[3:], stride, pad, dilation, extra)
    if min(sides) < 1:
        raise ArgumentError(f"padding {pad} leaves the transposed layer no output")
    arguments.update(_named(sides), c=k, k=c, direction=SWAPPED[direction])
    if direction != "forward":  # its bias belongs to the other side, so no gradient's pass sums that
        arguments.update(bias=False, residual=False, activation=None)
    return Problem(**ranks.widened(arguments, rank))


def with_output_padding(problem: Problem, output_padding: Sides) -> Problem:
    """The transposed layer with the same input, whose output has this many more rows and columns."""
    extra = as_sides("output_padding", output_padding, 0, problem.rank)
    if problem.direction != "input_grad":
        return problem_of(**problem.to_dict(), rank=problem.rank, output_padding=extra)
    _check_output_padding(extra, problem.stride, problem.dilation)
    sides = [
        (size - 1) * problem.stride[axis] + problem.span[axis] + extra[axis] - problem.pad[axis] - after
        for axis, (size, after) in enumerate(zip(problem.output_shape[2:], problem.pad_after, strict=True))
    ]
    return problem_of(**problem.to_dict() | _named(sides), rank=problem.rank)


def _named(sides: list[int]) -> dict[str, Any]:
    return dict(zip("dhw"[-len(sides) :], sides, strict=True))


def kind_of(problem: Problem) -> str:
    return KIND + "-depthwise" * (problem.groups > 1 and problem.group_k == 1)


def _check_output_padding(extra: Sides, stride: Sides, dilation: Sides) -> None:
    if any(each >= max(steps) for each, *steps in zip(extra, stride, dilation, strict=True)):
        raise ArgumentError(
            f"output_padding {extra} must be smaller than the stride {stride} or the dilation {dilation}"
        )
