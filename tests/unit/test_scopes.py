"""No algorithm is offered a kind of problem that it was not written for."""

from dataclasses import replace

import pytest

from algosel.algorithms.contract import FORWARD_2D
from algosel.algorithms.registry import ALGORITHMS, candidates, in_direction
from algosel.backends import cpu
from algosel.device import H100
from algosel.problem import DIRECTIONS
from tests.support.problems import random_problems


@pytest.mark.parametrize("device", [H100, cpu.describe()], ids=lambda device: device.kind)
def test_every_algorithm_for_images_refuses_a_volume(device):
    for problem in random_problems(3, 22):
        offered, refusals = candidates(replace(problem, d=4, stride=1, padding="same", dilation=1), device)
        for_images = [each.name for each in in_direction(device.kind, "forward")]
        assert {each.algorithm.scope.ranks for each in offered} == {(3,)}
        assert [each.algorithm for each in refusals if "3-D" in each.reason][: len(for_images)] == for_images


@pytest.mark.parametrize("device", [H100, cpu.describe()], ids=lambda device: device.kind)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_only_the_algorithms_of_its_direction_answer_for_a_problem(direction, device):
    for problem in random_problems(3, 22):
        offered, refusals = candidates(replace(problem, direction=direction, activation=None), device)
        answered = {each.algorithm.name for each in offered} | {each.algorithm for each in refusals}
        assert answered == {
            each.name
            for each in ALGORITHMS[device.kind]
            if direction in each.scope.directions and 2 in each.scope.ranks
        }


def test_a_scope_refuses_the_epilogues_that_it_lacks():
    scope, problem = replace(FORWARD_2D, residual=False, activations=("relu",)), random_problems(3, 1)[0]
    assert scope.refusal(replace(problem, activation="relu")) is None
    assert scope.refusal(replace(problem, activation="hardswish")) == "cannot apply hardswish"
    assert scope.refusal(replace(problem, activation=None, residual=True)) == "cannot add a residual"


@pytest.mark.parametrize("kind", ALGORITHMS)
def test_no_algorithm_inherits_its_scope(kind):
    for algorithm in ALGORITHMS[kind]:
        assert "scope" in vars(type(algorithm))
