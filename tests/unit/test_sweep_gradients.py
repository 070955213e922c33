"""Measuring gradients on the CPU."""

from dataclasses import replace

import pytest

from algosel import selection
from algosel.problem import Problem
from algosel.sweep.meter import Meter
from tests.support.toy_cpu import Toy, candidates_of

LAYER = Problem(n=5, c=12, h=11, w=9, k=30, r=3, s=3, stride=(2, 1), padding=1, groups=2, bias=True)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(
    ("direction", "role"), [("input_grad", "input"), ("weight_grad", "weight"), ("weight_grad", "bias")]
)
def test_each_written_operand_is_checked(direction, role, layout):
    problem = replace(LAYER, direction=direction, layout=layout, weight_layout=layout)
    toys = candidates_of(Toy("toy", "right", f"off_{role}", "idle"))
    results = Meter(selection.resolve_device("cpu")).measure(problem, toys)
    assert [each.status for each in results] == ["ok", "wrong", "wrong"]
