"""Every candidate against the float64 reference, with NaN-filled outputs and guard bands."""

from dataclasses import replace

import numpy as np
import pytest

from algosel import reference
from algosel.algorithms.contract import Candidate
from algosel.algorithms.cuda.wgmma.algorithm import ImplicitGemmWgmma
from algosel.algorithms.cuda.wgmma.table import Tile
from algosel.algorithms.registry import candidates, in_direction
from algosel.backends.cuda import driver
from algosel.backends.cuda.launcher import Executable
from algosel.problem import ACTIVATIONS, LAYOUTS, PRECISIONS, Problem
from tests.support import gpu
from tests.support.bundles import NARROW_GROUPS
from tests.support.depthwise_signals import and_a_signal
from tests.support.emulator import operands
from tests.support.problems import LONG_FILTERS

COUNT, BATCH = 330, 33


def plans_of(problem, **changes):
    device = replace(driver.describe(0), **changes)
    return [(each, each.plan(problem, device)) for each in candidates(problem, device)[0]]


def faults_of(problems, **changes):
    return gpu.faults_of(gpu.cases_of(problems, **changes))


def seeded_problems():
    # Activations are compiled in, so only a few problems keep theirs.
    return [p if i % 10 == 0 else replace(p, activation=None) for i, p in enumerate(and_a_signal(7, COUNT))]


@pytest.mark.parametrize("first", range(0, COUNT, BATCH))
def test_random_shapes(first):
    assert faults_of(seeded_problems()[first : first + BATCH]) == []


def test_the_random_shapes_reach_every_algorithm():
    device = driver.describe(0)
    reached = {each.algorithm.name for p in seeded_problems() for each in candidates(p, device)[0]}
    absent = set() if device.uses_wgmma else {"implicit_gemm_wgmma"}
    assert (
        device.arch < 80
        or reached == {algorithm.name for algorithm in in_direction("cuda", "forward")} - absent
    )


def in_every_mode(**shape):
    return [
        Problem(**shape, precision=precision, layout=layout) for precision in PRECISIONS for layout in LAYOUTS
    ]


@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_activations_over_the_whole_range(activation):
    problem = Problem(n=1, c=1, h=1, w=4096, k=1, r=1, s=1, activation=activation)
    extremes = [np.nan, np.inf, 1e30, -1e30, 100, -100]
    x = np.append(np.linspace(-16, 16, 4090), extremes).astype(np.float32).reshape(problem.input_shape)
    w = np.ones(problem.weight_shape, np.float32)
    program = next(program for each, program in plans_of(problem) if each.algorithm.name == "direct")
    values, _ = gpu.run(Executable(program, 0, problem.operands), problem, *gpu.upload(problem, x, w, None))
    with np.errstate(all="ignore"):
        expected = reference.convolve(problem, x, w).ravel()
    np.testing.assert_allclose(values.get(), expected, rtol=1e-6, atol=5e-7)


def test_every_feature_of_the_hopper_kernel_in_every_mode():
    """Beyond the shortlist, which leaves some out at sizes that the reference can afford."""
    if not driver.describe(0).uses_wgmma:
        pytest.skip("needs Hopper")
    tiles = [Tile(128, 128, 128, 1, 1, team=2), Tile(192, 144, 64, 1, 1), Tile(64, 64, 128, 3, 2)]
    halos = [Tile(256, 64, 128, 1, 1, taps=3), Tile(192, 128, 64, 1, 1, taps=3, team=2)]
    spatial = in_every_mode(n=9, c=72, h=43, w=44, k=200, r=3, s=3, padding=1, bias=True)
    pointwise = in_every_mode(n=23, c=200, h=28, w=30, k=200, r=1, s=1, bias=True)
    algorithm, device = ImplicitGemmWgmma(), driver.describe(0)
    for problem in spatial + pointwise:
        legal = tiles[::2] if problem.precision == "fp32" else tiles + halos * (problem.s == 3)
        chosen = [Candidate(algorithm, tile, cost=None) for tile in legal]
        plans = [(each, each.plan(problem, device)) for each in chosen]
        gpu.compile_all(program for _, program in plans)
        assert gpu.faults(problem, plans, gpu.draws(problem)) == []


@pytest.mark.parametrize(("c", "k", "groups"), [(40, 24, 1), (24, 200, 1), (120, 72, 3), (8, 3, 1)])
def test_hoppers_resident_weights_and_short_filter_tiles(c, k, groups):
    if not driver.describe(0).uses_wgmma:
        pytest.skip("needs Hopper")
    sizes = {"n": 40, "c": c, "h": 36, "w": 40, "k": k, "groups": groups, "bias": True}
    algorithm, device = ImplicitGemmWgmma(), driver.describe(0)
    for problem in in_every_mode(r=3, s=3, padding=1, **sizes) + in_every_mode(r=1, s=1, **sizes):
        tiles = [Tile(128, 32, 128, 1, 1, resident=1), Tile(128, 96, 64, 1, 1, team=2)]
        if problem.s == 3 and problem.precision != "fp32":
            tiles.append(Tile(256, 32, 64, 1, 1, taps=3, resident=1))
        chosen = [Candidate(algorithm, tile, cost=None) for tile in tiles]
        plans = [(each, each.plan(problem, device)) for each in chosen]
        gpu.compile_all(program for _, program in plans)
        assert gpu.faults(problem, plans, gpu.draws(problem)) == []


def test_blocks_that_take_many_tiles():
    spatial = in_every_mode(n=24, c=40, h=50, w=52, k=136, r=3, s=3, padding=1, bias=True)
    pointwise = in_every_mode(n=40, c=136, h=28, w=30, k=264, r=1, s=1)
    assert faults_of(spatial + pointwise) == []


