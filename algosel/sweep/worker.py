"""Work in a process of its own, so that a kernel that faults or hangs costs only that process.

Sweeps and the benchmark both measure this way.
"""

import gc
import math
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any

from joblib.externals.loky.backend import get_context
from joblib.externals.loky.backend import resource_tracker as loky_tracker

from algosel.errors import BackendError

_WATCH_EVERY_S = 0.5
_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
_NOTE_LENGTH = 300
_POLL_S = 0.5

# Tells the parent which part of a request comes next, and for how many seconds it may stay silent.
Announce = Callable[[int | None, float], None]
Handler = Callable[[Any, Announce], Any]  # answers a request, with anything but None


@contextmanager
def starting() -> Iterator[None]:
    """A process started within this is deaf to Ctrl-C from birth, and so prints no traceback."""
    if os.name != "posix":
        yield
        return
    for tracker in (resource_tracker, loky_tracker):  # starting these would unblock the signal
        tracker.ensure_running()
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def follow(parent: int) -> None:
    """Leaves Ctrl-C to the parent, and ends this process once that is gone, even inside a kernel."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_WATCH_EVERY_S)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()


@dataclass(frozen=True, slots=True)
class Crash:
    index: int | None  # the part that was last announced; None if none had started
    reason: str
    lost_s: float  # on the request and on starting a worker
    from_outside: bool = False  # the worker was killed, or its machine was lost
    workers: int = 1  # lost; 0 for a request that was queued behind the one that reports the loss


def one_line(text: str) -> str:
    return " ".join(text.split())[:_NOTE_LENGTH]


def described(error: Exception) -> str:
    return one_line(f"{type(error).__name__}: {error}")


def _serve(
    connection: Connection, begin: Callable[[], Handler], environment: Mapping[str, str], parent: int
) -> None:
    follow(parent)
    os.environ.update(environment)
    try:
        handler = begin()
        gc.freeze()  # or a full collection walks the imported libraries in the middle of a timing
        connection.send(("ready", None))
        while True:
            answer = handler(connection.recv(), lambda *news: connection.send(("next", news)))
            connection.send(("answer", answer))
    except Exception as error:
        with suppress(OSError):  # the parent may be what is gone
            connection.send(("crash", described(error)))
    os._exit(1)  # after a fault, the libraries' own clean-up can hang


class WorkerProcess:
    """Gives an answer or a `Crash` for each request, in their order. After a crash a new process goes on.

    `begin` runs in each process, under `environment`. `patience_s` is how long that may take, and how long a
    request may until its handler announces otherwise.
    """

    def __init__(
        self, begin: Callable[[], Handler], environment: Mapping[str, str], patience_s: float = math.inf
    ) -> None:
        self._arguments, self._first_patience_s = (begin, environment, os.getpid()), patience_s
        self._requests: deque[Any] = deque()
        self._start_s = 0.0
        self._start()

    def submit(self, request: Any) -> None:
        self._requests.append(request)
        if self.is_ready:
            self._send(request)
            if len(self._requests) == 1:
                self._begin_next()

    def poll(self, timeout_s: float) -> Any:
        """What became of the oldest request, or None if there is no news of that."""
        if self._connection.closed:
            self._start()
        try:
            while self._connection.poll(timeout_s):
                timeout_s = 0.0
                if (outcome := self._handle(*self._connection.recv())) is not None:
                    return outcome
                if self._connection.closed:
                    return None
        except (EOFError, OSError):
            self._process.join(1.0)
            status = self._process.exitcode
            return self._crashed(
                f"the worker ended with status {status}", status in (-_KILL, -signal.SIGTERM)
            )
        if (self._requests or not self.is_ready) and time.monotonic() - self._heard > self._patience_s:
            return self._crashed(f"no answer in {self._patience_s:.0f} s")
        return None

    def ask(self, request: Any) -> Any:
        """Submits a request, and waits for what becomes of it."""
        self.submit(request)
        while (outcome := self.poll(_POLL_S)) is None:
            pass
        return outcome

    def close(self) -> None:
        self.is_ready = False
        self._connection.close()
        if self._process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, _KILL)  # it holds nothing worth saving, and may be stuck
        self._process.join(10.0)

    def _start(self) -> None:
        # CUDA does not survive a fork, and multiprocessing's "spawn" would run the caller's script again.
        context = get_context("loky")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, *self._arguments), daemon=True)
        with starting():
            self._process.start()
        theirs.close()
        self.is_ready = False
        self._begin_next()

    def _send(self, request: Any) -> None:
        with suppress(OSError):  # `poll` finds out why
            self._connection.send(request)

    def _begin_next(self) -> None:
        self._since = time.monotonic()
        self._expect(None, self._first_patience_s)

    def _expect(self, index: int | None, patience_s: float) -> None:
        self._index, self._patience_s, self._heard = index, patience_s, time.monotonic()

    def _handle(self, message: str, content: Any) -> Any:
        match message:
            case "crash":
                return self._crashed(content)
            case "next":
                self._expect(*content)
            case "ready":
                self.is_ready, self._start_s = True, time.monotonic() - self._since
                for request in self._requests:  # those that came early, or were queued behind a crash
                    self._send(request)
                self._begin_next()
            case "answer":
                self._requests.popleft()
                self._begin_next()
                return content
        return None

    def _crashed(self, reason: str, from_outside: bool = False) -> Crash | None:
        had_started = self.is_ready
        self.close()
        if not had_started:
            raise BackendError(f"the worker could not start: {reason.removeprefix('BackendError: ')}")
        if not self._requests:
            return None
        self._requests.popleft()
        return Crash(self._index, reason, time.monotonic() - self._since + self._start_s, from_outside)
