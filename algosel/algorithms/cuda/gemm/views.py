"""Volumes whose arrays, byte for byte, are those of a 2-D problem with 1x1 filters."""

from dataclasses import replace
from functools import lru_cache

from algosel.algorithms.cuda.common import is_pointwise
from algosel.algorithms.cuda.gemm.job import input_pixels
from algosel.problem import LARGEST_SIZE, Problem


def flattened(problem: Problem) -> Problem:
    """That problem, or else the same one. It is not for weight gradients."""
    return problem if problem.rank == 2 else _flattened(problem)


@lru_cache(maxsize=8)
def _flattened(problem: Problem) -> Problem:
    if is_pointwise(problem) and problem.d * problem.h <= LARGEST_SIZE:
        return pointwise_view(problem, problem.c, problem.d * problem.h, problem.w, problem.k)
    if _is_one_window(problem) and (terms := problem.c * input_pixels(problem)) <= LARGEST_SIZE:
        return pointwise_view(problem, terms, 1, 1, problem.k)
    return problem


def _is_one_window(problem: Problem) -> bool:
    """Whether an image's values lie as a filter's do, as where a network cuts its patches out itself."""
    if problem.input_shape[2:] != problem.weight_shape[2:] or any(problem.pad_after):
        return False
    if problem.bias and problem.direction == "input_grad":  # which has one for each channel, not each term
        return False
    return problem.layout == problem.weight_layout and (problem.groups == 1 or problem.layout == "nchw")


def pointwise_view(problem: Problem, c: int, h: int, w: int, k: int) -> Problem:
    """The 2-D problem of these sizes under 1x1 filters."""
    return replace(
        problem, c=c, d=1, h=h, w=w, k=k, t=1, r=1, s=1, stride=(1, 1), padding=(0, 0), dilation=(1, 1)
    )
