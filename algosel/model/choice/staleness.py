"""Whether kernels or estimates have changed since a model was trained. Nothing here compiles or measures."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

from algosel.algorithms import registry, revisions
from algosel.algorithms.contract import Algorithm
from algosel.device import H100, Device
from algosel.model.choice.description import Description
from algosel.problem import Problem

OUTDATED = ""  # in place of a digest: the measurements were older than the code already in training

_Algorithms = tuple[Algorithm[Any, Any], ...]
# Estimates are compared on fixed devices and problems. Changing these makes every stored model look old.
_DEVICES = {
    "cuda": H100,
    "cpu": Device(
        key="cpu", name="", kind="cpu", processors=4, cache_bytes=32 << 20, bytes_per_us=2e4, flops_per_us=2e5
    ),
}
_PROBES = tuple(
    Problem(n=n, c=c, h=h, w=h, k=k, r=r, s=r, padding=r // 2, groups=groups, precision=dtype, layout=layout)
    for n, c, h, k, r, groups, dtype, layout in (
        (32, 128, 28, 128, 3, 1, "fp16", "nhwc"),
        (2, 64, 56, 96, 3, 1, "fp32", "nchw"),
        (1, 1024, 14, 256, 1, 1, "tf32", "nchw"),
        (16, 3, 224, 32, 7, 1, "fp16", "nchw"),
        (8, 96, 56, 96, 3, 96, "fp16", "nhwc"),
        (8, 64, 32, 64, 13, 64, "fp32", "nchw"),
    )
)


def changed(description: Description, device: Device) -> tuple[str, ...]:
    """The algorithms whose kernels or estimates are not what the model learned, or that it never met.

    A model of format 1 does not record them, but every GPU kernel has changed since that format was written.
    """
    if not description.kernels:
        return tuple(revisions.fingerprints(device.kind)) if device.kind == "cuda" else ()
    totals = estimates(device.kind)
    return tuple(
        name
        for name, digest in revisions.fingerprints(device.kind).items()
        if description.kernels.get(name, digest) != digest
        or name not in description.estimates
        or not math.isclose(description.estimates[name], totals[name], rel_tol=1e-9)
    )


def estimates(kind: str) -> Mapping[str, float]:
    """For each algorithm, a number that changes with its estimates and with its configurations."""
    return _estimates(kind, registry.ALGORITHMS[kind])


@cache
def _estimates(kind: str, algorithms: _Algorithms) -> Mapping[str, float]:
    totals = {each.name: 0.0 for each in algorithms}
    for problem in _PROBES:
        for each in registry.candidates(problem, _DEVICES[kind])[0]:
            totals[each.algorithm.name] += math.log1p(each.cost.time_us)
    return totals
