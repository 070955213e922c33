"""Whether kernels or estimates have changed since a model was trained. Nothing here compiles or measures."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from algosel import backends
from algosel.algorithms import registry, revisions
from algosel.algorithms.contract import Algorithm
from algosel.device import H100, Device
from algosel.model.choice.description import Description
from algosel.problem import DIRECTIONS, Problem

OUTDATED = ""  # in place of a fingerprint: the measurements were older than the code already in training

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
# For the algorithms that take only strided or grouped gradients, and so none of those above.
_GRADIENT_PROBES = tuple(
    replace(probe, direction=direction, **changes)
    for probe, changes in (
        (_PROBES[0], {"stride": (2, 2)}),
        (_PROBES[4], {"stride": (2, 2)}),
        (_PROBES[0], {"groups": 16}),
    )
    for direction in DIRECTIONS[1:]
)
_SIGNAL_PROBE = Problem(n=8, c=768, h=1, w=499, k=768, r=1, s=7, padding=(0, 3), groups=768)


def _variant(problem: Problem) -> str:
    """Follows the algorithm's name in the keys of `estimates`, so that a wider scope changes no older key."""
    return f" {problem.direction}" * (problem.direction != "forward") + " 3-D" * (problem.rank == 3)


def changed(description: Description, device: Device, problem: Problem | None = None) -> tuple[str, ...]:
    """The algorithms whose kernels or estimates are not what the model learned, or that it never met.

    Only the directions and ranks that it has learned count, and with a `problem` only that one's.
    A model of format 1 records neither, but every GPU kernel has changed since that format was written.
    """
    learned = {each.name for to in description.scopes for each in registry.in_direction(device.kind, *to)}
    fingerprints = {
        name: each for name, each in revisions.fingerprints(device.kind).items() if name in learned
    }
    if not description.kernels:
        return () if backends.of(device).is_host else tuple(fingerprints)
    differing = {
        key
        for key, total in estimates(device.kind, description.directions).items()
        if not math.isclose(description.estimates.get(key, math.nan), total, rel_tol=1e-9)
    }
    names = {key.split()[0] for key in differing if not problem or key == key.split()[0] + _variant(problem)}
    return tuple(
        name
        for name, fingerprint in fingerprints.items()
        if name in names or description.kernels.get(name, fingerprint) != fingerprint
    )


def estimates(kind: str, directions: tuple[str, ...] = DIRECTIONS) -> Mapping[str, float]:
    """For each algorithm, numbers that change with its estimates and with its configurations."""
    return _estimates(kind, registry.ALGORITHMS[kind], directions)


@cache
def _estimates(kind: str, algorithms: _Algorithms, directions: tuple[str, ...]) -> Mapping[str, float]:
    totals = {each.name: 0.0 for each in algorithms}
    volumes = [
        replace(each, d=8, t=3, stride=(1,) * 3, dilation=(1,) * 3, padding=(1, *each.pad))
        for each in _PROBES
    ]
    volumes.append(replace(volumes[3], stride=(3, 7, 7), padding=(0, 0, 0)))  # patches
    directed = (replace(each, direction=to) for each in (*_PROBES, *volumes) for to in directions)
    strided = (each for each in _GRADIENT_PROBES if each.direction in directions)
    signals = (replace(_SIGNAL_PROBE, direction=to) for to in directions)
    return totals | _totals(signals, kind) | _totals(strided, kind) | _totals(directed, kind)


def _totals(problems: Iterable[Problem], kind: str) -> dict[str, float]:
    totals: dict[str, float] = {}
    for problem in problems:
        for each in registry.candidates(problem, _DEVICES[kind])[0]:
            key = each.algorithm.name + _variant(problem)
            totals[key] = totals.get(key, 0.0) + math.log1p(each.cost.time_us)
    return totals
