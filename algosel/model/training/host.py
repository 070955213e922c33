"""What a model costs the host: to load it, and to choose with it for a shape not met before."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from algosel.algorithms import registry
from algosel.device import Device
from algosel.model.choice import store
from algosel.problem import LARGEST_SIZE, Problem

_PROBLEMS = 200
_LOADS = 3


@dataclass(frozen=True)
class HostTimes:
    """Medians."""

    choose_ms: float  # listing and costing the candidates, and `model_ms`
    model_ms: float  # features and trees
    load_ms: float


def measure(folder: Path, problems: Sequence[Problem], device: Device) -> HostTimes:
    loads, choices, predictions = [], [], []
    first = registry.candidates(problems[0], device)[0]
    for _ in range(_LOADS):
        start = time.perf_counter()
        model = store.read(folder)
        model.predict_us(problems[0], device, first)  # which finishes setting the trees up
        loads.append(time.perf_counter() - start)
    for known in problems[:: -(-len(problems) // _PROBLEMS)]:
        problem = replace(known, n=known.n % LARGEST_SIZE + 1)  # so that no cache holds it
        start = time.perf_counter()
        candidates = registry.candidates(problem, device)[0]
        costed = time.perf_counter()
        model.predict_us(problem, device, candidates)
        end = time.perf_counter()
        choices.append(end - start)
        predictions.append(end - costed)
    return HostTimes(*(1e3 * statistics.median(seconds) for seconds in (choices, predictions, loads)))
