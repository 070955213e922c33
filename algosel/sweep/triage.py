"""Which candidates of a problem are worth timing, going by predictions and never by outcomes."""

import hashlib
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from algosel import backends
from algosel.algorithms.contract import Candidate
from algosel.device import Device
from algosel.problem import Problem
from algosel.sweep.meter import NEVER_CUT_RATIO

Guide = Callable[[Problem, Device, Sequence[Candidate]], ArrayLike]  # the predicted time of each candidate
Novelty = Callable[[Problem], object]  # true if the guide has seen nothing like the problem

_FULL_SHARE = 0.1
_GUIDED_FULL_SHARE = 0.02
_USUAL, _NOVEL = (1.25, 8), (1.6, 14)  # contenders: within this multiple of the best, and at most so many
# The share of problems on which one more is drawn from between these multiples, the nearer more often.
_EXPLORATION = {(1.0, NEVER_CUT_RATIO): 0.7, (NEVER_CUT_RATIO, 12.0): 0.25}
_CLEAR_LEAD = 1.15
_CLEAR_SHARE = 0.2  # of the problems with such a lead, that are measured all the same


def is_timed_in_full(problem: Problem, *, guided: bool = False) -> bool:
    """True for the same random share of all problems in every sweep; a guided one's is part of it."""
    draw = hashlib.blake2b(repr(str(problem)).encode(), digest_size=4).digest()
    return int.from_bytes(draw) < (_GUIDED_FULL_SHARE if guided else _FULL_SHARE) * 2**32


@dataclass(frozen=True, slots=True)
class Shortlist:
    predicted_us: NDArray[np.float64]  # of every candidate
    chosen: frozenset[int]
    is_too_clear: bool  # the winner is so plain that another problem would teach more
    is_too_slow: bool  # drawn so that slow problems cost no more on average than the back end affords


def shortlist(
    problem: Problem, device: Device, candidates: Sequence[Candidate], guide: Guide, novelty: Novelty | None
) -> Shortlist:
    """The same for the same predictions, so that a resumed sweep finds nothing to add."""
    predicted_us = np.asarray(guide(problem, device, candidates), np.float64)
    order: list[int] = predicted_us.argsort(kind="stable").tolist()
    ratios = predicted_us / predicted_us[order[0]]
    is_novel = bool(novelty and novelty(problem))
    margin, most = _NOVEL if is_novel else _USUAL
    chosen = {index for index in order[:most] if ratios[index] <= margin}
    # The estimate is a second opinion, which owes nothing to the guide's training data.
    chosen.add(min(order, key=lambda index: candidates[index].cost.time_us))

    draws, backend = random.Random(str(problem)), backends.of(device)
    is_clear = not is_novel and (len(order) == 1 or ratios[order[1]] > _CLEAR_LEAD)
    is_too_clear = bool(is_clear) and draws.random() >= _CLEAR_SHARE
    is_too_slow = bool(draws.random() * predicted_us[list(chosen)].sum() > backend.affordable_us)
    slow = backend.slow_loading_families
    rest = [index for index in order if index not in chosen and candidates[index].family not in slow]
    for (least, greatest), share in _EXPLORATION.items():
        band = [index for index in rest if least <= ratios[index] < greatest]
        if band and draws.random() < share:
            chosen.update(draws.choices(band, (1 / ratios[band]).tolist()))
    return Shortlist(predicted_us, frozenset(chosen), is_too_clear, is_too_slow)
