"""Whether kernels or estimates have changed since a model was trained. Nothing here compiles or measures."""

import math
import sys
from collections.abc import Mapping
from functools import cache
from types import ModuleType
from typing import Any

from algosel.algorithms import fingerprint, registry
from algosel.algorithms.contract import Algorithm
from algosel.backends.cuda import compiler
from algosel.device import H100, Device
from algosel.model.description import Description
from algosel.problem import Problem
from algosel.resources import data_folder

OUTDATED = ""  # in place of a digest: the measurements were older than the code already in training

_Algorithms = tuple[Algorithm[Any, Any], ...]
_PACKAGE = "algosel.algorithms.cuda."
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
        return tuple(digests(device.kind)) if device.kind == "cuda" else ()
    totals = estimates(device.kind)
    return tuple(
        name
        for name, digest in digests(device.kind).items()
        if description.kernels.get(name, digest) != digest
        or name not in description.estimates
        or not math.isclose(description.estimates[name], totals[name], rel_tol=1e-9)
    )


def digests(kind: str) -> Mapping[str, str]:
    """Of each algorithm's code: on a GPU, all the kernels that it may launch; on a CPU, its module."""
    return _digests(kind, registry.ALGORITHMS[kind])


def estimates(kind: str) -> Mapping[str, float]:
    """For each algorithm, a number that changes with its estimates and with its configurations."""
    return _estimates(kind, registry.ALGORITHMS[kind])


@cache
def _digests(kind: str, algorithms: _Algorithms) -> Mapping[str, str]:
    if kind != "cuda":
        return {each.name: fingerprint.of_module(each.__class__) for each in algorithms}
    sources = sorted(path.stem for path in data_folder("kernels").glob("*.cu"))
    found = {}
    for algorithm in algorithms:
        # A kernel shares its stem with the module that launches it, but for a suffix that names a layout.
        stems = {name.removeprefix(_PACKAGE) for name in _modules_under(type(algorithm).__module__)}
        own = [each for each in sources if each.removesuffix("_nchw").removesuffix("_nhwc") in stems]
        found[algorithm.name] = fingerprint.digest([compiler.source_digest(each) for each in own])
    return found


def _modules_under(first: str) -> list[str]:
    """The module, and those of the GPU's algorithms that it imports from, however indirectly."""
    reached = [first]
    for name in reached:
        for value in vars(sys.modules[name]).values():
            home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
            if str(home).startswith(_PACKAGE) and home not in reached:
                reached.append(home)
    return reached


@cache
def _estimates(kind: str, algorithms: _Algorithms) -> Mapping[str, float]:
    totals = {each.name: 0.0 for each in algorithms}
    for problem in _PROBES:
        for each in registry.candidates(problem, _DEVICES[kind])[0]:
            totals[each.algorithm.name] += math.log1p(each.cost.time_us)
    return totals
