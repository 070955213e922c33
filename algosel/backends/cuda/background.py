"""Compiles kernels into the cache in other threads.

NVRTC must not be at work while the process exits or forks: the first tears down what it uses, and the second
would leave its locks taken in the child. Both wait for the running compilations, and for no queued ones,
which a `ThreadPoolExecutor` would all run at exit.
"""

import atexit
import os
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from algosel.backends.cuda import compiler
from algosel.backends.cuda.program import Kernel
from algosel.errors import BackendError

_MOST_THREADS = 8
_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # a container's time per period, and the period


@dataclass(slots=True)
class Job:
    """Calls keep looking at it. A `Future` would take a lock for that, which a fork could inherit taken."""

    is_done: bool = False
    failure: BackendError | None = None


class Compilers:
    def __init__(self, threads: int) -> None:
        self._most_threads = threads
        self._jobs: dict[tuple[Kernel, int], Job] = {}  # unfinished or failed
        self._queue: deque[tuple[Kernel, int]] = deque()
        self._changed = threading.Condition()
        self._threads = self._holds = 0
        self._is_closed = False

    def start(self, kernel: Kernel, arch: int) -> Job:
        """A kernel that has failed is not tried again."""
        with self._changed:
            if (job := self._jobs.get((kernel, arch))) is None:
                job = self._jobs[kernel, arch] = Job()
                self._queue.append((kernel, arch))
                self._hire()
            return job

    def wait(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: all(job.is_done for job in jobs))

    def hold(self) -> None:
        """Returns once nothing is being compiled. Until `resume`, nothing starts."""
        self._changed.acquire()
        self._holds += 1
        self._changed.wait_for(lambda: not self._threads)

    def resume(self) -> None:
        self._holds -= 1
        self._hire()
        self._changed.release()

    def resume_in_child(self) -> None:
        """The queue is the parent's to work off."""
        self._changed, self._holds = threading.Condition(), 0
        with self._changed:
            self._drop_queue()

    def close(self) -> None:
        self.hold()
        self._is_closed = True
        self.resume()

    def _hire(self) -> None:
        if self._is_closed:
            self._drop_queue()
        try:
            while not self._holds and self._threads < min(self._most_threads, self._unfinished()):
                threading.Thread(target=self._work, name="algosel-compiler", daemon=True).start()
                self._threads += 1
        except RuntimeError:  # the system grants no more threads
            if not self._threads:
                self._drop_queue()

    def _unfinished(self) -> int:
        return sum(not job.is_done for job in self._jobs.values())

    def _drop_queue(self) -> None:
        """Whoever waits for these finds them missing from the cache, as if it had been emptied."""
        while self._queue:
            self._jobs.pop(self._queue.popleft()).is_done = True
        self._changed.notify_all()

    def _work(self) -> None:
        while key := self._next():
            failure = compiler.attempt(*key)
            with self._changed:
                job = self._jobs[key] if failure else self._jobs.pop(key)
                job.failure, job.is_done = failure, True
                self._changed.notify_all()

    def _next(self) -> tuple[Kernel, int] | None:
        with self._changed:
            if self._queue and not self._holds:
                return self._queue.popleft()
            self._threads -= 1
            self._changed.notify_all()
            return None


def _spare_cores() -> int:
    """Using up a quota would stop the requests too. joblib knows of it, but a call does without joblib."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # there is none
        allowed_us, period_us = map(int, _QUOTA.read_text().split())
        cores = min(cores, allowed_us // period_us)
    return max(1, cores // 2)


COMPILERS = Compilers(min(_MOST_THREADS, _spare_cores()))
atexit.register(COMPILERS.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=COMPILERS.hold, after_in_parent=COMPILERS.resume, after_in_child=COMPILERS.resume_in_child
    )
