"""The paths of the two CUDA-core kernels for thin groups that random problems seldom reach."""

from dataclasses import replace

import numpy as np
import pytest

from algosel.algorithms.contract import Candidate
from algosel.algorithms.cuda.depthwise.algorithm import DirectDepthwise
from algosel.algorithms.cuda.tiled.algorithm import DirectTiled, Tile
from algosel.device import H100
from algosel.problem import LAYOUTS, Problem
from tests.support import emulator
from tests.support.gpus import candidates_of

# One multiprocessor is kept busy by a small problem, so the tiles for large batches are offered.
SMALL_GPU = replace(H100, processors=1)


def depthwise(c, h, w, r, s, multiplier=1, **rest):
    return {"c": c, "k": c * multiplier, "groups": c, "h": h, "w": w, "r": r, "s": s, **rest}


DEPTHWISE = {
    "wide vectors": depthwise(24, 16, 16, 3, 3, padding=1),
    "last slab is partial": depthwise(116, 14, 14, 3, 3, padding=1, stride=2, precision="fp32"),
    "dilated odd plane": depthwise(6, 33, 33, 5, 5, padding=4, dilation=2, precision="bf16"),
    "stride shares a factor with dilation": depthwise(5, 30, 29, 3, 2, stride=(2, 3), dilation=(4, 2)),
    "multiplier": depthwise(3, 20, 12, 1, 11, multiplier=4, padding=(0, 5), activation="relu6"),
    "uneven padding": depthwise(8, 12, 24, 4, 4, padding="same", precision="tf32"),
}
TILED = {
    "few filters": {"c": 5, "k": 3, "h": 45, "w": 150, "r": 3, "s": 3, "precision": "fp32"},
    "last chunk is partial": {"c": 6, "k": 20, "groups": 2, "h": 19, "w": 31, "r": 5, "s": 4, "stride": 2},
    "large depthwise": depthwise(3, 32, 32, 31, 31, padding=15, precision="bf16"),
}


def largest(algorithm, shape, layout):
    problem = Problem(**{"n": 2, "precision": "fp16", "layout": layout, "bias": True} | shape)
    offered = candidates_of(algorithm, problem, SMALL_GPU)
    return problem, min(offered, key=lambda candidate: candidate.cost.compute_us)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", DEPTHWISE)
def test_depthwise(name, layout):
    problem, candidate = largest(DirectDepthwise(), DEPTHWISE[name], layout)
    assert candidate.config.height * candidate.config.width > 1
    emulator.check(problem, candidate)


def test_depthwise_with_a_filter_too_large_to_unroll():
    emulator.check(*largest(DirectDepthwise(), depthwise(40, 9, 16, 13, 13, padding=6), "nhwc"))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", TILED)
def test_tiled(name, layout):
    emulator.check(*largest(DirectTiled(), TILED[name] | {"weight_layout": "nhwc"}, layout))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_nan_reaches_only_the_windows_that_hold_it(layout):
    problem, candidate = largest(DirectDepthwise(), DEPTHWISE["wide vectors"], layout)
    x, w, bias = emulator.operands(problem, np.random.default_rng(0))
    x[1, 4, 7, 15] = np.nan
    expected = np.zeros(problem.output_shape, bool)
    expected[1, 4, 6:9, 14:] = True
    result = emulator.run(candidate.plan(problem, H100), problem, x, w, bias)
    assert np.array_equal(np.isnan(result), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiled_in_several_passes_with_a_partial_last_one(layout):
    problem = Problem(n=2, c=1, h=99, w=86, k=4, r=7, s=7, layout=layout, bias=True)
    algorithm, tile = DirectTiled(), Tile(width=8, filters=4, threads=160, passes=3)
    emulator.check(problem, Candidate(algorithm, tile, cost=None))
