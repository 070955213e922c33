"""Every CPU candidate for a gradient, against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest

from algosel import Problem, reference
from algosel.algorithms import registry
from algosel.backends import cpu
from algosel.backends.cpu import storage
from tests.unit.test_cpu_algorithms import random_problem

NO_WORKSPACE = replace(cpu.describe(), workspace_limit=0)
GRADIENTS = ("input_grad", "weight_grad")


def check(problem, draw, exact=False):
    """Results are written over NaN."""
    for candidate in registry.candidates(problem, NO_WORKSPACE)[0] or pytest.fail("no candidate"):
        arrays = {}
        for each in problem.operands:
            arrays[each.role] = storage.empty(each.shape, each.layout, each.precision)
            values = np.full(each.shape, np.nan) if each.written else draw(each.shape)
            arrays[each.role][...] = storage.to_storage(values, each.precision)
            arrays[each.role].flags.writeable = each.written
        candidate.plan(problem, NO_WORKSPACE)(arrays)
        values = [storage.to_float32(each, problem.precision) for each in arrays.values()]
        read = sum(not each.written for each in problem.operands)
        for result, expected in zip(values[read:], reference.compute(problem, *values[:read]), strict=True):
            if exact:
                rounded = storage.to_storage(expected, problem.precision)
                np.testing.assert_array_equal(result, storage.to_float32(rounded, problem.precision))
            else:
                assert reference.errors(result, expected).within(reference.error_bound(problem, "direct"))


@pytest.mark.parametrize("direction", GRADIENTS)
@pytest.mark.parametrize("seed", range(80))
def test_small_integers_are_exact_on_random_problems(seed, direction):
    rng = np.random.default_rng(seed)
    activation = "relu" if seed % 2 and direction == "input_grad" else None
    problem = replace(random_problem(rng), direction=direction, activation=activation)
    check(problem, lambda shape: rng.integers(-2, 3, shape), exact=True)


@pytest.mark.parametrize("direction", GRADIENTS)
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(
    "shape",
    [
        {"n": 4, "c": 2, "h": 700, "w": 700, "k": 2, "r": 1, "s": 2, "groups": 2},
        {"n": 2, "c": 262, "h": 25, "w": 25, "k": 266, "r": 3, "s": 3, "groups": 2, "stride": 2},
        {"n": 2, "c": 150, "h": 30, "w": 30, "k": 300, "r": 3, "s": 3, "groups": 150},
        {"n": 1, "c": 2, "h": 1, "w": 20_001, "k": 3, "r": 1, "s": 3, "stride": 2},
    ],
)
def test_long_positive_sums_and_many_tiles(shape, layout, direction):
    check(Problem(**shape, layout=layout, bias=True, direction=direction), np.random.default_rng(0).random)
