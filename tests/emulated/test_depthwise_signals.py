"""The depthwise 1-D kernel, and the 2-D input gradient under a channel multiplier."""

import re
from dataclasses import replace

import numpy as np
import pytest

from algosel.device import H100
from algosel.problem import LAYOUTS, Problem
from tests.support import emulator
from tests.support.depthwise_signals import (
    BY_DIRECTION,
    MULTIPLIED,
    SIGNALS,
    random_multiplied,
    random_signals,
    signal,
)
from tests.support.gpus import T4, candidates_of

each_direction = pytest.mark.parametrize("direction", BY_DIRECTION)


def check_in_turns(algorithm, problems, device=H100):
    for turn, problem in enumerate(problems):
        offered = candidates_of(algorithm, problem, device)
        emulator.check_exactly(problem, offered[turn % len(offered)], device)


@each_direction
def test_small_integers_are_exact(direction):
    check_in_turns(BY_DIRECTION[direction], [replace(each, direction=direction) for each in SIGNALS.values()])


@each_direction
def test_random_shapes(direction):
    check_in_turns(BY_DIRECTION[direction], random_signals(1, 8, direction, H100))


@each_direction
@pytest.mark.parametrize("stride", [1, 2])
def test_the_same_kernels_serve_every_length_and_batch(direction, stride):
    algorithm, kernels = BY_DIRECTION[direction], set()
    for n, length in enumerate([*range(1, 18), 2048, 2049, 480_001], 1):
        problem = signal(length, 4, stride, padding=3, n=n, direction=direction)
        offered = candidates_of(algorithm, problem)
        kernels.add(tuple(each.plan(problem, H100).steps[0].kernel for each in offered))
        if length < 18:
            emulator.check_exactly(problem, offered[0])
    assert [len(each) for each in kernels] == [3]


def test_a_nan_reaches_only_the_windows_that_hold_it():
    problem = signal(37, 3, padding=2, dilation=2)
    x, w, bias = emulator.operands(problem, np.random.default_rng(0))
    x[0, 2, 0, 36] = x[1, 0, 0, 0] = np.nan
    expected = np.zeros(problem.output_shape, bool)
    expected[0, 2, 0, [34, 36]] = expected[1, 0, 0, [0, 2]] = True
    program = candidates_of(BY_DIRECTION["forward"], problem)[0].plan(problem, H100)
    assert np.array_equal(np.isnan(emulator.run(program, problem, x, w, bias)), expected)


@pytest.mark.parametrize(
    ("problem", "device", "reason"),
    [
        (signal(99, 4, layout="nhwc"), H100, "channels first"),
        (replace(signal(99, 4), stride=(3, 1), padding=(1, 0)), H100, "only signals"),
        (replace(signal(99, 4), k=10), H100, "one filter per group"),
        (signal(99, 4), T4, "8.0 or later"),
        (signal(999, 122), H100, "121 taps"),
        (signal(2**30, 4, n=1, c=1), H100, "too long"),
        (signal(99_999, 3, dilation=20_000), H100, "shared memory"),
        (signal(2**29, 4, n=64), H100, r"2\^31 threads"),
    ],
)
def test_a_refusal_names_the_limit(problem, device, reason):
    assert re.search(reason, BY_DIRECTION["forward"].refusal(problem, device))


def test_random_input_gradients_under_a_channel_multiplier():
    small_gpu = replace(H100, processors=1)  # which is offered the large tiles
    check_in_turns(MULTIPLIED, random_multiplied(1, 12, small_gpu), small_gpu)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_strided_input_gradient_with_two_filters_to_a_channel(layout):
    sizes = {"n": 2, "c": 70, "h": 16, "w": 16, "k": 140, "r": 7, "s": 7, "groups": 70}
    problem = Problem(**sizes, stride=2, padding=3, precision="bf16", layout=layout, direction="input_grad")
    emulator.check_exactly(problem, candidates_of(MULTIPLIED, problem, replace(H100, processors=1))[-1])


@each_direction
def test_a_residual_in_the_results_place(direction):
    for problem in random_signals(3, 3, direction, H100, residual=True):
        largest = candidates_of(BY_DIRECTION[direction], problem)[-1]
        emulator.check_exactly(replace(problem, activation="relu"), largest, in_place=True)
