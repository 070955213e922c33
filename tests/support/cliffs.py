"""Finds the sizes at which an algorithm starts or stops refusing, and what the predicted time does there."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

from algosel import selection
from algosel.algorithms import registry
from algosel.errors import ArgumentError
from algosel.problem import Problem

_MOST_BYTES = 40 << 30
_MOST_FLOPS = 1e15

_LAYERS = {
    "dense": {"n": 32, "c": 128, "h": 28, "w": 28, "k": 128, "r": 3, "s": 3},
    "pointwise": {"n": 8, "c": 256, "h": 56, "w": 56, "k": 64, "r": 1, "s": 1},
    "depthwise": {"n": 16, "c": 96, "h": 56, "w": 56, "k": 96, "r": 3, "s": 3, "groups": 96},
    "grouped": {"n": 16, "c": 128, "h": 28, "w": 28, "k": 128, "r": 3, "s": 3, "groups": 16},
    "stem": {"n": 16, "c": 3, "h": 224, "w": 224, "k": 64, "r": 7, "s": 7},
    "blur": {"n": 16, "c": 1, "h": 512, "w": 512, "k": 1, "r": 9, "s": 9},
    "audio": {"n": 1, "c": 64, "h": 1, "w": 100_000, "k": 64, "r": 1, "s": 9, "groups": 64},
}
_AXES = "n", "h", "w", "c", "k", "groups", "r", "s", "side", "stride", "dilation", "padding"
_MODES = ("fp16", "nhwc"), ("tf32", "nchw"), ("fp32", "nchw")


def _resized(layer, mode, axis, size):
    """The image grows with the window, so that the outputs stay. Many channels come in multiples of 8."""
    sizes = {"groups": 1, "precision": mode[0], "layout": mode[1]} | layer
    groups, reach = sizes["groups"], {"h": layer["r"] - 1, "w": layer["s"] - 1}
    if axis in ("c", "k"):
        return Problem(**sizes | {axis: groups * (size if size < 8 else 8 * (size - 7))})
    if axis == "groups":
        return Problem(**sizes | {name: sizes[name] // groups * size for name in ("c", "k", "groups")})
    if axis in ("r", "s", "side"):
        for taps, image in ("r", "h"), ("s", "w"):
            if axis in (taps, "side"):
                sizes |= {taps: size, image: sizes[image] + size - sizes[taps]}
        return Problem(**sizes)
    if axis == "dilation":
        return Problem(
            **sizes | {side: sizes[side] + (size - 1) * reach[side] for side in "hw"}, dilation=size
        )
    return Problem(**sizes | {axis: size + reach.get(axis, 0)})


WALKS = {
    f"{name} {' '.join(mode)} along {axis}": partial(_resized, layer, mode, axis)
    for name, layer in _LAYERS.items()
    for mode in _MODES
    for axis in _AXES
    if layer["h"] > 1 or axis not in ("r", "side")
}


class Limit(NamedTuple):
    """Two neighbouring problems that differ in the algorithms that take them."""

    before: Problem
    after: Problem
    algorithms: frozenset[str]

    def jump(self, device, algorithm=None):
        """By how much more than the work the predicted time changes, in either direction."""
        ends = self.before, self.after
        first, second = (selection.decide(each, device, algorithm=algorithm).candidates[0] for each in ends)
        if self.algorithms.isdisjoint(each.id.partition(":")[0] for each in (first, second)):
            return 1.0  # the limit changes nothing that is chosen
        ratio = second.predicted_us / first.predicted_us
        works = [getattr(self.after, each) / getattr(self.before, each) for each in ("flops", "least_bytes")]
        return max(ratio / max(1, *works), min(1, *works) / ratio)


def _problem(make, size):
    try:
        problem = make(size)
    except ArgumentError:
        return None
    fits = problem.least_bytes <= _MOST_BYTES and problem.flops <= _MOST_FLOPS
    return problem if fits and max(problem.stride) <= max(problem.h, problem.w) else None


def _takers(problem, device):
    return frozenset(each.algorithm.name for each in registry.candidates(problem, device)[0])


def limits(make, device):
    """All along `make(size)`, for sizes from 1 until the problem is too large for any GPU."""
    takers = {}

    def at(size):
        if size not in takers:
            takers[size] = _takers(make(size), device)
        return takers[size]

    def between(low, high):
        if at(low) == at(high):
            return []
        if high == low + 1:
            return [Limit(make(low), make(high), at(low) ^ at(high))]
        middle = (low + high) // 2
        return between(low, middle) + between(middle, high)

    sizes = [size for size in (4**power for power in range(16)) if _problem(make, size)]
    return [limit for pair in pairwise(sizes) for limit in between(*pair)]
