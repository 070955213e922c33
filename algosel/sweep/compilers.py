"""Compiles kernels into the disk cache, ahead of the workers that load them."""

import os
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from itertools import cycle
from typing import Any

import joblib
from joblib.externals.loky import ProcessPoolExecutor

from algosel.backends.cuda import compiler
from algosel.backends.cuda.program import Kernel
from algosel.sweep import worker

_NICENESS = 3  # a worker that waits for a core leaves its GPU idle


def _begin(parent: int) -> None:
    worker.follow(parent)
    if hasattr(os, "nice"):
        os.nice(_NICENESS)


def _compile(binary: Kernel, arch: int) -> None:
    compiler.cubin(binary, arch)


def _start_pool(size: int) -> Any:
    """Processes rather than threads: they share none of NVRTC's locks, and can be stopped at once."""
    return ProcessPoolExecutor(size, initializer=_begin, initargs=(os.getpid(),))


class Compilers:
    """Takes in turn the binary that most jobs wait for, and the one that has waited longest."""

    def __init__(self, arch: int, workers: int) -> None:
        self.done: set[Kernel] = set()
        self.errors: dict[Kernel, Exception] = {}
        self._arch = arch
        self._size = max(1, joblib.cpu_count() - workers)
        self._pool: Any = None
        self._demand: Counter[Kernel] = Counter()  # of those not started, oldest first
        self._running: dict[Kernel, Future[None]] = {}
        self._by_demand = cycle((True, False))

    def want(self, binaries: Iterable[Kernel]) -> set[Kernel]:
        """Returns those that have to be waited for."""
        missing = set(binaries) - self.done
        for binary in [each for each in missing if each not in self._demand and each not in self._running]:
            if compiler.is_cached(binary, self._arch):
                self.done.add(binary)
                missing.remove(binary)
        self._demand.update(missing.difference(self._running))
        return missing

    def poll(self) -> set[Kernel]:
        """Keeps the pool busy, and returns what has been finished since. Does not wait."""
        finished = {binary for binary, future in self._running.items() if future.done()}
        for binary in finished:
            error = self._running.pop(binary).exception()
            # What a killed pool has left undone, the worker compiles for itself.
            if isinstance(error, Exception) and not isinstance(error, BrokenExecutor):
                self.errors[binary] = error
        self.done |= finished
        while self._demand and len(self._running) < 2 * self._size:
            binary = self._demand.most_common(1)[0][0] if next(self._by_demand) else next(iter(self._demand))
            del self._demand[binary]
            self._running[binary] = self._submit(binary)
        return finished

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(kill_workers=True)

    def _submit(self, binary: Kernel) -> Any:
        if self._pool:
            with suppress(BrokenExecutor):
                return self._pool.submit(_compile, binary, self._arch)
        with worker.starting():
            self._pool = _start_pool(self._size)
            return self._pool.submit(_compile, binary, self._arch)
