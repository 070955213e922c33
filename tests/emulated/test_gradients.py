"""The gradient kernels in the cases that each must tell apart, mostly on -1 and 1, where sums are exact."""

from dataclasses import replace

import numpy as np
import pytest

from algosel.algorithms.registry import ALGORITHMS, candidates
from algosel.device import H100
from algosel.problem import Problem
from tests.support import emulator
from tests.support.gpus import A100, candidates_of

BY_NAME = {each.name: each for each in ALGORITHMS["cuda"]}
MODES = ("bf16", "nhwc"), ("tf32", "nchw"), ("fp16", "nchw"), ("fp32", "nhwc")
PRODUCTS = [
    f"implicit_gemm_{each}"
    for each in ("phased_dgrad", "wgmma_dgrad", "mma_wgrad", "wgmma_wgrad", "thin_wgrad")
]
PORTABLE_SUMS = (
    "direct_wgrad",
    "direct_depthwise_wgrad",
    "implicit_gemm_mma_wgrad",
    "implicit_gemm_thin_wgrad",
)


def layer(n, c, h, w, k, r, s, **rest):
    return {"n": n, "c": c, "h": h, "w": w, "k": k, "r": r, "s": s, "bias": True, **rest}


DENSE = {
    "stride 2": layer(2, 24, 13, 10, 40, 3, 3, stride=2, padding=1),
    "phases without taps": layer(2, 16, 9, 8, 16, 1, 1, stride=(2, 3)),
    "rows that no window reaches": layer(1, 5, 15, 17, 7, 4, 2, stride=(4, 3), weight_layout="nchw"),
    "stride and dilation share a factor": layer(
        1, 8, 21, 19, 8, 3, 4, stride=(4, 6), dilation=(2, 4), padding=3
    ),
    "padding past the filter": layer(3, 6, 5, 4, 10, 2, 1, stride=(1, 2), padding=(4, 3)),
    "uneven padding": layer(2, 9, 7, 6, 12, 4, 2, padding="same", groups=3),
    "narrow groups": layer(2, 32, 9, 9, 32, 3, 3, stride=2, padding=1, groups=8),
    "stem": layer(3, 3, 30, 26, 70, 7, 7, stride=2, padding=3),
}
BANDED = {  # odd planes, which every kernel packs
    "rows": layer(1, 8, 97, 45, 24, 3, 3, stride=2, padding=1),
    "one row": layer(1, 8, 1, 4001, 24, 1, 5, stride=(1, 4), padding=(0, 2)),
}
DEPTHWISE = {
    "3x3": layer(3, 24, 12, 16, 24, 3, 3, padding=1, groups=24),
    "stride 2": layer(2, 12, 16, 32, 12, 3, 3, stride=2, padding=1, groups=12),
    "5x5, stride 2, odd sides": layer(2, 6, 15, 11, 6, 5, 5, stride=2, padding=2, groups=6),
    "strides 3 and 4, wide padding": layer(1, 5, 14, 21, 5, 4, 4, stride=(3, 4), padding=(5, 0), groups=5),
    "dilated": layer(2, 8, 17, 16, 8, 3, 2, dilation=(2, 3), padding="same", groups=8),
    "rows in chunks": layer(1, 4, 14, 16, 4, 11, 11, padding=5, groups=4),
}


def offered(name, sizes, mode, device=A100):
    algorithm = BY_NAME[name]
    problem = Problem(**sizes, precision=mode[0], layout=mode[1], direction=algorithm.scope.directions[0])
    found = candidates_of(algorithm, problem, device)
    found = [each for each in found if emulator.can_run(each.plan(problem, device))]
    assert found, algorithm.refusal(problem, device)
    return problem, found


def device_for(name):
    """Few multiprocessors give each block many steps and tiles."""
    return replace(H100, processors=3) if "wgmma" in name else A100


def check_in_turn(name, layers, case):
    """Two modes for each layer, with the configurations taking turns."""
    turn, device = list(layers).index(case), device_for(name)
    for mode in MODES[turn % 2 * 2 :][:2]:
        if name == "implicit_gemm_wgmma_wgrad" and mode[0] == "fp32":
            mode = "tf32", mode[1]
        problem, found = offered(name, layers[case], mode, device)
        emulator.check_exactly(problem, found[turn % len(found)], device)


@pytest.mark.parametrize("case", DENSE)
@pytest.mark.parametrize("name", ["direct_dgrad", "direct_wgrad", *PRODUCTS])
def test_dense_layers(name, case):
    few = {"c": 6, "k": 4, "groups": 2} if name == "direct_wgrad" else {}  # it has a block for each weight
    check_in_turn(name, {key: each | few for key, each in DENSE.items()}, case)


@pytest.mark.parametrize("case", DEPTHWISE)
@pytest.mark.parametrize("name", ["direct_depthwise_dgrad", "direct_depthwise_wgrad"])
def test_depthwise_layers(name, case):
    check_in_turn(name, DEPTHWISE, case)


@pytest.mark.parametrize("mode", MODES[:2])
def test_the_weight_gradient_of_a_channel_multiplier(mode):
    problem, found = offered("direct_depthwise_wgrad", layer(2, 3, 9, 12, 12, 3, 3, groups=3), mode)
    emulator.check_exactly(problem, found[0], A100)


