"""The depthwise 1-D kernel stays in registers, up to the limits of what it takes."""

import pytest

from algosel.backends.cuda import compiler
from algosel.device import H100
from tests.support.depthwise_signals import BY_DIRECTION, signal

pytestmark = pytest.mark.usefixtures("nvrtc")


@pytest.mark.parametrize(
    "problem",
    [
        signal(2048, 4, padding=3),
        signal(499, 31, padding=15),
        signal(6411, 12, stride=2, precision="fp32"),
        signal(4000, 121, precision="fp16"),
        signal(4000, 7, dilation=64, precision="fp32"),
        signal(4000, 64, stride=32, direction="input_grad"),
    ],
    ids=str,
)
def test_the_largest_tile_does_not_spill(problem):
    largest = BY_DIRECTION[problem.direction].candidates(problem, H100)[-1]
    _, log = compiler.build(largest.plan(problem, H100).steps[0].kernel, H100.arch, "--ptxas-options=-v")
    assert " 0 bytes stack frame" in log, largest.id
