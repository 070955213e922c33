"""The algorithm of last resort, on what the others refuse."""

import math
from dataclasses import replace

import numpy as np
import pytest

from algosel import reference
from algosel.algorithms.cuda.direct import Direct
from algosel.backends.cuda.program import Slot
from algosel.device import H100
from algosel.problem import LARGEST_SIZE, Problem
from tests.support import emulator
from tests.support.emulator import build, machine
from tests.support.gpus import T4, candidates_of


def first_program(problem):
    return candidates_of(Direct(), problem)[0].plan(problem, H100)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("k", [3, 6, 57])
def test_every_tile_on_an_irregular_problem(k, layout):
    problem = Problem(
        n=3,
        c=39,
        h=21,
        w=34,
        k=k,
        r=4,
        s=3,
        stride=(2, 3),
        padding=(9, 1),
        dilation=(3, 2),
        groups=3,
        layout=layout,
        weight_layout="nchw",
        bias=True,
    )
    for candidate in candidates_of(Direct(), problem):
        emulator.check(problem, candidate)


def test_bf16_without_the_conversion_instruction():
    problem = Problem(n=2, c=3, h=16, w=16, k=4, r=3, s=3, precision="bf16")
    emulator.check(problem, candidates_of(Direct(), problem)[0], T4)


def test_a_long_sum_of_equal_terms_does_not_drift():
    problem = Problem(n=1, c=200_000, h=1, w=1, k=1, r=1, s=1)
    x, w = np.full(problem.input_shape, 0.1, np.float32), np.ones(problem.weight_shape, np.float32)
    result = emulator.run(first_program(problem), problem, x, w)
    assert reference.errors(result, reference.convolve(problem, x, w)).within(5e-6)


def test_infinity_reaches_exactly_the_windows_that_hold_it():
    problem = Problem(n=1, c=20, h=9, w=9, k=2, r=3, s=3, padding=1)
    x, w, _ = emulator.operands(problem, np.random.default_rng(0))
    x[0, 0, 4, 4] = np.inf
    result = emulator.run(first_program(problem), problem, x, w)
    np.testing.assert_allclose(result, reference.convolve(problem, x, w), atol=1e-5)


def test_blocks_loop_when_the_grid_is_too_small():
    problem = Problem(n=5, c=2, h=12, w=12, k=9, r=2, s=2)
    program = first_program(problem)
    program = replace(program, steps=(replace(program.steps[0], grid=(2, 1, 1)),))
    x, w, _ = emulator.operands(problem, np.random.default_rng(0))
    np.testing.assert_allclose(
        emulator.run(program, problem, x, w), reference.convolve(problem, x, w), atol=1e-5
    )


def test_the_largest_padding_stride_and_dilation():
    half = LARGEST_SIZE // 2
    problem = Problem(n=1, c=1, h=1, w=1, k=1, r=2, s=2, padding=half, stride=half, dilation=half)
    x, w = np.float32([[[[2]]]]), np.float32([[[[1, 2], [3, 4]]]])
    assert emulator.run(first_program(problem), problem, x, w).tolist() == [[[[8, 6], [4, 2]]]]


def test_the_end_of_a_sample_of_over_2_to_the_32_elements(tmp_path):
    problem = Problem(n=1, c=1, h=70_000, w=70_000, k=1, r=1, s=1)
    x, y = (np.memmap(tmp_path / name, np.float32, "w+", shape=70_000**2) for name in "xy")  # sparse files
    x[-200:] = np.arange(200)
    memory = {Slot.INPUT: x, Slot.WEIGHT: np.float32([3]), Slot.OUTPUT: y}
    (launch,) = first_program(problem).steps
    blocks = range(math.prod(launch.grid))[-3:]
    machine.execute(build.compile_kernel(launch.kernel, 90), launch, memory, blocks)
    np.testing.assert_array_equal(y[-200:], 3 * np.arange(200))
