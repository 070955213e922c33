"""Lets several workers share one GPU. Building a run takes the host longer than running it takes the GPU."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from algosel.backends.cuda.launcher import Executable
from algosel.backends.cuda.timer import GpuTimer
from algosel.backends.timing import Run
from algosel.problem import Problem


class SharingTimer(GpuTimer):
    """Works on the GPU only while it holds a lock on the file `lock`, which a crash releases."""

    def __init__(self, lock: str) -> None:
        self._lock = open(lock, "rb")  # noqa: SIM115
        with self._turn():
            super().__init__()

    def stage(self, problem: Problem, workspace_bytes: int) -> NDArray[np.float64]:
        with self._turn():
            return super().stage(problem, workspace_bytes)

    def prepare(self, loaded: Executable, calls: int, rounds: int) -> Run:
        run = super().prepare(loaded, calls, rounds)

        def start() -> None:
            with self._turn():
                run.start()
                self.check_health()

        return Run(start, run.finish)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)
