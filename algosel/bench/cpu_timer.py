"""Wall-clock time on the CPU, with the same number of threads for both libraries."""

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median

import numpy as np
import torch

from algosel.bench.timer import PEER, ROUNDS, Call, T

_PAUSE_S = 0.02  # longer than a tick of the process clock
_MOST_PAUSES = 25


class CpuTimer:
    peer = "PyTorch"
    peer_variants: tuple[str, ...] = (PEER,)
    sample_us = 30e3

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)
        self.versions = f"PyTorch {torch.__version__}, NumPy {np.__version__}, threads: {threads}"

    def run(self, variant: str, precision: str, work: Callable[[], T]) -> T:
        return work()

    def first_call(self, variant: str, precision: str, call: Call) -> tuple[torch.Tensor, float]:
        start = time.perf_counter()
        return call(), (time.perf_counter() - start) * 1e6

    def times_us(self, precision: str, calls: Mapping[str, Sequence[Call]]) -> dict[str, float]:
        return times_us(calls)

    def recover(self) -> None:
        """A failure on the CPU leaves nothing behind."""


def times_us(calls: Mapping[str, Sequence[Call]]) -> dict[str, float]:
    rounds = [{variant: _sample_us(each) for variant, each in calls.items()} for _ in range(ROUNDS)]
    return {variant: median(times[variant] for times in rounds) for variant in calls}


def _sample_us(calls: Sequence[Call]) -> float:
    wait_until_idle()
    calls[-1]()  # wakes this library's threads
    start = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start) * 1e6 / len(calls)


def wait_until_idle() -> None:
    """BLAS's threads and OpenMP's spin for a while after their work, on the cores that the other needs."""
    for _ in range(_MOST_PAUSES):
        used_s = time.process_time()
        time.sleep(_PAUSE_S)
        if time.process_time() - used_s < _PAUSE_S / 4:
            return
