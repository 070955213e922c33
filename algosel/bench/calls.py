"""One problem as a call of algosel, and as a call of PyTorch that computes the same array and no other."""

from functools import partial
from typing import Any

import torch

import algosel
from algosel.bench.operands import Tensors, form_of, rank_of
from algosel.bench.timer import Call
from algosel.errors import RefusedError
from algosel.problem import Problem, ranks


def geometry(problem: Problem) -> dict[str, Any]:
    return ranks.window(problem, rank_of(problem))


def own(problem: Problem, tensors: Tensors, **arguments: Any) -> Call:
    name = f"conv{rank_of(problem)}d"
    if problem.direction == "forward":
        return partial(getattr(algosel, name), *tensors, **arguments)
    (first, second), (shape, _) = tensors, form_of(problem, problem.operands[-1])
    if problem.direction == "input_grad":
        return partial(getattr(algosel.grad, f"{name}_input"), shape, second, first, **arguments)
    return partial(getattr(algosel.grad, f"{name}_weight"), first, shape, second, **arguments)


class Peer:
    """With `transposed`, PyTorch is called as by a transposed layer, for which it may choose otherwise."""

    def __init__(self, problem: Problem, transposed: bool) -> None:
        self._problem, self._transposed = problem, transposed
        self._unread: torch.Tensor | None = None
        if problem.padding == "same" and (transposed or problem.direction != "forward"):
            raise RefusedError("PyTorch's gradients and transposed layers take no uneven padding")

    def bind(self, tensors: Tensors) -> Call:
        problem, transposed, result = self._problem, self._transposed, self._problem.operands[-1]
        rank = rank_of(problem)
        if problem.direction == "forward" and not transposed:
            return partial(getattr(torch.nn.functional, f"conv{rank}d"), *tensors, **geometry(problem))
        sides = zip(problem.input_shape[2:], problem.pad, problem.span, problem.stride, strict=True)
        extra = [transposed * (size + 2 * pad - span) % step for size, pad, span, step in sides]
        stride, padding, dilation, groups = geometry(problem).values()
        window = stride, padding, dilation, transposed, extra[-rank:], groups
        if problem.direction == "input_grad" and transposed:
            return partial(torch.ops.aten.convolution, *tensors, None, *window)

        # The operator takes the array whose gradient it computes, and would copy one that is not dense.
        if self._unread is None:
            self._unread = tensors[0].new_empty_strided(*form_of(problem, result))
        arrays = dict(zip((each.role for each in problem.operands), (*tensors, self._unread), strict=True))
        roles = ("input", "output", "weight") if transposed else ("output", "input", "weight")
        wanted = int(result.role == "weight")
        mask = [index == wanted for index in range(3)]
        arguments = *(arrays[role] for role in roles), None, *window, mask
        return lambda: torch.ops.aten.convolution_backward(*arguments)[wanted]
