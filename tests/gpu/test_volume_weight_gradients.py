"""The 3-D weight gradients on the tensor cores, with NaN-filled results and guard bands."""

from dataclasses import replace

import numpy as np
import pytest

from algosel.backends.cuda import driver
from algosel.backends.cuda.launcher import Executable
from algosel.problem import LAYOUTS, PRECISIONS, Problem
from tests.support import gpu
from tests.support.gpus import in_direction
from tests.support.problems import random_problems, with_depth

COUNT, BATCH = 40, 20


def layer(n, c, sides, k, taps, **rest):
    sizes = dict(zip("dhwtrs", sides + taps, strict=True))
    return Problem(n=n, c=c, k=k, bias=True, direction="weight_grad", **sizes, **rest)


# Lines of 56 and 104 pixels give Hopper a halo beside either layout of dy, and 32 or 96 channels its pairs.
LAYERS = {
    "32 channels": layer(2, 32, (9, 14, 56), 32, (3, 3, 3), padding=1),
    "64 channels": layer(2, 64, (6, 9, 56), 64, (3, 3, 3), padding=1),
    "96 channels, unpadded": layer(1, 96, (5, 8, 106), 40, (3, 3, 3)),
    "dilated": layer(2, 24, (9, 7, 64), 16, (2, 2, 3), padding=(1, 0, 3), dilation=(3, 2, 3)),
    "strided": layer(2, 32, (17, 20, 24), 64, (3, 3, 3), padding=1, stride=2),
    "pointwise": layer(2, 64, (8, 12, 20), 72, (1, 1, 1)),
    "grouped": layer(2, 64, (6, 11, 20), 64, (3, 3, 3), padding=1, groups=8),
    "stem": layer(2, 3, (8, 40, 44), 32, (3, 7, 7), padding=(1, 3, 3), stride=(1, 2, 2)),
    "patches": layer(4, 3, (4, 64, 48), 72, (2, 16, 16), stride=(2, 16, 16)),
    "farthest corners": layer(2, 16, (20, 8, 6), 16, (2, 2, 2), padding=(0, 14, 15), dilation=(16, 30, 1)),
}


def in_modes(problem, precisions=("bf16", "tf32")):
    return [
        replace(problem, precision=p, layout=each, weight_layout=each) for p in precisions for each in LAYOUTS
    ]


def cases_of(problems, **changes):
    if driver.describe(0).arch < 80:
        pytest.skip("needs tensor cores")
    return gpu.cases_of(problems, lambda each: each.family == "implicit_gemm", **changes)


def faults_of(problems, **changes):
    return gpu.faults_of(cases_of(problems, **changes))


@pytest.mark.parametrize("name", LAYERS)
def test_each_way_of_reading_the_operands(name):
    assert faults_of(in_modes(LAYERS[name])) == []


@pytest.mark.parametrize("first", range(0, COUNT, BATCH))
def test_random_shapes(first):
    problems = in_direction(with_depth(random_problems(13, COUNT)), "weight_grad")
    assert faults_of(problems[first : first + BATCH]) == []


def test_volumes_that_go_in_bands():
    deep = [replace(LAYERS[name], d=40, precision="fp16") for name in ("32 channels", "strided")]
    assert faults_of(deep, workspace_limit=2 << 20) == []


def test_the_same_call_gives_the_same_bits():
    problems = in_modes(LAYERS["32 channels"])
    for problem, plans in zip(problems, gpu.compiled_plans(cases_of(problems)), strict=True):
        inputs = gpu.upload(problem, *gpu.random_operands(problem, np.random.default_rng(0)))
        for candidate, program in plans:
            executable = Executable(program, 0, problem.operands)
            runs = (gpu.run_all(executable, problem, *inputs)[0] for _ in range(3))
            bits = {b"".join(each.get().tobytes() for each in results) for results in runs}
            assert len(bits) == 1, f"{candidate.id} on {problem}"


@pytest.mark.parametrize("precision", PRECISIONS)
def test_all_positive_sums_of_four_million_terms(precision):
    """Narrow, so that the reference can afford them."""
    problems = in_modes(layer(2, 2, (128, 128, 128), 4, (3, 1, 3), padding=(1, 0, 1)), [precision])
    read = gpu.random_operands(problems[0], np.random.default_rng(0), positive=True)
    draw = gpu.Draw.of("positive", problems[0], read)
    for problem, plans in zip(problems, gpu.compiled_plans(cases_of(problems)), strict=True):
        assert gpu.faults(problem, plans, [draw]) == []
