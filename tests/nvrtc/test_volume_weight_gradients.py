"""What the assembler makes of Hopper's 3-D weight gradient."""

import pytest

from algosel.algorithms.cuda.gradients.weight_wgmma.algorithm import ImplicitGemmWgmma3dWgrad
from algosel.backends.cuda import compiler
from algosel.device import H100
from algosel.problem import Problem

pytestmark = pytest.mark.usefixtures("nvrtc")


@pytest.mark.parametrize(("channels", "layout"), [(32, "nchw"), (96, "nhwc")])
def test_pairs_of_boxes_stay_asynchronous_and_in_registers(channels, layout):
    sizes = {"n": 2, "c": channels, "k": channels, "padding": 1, **dict.fromkeys("dhw", 128)}
    problem = Problem(
        **sizes, t=3, r=3, s=3, precision="bf16", layout=layout, direction="weight_grad", bias=True
    )
    best = ImplicitGemmWgmma3dWgrad().candidates(problem, H100)[0]
    assert (best.config.box, best.config.taps, best.config.planar) == (32, 3, layout == "nchw")
    (kernel,) = (each for each in best.plan(problem, H100).kernels if "wgmma" in each.source)
    _, log = compiler.build(kernel, H100.arch, "--ptxas-options=-v")
    assert " 0 bytes spill stores" in log
    assert "Performance Loss" not in log
