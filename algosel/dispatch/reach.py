"""The kernels that a layer can need at any batch and image size, found without compiling.

Sizes are run-time arguments, but they decide which tiles are offered, how wide an aligned access can be,
and whether a sum is long or an index large. No algorithm lists what it may come to. So this asks them all at
sizes of every magnitude and alignment, looks closer wherever a new kernel turns up, and stops when none has
for a long time. A kernel is offered over a far wider range of sizes than it is chosen in, which leaves a
margin for what the search misses.
"""

import random
from collections import deque
from collections.abc import Iterable, Iterator
from math import log2
from typing import Any

from algosel.algorithms import registry
from algosel.backends.cuda.program import Kernel
from algosel.device import Device
from algosel.dispatch.warmup import kernels_of
from algosel.problem import Problem, ranks

_LARGEST_BATCH = 1 << 10
_LONGEST_SIDES = {1: 1 << 24, 2: 1 << 13, 3: 1 << 9}  # by rank
_MOST_BYTES = 1 << 36  # of a call's arrays
_MOST_ALIGNMENT_BITS = 4
_NEIGHBOURS = 6  # that are tried around a size with a new kernel
_PATIENCE = 3000  # plans in a row without one

Sizes = dict[str, int]


def layers_of(problems: Iterable[Problem]) -> list[Problem]:
    """One problem for all that differ only in their sizes."""
    return list(dict.fromkeys(_resized(each, dict.fromkeys("ndhw", 2)) for each in problems))


def search(layers: list[Problem], device: Device) -> Iterator[set[Kernel]]:
    """`kernels_at_any_size` of each, on all cores."""
    import joblib  # slow to import

    parallel = joblib.Parallel(min(len(layers), joblib.cpu_count()), return_as="generator")
    yield from parallel(joblib.delayed(kernels_at_any_size)(each, device) for each in layers)


def kernels_at_any_size(layer: Problem, device: Device) -> set[Kernel]:
    found: set[Kernel] = set()
    rng, nearby, rank = random.Random(0), deque[Sizes](), ranks.least_rank(layer)
    fruitless = 0
    while fruitless < _PATIENCE:
        sizes = nearby.popleft() if nearby else _random_sizes(rank, rng)
        problem = _resized(layer, sizes)
        candidates = registry.candidates(problem, device)[0] if problem.least_bytes <= _MOST_BYTES else []
        offered = set().union(*(kernels_of(each, problem, device, prepared=True) for each in candidates))
        if offered <= found:
            fruitless += max(1, len(candidates))
        else:
            found, fruitless = found | offered, 0
            nearby.extend(_neighbour(sizes, rng) for _ in range(_NEIGHBOURS))
    return found


def _resized(layer: Problem, sizes: Sizes) -> Problem:
    """In the sides that the layer's calls have, and no smaller than its filters."""
    changes: dict[str, Any] = {"n": sizes["n"]}
    for side in range(-ranks.least_rank(layer), 0):
        name, least = "dhw"[side], layer.span[side] - layer.pad[side] - layer.pad_after[side]
        changes[name] = max(sizes[name], least)
    # On a single plane, a 3-D layer can be a 2-D problem.
    arguments = layer.to_dict() | changes
    return Problem(**(ranks.widened(arguments, 3) if layer.rank == 3 else arguments))


def _random_sizes(rank: int, rng: random.Random) -> Sizes:
    """Half are about as wide as high, as most images are. Small batches are the likelier."""
    sides = "dhw"[-rank:]
    scales = [rng.uniform(0, log2(_LONGEST_SIDES[rank])) for _ in sides]
    if rng.random() < 0.5:
        scales = [scales[0] + rng.uniform(-0.5, 0.5) for _ in sides]
    sizes = {name: _near(2**scale, rng) for name, scale in zip(sides, scales, strict=True)}
    return {"n": round(_LARGEST_BATCH ** (rng.random() ** 1.5)), **sizes}


def _neighbour(sizes: Sizes, rng: random.Random) -> Sizes:
    moved = {name: _near(size * 2 ** rng.uniform(-1, 1), rng) for name, size in sizes.items()}
    return {name: rng.choice((size, moved[name])) for name, size in sizes.items()}


def _near(size: float, rng: random.Random) -> int:
    """With each alignment as likely as any other."""
    whole = max(1, round(size))
    bits = rng.randint(0, min(_MOST_ALIGNMENT_BITS, whole.bit_length() - 1))
    return (whole >> bits | 1) << bits
