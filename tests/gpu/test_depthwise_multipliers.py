"""Multiplied depthwise input gradients and residuals, with NaN-filled results and guard bands."""

from dataclasses import replace

import pytest

from algosel.backends.cuda import driver
from algosel.problem import LAYOUTS, Problem
from tests.support import depthwise_volumes as volumes
from tests.support import gpu
from tests.support.depthwise_multipliers import MULTIPLIED, random_multiplied
from tests.support.gpus import candidates_of


@pytest.fixture
def device():
    described = driver.describe(0)
    if described.arch < 80:
        pytest.skip("needs compute capability 8.0")
    return described


def faults_of(algorithm, problems, device):
    plans = [[(each, each.plan(p, device)) for each in candidates_of(algorithm, p, device)] for p in problems]
    assert all(plans)
    gpu.compile_all(program for each in plans for _, program in each)
    cases = zip(problems, plans, gpu.in_parallel(gpu.draws, problems), strict=True)
    return [fault for case in cases for fault in gpu.faults(*case)]


def test_input_gradients_under_a_channel_multiplier(device):
    small_gpu = replace(device, processors=1)  # which is offered the large tiles
    assert faults_of(MULTIPLIED, random_multiplied(2, 6, small_gpu), small_gpu) == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_residual_in_volumes(layout, device):
    sizes = volumes.SLIDING["a shorter last run"]
    problem, small_gpu = Problem(**sizes, layout=layout, residual=True), replace(device, processors=1)
    assert faults_of(volumes.BY_DIRECTION["forward"], [problem], small_gpu) == []