def test_narrow_groups_in_bundles():
    problems = [replace(each, n=n) for each in NARROW_GROUPS for n in (1, 150)]
    assert gpu.faults_of(gpu.cases_of(problems, lambda each: each.id.endswith("-bundled"))) == []


def test_outputs_of_one_pixel():
    pooled = in_every_mode(n=130, c=72, h=1, w=1, k=203, r=1, s=1, bias=True)
    covered = in_every_mode(n=70, c=48, h=3, w=3, k=80, r=3, s=3, groups=2)
    assert faults_of(pooled + covered) == []


@pytest.mark.parametrize(("side", "c", "k"), [(9, 40, 40), (11, 40, 40), (11, 1, 3), (21, 40, 40)])
def test_depthwise_windows_that_exceed_the_registers(side, c, k):
    problems = in_every_mode(n=4, c=c, h=48, w=64, k=k, r=side, s=side, padding=side // 2, groups=c)
    assert faults_of([each for each in problems if each.layout == "nhwc"]) == []


@pytest.mark.parametrize("c", [7280, 7288, 120_000], ids=["longest in one go", "in parts", "a million terms"])
def test_long_sums(c):
    assert faults_of(in_every_mode(n=2, c=c, h=8, w=8, k=16, r=3, s=3)[:: 1 if c < 10_000 else 3]) == []


def test_long_sums_in_hoppers_largest_tiles():
    if not driver.describe(0).uses_wgmma:
        pytest.skip("needs Hopper")
    tiles = [Tile(128, 256, 128, 1, 1, team=2), Tile(256, 64, 128, 1, 1, taps=3), Tile(192, 192, 64, 1, 1)]
    chosen = [Candidate(ImplicitGemmWgmma(), tile, cost=None) for tile in tiles]
    for precision in "fp16", "tf32":
        problem = Problem(n=1, c=8000, h=12, w=34, k=200, r=3, s=3, bias=True, precision=precision)
        plans = [(each, each.plan(problem, driver.describe(0))) for each in chosen]
        assert gpu.faults(problem, plans, gpu.draws(problem)) == []


@pytest.mark.parametrize("name", LONG_FILTERS)
def test_long_filters(name):
    shape = LONG_FILTERS[name]
    assert faults_of(in_every_mode(**shape | {"n": 4 if shape["s"] > 1000 else 32})[::3]) == []


def test_a_filter_longer_than_4096_taps():
    assert faults_of(in_every_mode(n=1, c=2, h=1, w=9000, k=2, r=1, s=5000, groups=2)[::3]) == []


def test_what_other_gpus_are_offered():
    """All the portable tiles, with and without parts, and all those on the CUDA cores."""
    other = {"portable_only": True, "tensor_flops_per_us": driver.describe(0).flops_per_us}
    assert faults_of(seeded_problems()[:44], portable_only=True) == []
    assert faults_of([each for each in seeded_problems()[:66] if each.precision == "fp32"], **other) == []


def test_chunks_under_a_small_workspace_limit():
    problems = in_every_mode(n=7, c=20, h=19, w=23, k=21, r=3, s=3, padding=1, bias=True)
    assert faults_of(problems, workspace_limit=600_000) == []


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_value_that_is_not_finite_stays_in_its_sample(poison):
    for problem in (p for p in seeded_problems()[:66] if p.n >= 3):
        x, w, bias = operands(problem, np.random.default_rng(0))
        x[1] = poison
        inputs = gpu.upload(problem, x, w, bias)
        for candidate, program in plans_of(problem):
            values, _ = gpu.run(Executable(program, 0, problem.operands), problem, *inputs)
            others = np.delete(values.get().reshape(problem.n, -1), 1, axis=0)
            assert np.isfinite(others).all(), f"{candidate.id} on {problem}"


def test_float32_on_tensor_cores_keeps_an_infinity():
    problem = Problem(n=1, c=32, h=8, w=8, k=32, r=1, s=1)
    x, w, _ = operands(problem, np.random.default_rng(0), positive=True)
    x[0, 3] = np.inf
    inputs = gpu.upload(problem, x, w, None)
    for candidate, program in plans_of(problem):
        if candidate.family != "fft":
            assert (
                gpu.run(Executable(program, 0, problem.operands), problem, *inputs)[0].get() == np.inf
            ).all(), candidate.id


@pytest.mark.parametrize("layout", LAYOUTS)
def test_more_than_two_to_the_31_elements(layout):
    """Input, output and unrolled matrix are all that large. Equal images must give equal outputs."""
    cupy = driver.require("cupy")
    problem = Problem(n=2100, c=16, h=256, w=256, k=16, r=3, s=3, padding=1, precision="fp16", layout=layout)
    if cupy.cuda.Device().mem_info[0] < 5 * problem.input_bytes:
        pytest.skip("needs 22 GB of GPU memory")
    draw = gpu.draws(replace(problem, n=1))[-1]
    image, w = gpu.upload(replace(problem, n=1), *draw.read)
    x = gpu.Guarded(problem.input_bytes)
    x.bytes.view(np.uint64).reshape(problem.n, -1)[:] = image.bytes.view(np.uint64)
    expected = cupy.asarray(gpu.in_memory_order(draw.expected[0], layout).ravel(), np.float16)
    for candidate, program in {plan[0].algorithm.name: plan for plan in plans_of(problem)}.values():
        values, intact = gpu.run(Executable(program, 0, problem.operands), problem, x, w, None)
        close = abs(values.reshape(problem.n, -1) - expected) < 0.25  # the true outputs are integers
        assert intact and close.view(np.uint64).min() == 0x0101010101010101, candidate.id
