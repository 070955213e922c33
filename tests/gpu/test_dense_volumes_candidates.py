"""The 3-D matrix products against the float64 reference, with NaN-filled results and guard bands."""

from dataclasses import replace

import numpy as np
import pytest

from algosel import reference
from algosel.algorithms.contract import Candidate
from algosel.algorithms.cuda.wgmma.table import Tile
from algosel.algorithms.registry import candidates
from algosel.backends.cuda import driver
from algosel.backends.cuda.launcher import Executable
from algosel.problem import LAYOUTS, Problem
from tests.support import gpu
from tests.support.dense_volumes import BANDED, BY_NAME, LAYERS, PATCHES, STEMS, layer, limited, problem_for
from tests.support.problems import random_problems, with_depth

MODES = ("bf16", "nchw"), ("fp16", "nhwc"), ("tf32", "nchw"), ("fp32", "nhwc")
FILLING = {
    "narrow": layer(2, 32, (12, 40, 44), 32, (3, 3, 3), padding=1),
    "wide": layer(1, 128, (5, 40, 52), 128, (3, 3, 3), padding=(0, 1, 1)),
    "few tiles": layer(2, 160, (2, 7, 7), 128, (3, 3, 3), padding=1),
    "strided": layer(2, 32, (16, 40, 48), 64, (3, 3, 3), padding=1, stride=2),
    "2x2x2": layer(2, 32, (16, 40, 48), 64, (2, 2, 2), stride=2),
    "stem": layer(2, 3, (8, 56, 56), 64, (3, 7, 7), stride=(1, 2, 2), padding=(1, 3, 3)),
}
PERIOD = 7  # of a huge input along its depth; it divides no power of two, so a wrapped offset shows

each_direction = pytest.mark.parametrize("direction", ["forward", "input_grad"])
on_hopper = pytest.mark.parametrize("name", ["implicit_gemm_wgmma_3d", "implicit_gemm_wgmma_3d_dgrad"])


def products(problem, device):
    return [each for each in candidates(problem, device)[0] if each.family != "direct"]


def faults_of_all(problems):
    device = driver.describe(0)
    cases = [(problem, device, products(problem, device)) for problem in problems]
    assert device.arch < 80 or any(found for _, _, found in cases)
    return gpu.faults_of([case for case in cases if case[-1]])


def hopper():
    if not (device := driver.describe(0)).uses_wgmma:
        pytest.skip("needs Hopper")
    return device


@on_hopper
def test_tma_unrolls_a_volume_as_the_emulator_does(name):
    """On one small tile. The layers are repeated, since the bounds hold over 1,024 outputs or more."""
    device, candidate = hopper(), Candidate(BY_NAME[name], Tile(64, 16, 64, 1, 1), None)
    problems = [problem_for(name, sizes | {"n": 16}, "bf16", "nhwc") for sizes in LAYERS.values()]
    assert gpu.faults_of([(problem, device, [candidate]) for problem in problems]) == []


@on_hopper
def test_clusters_which_the_emulator_lacks(name):
    splits = [Tile(64, 64, 128, split, 1) for split in (2, 3, 4, 8)]
    pairs = [Tile(128, 128, 64, 1, 1, taps=taps, team=2) for taps in (1, 3)]
    problem = problem_for(name, layer(2, 160, (3, 9, 14), 136, (3, 3, 3), padding=1), "bf16", "nchw")
    found = [Candidate(BY_NAME[name], tile, None) for tile in (*splits, *pairs)]
    assert gpu.faults_of([(problem, hopper(), found)]) == []


@each_direction
@pytest.mark.parametrize("layers", [LAYERS, STEMS, PATCHES], ids=["edges", "stems", "patches"])
def test_every_candidate(layers, direction):
    problems = [
        Problem(**sizes | {"n": 64}, precision=precision, layout=layout, direction=direction)
        for turn, sizes in enumerate(layers.values())
        for precision, layout in MODES[turn % 2 * 2 :][:2]
    ]
    assert faults_of_all(problems) == []


@each_direction
@pytest.mark.parametrize("kind", FILLING)
def test_layers_that_fill_the_gpu(kind, direction):
    modes = [{"precision": precision, "layout": layout} for precision, layout in MODES[:3]]
    assert faults_of_all([Problem(**FILLING[kind], **mode, direction=direction) for mode in modes]) == []


@each_direction
def test_random_shapes(direction):
    problems = with_depth(random_problems(31, 44, most_flops=50e6))
    assert faults_of_all([replace(each, direction=direction) for each in problems]) == []


@each_direction
@pytest.mark.parametrize("planes", [3.5, 1.2])
def test_bands_of_planes_and_of_rows(planes, direction):
    algorithm = BY_NAME["implicit_gemm_wgmma_3d" + "_dgrad" * (direction != "forward")]
    cases = []
    for sizes in BANDED.values():
        for layout in LAYOUTS:
            problem = Problem(**sizes, precision="bf16", layout=layout, direction=direction)
            device = limited(algorithm, problem, hopper(), planes)
            cases.append((problem, device, products(problem, device)))
    assert all(any(each.algorithm is algorithm for each in found) for _, _, found in cases)
    assert gpu.faults_of(cases) == []


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("c", [32, 3])
def test_more_than_two_to_the_32_elements_in_one_volume(c, layout):
    """The input repeats along its depth and is the same within a plane, so a small one gives every output."""
    cupy, device = driver.require("cupy"), driver.describe(0)
    sizes = layer(1, c, (74 * PERIOD, 512, 512), 32, (3, 3, 3), padding=(1, 0, 0), bias=False)
    problem = Problem(**sizes | {"h": 514, "w": 514}, precision="fp16", layout=layout)
    if cupy.cuda.Device().mem_info[0] < 3 * problem.output_bytes:
        pytest.skip("needs 27 GB of GPU memory")
    small, rng = replace(problem, d=3 * PERIOD, h=3, w=3), np.random.default_rng(0)
    column, w = rng.integers(-1, 2, (c, PERIOD)) * 1.0, rng.integers(-1, 2, problem.weight_shape) * 1.0
    (y,) = reference.compute(small, np.tile(column[None, :, :, None, None], (1, 1, 3, 3, 3)), w)
    planes = np.r_[0, PERIOD + np.arange(1, problem.d - 1) % PERIOD, small.d - 1]
    expected = cupy.asarray(y[0, :, :, 0, 0][:, planes], np.float16)

    def by_plane(values, channels):
        if layout == "nchw":
            return values.reshape(channels, problem.d, -1)
        return values.reshape(problem.d, -1, channels).transpose(2, 0, 1)

    x, weights = gpu.Guarded(problem.input_bytes), gpu.Guarded.holding(w, "fp16", layout)
    by_plane(x.values("fp16"), c)[:] = cupy.asarray(np.tile(column, problem.d // PERIOD), np.float16)[
        ..., None
    ]
    slowest_first = sorted(products(problem, device), key=lambda each: -each.cost.time_us)
    for candidate in {each.algorithm: each for each in slowest_first}.values():
        executable = Executable(candidate.plan(problem, device), 0, problem.operands)
        result, intact = gpu.run(executable, problem, x, weights)
        found = by_plane(result, problem.k)
        assert intact and all((found[k] == expected[k, :, None]).all() for k in range(problem.k)), (
            candidate.id
        )
        del result, found
