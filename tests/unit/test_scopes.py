"""No algorithm is offered a kind of problem that it was not written for."""

from dataclasses import replace

import pytest

from algosel.algorithms.registry import ALGORITHMS, candidates
from algosel.backends import cpu
from algosel.device import H100
from tests.support.problems import random_problems

KINDS = {
    "input gradient": ({"direction": "input_grad"}, "direction"),
    "weight gradient": ({"direction": "weight_grad", "activation": None}, "direction"),
    "volume": ({"d": 4, "stride": 1, "padding": "same", "dilation": 1}, "3-D"),
    "residual": ({"residual": True}, "residual"),
}


@pytest.mark.parametrize("device", [H100, cpu.describe()], ids=lambda device: device.kind)
@pytest.mark.parametrize(("changes", "reason"), KINDS.values(), ids=KINDS)
def test_every_algorithm_refuses(changes, reason, device):
    for problem in random_problems(3, 22):
        offered, refusals = candidates(replace(problem, **changes), device)
        assert offered == []
        assert [each.algorithm for each in refusals] == [each.name for each in ALGORITHMS[device.kind]]
        assert all(reason in each.reason for each in refusals)


@pytest.mark.parametrize("kind", ALGORITHMS)
def test_no_algorithm_inherits_its_scope(kind):
    for algorithm in ALGORITHMS[kind]:
        assert [each for each in type(algorithm).__mro__ if "scope" in vars(each)] == [type(algorithm)]
