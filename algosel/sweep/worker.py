"""A Meter in a process of its own, so that a kernel that faults or hangs costs only that process."""

import gc
import os
import signal
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Protocol

from joblib.externals.loky.backend import get_context

from algosel.algorithms.contract import Candidate
from algosel.device import Device
from algosel.errors import BackendError
from algosel.problem import Problem
from algosel.sweep import processes
from algosel.sweep.meter import Meter, Result

# A worker is taken to hang after this much silence, plus a multiple of the estimate of what it runs.
RUN_PATIENCE_S = {"cuda": 4.0, "cpu": 20.0}
QUEUED = {"cuda": 6, "cpu": 1}  # requests that a worker holds, so that it never waits for the next
_SETUP_PATIENCE_S = 60.0
_PATIENCE_ESTIMATES = 200
_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)


@dataclass(frozen=True, slots=True)
class Request:
    problem: Problem
    candidates: Sequence[Candidate]
    full: bool
    best_us: float
    predicted_us: Sequence[float] | None = None


@dataclass(frozen=True, slots=True)
class Crash:
    index: int | None  # of the candidate that was running; None if none had started
    reason: str
    lost_s: float  # on the request and on starting a worker
    from_outside: bool = False  # the worker was killed, or its machine was lost
    workers: int = 1  # lost; 0 for a request that was queued behind the one that reports the loss


Outcome = list[Result] | Crash


class Station(Protocol):
    """A worker, here or elsewhere. It gives one outcome for each request, in their order."""

    @property
    def is_ready(self) -> bool: ...

    def submit(self, request: Request) -> None: ...

    def poll(self, timeout_s: float) -> Outcome | None: ...

    def close(self) -> None: ...


def _serve(connection: Connection, device: Device, gpu: str | None, parent: int) -> None:
    processes.follow(parent)
    if gpu is not None:  # so that libraries with a notion of their own of the current GPU agree
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    try:
        meter = Meter(device)
        gc.freeze()  # or a full collection walks the imported libraries in the middle of a timing
        connection.send(("ready", None))
        while True:
            request = connection.recv()
            results = meter.measure(
                request.problem, request.candidates, full=request.full, best_us=request.best_us,
                predicted_us=request.predicted_us,
                watcher=lambda index, loading: connection.send(("loading" if loading else "running", index)),
            )  # fmt: skip
            connection.send(("results", results))
    except Exception as error:
        with suppress(OSError):  # the sweep itself may be what is gone
            connection.send(("crash", Result.failure(error).note))
    os._exit(1)  # after a fault, the libraries' own clean-up can hang


class Worker:
    """A `Station` on this machine, started again after a crash. `gpu` is its CUDA_VISIBLE_DEVICES."""

    def __init__(self, device: Device, gpu: str | None = None) -> None:
        self._device, self._gpu = device, gpu
        self._requests: deque[Request] = deque()
        self._start_s = 0.0
        self._start()

    def submit(self, request: Request) -> None:
        self._requests.append(request)
        if self.is_ready:
            self._send(request)
            if len(self._requests) == 1:
                self._begin_next()

    def poll(self, timeout_s: float) -> Outcome | None:
        """What became of the oldest request, or None if there is no news of that."""
        try:
            while self._connection.poll(timeout_s):
                timeout_s = 0.0
                if (outcome := self._handle(*self._connection.recv())) is not None:
                    return outcome
        except (EOFError, OSError):
            self._process.join(1.0)
            status = self._process.exitcode
            return self._crashed(
                f"the worker ended with status {status}", status in (-_KILL, -signal.SIGTERM)
            )
        if (self._requests or not self.is_ready) and time.monotonic() - self._heard > self._patience_s:
            return self._crashed(f"no answer in {self._patience_s:.0f} s")
        return None

    def close(self) -> None:
        self._connection.close()
        if self._process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, _KILL)
        self._process.join(10.0)

    def _start(self) -> None:
        # Unlike the standard library's contexts, loky's does not run the caller's script again.
        context = get_context("loky")
        self._connection, theirs = context.Pipe()
        arguments = theirs, self._device, self._gpu, os.getpid()
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        with processes.starting():
            self._process.start()
        theirs.close()
        self.is_ready = False
        self._index: int | None = None  # of the candidate last heard of
        self._since = self._heard = time.monotonic()
        self._patience_s = _SETUP_PATIENCE_S

    def _send(self, request: Request) -> None:
        with suppress(OSError):  # `poll` finds out why
            self._connection.send(request)

    def _begin_next(self) -> None:
        if self._requests:
            self._index, self._since = None, time.monotonic()
            self._allow(_SETUP_PATIENCE_S, self._requests[0].candidates[0])

    def _allow(self, patience_s: float, candidate: Candidate) -> None:
        self._heard = time.monotonic()
        self._patience_s = patience_s + _PATIENCE_ESTIMATES * candidate.cost.time_us / 1e6

    def _handle(self, kind: str, content: Any) -> Outcome | None:
        if kind == "crash":
            return self._crashed(content)
        if kind == "results":
            self._requests.popleft()
            self._begin_next()
            return list(content)
        if kind == "ready":
            self.is_ready, self._start_s = True, time.monotonic() - self._since
            for request in self._requests:  # those that were queued behind a crash
                self._send(request)
            self._begin_next()
        else:
            self._index = content
            patience_s = _SETUP_PATIENCE_S if kind == "loading" else RUN_PATIENCE_S[self._device.kind]
            self._allow(patience_s, self._requests[0].candidates[content])
        return None

    def _crashed(self, reason: str, from_outside: bool = False) -> Crash | None:
        self.close()
        if not self.is_ready:
            raise BackendError(f"the sweep's worker could not start on {self._device.name}: {reason}")
        crash = Crash(self._index, reason, time.monotonic() - self._since + self._start_s, from_outside)
        self._start()
        if not self._requests:
            return None
        self._requests.popleft()
        return crash
