"""Measures in a worker process, because a kernel that faults leaves its process unable to use the GPU."""

import math
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from algosel import backends
from algosel.bench.cases import is_transposed
from algosel.bench.results import Outcome, Row
from algosel.device import Device
from algosel.errors import BackendError
from algosel.problem import Problem
from algosel.sweep.worker import Announce, Crash, Handler, WorkerProcess
from algosel.workloads import Layer

_GPU_PATIENCE_S = 90.0  # for one problem; cuDNN tries kernels that take seconds


@dataclass(frozen=True, kw_only=True)
class Settings:
    device: Device
    algorithm: tuple[str, ...] | None = None
    model: Path | None = None
    prepared: bool = False


def measure(cases: Sequence[Layer], settings: Settings) -> Generator[Row, None, None]:
    """One row for each case, in their order, except that a candidate which cost a worker goes last."""
    if find_spec("torch") is None:
        raise BackendError("`algosel bench` compares with PyTorch, which is not installed: pip install torch")
    # Unlike `options`, the variable reaches every thread.
    environment = {"ALGOSEL_MODEL": str(settings.model)} if settings.model else {}
    waiting = deque(cases)
    while waiting:
        with closing(WorkerProcess(partial(_begin, settings), environment)) as worker:
            warmed = worker.ask([case.problem for case in waiting])
            if isinstance(warmed, Crash):
                raise BackendError(f"the worker could not warm up: {warmed.reason}")
            (setup, chosen), healthy = warmed, True
            while waiting and healthy:
                case = waiting.popleft()
                answer = worker.ask(case)
                if isinstance(answer, Crash):
                    answer = Outcome(status="failed", note=answer.reason), False
                outcome, healthy = answer
                yield Row(
                    case, replace(outcome, chosen=outcome.chosen or chosen.get(case.problem, "")), setup
                )
        suspect = chosen.get(case.problem)
        waiting = deque(sorted(waiting, key=lambda each: chosen.get(each.problem) == suspect))


def _begin(settings: Settings) -> Handler:
    from algosel.bench.comparison import Comparison  # imports PyTorch

    comparison = Comparison(settings.device, settings.algorithm, settings.prepared)
    patience_s = math.inf if backends.of(settings.device).is_host else _GPU_PATIENCE_S

    def handle(request: Layer | list[Problem], announce: Announce) -> Any:
        """For all problems, the setup and the choices. For one, its outcome and whether the device works."""
        if isinstance(request, list):
            return comparison.setup, comparison.warm_up(request)
        announce(None, patience_s)
        outcome = comparison.measure(request.problem, is_transposed(request))
        return outcome, not outcome.note or comparison.recover()

    return handle
