"""Fills the kernel cache before the first call. Needs NVRTC, but no GPU."""

from collections.abc import Iterable, Iterator

from algosel import backends
from algosel.algorithms.contract import Candidate
from algosel.backends.cuda import cache, compiler
from algosel.backends.cuda.program import Kernel
from algosel.device import Device
from algosel.problem import Problem


def kernels_of(candidate: Candidate, problem: Problem, device: Device, *, prepared: bool) -> set[Kernel]:
    """What `conv2d` launches, and if `prepared` also what a function from `prepare` does."""
    return backends.of(device).kernels(candidate.plan(problem, device), prepared=prepared)


def fill_cache(kernels: Iterable[Kernel], device: Device) -> Iterator[None]:
    """Yields once for each kernel that is in the cache, and raises for the first that cannot be."""
    cache.check_writable()
    for failure in compiler.compile_all(kernels, device.arch):
        if failure:
            raise failure
        yield
