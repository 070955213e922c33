"""Every gradient candidate against the float64 reference, with NaN-filled results and guard bands."""

from dataclasses import replace

import numpy as np
import pytest

from algosel.algorithms.registry import candidates, in_direction
from algosel.backends.cuda import driver
from algosel.backends.cuda.launcher import Executable
from algosel.problem import DIRECTIONS, LAYOUTS, PRECISIONS, Problem
from tests.support import gpu
from tests.support.depthwise_signals import and_a_signal

COUNT, BATCH = 220, 22
KINDS = {
    "pointwise": {"c": 64, "k": 72, "r": 1, "s": 1},
    "spatial": {"c": 64, "k": 64, "r": 3, "s": 3, "padding": 1},
    "strided": {"c": 32, "k": 64, "r": 3, "s": 3, "padding": 1, "stride": 2},
    "depthwise": {"c": 48, "k": 48, "r": 3, "s": 3, "padding": 1, "groups": 48},
    "grouped": {"c": 64, "k": 64, "r": 3, "s": 3, "padding": 1, "groups": 8},
    "stem": {"c": 3, "k": 32, "r": 7, "s": 7, "padding": 3, "stride": 2},
}
# Narrow, so that the reference can afford two million terms.
LONG_SUMS = {
    "pointwise": {"c": 16, "k": 16, "r": 1, "s": 1},
    "spatial": {"c": 8, "k": 8, "r": 3, "s": 3, "padding": 1},
    "depthwise": {"c": 8, "k": 8, "r": 3, "s": 3, "padding": 1, "groups": 8},
    "grouped": {"c": 8, "k": 8, "r": 3, "s": 3, "padding": 1, "groups": 2},
    "stem": {"c": 3, "k": 8, "r": 3, "s": 3, "padding": 1},
}

each_gradient = pytest.mark.parametrize("direction", DIRECTIONS[1:])


def faults_of(problems, **changes):
    return gpu.faults_of(gpu.cases_of(problems, **changes))


def seeded_problems(direction):
    # Activations are compiled in, so only a few transposed layers keep theirs.
    kept = range(0, COUNT, 10) if direction == "input_grad" else ()
    return [
        replace(each, direction=direction, activation=each.activation if index in kept else None)
        for index, each in enumerate(and_a_signal(11, COUNT))
    ]


def in_every_mode(**shape):
    return [Problem(**shape, precision=each, layout=layout) for each in PRECISIONS for layout in LAYOUTS]


@each_gradient
@pytest.mark.parametrize("first", range(0, COUNT, BATCH))
def test_random_shapes(direction, first):
    assert faults_of(seeded_problems(direction)[first : first + BATCH]) == []


@each_gradient
def test_random_shapes_without_workspace(direction):
    assert faults_of(seeded_problems(direction)[:BATCH], workspace_limit=0) == []


@each_gradient
@pytest.mark.parametrize("kind", ["pointwise", "spatial", "strided"])
def test_images_that_go_in_bands(direction, kind):
    problems = in_every_mode(n=2, h=121, w=90, bias=True, direction=direction, **KINDS[kind])
    assert faults_of(problems[2:6], workspace_limit=1 << 20) == []


@each_gradient
def test_the_random_shapes_reach_every_algorithm(direction):
    device = driver.describe(0)
    reached = {each.algorithm.name for p in seeded_problems(direction) for each in candidates(p, device)[0]}
    names = {each.name for each in in_direction("cuda", direction)}
    assert device.arch < 80 or reached == {name for name in names if device.uses_wgmma or "wgmma" not in name}


@each_gradient
@pytest.mark.parametrize("kind", KINDS)
def test_layers_that_fill_the_gpu(direction, kind):
    assert faults_of(in_every_mode(n=12, h=44, w=40, bias=True, direction=direction, **KINDS[kind])) == []


@each_gradient
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_call_gives_the_same_bits(direction, kind):
    problems = in_every_mode(n=12, h=44, w=40, bias=True, direction=direction, **KINDS[kind])
    for problem, plans in zip(problems, gpu.compiled_plans(gpu.cases_of(problems)), strict=True):
        inputs = gpu.upload(problem, *gpu.random_operands(problem, np.random.default_rng(0)))
        for candidate, program in plans:
            executable = Executable(program, 0, problem.operands)
            runs = (gpu.run_all(executable, problem, *inputs)[0] for _ in range(3))
            bits = {b"".join(each.get().tobytes() for each in results) for results in runs}
            assert len(bits) == 1, f"{candidate.id} on {problem}"


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", LONG_SUMS)
def test_all_positive_sums_of_millions_of_terms(kind, precision):
    shape = Problem(n=32, h=256, w=256, bias=True, direction="weight_grad", **LONG_SUMS[kind])
    problems = [replace(shape, precision=precision, layout=each, weight_layout=each) for each in LAYOUTS]
    read = gpu.random_operands(problems[0], np.random.default_rng(0), positive=True)
    draw = gpu.Draw.of("positive", problems[0], read)
    for problem, plans in zip(problems, gpu.compiled_plans(gpu.cases_of(problems)), strict=True):
        assert gpu.faults(problem, plans, [draw]) == []


@each_gradient
@pytest.mark.parametrize("kind", KINDS)
def test_a_float16_gradient_that_overflows_is_infinite(direction, kind):
    """Each product fits float32 with ease, and no single one fits float16."""
    sizes = {"n": 4, "h": 24, "w": 24, "bias": direction == "weight_grad", **KINDS[kind]}
    problems = [Problem(**sizes, precision="fp16", layout=each, direction=direction) for each in LAYOUTS]
    for problem, plans in zip(problems, gpu.compiled_plans(gpu.cases_of(problems)), strict=True):
        for sign in (1, -1):
            values = {"input": 300.0, "weight": 300.0, "output": 300.0 * sign}
            inputs = gpu.upload(
                problem, *(np.full(each.shape, values[each.role]) for each in problem.operands[:2])
            )
            for candidate, program in plans:
                results, _ = gpu.run_all(Executable(program, 0, problem.operands), problem, *inputs)
                assert all((each.get() == sign * np.inf).all() for each in results), (
                    f"{candidate.id} on {problem}"
                )
