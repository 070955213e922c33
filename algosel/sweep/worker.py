"""A Meter in a process of its own, so that a kernel that faults or hangs costs only that process."""

import gc
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from joblib.externals.loky.backend import get_context

from algosel.algorithms.contract import Candidate
from algosel.device import Device
from algosel.errors import BackendError
from algosel.problem import Problem
from algosel.sweep.meter import Meter, Result

# A worker is taken to hang after this much silence, plus a multiple of the estimate of what it runs.
RUN_PATIENCE_S = {"cuda": 4.0, "cpu": 20.0}
_SETUP_PATIENCE_S = 60.0
_PATIENCE_ESTIMATES = 200


@dataclass(frozen=True, slots=True)
class Request:
    problem: Problem
    candidates: Sequence[Candidate]
    full: bool
    best_us: float


@dataclass(frozen=True, slots=True)
class Crash:
    index: int | None  # of the candidate at fault; None if none had started
    reason: str
    lost_s: float  # on the request and on starting a worker


def _serve(connection: Connection, device: Device) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep decides when to stop
    try:
        meter = Meter(device)
        gc.freeze()  # or a full collection walks the imported libraries in the middle of a timing
        connection.send(("ready", None))
        while True:
            request = connection.recv()
            results = meter.measure(
                request.problem, request.candidates, full=request.full, best_us=request.best_us,
                watcher=lambda index, loading: connection.send(("loading" if loading else "running", index)),
            )  # fmt: skip
            connection.send(("results", results))
    except Exception as error:
        with suppress(OSError):  # the sweep itself may be what is gone
            connection.send(("crash", Result.failure(error).note))
    os._exit(1)  # after a fault, the libraries' own clean-up can hang


class Worker:
    """Takes one request at a time, and is started again after a crash."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._request: Request | None = None
        self._index: int | None = None  # of the candidate last heard of
        self._start_s = 0.0
        self._start()

    @property
    def is_idle(self) -> bool:
        return self._is_ready and self._request is None

    def submit(self, request: Request) -> None:
        self._request, self._index, self._since = request, None, time.monotonic()
        self._allow(_SETUP_PATIENCE_S, request.candidates[0])
        with suppress(OSError):  # `poll` finds out why
            self._connection.send(request)

    def poll(self, timeout_s: float) -> list[Result] | Crash | None:
        """What became of the request, or None if there is no news of that."""
        try:
            while self._connection.poll(timeout_s):
                timeout_s = 0.0
                if (outcome := self._handle(*self._connection.recv())) is not None:
                    return outcome
        except (EOFError, OSError):
            self._process.join(1.0)
            return self._crashed(f"the worker ended with status {self._process.exitcode}")
        if not self.is_idle and time.monotonic() - self._heard > self._patience_s:
            return self._crashed(f"no answer in {self._patience_s:.0f} s")
        return None

    def close(self) -> None:
        self._connection.close()
        if self._process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        self._process.join(10.0)

    def _start(self) -> None:
        # Unlike the standard library's contexts, loky's does not run the caller's script again.
        context = get_context("loky")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._device), daemon=True)
        self._process.start()
        theirs.close()
        self._is_ready, self._request = False, None
        self._since = self._heard = time.monotonic()
        self._patience_s = _SETUP_PATIENCE_S

    def _allow(self, patience_s: float, candidate: Candidate) -> None:
        self._heard = time.monotonic()
        self._patience_s = patience_s + _PATIENCE_ESTIMATES * candidate.cost.time_us / 1e6

    def _handle(self, kind: str, content: Any) -> list[Result] | Crash | None:
        if kind == "crash":
            return self._crashed(content)
        if kind == "results":
            self._request = None
            return list(content)
        if self._request is None:
            self._is_ready, self._start_s = True, time.monotonic() - self._since
        else:
            self._index = content
            patience_s = _SETUP_PATIENCE_S if kind == "loading" else RUN_PATIENCE_S[self._device.kind]
            self._allow(patience_s, self._request.candidates[content])
        return None

    def _crashed(self, reason: str) -> Crash | None:
        self.close()
        if not self._is_ready:
            raise BackendError(f"the sweep's worker could not start on {self._device.name}: {reason}")
        crash = Crash(self._index, reason, time.monotonic() - self._since + self._start_s)
        was_busy = self._request is not None
        self._start()
        return crash if was_busy else None
