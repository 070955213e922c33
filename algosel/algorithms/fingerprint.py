"""Which code a candidate runs, as a short digest that every measurement records."""

import hashlib
import inspect
from collections.abc import Iterable
from functools import cache
from typing import Any

from algosel.algorithms.contract import Candidate
from algosel.backends.cuda import compiler
from algosel.backends.cuda.program import Kernel
from algosel.device import Device
from algosel.problem import Problem


def fingerprint(candidate: Candidate, problem: Problem, device: Device) -> str:
    """Of its kernels' sources, headers and macros; on the CPU, of its module."""
    if device.kind != "cuda":
        return of_module(type(candidate.algorithm))
    return of_binaries({kernel.binary for kernel in candidate.plan(problem, device).kernels})


def of_binaries(binaries: Iterable[Kernel]) -> str:
    return digest(sorted((compiler.source_digest(each.source), each.defines) for each in binaries))


@cache
def of_module(algorithm: type[Any]) -> str:
    return digest(inspect.getsource(inspect.getmodule(algorithm) or algorithm))


def digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=4).hexdigest()
