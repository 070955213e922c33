"""Single images that outgrow the workspace, or 32-bit offsets."""

from dataclasses import replace

import numpy as np
import pytest

from algosel import reference
from algosel.algorithms.registry import candidates
from algosel.backends.cuda import driver
from algosel.backends.cuda.launcher import Executable
from algosel.problem import LAYOUTS, Problem
from tests.support import gpu
from tests.support.problems import BANDED, BANDED_LIMIT

PERIOD = 14  # of the input down its rows; it divides no power of two, so a wrapped offset shows
HUGE = {
    "dense": {"c": 64, "k": 64, "h": 1206 * PERIOD, "w": 4096, "r": 3, "s": 3},
    "stem": {"c": 3, "k": 64, "h": 2412 * PERIOD, "w": 8192, "r": 3, "s": 3, "stride": 2},
    "depthwise": {"c": 64, "k": 64, "h": 1206 * PERIOD, "w": 4096, "r": 3, "s": 3, "groups": 64},
}
FAST = "implicit_gemm_wgmma", "implicit_gemm_mma", "implicit_gemm_thin", "direct_depthwise"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bands(layout):
    device = replace(driver.describe(0), workspace_limit=BANDED_LIMIT)
    problems = [Problem(**shape, precision="fp16", layout=layout, bias=True) for shape in BANDED.values()]
    plans = [
        [(each, each.plan(p, device)) for each in candidates(p, device)[0] if "mma" in each.algorithm.name]
        for p in problems
    ]
    gpu.compile_all(program for each in plans for _, program in each)
    for problem, each in zip(problems, plans, strict=True):
        assert each and gpu.faults(problem, each, gpu.draws(problem)) == []


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", HUGE.values(), ids=HUGE)
def test_more_than_two_to_the_32_elements_in_one_image(shape, layout):
    """The input repeats down its rows and is the same along them, so a small image gives every output."""
    cupy, device = driver.require("cupy"), driver.describe(0)
    problem = Problem(n=1, **shape, padding=1, precision="fp16", layout=layout)
    if cupy.cuda.Device().mem_info[0] < 3 * problem.output_bytes:
        pytest.skip("needs 27 GB of GPU memory")
    small, rng = replace(problem, h=3 * PERIOD, w=4), np.random.default_rng(0)
    column, w = rng.integers(-1, 2, (problem.c, PERIOD)), rng.integers(-1, 2, problem.weight_shape)
    y = reference.convolve(small, np.tile(column[None, :, :, None], (1, 1, 3, 4)) * 1.0, w * 1.0, None)[0]
    period = small.p // 3
    rows = np.r_[0, period + np.arange(1, problem.p - 1) % period, small.p - 1]
    expected = cupy.asarray(y[:, rows], np.float16)

    def planes(values, c, h, w):
        return values.reshape(c, h, w) if layout == "nchw" else values.reshape(h, w, c).transpose(2, 0, 1)

    x, weights = gpu.Guarded(problem.input_bytes), gpu.Guarded.holding(w * 1.0, "fp16", layout)
    filling = cupy.asarray(np.tile(column, problem.h // PERIOD), np.float16)
    planes(x.values("fp16"), problem.c, problem.h, problem.w)[:] = filling[:, :, None]
    offered = sorted(candidates(problem, device)[0], key=lambda each: -each.cost.time_us)
    chosen = {each.algorithm.name: each for each in offered if each.algorithm.name in FAST}
    assert chosen or device.arch < 80
    for candidate in chosen.values():
        values, intact = gpu.run(
            Executable(candidate.plan(problem, device), 0, problem.operands), problem, x, weights, None
        )
        values = planes(values, problem.k, problem.p, problem.q)
        edges = values[:, :, :: problem.q - 1] == expected[:, :, :: small.q - 1]
        assert intact and edges.all(), candidate.id
        for first in range(0, problem.k, 8):  # keeps each comparison under 2^31 elements
            inner = values[first : first + 8, :, 1:-1] == expected[first : first + 8, :, 1:2]
            assert inner.all(), f"{candidate.id}, filters from {first}"
        del values, edges, inner
    del x
    cupy.get_default_memory_pool().free_all_blocks()
