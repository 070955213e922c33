"""The thin layers' kernel on the paths that small random problems seldom reach."""

from dataclasses import replace

import numpy as np
import pytest

from algosel import reference
from algosel.algorithms.contract import Candidate
from algosel.algorithms.cuda.thin.algorithm import ImplicitGemmThin
from algosel.algorithms.cuda.thin.tiling import BundledConfig, ThinConfig
from algosel.device import H100
from algosel.problem import Problem
from tests.support import emulator
from tests.support.bundles import NARROW_GROUPS, bundles_of

THIN = ImplicitGemmThin()
ONE_PROCESSOR = replace(H100, processors=1)  # so that a block walks over several tiles


def layer(n, c, h, w, k, size, precision, layout, **rest):
    r, s = size if isinstance(size, tuple) else (size, size)
    return Problem(n=n, c=c, h=h, w=w, k=k, r=r, s=s, precision=precision, layout=layout, bias=True, **rest)


CASES = {
    "stem": (layer(2, 3, 45, 80, 64, 7, "fp16", "nchw", stride=2, padding=3), (256, 64, 1, 8)),
    "odd planes": (layer(3, 3, 27, 31, 96, 7, "tf32", "nchw", stride=2), (128, 128, 1, 4)),
    "several rounds": (layer(2, 3, 64, 112, 70, 16, "fp16", "nhwc", stride=16), (16, 32, 1, 4)),
    "one channel": (layer(3, 1, 30, 43, 4, 7, "fp16", "nchw"), (512, 4, 4, 4)),
    "speech": (layer(1, 1, 60, 75, 32, (5, 20), "fp32", "nchw", stride=2), (128, 32, 1, 4)),
    "few filters": (layer(2, 5, 20, 37, 3, 3, "fp32", "nhwc"), (256, 4, 4, 8)),
    "ragged groups": (layer(3, 44, 14, 14, 44, 3, "bf16", "nhwc", padding=1, groups=11), (128, 16, 4, 8)),
    "whole images": (layer(11, 40, 7, 7, 40, 3, "fp16", "nchw", padding=1, groups=5), (256, 16, 2, 4)),
    "pointwise": (layer(3, 18, 13, 17, 50, 1, "fp16", "nhwc", weight_layout="nchw"), (64, 32, 1, 8)),
    "skipped inputs": (layer(2, 6, 31, 40, 9, (1, 3), "tf32", "nhwc", stride=2, dilation=4), (64, 16, 1, 4)),
}


@pytest.mark.parametrize(("problem", "config"), CASES.values(), ids=CASES)
def test_small_integers_come_out_exact(problem, config):
    rng = np.random.default_rng(0)
    x, w, bias = (
        rng.integers(-1, 2, s) * 1.0 for s in (problem.input_shape, problem.weight_shape, problem.k)
    )
    program = THIN.plan(problem, ThinConfig(*config), ONE_PROCESSOR)
    result = emulator.run(program, problem, x, w, bias)
    np.testing.assert_array_equal(result, reference.convolve(problem, x, w, bias))


def test_a_long_positive_sum_keeps_float32_accuracy():
    problem, config = layer(1, 32, 14, 14, 16, 7, "fp32", "nchw"), ThinConfig(64, 16, 1, 4)
    emulator.check(problem, Candidate(THIN, config, cost=None), positive=True)


def test_an_infinity_stays_infinite_in_strict_float32():
    problem = layer(1, 3, 12, 12, 16, 3, "fp32", "nchw")
    x, w, bias = emulator.operands(problem, np.random.default_rng(0))
    x[0, 1, 5, 5] = np.inf
    result = emulator.run(THIN.plan(problem, ThinConfig(64, 16, 1, 4), H100), problem, x, w, bias)
    np.testing.assert_array_equal(result[0, :, 3:6, 3:6], np.inf * w[:, 1, ::-1, ::-1])
    assert np.isfinite(result).sum() == result.size - 16 * 9


def test_groups_that_share_a_block_keep_their_nan():
    problem, config = CASES["ragged groups"]
    x, w, bias = emulator.operands(problem, np.random.default_rng(0))
    x[:, 4:8] = np.nan
    result = emulator.run(THIN.plan(problem, ThinConfig(*config), H100), problem, x, w, bias)
    assert np.flatnonzero(np.isnan(result).any(axis=(0, 2, 3))).tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize("problem", NARROW_GROUPS, ids=str)
def test_bundled_groups_keep_to_their_own_channels(problem):
    first, *_, last = bundles_of(problem, ONE_PROCESSOR)
    for candidate in (first, last):
        emulator.check(problem, candidate, ONE_PROCESSOR)


def test_a_nan_stays_in_its_bundle_and_window():
    problem = layer(2, 32, 9, 9, 32, 3, "fp16", "nhwc", padding=1, groups=8)
    x, w, bias = emulator.operands(problem, np.random.default_rng(0))
    x[1, 21, 4, 4] = np.nan
    result = emulator.run(THIN.plan(problem, BundledConfig(64, 32, 1, 4), H100), problem, x, w, bias)
    assert np.isnan(result[1, 16:, 3:6, 3:6]).all()
    assert np.isnan(result).sum() == 16 * 9
