"""The depthwise 3-D kernels stay in registers, in the configurations that large layers get."""

import pytest

from algosel.backends.cuda import compiler
from algosel.device import H100
from algosel.problem import LAYOUTS, Problem
from tests.support.depthwise_volumes import BY_DIRECTION, layer

pytestmark = pytest.mark.usefixtures("nvrtc")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("direction", "side"), [("forward", 3), ("forward", 7), ("weight_grad", 3)])
def test_the_first_choice_does_not_spill(direction, side, layout):
    problem = Problem(**layer(64, (64, 64, 64), (side,) * 3), layout=layout, direction=direction)
    first = BY_DIRECTION[direction].candidates(problem, H100)[0]
    _, log = compiler.build(first.plan(problem, H100).steps[0].kernel, H100.arch, "--ptxas-options=-v")
    assert " 0 bytes stack frame" in log, first.id
