"""Hopper's kernel on signals with dilations and paddings of hundreds and thousands."""

from dataclasses import replace

import pytest

from algosel.algorithms.contract import Candidate
from algosel.algorithms.cuda.wgmma.table import Tile
from algosel.device import H100
from tests.support import emulator
from tests.support.far_signals import BY_DIRECTION, FAR_SIGNALS, signal

each_direction = pytest.mark.parametrize("direction", BY_DIRECTION)


@each_direction
@pytest.mark.parametrize("name", FAR_SIGNALS)
def test_sums_are_exact(name, direction):
    problem, algorithm = replace(FAR_SIGNALS[name], direction=direction), BY_DIRECTION[direction]
    assert algorithm.refusal(problem, H100) is None
    emulator.check_exactly(problem, Candidate(algorithm, Tile(64, 16, 64, 1, 1), None))


@each_direction
def test_what_tma_cannot_reach_is_refused(direction):
    dilated = replace(FAR_SIGNALS["dilated"], direction=direction)
    too_far = signal(90, 3, 40_000, dilation=40_000, direction=direction)
    for problem in (too_far, replace(dilated, h=2), replace(dilated, padding=(1, 512))):
        assert "TMA unrolls" in BY_DIRECTION[direction].refusal(problem, H100)
