"""What a device's timer does for a sweep: run a plan on random operands, and report time and output."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from algosel.problem import Operand, Problem

SAMPLED_OUTPUTS = 4096
# A weight gradient's sums are thousands of times longer, so it gets little more than the bounds need.
_SAMPLED_GRADIENTS = {"weight": 1280, "bias": 256}
NOT_FINITE = "left an output unwritten or not finite"

Positions = NDArray[np.int32]  # a row of indices for each


@dataclass(frozen=True, slots=True)
class Trial:
    times_us: list[float]  # of one call, in each round
    values: NDArray[np.float32]  # the samples of each written operand in turn
    flaw: str  # what a look at the whole output found, or ""


@dataclass(frozen=True, slots=True)
class Run:
    """Between `start` and `finish` the device works, and the host may prepare the next run."""

    start: Callable[[], None]
    finish: Callable[[], Trial]


class Timer(Protocol):
    noise_us: float  # what a single cold call may take beyond its steady time
    long_call_us: float  # from here on a single call is measurement enough
    passes: int  # over the close contenders in turn; more than one where other work disturbs the device
    tie_passes: int  # further ones over the candidates that are too near the best to be told from it

    def stage(self, problem: Problem, workspace_bytes: int) -> NDArray[np.float64]:
        """Makes random operands. Returns what `Trial.values` should be."""

    def load(self, plan: Any) -> Any: ...

    def repetitions(self, call_us: float, best_us: float) -> tuple[int, int]:
        """Calls a round, and rounds, for a candidate of about `call_us` when the best takes `best_us`."""

    def prepare(self, loaded: Any, calls: int, rounds: int) -> Run: ...

    def check_health(self) -> None:
        """Raises if a failure has left the device of no more use to this process."""

    def close(self) -> None: ...


def spreads(problem: Problem) -> dict[Operand, float]:
    """For each operand that is read, a standard deviation such that results are about 1."""
    first, second, *added = (each for each in problem.operands if not each.written)
    return {first: 1.0, second: problem.terms**-0.5} | dict.fromkeys(added, 0.5)


def sample_positions(result: Operand) -> Positions:
    """All of a small array; else the corners and random places, many of them on a border."""
    shape, most = result.shape, _SAMPLED_GRADIENTS.get(result.role, SAMPLED_OUTPUTS)
    if np.prod(shape, dtype=float) <= most:
        return np.ascontiguousarray(np.indices(shape, np.int32).reshape(len(shape), -1).T)
    return (_fractions(len(shape), most) * np.array(shape, np.float64)).astype(np.int32)


@cache
def _fractions(axes: int, count: int) -> NDArray[np.float64]:
    """Of each axis's length; drawn once, as that takes longer than timing a small kernel."""
    random, last = np.random.default_rng(0), 1 - 2.0**-40
    fractions = last * random.random((count, axes))
    bordering = fractions[: count // 2]
    side = random.integers(0, 8, bordering.shape)
    bordering[:] = np.where(side == 0, 0, np.where(side == 1, last, bordering))
    fractions[: 2**axes] = np.indices((2,) * axes).reshape(axes, -1).T * last
    return fractions
