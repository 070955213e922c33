"""Which 3-D layers the matrix products take, and that large ones keep their speed."""

from dataclasses import replace

import pytest

from algosel.algorithms.cuda.gemm.views import flattened
from algosel.algorithms.registry import candidates
from algosel.device import H100
from algosel.problem import LAYOUTS, Problem
from tests.support.dense_volumes import BY_NAME, PATCHES, layer, problem_for
from tests.support.gpus import candidates_of

DIRECTIONS = "forward", "input_grad"


def fastest(problem):
    return min(candidates(problem, H100)[0], key=lambda each: each.cost.time_us)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(
    ("taps", "dilation", "padding", "stride", "taken"),
    [
        (1, 1, 15, 1, True),
        (1, 1, 16, 1, False),
        (3, 8, 0, 1, True),
        (2, 17, 0, 1, False),
        (3, 15, 15, 1, True),
        (2, 31, 15, 1, False),
        (3, 1, 1, 8, True),
        (3, 1, 1, 9, False),
    ],
)
def test_hopper_refuses_what_tma_would_unroll_wrongly(axis, taps, dilation, padding, stride, taken):
    def along(value, others):
        return tuple(value if each == axis else others for each in range(3))

    window = {"dilation": along(dilation, 1), "padding": along(padding, 0), "stride": along(stride, 1)}
    problem = Problem(**layer(1, 64, (40, 40, 40), 64, along(taps, 2), **window), precision="bf16")
    assert bool(candidates_of(BY_NAME["implicit_gemm_wgmma_3d"], problem)) == taken
    assert candidates_of(BY_NAME["implicit_gemm_mma_3d"], problem)


@pytest.mark.parametrize("name", ["implicit_gemm_wgmma_3d", "implicit_gemm_wgmma_3d_dgrad"])
def test_every_corner_that_is_offered_fits_five_bits(name):
    """A halo moves the last corner further out."""
    corners = set()
    for padding in range(20):
        sizes = layer(2, 32, (32, 32, 64), 32, (3, 3, 3), padding=(1, 1, padding))
        problem = problem_for(name, sizes, "bf16", "nchw")
        for candidate in candidates_of(BY_NAME[name], problem):
            corners.update(*candidate.plan(problem, H100).steps[-1].arguments[0].corners)
    assert -16 <= min(corners) < -10 and 10 < max(corners) <= 15


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("c", "k", "stride"), [(64, 64, 1), (32, 64, 2), (3, 64, 1)])
def test_a_volume_past_two_to_the_32_elements_is_no_slower_an_output(c, k, stride, layout, direction):
    sizes = layer(1, c, (128, 128, 128), k, (3, 3, 3), padding=1, stride=stride)
    small = Problem(**sizes, precision="bf16", layout=layout, direction=direction)
    large = fastest(replace(small, d=1024, h=256, w=512))
    assert large.family == "implicit_gemm" and large.cost.time_us < 1.15 * 64 * fastest(small).cost.time_us


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_frames_too_large_to_pack_three_of_stay_on_the_tensor_cores(direction):
    sizes = layer(1, 128, (6, 270, 480), 128, (3, 3, 3), padding=(0, 1, 1))
    small = Problem(**sizes, precision="bf16", direction=direction)
    large = fastest(replace(small, h=2160, w=3840))
    assert "wgmma" in large.id and large.cost.time_us < 1.4 * 64 * fastest(small).cost.time_us


@pytest.mark.parametrize(
    "change",
    [
        {"weight_layout": "nhwc"},
        {"layout": "nhwc", "groups": 3},
        {"padding": (1, 0, 0)},
        {"w": 13},
        {"direction": "input_grad", "bias": True},
    ],
)
def test_one_window_is_a_matrix_only_if_images_and_filters_lie_alike(change):
    assert flattened(Problem(**PATCHES["one window"])).weight_shape == (24, 720, 1, 1)
    problem = Problem(**PATCHES["one window"] | change)
    assert flattened(problem) == problem
