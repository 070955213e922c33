"""Fills the kernel cache before the first call. Needs NVRTC, but no GPU."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from algosel import backends, selection
from algosel.algorithms.contract import Candidate
from algosel.backends.cuda import cache, compiler
from algosel.backends.cuda.program import Kernel
from algosel.device import Device
from algosel.model.choice.lookup import Folder
from algosel.problem import Problem


def kernels_of(candidate: Candidate, problem: Problem, device: Device, *, prepared: bool) -> set[Kernel]:
    """What `conv2d` launches, and if `prepared` also what a function from `prepare` does."""
    return backends.of(device).kernels(candidate.plan(problem, device), prepared=prepared)


def as_called(problem: Problem) -> Iterator[Problem]:
    """The problems that calls of this layer come to."""
    if problem.direction == "weight_grad":
        problem = replace(problem, weight_layout=problem.layout)
    yield problem
    if problem.precision == "tf32" and problem.group_c == 1 < problem.groups:
        yield replace(problem, precision="fp32")  # `enable` follows PyTorch's own depthwise kernel in this


def needed_by(problem: Problem, device: Device, model: Folder | None, *, everything: bool) -> set[Kernel]:
    """Of every candidate, or of a direct call's choice and that of `enable`, which leaves out transforms."""
    if everything:
        ranked = selection.ranking(problem, device, model=model)
    else:  # fewer rivals can change the order of the rest
        rivals = None, selection.WITHOUT_TRANSFORMS
        ranked = [selection.choose(problem, device, algorithm=each, model=model) for each in rivals]
    return set().union(*(kernels_of(each, problem, device, prepared=True) for each in ranked))


def fill_cache(kernels: Iterable[Kernel], device: Device) -> Iterator[None]:
    """Yields once for each kernel that is in the cache, and raises for the first that cannot be."""
    cache.check_writable()
    for failure in compiler.compile_all(kernels, device.arch):
        if failure:
            raise failure
        yield
