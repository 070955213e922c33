"""The paths of images that outgrow the workspace or 32-bit offsets, on small ones under lowered limits."""

from dataclasses import replace

import numpy as np
import pytest

from algosel import reference
from algosel.algorithms.cuda.depthwise.algorithm import DirectDepthwise
from algosel.algorithms.cuda.implicit_gemm_mma import ImplicitGemmMma, Tile
from algosel.algorithms.cuda.thin import tiling
from algosel.algorithms.cuda.thin.algorithm import ImplicitGemmThin
from algosel.device import H100
from algosel.problem import LAYOUTS, Problem
from tests.support import emulator
from tests.support.gpus import A100, candidates_of
from tests.support.problems import BANDED, BANDED_LIMIT


def assert_exact(program, problem, **how):
    rng = np.random.default_rng(0)
    shapes = problem.input_shape, problem.weight_shape, problem.k
    x, w, bias = (rng.integers(-1, 2, shape) * 1.0 for shape in shapes)
    result = emulator.run(program, problem, x, w, bias, **how)
    np.testing.assert_array_equal(result, reference.convolve(problem, x, w, bias))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", BANDED.values(), ids=BANDED)
def test_an_image_larger_than_the_workspace_goes_in_bands(shape, layout):
    problem = Problem(**shape, precision="fp16", layout=layout, bias=True)
    program = ImplicitGemmMma().plan(problem, Tile(64, 16, 1, 6), replace(A100, workspace_limit=BANDED_LIMIT))
    assert program.workspace_bytes <= BANDED_LIMIT and len(program.steps) >= 4 * problem.n
    assert_exact(program, problem, arch=80, prepared=layout == "nhwc")


@pytest.mark.parametrize(("layout", "size"), [("nchw", 3), ("nhwc", 1)])
def test_thin_layers_with_64_bit_offsets(monkeypatch, layout, size):
    monkeypatch.setattr(tiling, "LONGEST", 500)
    problem = Problem(n=2, c=5, h=23, w=40, k=20, r=size, s=size, precision="fp16", layout=layout, bias=True)
    program = candidates_of(ImplicitGemmThin(), problem)[0].plan(problem, H100)
    assert ("HUGE_SAMPLE", 1) in program.steps[0].kernel.defines
    assert_exact(program, problem)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_depthwise_layer_of_one_row_has_wide_tiles(layout):
    problem = Problem(
        n=2,
        c=8,
        h=1,
        w=200,
        k=8,
        r=1,
        s=5,
        padding=(0, 2),
        groups=8,
        precision="fp16",
        layout=layout,
        bias=True,
    )
    device = replace(H100, processors=1)
    widest = max(candidates_of(DirectDepthwise(), problem, device), key=lambda each: each.config.width)
    assert widest.config.width == 8
    assert_exact(widest.plan(problem, device), problem)
