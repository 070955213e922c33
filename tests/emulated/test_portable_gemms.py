"""The paths of the two portable GEMM kernels that random problems seldom reach."""

from dataclasses import replace

import pytest

from algosel.algorithms.contract import Candidate
from algosel.algorithms.cuda.implicit_gemm_fma import ImplicitGemmFma
from algosel.algorithms.cuda.implicit_gemm_mma import ImplicitGemmMma, Tile
from algosel.problem import LAYOUTS, Problem
from tests.support import emulator
from tests.support.gpus import A100, T4, candidates_of

each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def mma(*sizes):
    return Candidate(ImplicitGemmMma(), Tile(*sizes), cost=None)


@each_layout
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_reduction_in_parts_with_a_short_last_one(precision, layout):
    sizes = {"n": 2, "c": 100, "h": 7, "w": 9, "k": 42, "r": 3, "s": 3, "groups": 2, "padding": 1}
    problem = Problem(**sizes, bias=True, activation="relu", precision=precision, layout=layout)
    emulator.check_exactly(problem, mma(64, 32, 2, 6, 3), A100)


def test_parts_are_offered_only_where_the_workspace_holds_them():
    problem = Problem(n=1, c=1024, h=7, w=7, k=64, r=3, s=3, precision="fp16", layout="nhwc")
    for limit, is_split in (A100.workspace_limit, True), (0, False):
        offered = candidates_of(ImplicitGemmMma(), problem, replace(A100, workspace_limit=limit))
        assert {each.config.split > 1 for each in offered} == {is_split}


def test_a_long_sum_on_tensor_cores():
    problem = Problem(n=1, c=70_000, h=2, w=3, k=3, r=1, s=1, bias=True, precision="fp16", layout="nhwc")
    emulator.check_exactly(problem, mma(64, 16, 1, 6), A100)


@each_layout
def test_every_tile_on_the_cuda_cores(layout):
    sizes = {"n": 2, "c": 6, "h": 11, "w": 18, "k": 140, "r": 3, "s": 2, "groups": 2, "stride": (1, 2)}
    problem = Problem(**sizes, padding=1, bias=True, layout=layout, weight_layout="nhwc")
    offered = candidates_of(ImplicitGemmFma(), problem, T4)
    assert len(offered) == 4
    for candidate in offered:
        emulator.check_exactly(problem, candidate, T4)


def test_a_long_sum_on_the_cuda_cores():
    problem = Problem(n=1, c=1000, h=4, w=5, k=3, r=3, s=3, bias=True, precision="fp16")
    emulator.check_exactly(problem, candidates_of(ImplicitGemmFma(), problem, T4)[0], T4)
