"""The reference's gradients are those of its forward sums, and PyTorch's."""

from dataclasses import replace

import numpy as np
import pytest

from algosel import reference
from tests.support.problems import random_problems

PROBLEMS = [replace(each, bias=True, activation=None) for each in random_problems(5, 40, most_flops=2e6)]


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_they_are_what_autograd_gives(problem):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    x, w, bias, dy = (rng.standard_normal(each.shape) for each in problem.operands)
    leaves = [torch.tensor(each, requires_grad=True) for each in (x, w, bias)]
    sides = problem.pad[1], problem.pad_after[1], problem.pad[0], problem.pad_after[0]
    padded = torch.nn.functional.pad(leaves[0], sides)
    y = torch.conv2d(padded, *leaves[1:], problem.stride, 0, problem.dilation, problem.groups)
    expected = torch.autograd.grad(y, leaves, torch.tensor(dy))

    (dx,) = reference.compute(replace(problem, direction="input_grad", bias=False), dy, w)
    dbias, dw = reference.compute(replace(problem, direction="weight_grad"), x, dy)
    for found, wanted in zip((dx, dw, dbias), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-9)


def test_an_input_gradient_takes_a_bias_and_an_activation():
    problem = replace(PROBLEMS[0], direction="input_grad", activation="relu")
    dy, w, bias, _ = (np.random.default_rng(0).standard_normal(each.shape) for each in problem.operands)
    (plain,) = reference.compute(replace(problem, bias=False, activation=None), dy, w)
    (found,) = reference.compute(problem, dy, w, bias)
    np.testing.assert_array_equal(found, np.maximum(plain + bias[:, None, None], 0))
