"""The depthwise input gradient under a channel multiplier."""

from dataclasses import replace

import pytest

from algosel.device import H100
from algosel.problem import LAYOUTS, Problem
from tests.support import emulator
from tests.support.depthwise_multipliers import MULTIPLIED, random_multiplied
from tests.support.gpus import candidates_of


def check_in_turns(algorithm, problems, device=H100):
    for turn, problem in enumerate(problems):
        offered = candidates_of(algorithm, problem, device)
        emulator.check_exactly(problem, offered[turn % len(offered)], device)


def test_random_input_gradients_under_a_channel_multiplier():
    small_gpu = replace(H100, processors=1)  # which is offered the large tiles
    check_in_turns(MULTIPLIED, random_multiplied(1, 12, small_gpu), small_gpu)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_strided_input_gradient_with_two_filters_to_a_channel(layout):
    sizes = {"n": 2, "c": 70, "h": 16, "w": 16, "k": 140, "r": 7, "s": 7, "groups": 70}
    problem = Problem(**sizes, stride=2, padding=3, precision="bf16", layout=layout, direction="input_grad")
    emulator.check_exactly(problem, candidates_of(MULTIPLIED, problem, replace(H100, processors=1))[-1])
