"""Depthwise 1-D candidates and multiplied input gradients, with NaN-filled results and guard bands."""

from dataclasses import replace

import pytest

import algosel
from algosel.backends.cuda import driver
from algosel.problem import LAYOUTS, Problem
from tests.support import depthwise_volumes as volumes
from tests.support import gpu
from tests.support.depthwise_signals import (
    BY_DIRECTION,
    MULTIPLIED,
    SIGNALS,
    random_multiplied,
    random_signals,
    signal,
)
from tests.support.gpus import candidates_of


@pytest.fixture
def device():
    described = driver.describe(0)
    if described.arch < 80:
        pytest.skip("needs compute capability 8.0")
    return described


def faults_of(algorithm, problems, device):
    return gpu.faults_of([(each, device, candidates_of(algorithm, each, device)) for each in problems])


@pytest.mark.parametrize("direction", BY_DIRECTION)
def test_signals(direction, device):
    named = *SIGNALS.values(), signal(2047, 4, padding=3, n=4, c=768)  # the last fills the GPU
    problems = [replace(each, direction=direction) for each in named]
    drawn = random_signals(2, 6, direction, device, residual=True)
    # The bounds hold over 1,024 results or more.
    problems += [replace(each, n=max(each.n, 1024 // min(each.w, each.q) + 1)) for each in drawn]
    assert faults_of(BY_DIRECTION[direction], problems, device) == []


def test_input_gradients_under_a_channel_multiplier(device):
    small_gpu = replace(device, processors=1)  # which is offered the large tiles
    assert faults_of(MULTIPLIED, random_multiplied(2, 6, small_gpu), small_gpu) == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_residual_in_volumes(layout, device):
    sizes = volumes.SLIDING["a shorter last run"]
    problem, small_gpu = Problem(**sizes, layout=layout, residual=True), replace(device, processors=1)
    assert faults_of(volumes.BY_DIRECTION["forward"], [problem], small_gpu) == []


@pytest.mark.usefixtures("device")
def test_signals_of_over_two_billion_elements():
    """Only the last sample is not zero, so its results must be those of that sample alone."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs a CUDA build of PyTorch and 12 GB of free memory")
    x = torch.zeros((1100, 64, 32_001), device="cuda", dtype=torch.bfloat16)
    x[-1] = torch.randint(-1, 2, x.shape[1:], device="cuda")
    w, window = torch.randint(-1, 2, (64, 1, 4)).to(x), {"padding": 3, "groups": 64}
    for name, algorithm in zip(("conv1d", "conv_transpose1d"), BY_DIRECTION.values(), strict=True):
        last = getattr(algosel, name)(x, w, **window, algorithm=f"{algorithm.name}:30")[-1:].clone()
        assert torch.equal(last, getattr(torch, name)(x[-1:], w, **window))
