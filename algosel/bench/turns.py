"""Wall-clock time of whole networks, whose sides take turns."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import truediv
from statistics import median
from typing import Any

import torch

LEAST_ROUNDS = 7

Work = Callable[[], Any]
Side = tuple[Callable[[], AbstractContextManager[Any]], Work]  # a context to enter, and the work to do in it


def seconds_each(work: Work, repeats: int, wait: bool = True, gpus: Sequence[int] | None = None) -> float:
    """`gpus` are those that the work runs on; by default the current one, if there is one."""
    if gpus is None:
        gpus = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    for gpu in gpus if wait else ():
        torch.cuda.synchronize(gpu)
    return (time.perf_counter() - start) / repeats


def interleaved(
    sides: Sequence[Side], repeats: int, seconds: float, wait: bool = True, gpus: Sequence[int] | None = None
) -> list[float]:
    """The first side's median time, and each other's from the median of its ratios to that side.

    A shared host changes speed from moment to moment. So the sides take short turns, in alternating order,
    and only times of the same round are compared.
    """
    samples: list[list[float]] = [[] for _ in sides]
    first, end = samples[0], time.perf_counter() + seconds
    while len(first) < LEAST_ROUNDS or time.perf_counter() < end:
        for (context, work), times in list(zip(sides, samples, strict=True))[:: (-1) ** len(first)]:
            with context():
                work()
                times.append(seconds_each(work, repeats, wait, gpus))
    return [median(first) * median(map(truediv, times, first)) for times in samples]
