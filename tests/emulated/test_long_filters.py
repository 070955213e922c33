"""Filters of up to thousands of taps, under every kind of stride and dilation."""

import numpy as np
import pytest

from algosel.algorithms.cuda.direct_long import DirectLong
from algosel.algorithms.cuda.fft.algorithm import Fft
from algosel.device import H100
from algosel.problem import LAYOUTS, Problem
from tests.support import emulator
from tests.support.gpus import candidates_of
from tests.support.problems import LONG_FILTERS


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", LONG_FILTERS)
def test_integers_come_out_exactly(name, layout):
    problem = Problem(**LONG_FILTERS[name], layout=layout)
    offered = candidates_of(DirectLong(), problem)
    emulator.check_exactly(problem, offered[-1 if layout == "nchw" else len(name) % len(offered)])


def test_a_nan_reaches_only_the_windows_that_hold_it():
    problem = Problem(n=1, c=1, h=1, w=400, k=1, r=1, s=37)
    x, w, _ = emulator.operands(problem, np.random.default_rng(0))
    x[..., 200] = np.nan
    for candidate in candidates_of(DirectLong(), problem):
        y = emulator.run(candidate.plan(problem, H100), problem, x, w)
        assert np.flatnonzero(np.isnan(y)).tolist() == list(range(164, 201))


def test_the_transforms_grow_with_the_filter():
    problem = Problem(n=1, c=2, h=1, w=40_000, k=2, r=1, s=5000, groups=2)
    candidate = min(candidates_of(Fft(), problem), key=lambda each: each.config.width)
    assert candidate.config.width == 16384
    emulator.check(problem, candidate)
