"""Residuals and ragged planes against the float64 reference, with NaN-filled results and guard bands."""

from dataclasses import replace

import numpy as np
import pytest

from algosel.algorithms.contract import Candidate
from algosel.backends.cuda import driver
from algosel.backends.cuda.launcher import Executable
from tests.gpu.test_dense_volumes_candidates import hopper
from tests.support import gpu, ragged_planes
from tests.support.gpus import accepted_problems, candidates_of
from tests.support.residuals import FINISHING, WGMMA_CASES

CLUSTERS = (64, 64, 128, 2, 1), (128, 128, 128, 1, 1, 1, 2)  # split and paired, which the emulator lacks
MANY_TILES = 256  # images, so that the ring comes round many times


def faults_of_tiles(cases):
    device = hopper()
    return gpu.faults_of([(problem, device, [Candidate(each, tile, None)]) for each, problem, tile in cases])


def test_every_algorithm_adds_a_residual():
    device, cases = driver.describe(0), []
    for turn, algorithm in enumerate(FINISHING):
        for problem in accepted_problems(algorithm, device)[turn % 3 :][:1]:
            images = max(problem.n, -(-4096 * problem.n * 4 // problem.operands[-1].size_bytes))
            activation = ("relu", "hardswish", "leaky_relu(0.2)")[turn % 3]
            problem = replace(problem, n=images, residual=True, activation=activation)
            cases.append((problem, device, candidates_of(algorithm, problem, device)[:1]))
    assert gpu.faults_of(cases) == []


@pytest.mark.parametrize("cases", [WGMMA_CASES, ragged_planes.CASES], ids=["residual", "ragged"])
def test_what_the_emulator_runs(cases):
    larger = [(each, replace(problem, n=MANY_TILES), tile) for each, problem, tile in cases.values()]
    assert faults_of_tiles(larger) == []


@pytest.mark.parametrize("name", ["ring", "planes", "channels", "planes-1-over"])
def test_clusters(name):
    algorithm, problem, tile = WGMMA_CASES.get(name) or ragged_planes.CASES[name]
    problem = replace(problem, n=MANY_TILES, c=problem.c + 256, k=200)
    found = [Candidate(algorithm, type(tile)(*fields), None) for fields in CLUSTERS]
    assert gpu.faults_of([(problem, hopper(), found)]) == []


@pytest.mark.parametrize("name", WGMMA_CASES)
def test_the_result_may_take_the_residuals_place(name):
    algorithm, problem, tile = WGMMA_CASES[name]
    problem = replace(problem, n=MANY_TILES)
    executable = Executable(algorithm.plan(problem, tile, hopper()), 0, problem.operands)
    read = gpu.upload(problem, *gpu.random_operands(problem, np.random.default_rng(0)))
    apart, _ = gpu.run(executable, problem, *read)
    workspace = gpu.Guarded(executable.workspace_bytes, 4096)
    executable([each.address for each in (*read, read[-1])], workspace.address, 0)
    assert read[-1].intact() and (read[-1].values(problem.precision) == apart).all()
