"""The depthwise 3-D kernels' two ways through the depth."""

import re
from dataclasses import replace

import numpy as np
import pytest

from algosel.device import H100
from algosel.problem import DIRECTIONS, LAYOUTS, Problem
from tests.support import emulator
from tests.support.depthwise_volumes import BY_DIRECTION, PLANE_BY_PLANE, SLIDING, layer, random_volumes
from tests.support.gpus import candidates_of

# One multiprocessor is kept busy by a small problem, so large tiles are offered.
SMALL_GPU = replace(H100, processors=1)


def best(problem, slides):
    """The tile of the first choice, in runs of four planes or of one."""
    first = candidates_of(BY_DIRECTION[problem.direction], problem, SMALL_GPU)[0]
    return replace(first, config=replace(first.config, planes=4 if slides else 1))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", SLIDING | PLANE_BY_PLANE)
def test_small_integers_are_exact(name, layout, direction):
    problem = Problem(**(SLIDING | PLANE_BY_PLANE)[name], layout=layout, direction=direction)
    emulator.check_exactly(problem, best(problem, name in SLIDING), SMALL_GPU)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_random_shapes(direction):
    for turn, problem in enumerate(random_volumes(3, 3, direction, H100, most_flops=3e6)):
        offered = candidates_of(BY_DIRECTION[direction], problem)
        emulator.check_exactly(replace(problem, activation=None), offered[turn % len(offered)])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("slides", [False, True])
def test_a_residual_in_the_results_place(slides, layout):
    problem = Problem(**SLIDING["a shorter last run"], layout=layout, residual=True, activation="relu")
    emulator.check_exactly(problem, best(problem, slides), SMALL_GPU, in_place=True)


def test_filters_that_share_a_channel_and_are_staged_in_several_rounds():
    problem = Problem(**layer(10, (3, 3, 4), (7, 5, 5), multiplier=4, activation="relu"), layout="nhwc")
    emulator.check_exactly(problem, best(problem, slides=False), SMALL_GPU)


def test_a_weight_gradient_in_chunks_of_both_planes_and_rows():
    problem = Problem(**layer(2, (3, 6, 8), (2, 11, 11)), direction="weight_grad")
    candidate = best(problem, slides=False)
    assert candidate.plan(problem, SMALL_GPU).steps[0].grid[1] > 1
    emulator.check_exactly(problem, candidate, SMALL_GPU)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_nan_reaches_only_the_windows_that_hold_it(layout):
    problem = Problem(**SLIDING["a shorter last run"], layout=layout)
    x, w, bias = emulator.operands(problem, np.random.default_rng(0))
    x[1, 4, 16, 2, 7] = x[0, 0, 34, 0, 0] = np.nan
    expected = np.zeros(problem.output_shape, bool)
    expected[1, 4, 15:18, 1:4, 6:] = expected[0, 0, 33:, :2, :2] = True
    result = emulator.run(best(problem, slides=True).plan(problem, SMALL_GPU), problem, x, w, bias)
    assert np.array_equal(np.isnan(result), expected)


@pytest.mark.parametrize(
    ("direction", "sizes", "reason"),
    [
        ("forward", layer(4, (9, 20, 20), (3, 13, 13)), "121 in a plane"),
        ("forward", layer(4, (99, 4, 4), (65, 1, 1)), "64 planes"),
        ("forward", layer(2**12, (2**20, 1, 1), (3, 1, 1), dilation=(2, 1, 1)), r"2\^31 threads"),
        ("input_grad", layer(4, (9, 4, 4), (3, 1, 1), stride=(2, 1, 1), dilation=2), "no dilation"),
        ("weight_grad", layer(2, (1024, 1024, 512), (3, 3, 3)), "too long"),
    ],
)
def test_a_refusal_names_the_limit(direction, sizes, reason):
    assert re.search(reason, BY_DIRECTION[direction].refusal(Problem(**sizes, direction=direction), H100))
