"""The 3-D weight gradients on the tensor cores, mostly on -1 and 1, where sums are exact."""

from dataclasses import replace

import numpy as np
import pytest

from algosel.algorithms.registry import in_direction
from algosel.device import H100
from algosel.problem import Problem
from tests.support import emulator
from tests.support.gpus import A100, candidates_of

BY_NAME = {each.name: each for each in in_direction("cuda", "weight_grad", rank=3)}
KERNELS = "wgmma", "mma", "thin"
MODES = ("bf16", "nchw"), ("tf32", "nhwc"), ("fp16", "nhwc"), ("fp32", "nchw")
FEW_PROCESSORS = replace(H100, processors=3)  # each block gets many steps


def layer(n, c, sides, k, taps, **rest):
    return dict(zip("dhwtrs", sides + taps, strict=True), n=n, c=c, k=k, bias=True, **rest)


LAYERS = {
    "all sides differ": layer(
        2, 6, (7, 9, 8), 10, (3, 2, 4), stride=(2, 1, 3), dilation=(2, 3, 1), padding=(1, 2, 3)
    ),
    "padding past the filter": layer(3, 8, (2, 3, 4), 5, (2, 1, 1), padding=(3, 0, 2), stride=(3, 1, 1)),
    "uneven padding, groups": layer(2, 12, (4, 5, 4), 12, (4, 2, 2), padding="same", groups=3),
    "pointwise": layer(2, 16, (3, 4, 6), 24, (1, 1, 1), weight_layout="nchw"),
    "one plane": layer(2, 3, (1, 6, 7), 20, (3, 3, 3), padding=1, weight_layout="nhwc"),
}


def offered(kernel, sizes, mode, device):
    algorithm = BY_NAME[f"implicit_gemm_{kernel}_3d_wgrad"]
    precision = "tf32" if (kernel, mode[0]) == ("wgmma", "fp32") else mode[0]
    problem = Problem(**sizes, precision=precision, layout=mode[1], direction="weight_grad")
    found = candidates_of(algorithm, problem, device)
    assert found, algorithm.refusal(problem, device)
    return problem, found


def device_for(kernel):
    return FEW_PROCESSORS if kernel == "wgmma" else replace(A100, processors=3)


@pytest.mark.parametrize("case", LAYERS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_small_integers_are_exact(kernel, case):
    turn, device = list(LAYERS).index(case), device_for(kernel)
    problem, found = offered(kernel, LAYERS[case], MODES[(turn + 1) % len(MODES)], device)
    emulator.check_exactly(problem, found[turn % len(found)], device)


@pytest.mark.parametrize(
    ("box", "sizes", "mode"),
    [
        (64, layer(2, 40, (2, 3, 9), 24, (2, 2, 3), padding=1), ("fp16", "nhwc")),
        (32, layer(2, 24, (3, 3, 9), 20, (3, 3, 3), padding=1), ("bf16", "nhwc")),
        (32, layer(2, 20, (3, 2, 56), 20, (3, 3, 3), padding=1, stride=(2, 1, 1)), ("bf16", "nchw")),
        (64, layer(2, 40, (2, 2, 108), 12, (2, 1, 3), dilation=(1, 1, 2)), ("fp16", "nchw")),
    ],
)
def test_one_load_serves_a_filter_row(box, sizes, mode):
    problem, found = offered("wgmma", sizes, mode, FEW_PROCESSORS)
    first = next(each for each in found if (each.config.taps, each.config.planar) == (3, mode[1] == "nchw"))
    assert first.config.box == box
    emulator.check_exactly(problem, first, FEW_PROCESSORS)


@pytest.mark.parametrize(
    ("sizes", "mode"),
    [
        (layer(2, 3, (4, 33, 16), 20, (2, 16, 16), stride=(2, 16, 16)), MODES[0]),
        (layer(1, 1, (3, 5, 6), 4, (3, 14, 14), padding=(1, 6, 5)), MODES[1]),
    ],
    ids=["a patch embedding", "a bit for each of 31 sides"],
)
def test_the_largest_windows_of_a_thin_layer(sizes, mode):
    problem, (first, *_) = offered("thin", sizes, mode, A100)
    emulator.check_exactly(problem, first, A100)


@pytest.mark.parametrize("parts", [2, 5, 7])
def test_parts_take_every_step_once_however_many_waves_they_make(parts):
    problem, found = offered("wgmma", layer(1, 8, (9, 11, 12), 8, (2, 1, 1)), MODES[2], FEW_PROCESSORS)
    config = replace(found[0].config, blocks=1, parts=parts)
    emulator.check_exactly(problem, replace(found[0], config=config), FEW_PROCESSORS)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_volume_larger_than_the_workspace_goes_in_bands_of_planes(kernel):
    device = replace(device_for(kernel), workspace_limit=24 << 10)
    sizes = layer(2, 8, (89, 7, 7), 8, (3, 1, 3), stride=(2, 1, 1), padding=(4, 0, 1), dilation=(2, 1, 2))
    problem, (first, *_) = offered(kernel, sizes, MODES[0], device)
    assert first.cost.launches >= 12
    emulator.check_exactly(problem, first, device)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_long_positive_sum_keeps_the_bound_of_a_short_one(kernel):
    """On one multiprocessor, so that only the limits on a part's length cut it."""
    device = replace(device_for(kernel), processors=1)
    problem, (first, *_) = offered(kernel, layer(1, 1, (44, 40, 40), 1, (1, 1, 1)), MODES[3], device)
    x, dy, _ = emulator.operands(problem, np.random.default_rng(0), positive=True)
    found = emulator.results(first.plan(problem, device), problem, x, dy, arch=device.arch)
    exact, bound = (dy.sum(dtype=float), (x.astype(float) * dy).sum()), 5e-4 if kernel == "wgmma" else 5e-6
    np.testing.assert_allclose([each.item() for each in found], exact, rtol=bound)


@pytest.mark.parametrize(
    ("fitting", "too_far"),
    [
        ({"dilation": (16, 1, 1)}, {"dilation": (17, 1, 1)}),
        ({"dilation": (1, 30, 1), "padding": (0, 14, 0)}, {"dilation": (1, 31, 1), "padding": (0, 15, 0)}),
        ({"padding": (0, 0, 15)}, {"padding": (0, 0, 16)}),
    ],
)
def test_hopper_refuses_just_past_the_copy_engines_limits(fitting, too_far):
    sizes = layer(1, 8, (18, 4, 2), 8, (2, 2, 2))
    problem, (first, *_) = offered("wgmma", sizes | fitting, MODES[2], FEW_PROCESSORS)
    emulator.check_exactly(problem, first, FEW_PROCESSORS)
    assert "TMA" in first.algorithm.refusal(replace(problem, **too_far), H100)