@pytest.mark.parametrize(
    ("mark", "sizes", "mode"),
    [
        ("-halo", layer(2, 72, 9, 14, 40, 3, 3, padding=1), ("bf16", "nhwc")),
        ("-halo", layer(2, 64, 6, 20, 24, 2, 3, padding=(0, 1), dilation=(1, 2)), ("fp16", "nchw")),
        ("-planar", layer(3, 72, 4, 10, 40, 1, 1), ("fp16", "nchw")),
        ("-planar", layer(3, 40, 7, 7, 24, 1, 1), ("tf32", "nchw")),
        ("-planar", layer(3, 24, 8, 12, 72, 3, 3, padding=1), ("bf16", "nchw")),
        ("-box16", layer(2, 16, 9, 9, 32, 3, 3, stride=2), ("fp16", "nhwc")),
        ("-1parts", layer(1, 136, 7, 7, 136, 1, 1), ("bf16", "nhwc")),
    ],
)
def test_each_way_in_which_hopper_reads_a_weight_gradients_operands(mark, sizes, mode):
    device = device_for("wgmma")
    problem, found = offered("implicit_gemm_wgmma_wgrad", sizes, mode, device)
    emulator.check_exactly(problem, next(each for each in found if mark in each.id), device)


@pytest.mark.parametrize(
    ("sizes", "mode", "launches"),
    [
        (layer(2, 72, 9, 14, 40, 3, 3, padding=1), ("bf16", "nhwc"), 1),
        (layer(2, 32, 10, 12, 48, 3, 3, stride=2, padding=1, groups=2), ("fp16", "nhwc"), 1),
        (layer(3, 24, 16, 20, 32, 1, 1, stride=2), ("fp16", "nchw"), 1),
        (layer(3, 24, 16, 20, 32, 2, 2, stride=2), ("tf32", "nchw"), 2),
        (layer(5, 16, 4, 4, 24, 4, 4), ("bf16", "nchw"), 2),
    ],
)
def test_hoppers_input_gradient_packs_and_turns_only_what_it_must(sizes, mode, launches):
    device = device_for("wgmma")
    problem, (first, *_) = offered("implicit_gemm_wgmma_dgrad", sizes, mode, device)
    assert first.cost.launches == launches
    emulator.check_exactly(problem, first, device)


@pytest.mark.parametrize("precision", ["bf16", "tf32"])
@pytest.mark.parametrize(
    ("width", "stride", "spread"), [(16, 2, 2), (14, 2, 2), (13, 2, 2), (32, 4, 4), (42, 8, 4), (33, 8, 2)]
)
def test_neighbouring_phases_are_stored_together_in_nchw(width, stride, spread, precision):
    sizes, device = (
        layer(2, 24, 9, width, 16, 3, stride + 1, stride=(2, stride), padding=1),
        device_for("wgmma"),
    )
    problem, (first, *_) = offered("implicit_gemm_wgmma_dgrad", sizes, (precision, "nchw"), device)
    assert ("SPREAD", spread) in first.plan(problem, device).steps[-1].kernel.defines
    emulator.check_exactly(problem, first, device)


@pytest.mark.parametrize("name", PRODUCTS)
def test_images_go_in_chunks_under_a_workspace_limit(name):
    sizes, device = layer(7, 8, 42, 42, 8, 2, 2, stride=2), replace(device_for(name), processors=3)
    problem, (whole, *_) = offered(name, sizes, ("fp16", "nchw"), device)
    device = replace(device, workspace_limit=whole.cost.workspace_bytes * 2 // 3)
    _, (chunked, *_) = offered(name, sizes, ("fp16", "nchw"), device)
    assert chunked.cost.launches > whole.cost.launches
    emulator.check_exactly(problem, chunked, device)


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("case", BANDED)
def test_an_image_larger_than_the_workspace_goes_in_bands(name, case):
    device = replace(device_for(name), workspace_limit=48 << 10)
    problem, (first, *_) = offered(name, BANDED[case], ("fp16", "nchw"), device)
    assert first.cost.launches >= 4
    emulator.check_exactly(problem, first, device)


@pytest.mark.parametrize("name", PORTABLE_SUMS)
def test_an_overflowing_weight_gradient_is_infinite(name):
    problem, (first, *_) = offered(name, layer(2, 1, 20, 20, 2, 1, 1), ("fp16", "nchw"))
    x, dy = np.ones(problem.input_shape), np.full(problem.output_shape, 100.0)
    dy[:, 1] *= -1
    for result in emulator.results(first.plan(problem, A100), problem, x, dy, arch=A100.arch):
        assert result.ravel().tolist() == [np.inf, -np.inf]


@pytest.mark.parametrize("name", PORTABLE_SUMS)
def test_a_long_positive_sum_keeps_the_bound_of_a_short_one(name):
    """On one multiprocessor, so that only the limits on a part's length cut it."""
    device = replace(A100, processors=1)
    problem, (first, *_) = offered(name, layer(1, 1, 400, 400, 1, 1, 1), ("fp32", "nchw"), device)
    x, dy, _ = emulator.operands(problem, np.random.default_rng(0), positive=True)
    found = emulator.results(first.plan(problem, device), problem, x, dy, arch=device.arch)
    exact = dy.sum(dtype=float), (x.astype(float) * dy).sum()
    np.testing.assert_allclose([each.item() for each in found], exact, rtol=5e-6)


def test_hopper_restarts_a_long_sum():
    device = replace(H100, processors=1)
    problem, found = offered(
        "implicit_gemm_wgmma_wgrad", layer(1, 8, 200, 200, 8, 1, 1), ("fp16", "nhwc"), device
    )
    whole = next(each for each in found if each.config.parts == 1)
    assert [dict(each.defines)["LONG_SUMS"] for each in whole.plan(problem, device).kernels] == [1]
    emulator.check_exactly(problem, whole, device)


@pytest.mark.parametrize("direction", ["input_grad", "weight_grad"])
def test_no_workspace_is_enough(direction):
    for sizes in (*DENSE.values(), *DEPTHWISE.values()):
        problem, device = Problem(**sizes, direction=direction), replace(H100, workspace_limit=0)
        assert any(not each.plan(problem, device).workspace_bytes for each in candidates(problem, device)[0])
