"""Fills the kernel cache before the first call. Needs NVRTC, but no GPU."""

import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from algosel.algorithms.contract import Candidate
from algosel.backends import cpu
from algosel.backends.cuda import cache, compiler
from algosel.backends.cuda.program import Kernel, Launch
from algosel.device import Device
from algosel.errors import FileError
from algosel.problem import Problem


def kernels_of(candidate: Candidate, problem: Problem, device: Device, *, prepared: bool) -> set[Kernel]:
    """What `conv2d` launches, and if `prepared` also what a function from `prepare` does."""
    if device.kind != "cuda":
        return set()
    program = candidate.plan(problem, device)
    steps = (*program.filter_steps, *program.steps) if prepared else ()
    return {*program.kernels, *(step.kernel for step in steps if isinstance(step, Launch))}


def fill_cache(kernels: Iterable[Kernel], device: Device) -> Iterator[Kernel]:
    """Compiles in parallel what the cache lacks, and yields each kernel once it is there."""
    try:
        cache.folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.folder()).close()
    except OSError as error:
        raise FileError(
            f"cannot write the kernel cache {cache.folder()}: {error.strerror}; "
            "set ALGOSEL_CACHE to another folder"
        ) from error

    def build(kernel: Kernel) -> Kernel:
        compiler.cubin(kernel, device.arch)
        return kernel

    with ThreadPoolExecutor(cpu.describe().processors) as pool:
        yield from pool.map(build, kernels)  # an error or Ctrl-C cancels those not yet started
