"""`activation(conv + bias + residual)` in the emulator, with the residual apart and in the result's place."""

from dataclasses import replace

import numpy as np
import pytest

from algosel import reference
from algosel.algorithms.contract import Candidate
from algosel.algorithms.cuda.direct import Direct
from algosel.algorithms.cuda.implicit_gemm_mma import ImplicitGemmMma
from algosel.algorithms.cuda.unroll_gemm import UnrollGemm
from algosel.algorithms.cuda.winograd import Winograd
from algosel.device import H100
from algosel.problem import Problem
from tests.support import emulator
from tests.support.gpus import A100, accepted_problems, candidates_of
from tests.support.residuals import FINISHING, WGMMA_CASES

FEW_PROCESSORS = replace(H100, processors=2)  # so that a block takes several tiles


def check(problem, candidate, device):
    if candidate.family in ("winograd", "fft"):
        emulator.check(problem, candidate, device)
    else:
        emulator.check_exactly(problem, candidate, device, in_place=True)


@pytest.mark.parametrize("algorithm", FINISHING, ids=lambda each: each.name)
def test_every_algorithm(algorithm):
    layout = ("nchw", "nhwc")[FINISHING.index(algorithm) % 2]
    problems = sorted(accepted_problems(algorithm)[:40], key=lambda each: each.layout != layout)
    problem = replace(problems[0], residual=True, activation="leaky_relu(0.25)")
    offered = candidates_of(algorithm, problem, FEW_PROCESSORS)
    runnable = (each for each in offered if emulator.can_run(each.plan(problem, FEW_PROCESSORS)))
    check(problem, next(runnable), FEW_PROCESSORS)


@pytest.mark.parametrize("name", WGMMA_CASES)
def test_each_way_into_hoppers_sums(name):
    algorithm, problem, tile = WGMMA_CASES[name]
    check(problem, Candidate(algorithm, tile, None), FEW_PROCESSORS)


def test_a_residual_is_not_rounded_to_tf32():
    algorithm, problem, tile = WGMMA_CASES["ring-tf32"]
    x, w, bias, residual = emulator.operands(problem, np.random.default_rng(0))
    y = emulator.run(algorithm.plan(problem, tile, H100), problem, 0 * x, w, 0 * bias, residual)
    np.testing.assert_array_equal(y, np.maximum(residual, 0))


@pytest.mark.parametrize(
    ("algorithm", "limit"), [(ImplicitGemmMma(), 3000), (UnrollGemm(), 12000), (Winograd(), 70000)]
)
def test_each_chunk_takes_its_own_part(algorithm, limit):
    problem = Problem(n=3, c=8, h=20, w=18, k=8, r=3, s=3, precision="fp16", residual=True)
    device = replace(A100, workspace_limit=limit)
    candidate = candidates_of(algorithm, problem, device)[0]
    assert candidate.cost.launches >= 6
    check(problem, candidate, device)


def test_a_split_reduction_adds_it_once():
    problem = Problem(n=1, c=128, h=5, w=5, k=16, r=3, s=3, precision="fp16", layout="nhwc", residual=True)
    split = next(each for each in candidates_of(ImplicitGemmMma(), problem, A100) if each.config.split > 1)
    check(problem, split, A100)


@pytest.mark.parametrize("activation", ["hardswish", "leaky_relu", "leaky_relu(-1.5)"])
def test_the_activations_at_their_corners(activation):
    values = np.array([-100, -3.5, -3, -1, 0, 0.5, 3, 3.5, 100, np.inf, np.nan], np.float32).reshape(
        1, 1, 1, -1
    )
    problem = Problem(n=1, c=1, h=1, w=values.size, k=1, r=1, s=1, activation=activation)
    program = candidates_of(Direct(), problem)[0].plan(problem, H100)
    y = emulator.run(program, problem, values, np.ones((1, 1, 1, 1), np.float32))
    np.testing.assert_allclose(y, reference.activate(values.astype(np.float64), activation), rtol=3e-7)
