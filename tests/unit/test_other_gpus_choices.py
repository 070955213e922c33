"""What the shipped models choose on simulated cards. None of these cards has been run."""

from dataclasses import replace

import pytest

from algosel import selection, workloads
from algosel.algorithms import registry
from algosel.device import H100
from algosel.model.choice import lookup
from algosel.problem import Problem
from tests.support.gpus import card

pytestmark = pytest.mark.filterwarnings("ignore:no model ships")

PORTABLE = replace(H100, portable_only=True)
WITHOUT_WGMMA = [PORTABLE, *map(card, ("a100", "rtx4090", "l4", "b200"))]
each_device = pytest.mark.parametrize("device", WITHOUT_WGMMA, ids=lambda device: device.key)


def plain_products():
    """Layers whose unrolled matrix would be their input, byte for byte."""
    problems = (each.problem for each in workloads.load("scoreboard") if each.kind == "pointwise")
    return [each for each in problems if each.layout == "nhwc" and each.stride == (1, 1) and each.c % 8 == 0]


@each_device
def test_the_model_of_the_portable_kernels_chooses(device):
    in_use = lookup.locate(device)
    assert in_use.model.folder.name == "h100-portable"
    assert in_use.origin == ("shipped" if device is PORTABLE else "borrowed")


def test_another_hopper_borrows_a_model_of_hoppers_kernels():
    assert lookup.find(card("h20")).folder.name in ("h100", "h200")


@each_device
def test_a_copy_before_the_same_product_never_wins(device):
    assert len(plain_products()) > 50
    for problem in plain_products():
        accepted = registry.candidates(problem, device)[0]
        unrolled, implicit = (
            min(each.cost.time_us for each in accepted if each.algorithm.name == name)
            for name in ("unroll_gemm", "implicit_gemm_mma")
        )
        assert unrolled > implicit, problem
        assert selection.choose(problem, device).family != "unroll_gemm", problem


@pytest.mark.parametrize(
    ("key", "on_cuda_cores"),
    [("rtx3090", True), ("rtx4090", True), ("rtx5090", True), ("l4", True), ("t4", True), ("a100", False)],
)
def test_float32_leaves_tensor_cores_that_are_slower(key, on_cuda_cores):
    problem = Problem(n=64, c=512, h=28, w=28, k=256, r=1, s=1)
    assert (selection.choose(problem, card(key)).algorithm.name == "implicit_gemm_fma") == on_cuda_cores
