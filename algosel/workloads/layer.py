"""One row of a workload."""

from collections.abc import Iterable
from dataclasses import dataclass

from algosel.problem import Pair, Problem

LayerKey = tuple[int, int, int, int, int, int, Pair, Pair, Pair, int]

_STEM_CHANNELS = 4


@dataclass(frozen=True, slots=True)
class Layer:
    name: str
    family: str  # the kind of layer, by which reports group; not an algorithm family
    count: int  # how often the network runs it
    problem: Problem


def layer_key(problem: Problem) -> LayerKey:
    """The layer's shape, without batch, precision, layouts, bias and activation."""
    sizes = problem.c, problem.h, problem.w, problem.k, problem.r, problem.s
    return *sizes, problem.stride, problem.pad, problem.dilation, problem.groups


def layer_keys(layers: Iterable[Layer]) -> frozenset[LayerKey]:
    return frozenset(layer_key(layer.problem) for layer in layers)


def family_of(problem: Problem) -> str:
    """The kind of a layer whose file names none."""
    if problem.groups > 1:
        return "depthwise" if problem.group_c == 1 else "grouped"
    if problem.c <= _STEM_CHANNELS:
        return "stem"
    return "pointwise" if problem.r == problem.s == 1 else "spatial"
