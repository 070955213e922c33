"""No algorithm is offered a kind of problem that it was not written for."""

from dataclasses import replace

import pytest

from algosel.algorithms.registry import ALGORITHMS, candidates, in_direction
from algosel.backends import cpu
from algosel.device import H100
from algosel.problem import DIRECTIONS
from tests.support.problems import random_problems

KINDS = {
    "volume": ({"d": 4, "stride": 1, "padding": "same", "dilation": 1}, "3-D"),
    "residual": ({"residual": True}, "residual"),
}


@pytest.mark.parametrize("device", [H100, cpu.describe()], ids=lambda device: device.kind)
@pytest.mark.parametrize(("changes", "reason"), KINDS.values(), ids=KINDS)
def test_every_algorithm_for_plain_images_refuses(changes, reason, device):
    for problem in random_problems(3, 22):
        offered, refusals = candidates(replace(problem, **changes), device)
        for_images = [each.name for each in in_direction(device.kind, "forward")]
        assert {each.algorithm.scope.ranks for each in offered} == ({(3,)} if reason == "3-D" else set())
        assert [each.algorithm for each in refusals if reason in each.reason][: len(for_images)] == for_images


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


@pytest.mark.parametrize("kind", ALGORITHMS)
def test_no_algorithm_inherits_its_scope(kind):
    for algorithm in ALGORITHMS[kind]:
        assert "scope" in vars(type(algorithm))
