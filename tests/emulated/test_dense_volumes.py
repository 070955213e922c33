"""The 3-D matrix products, forward and as input gradients, on -1 and 1, where sums are exact."""

from dataclasses import replace

import pytest

from algosel.algorithms.contract import Candidate
from algosel.algorithms.cuda import implicit_gemm_mma as mma
from algosel.algorithms.cuda.thin import tiling
from algosel.algorithms.cuda.thin.tiling import ThinConfig
from algosel.algorithms.cuda.wgmma.table import Tile
from algosel.device import H100
from tests.support import emulator
from tests.support.dense_volumes import BANDED, BY_NAME, LAYERS, PATCHES, STEMS, layer, limited, problem_for
from tests.support.gpus import A100, candidates_of

HOPPER = replace(H100, processors=3)  # few multiprocessors give each block many tiles
# One tile for each, so that many layers share a few binaries.
PRODUCTS = {
    "implicit_gemm_wgmma_3d": Tile(64, 16, 64, 1, 1),
    "implicit_gemm_wgmma_3d_dgrad": Tile(64, 16, 64, 1, 1),
    "implicit_gemm_mma_3d": mma.Tile(64, 16, 1, 6),
    "implicit_gemm_phased_3d_dgrad": mma.Tile(64, 16, 1, 6),
}


def check(name, config, problem, device):
    """Returns the plan. A layer of one phase goes to the forward kernel on turned filters."""
    algorithm = BY_NAME[name]
    if name == "implicit_gemm_phased_3d_dgrad" and algorithm.refusal(problem, device):
        algorithm = BY_NAME["implicit_gemm_mma_3d_dgrad"]
    assert algorithm.refusal(problem, device) is None
    emulator.check_exactly(problem, Candidate(algorithm, config, None), device)
    program = algorithm.plan(problem, config, device)
    assert program.workspace_bytes <= device.workspace_limit
    return program


def macros(program):
    return {name for kernel in program.kernels for name, value in kernel.defines if value}


@pytest.mark.parametrize("case", LAYERS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_dense_layers(name, case):
    for layout in ("nchw", "nhwc"):
        check(name, PRODUCTS[name], problem_for(name, LAYERS[case], "bf16", layout), HOPPER)


@pytest.mark.parametrize(
    ("name", "precision", "case", "resident"),
    [
        ("implicit_gemm_wgmma_3d", "tf32", "no padding in depth", 0),
        ("implicit_gemm_wgmma_3d_dgrad", "bf16", "3x3x3", 1),
    ],
)
def test_one_load_serves_a_filter_row_in_each_plane(name, precision, case, resident):
    tile = Tile(128, 32, 64, 1, 1, taps=3, resident=resident)
    check(name, tile, problem_for(name, LAYERS[case], precision, "nchw"), HOPPER)


def test_a_reduction_in_parts_starts_in_any_plane():
    name = "implicit_gemm_mma_3d"
    check(name, mma.Tile(64, 16, 1, 6, split=4), problem_for(name, LAYERS["3x3x3"], "bf16", "nhwc"), A100)


def test_a_transposed_layer_that_doubles_each_side_reads_nchw_as_it_lies():
    name = "implicit_gemm_wgmma_3d_dgrad"
    problem = problem_for(name, PATCHES["2x2x2"] | {"weight_layout": "nhwc"}, "bf16", "nchw")
    program = check(name, Tile(64, 16, 128, 1, 1), problem, HOPPER)
    assert len(program.steps) == 1 and {"PLANAR", "SPREAD"} <= macros(program)


@pytest.mark.parametrize("case", BANDED)
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_volume_larger_than_the_workspace_goes_in_planes_and_then_in_rows(name, case):
    for planes, layout in (3.5, "nchw"), (1.2, "nchw"), (1.2, "nhwc"):
        problem = problem_for(name, BANDED[case], "bf16", layout)
        program = check(name, PRODUCTS[name], problem, limited(BY_NAME[name], problem, HOPPER, planes))
        assert len(program.steps) >= 4 * problem.n and ("BANDED" in macros(program)) == (planes < 2)


@pytest.mark.parametrize(
    ("sizes", "layout", "config"),
    [
        (STEMS["one channel"], "nchw", ThinConfig(256, 16, 4, 4)),
        (STEMS["video"], "nhwc", ThinConfig(64, 16, 1, 4)),
        (LAYERS["all sides differ"], "nchw", ThinConfig(32, 16, 1, 4)),
        (LAYERS["phases without taps"], "nhwc", ThinConfig(16, 16, 1, 4)),
        (STEMS["one channel"], "nhwc", ThinConfig(96, 8, 2, 4)),
    ],
)
def test_thin_layers_share_a_halo_between_planes(sizes, layout, config):
    name = "implicit_gemm_thin_3d"
    check(name, config, problem_for(name, sizes, "bf16", layout), HOPPER)


def test_thin_layers_with_64_bit_offsets(monkeypatch):
    monkeypatch.setattr(tiling, "LONGEST", 500)
    name = "implicit_gemm_thin_3d"
    problem = problem_for(name, STEMS["video"], "bf16", "nchw")
    assert "HUGE_SAMPLE" in macros(check(name, ThinConfig(64, 16, 1, 4), problem, HOPPER))


@pytest.mark.parametrize(("layout", "weight_layout"), [("nchw", "nchw"), ("nchw", "nhwc"), ("nhwc", "nchw")])
def test_patches_are_unrolled(layout, weight_layout):
    name = "unroll_gemm_3d"
    problem = problem_for(name, PATCHES["tubelets"] | {"weight_layout": weight_layout}, "bf16", layout)
    check(name, candidates_of(BY_NAME[name], problem, A100)[0].config, problem, A100)


@pytest.mark.parametrize("name", ["implicit_gemm_wgmma_3d", "implicit_gemm_wgmma_3d_dgrad"])
def test_images_of_one_window_are_a_matrix_as_they_lie(name):
    for layout in ("nchw", "nhwc"):
        problem = problem_for(name, PATCHES["one window"], "bf16", layout)
        assert len(check(name, PRODUCTS[name], problem, HOPPER).all_steps) == 1


def test_the_depth_counts_towards_a_long_sum():
    name = "implicit_gemm_wgmma_3d"
    problem = problem_for(name, layer(1, 2432, (4, 3, 3), 2, (3, 3, 3)), "bf16", "nhwc")
    assert "LONG_SUMS" in macros(check(name, Tile(64, 16, 128, 1, 1), problem, HOPPER))
