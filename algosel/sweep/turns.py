"""Lets several workers share one GPU. Building a run takes the host longer than running it takes the GPU.

They take turns by a lock on a file, which a crash releases. The file says who holds it, and since when.
"""

import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algosel.backends.cuda.launcher import Executable
from algosel.backends.cuda.probes import AT
from algosel.backends.cuda.timer import GpuTimer
from algosel.backends.timing import Run
from algosel.problem import Problem

_HOLDER = struct.Struct("qd")
_LONG_TURN_S = 0.5


class Turns:
    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_RDWR)

    @contextmanager
    def take(self) -> Iterator[None]:
        os.lockf(self._file, os.F_LOCK, 0)
        try:
            os.pwrite(self._file, _HOLDER.pack(os.getpid(), time.monotonic()), 0)
            yield
        finally:
            os.pwrite(self._file, bytes(_HOLDER.size), 0)
            os.lockf(self._file, os.F_ULOCK, 0)


def is_kept_waiting(path: str, pid: int) -> bool:
    """Whether another process has held the lock for long, so that this one's silence is not its fault."""
    holder, since = _HOLDER.unpack(Path(path).read_bytes().ljust(_HOLDER.size, b"\0"))
    return holder not in (0, pid) and time.monotonic() - since > _LONG_TURN_S


class SharingTimer(GpuTimer):
    """Gives the GPU work only in its turn, and waits for the end of that work."""

    def __init__(self, lock: str) -> None:
        self._turns = Turns(lock)
        self._has_report = False
        with self._turns.take():
            super().__init__()

    def stage(self, problem: Problem, workspace_bytes: int) -> NDArray[np.float64]:
        self._has_report = False
        with self._turns.take():
            return super().stage(problem, workspace_bytes)

    def prepare(self, loaded: Executable, calls: int, rounds: int) -> Run:
        run = super().prepare(loaded, calls, rounds)

        def start() -> None:
            self._has_report = False
            with self._turns.take():
                run.start()
                self._read_report(AT["expected"])
            self._has_report = True

        return Run(start, run.finish)

    def _read_report(self, size_bytes: int) -> Any:
        return self._report[0] if self._has_report else super()._read_report(size_bytes)
