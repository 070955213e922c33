"""The FFT's tiling and chunking, with SciPy in place of cuFFT."""

from dataclasses import replace

import pytest

from algosel.algorithms.contract import Candidate
from algosel.algorithms.cuda.fft.algorithm import Fft, FftTile
from algosel.device import H100
from algosel.problem import Problem
from tests.support import emulator
from tests.support.gpus import candidates_of
from tests.support.problems import random_problems

SMALL = {"n": 3, "c": 6, "h": 40, "w": 37, "k": 10, "r": 7, "s": 9}


@pytest.mark.parametrize(
    "sizes",
    [
        {"n": 2, "c": 3, "h": 32, "w": 32, "k": 3, "r": 31, "s": 31, "padding": 15, "groups": 3},
        {"n": 2, "c": 1, "h": 150, "w": 90, "k": 1, "r": 51, "s": 51},
        {"n": 2, "c": 2, "h": 1, "w": 3000, "k": 3, "r": 1, "s": 400, "stride": (1, 3)},
        {"n": 9, "c": 2, "h": 3, "w": 5, "k": 2, "r": 7, "s": 7, "padding": 20},
        {**SMALL, "r": 8, "s": 10, "padding": "same", "groups": 2, "layout": "nhwc"},
        {**SMALL, "c": 19, "stride": (2, 1), "dilation": (3, 2), "padding": (4, 11), "layout": "nhwc"},
    ],
    ids=["wraps around", "many tiles", "one row", "mostly padding", "uneven same", "stride and dilation"],
)
def test_every_configuration(sizes):
    problem = Problem(**sizes, bias=True)
    offered = candidates_of(Fft(), problem)
    assert offered
    for candidate in offered:
        emulator.check(problem, candidate)


def test_random_shapes():
    problems = [replace(p, precision="fp32", activation=None) for p in random_problems(5, 44, most_flops=2e6)]
    cases = [(problem, candidate) for problem in problems for candidate in candidates_of(Fft(), problem)]
    assert len(cases) > 20
    for problem, candidate in cases:
        emulator.check(problem, candidate)


@pytest.mark.parametrize("changes", [{}, {"k": 6, "groups": 6}], ids=["dense", "in place"])
def test_chunks_stay_under_the_workspace_limit(changes):
    problem, device = Problem(**SMALL | changes), replace(H100, workspace_limit=300_000)
    tile = FftTile(16, 16, 256)
    candidate = Candidate(Fft(), tile, cost=None)
    program = candidate.plan(problem, device)
    assert program.workspace_bytes <= device.workspace_limit
    assert len(program.steps) > len(candidate.plan(problem, H100).steps)
    emulator.check(problem, candidate, device)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"r": 1, "s": 1}, "1x1"),
        ({"w": 1_200_000, "dilation": (1, 140_000)}, "longest transform"),
        ({"c": 4096, "k": 4096}, "spectra"),
    ],
)
def test_refusals_say_why(changes, reason):
    assert reason in Fft().refusal(Problem(**SMALL | changes), H100)
