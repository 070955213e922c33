"""One row of a workload."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from algosel.problem import Problem, Sides
from algosel.problem.fields import REQUIRED

LayerKey = tuple[int | Sides, ...]

_PLANAR_KEY = attrgetter(*REQUIRED, "stride", "pad", "dilation", "groups")  # stored models count on this
_STEM_CHANNELS = 4


@dataclass(frozen=True, slots=True)
class Layer:
    name: str
    kind: str  # such as "depthwise"; reports group by it, and files and flags call it `family`
    count: int  # how often the network runs it
    problem: Problem


def layer_key(problem: Problem) -> LayerKey:
    """The layer's shape, without batch, precision, layouts, epilogue and direction."""
    return (*_PLANAR_KEY(problem), *(() if problem.rank == 2 else (problem.d, problem.t)))


def layer_keys(layers: Iterable[Layer]) -> frozenset[LayerKey]:
    return frozenset(layer_key(layer.problem) for layer in layers)


def kind_of(problem: Problem) -> str:
    """The kind of a layer whose file names none."""
    if problem.groups > 1:
        return "depthwise" if problem.group_c == 1 else "grouped"
    if problem.c <= _STEM_CHANNELS:
        return "stem"
    return "pointwise" if problem.t == problem.r == problem.s == 1 else "spatial"
