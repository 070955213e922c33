"""Measures in a worker process, because a kernel that faults leaves its process unable to use the GPU."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from algosel.bench.results import Case, Outcome, Row
from algosel.device import Device
from algosel.errors import AlgoselError, BackendError
from algosel.problem import Problem

_GPU_PATIENCE_S = 90.0  # for one problem; cuDNN tries kernels that take seconds


@dataclass(frozen=True, kw_only=True)
class Settings:
    device: Device
    algorithm: tuple[str, ...] | None = None
    model: Path | None = None
    prepared: bool = False


def measure(cases: Sequence[Case], settings: Settings) -> Generator[Row, None, None]:
    """One row for each case, in their order, except that a candidate which cost a worker goes last."""
    if find_spec("torch") is None:
        raise BackendError("`algosel bench` compares with PyTorch, which is not installed: pip install torch")
    patience_s = _GPU_PATIENCE_S if settings.device.kind == "cuda" else None
    waiting = deque(cases)
    while waiting:
        with _Worker(settings) as worker:
            setup, chosen = worker.ask([case.problem for case in waiting], None)
            healthy = True
            while waiting and healthy:
                case = waiting.popleft()
                try:
                    outcome, healthy = worker.ask(case.problem, patience_s)
                except BackendError as error:
                    outcome, healthy = Outcome(status="failed", note=str(error)), False
                yield Row(
                    case, replace(outcome, chosen=outcome.chosen or chosen.get(case.problem, "")), setup
                )
        suspect = chosen.get(case.problem)
        waiting = deque(sorted(waiting, key=lambda each: chosen.get(each.problem) == suspect))


class _Worker:
    def __init__(self, settings: Settings) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, settings), daemon=True)
        self._process.start()
        theirs.close()

    def __enter__(self) -> "_Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()  # it holds nothing worth saving, and may be stuck
        self._process.join()
        self._connection.close()

    def ask(self, request: Problem | list[Problem], patience_s: float | None) -> Any:
        try:
            self._connection.send(request)
            if not self._connection.poll(patience_s):
                raise BackendError(f"the measuring process gave no answer in {patience_s:g} s")
            answer = self._connection.recv()
        except (EOFError, OSError):
            self._process.join()
            raise BackendError(f"the measuring process ended with status {self._process.exitcode}") from None
        if isinstance(answer, AlgoselError):
            raise answer
        return answer


def _serve(connection: Connection, settings: Settings) -> None:
    """Answers the list of problems with the setup and the choices, then each problem with its outcome."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    if settings.model:
        os.environ["ALGOSEL_MODEL"] = str(settings.model)  # unlike `options`, this reaches every thread
    with suppress(EOFError, ConnectionError):
        problems = connection.recv()
        from algosel.bench.comparison import Comparison  # imports PyTorch

        try:
            comparison = Comparison(settings.device, settings.algorithm, settings.prepared)
        except AlgoselError as error:
            connection.send(error)
            return
        connection.send((comparison.setup, comparison.warm_up(problems)))
        while True:
            outcome = comparison.measure(connection.recv())
            connection.send((outcome, not outcome.note or comparison.recover()))
