"""The 3-D kernels at their edges. test_candidates.py runs them on random problems."""

from dataclasses import replace

import numpy as np
import pytest

from algosel import reference
from algosel.algorithms.registry import candidates
from algosel.device import H100
from algosel.problem import DIRECTIONS, LAYOUTS, Problem
from tests.support import emulator


def layer(c, sides, k, taps, **rest):
    return dict(zip("dhwtrs", sides + taps, strict=True), n=2, c=c, k=k, bias=True, **rest)


LAYERS = {
    "all sides differ": layer(6, (7, 6, 9), 10, (3, 2, 1), stride=(2, 1, 3), dilation=(2, 3, 1), groups=2),
    "padding past the filter": layer(3, (2, 3, 2), 5, (1, 2, 1), padding=(3, 0, 2), stride=(2, 1, 1)),
    "uneven padding": layer(4, (3, 4, 3), 4, (4, 1, 2), padding="same", groups=4),
    "one plane": layer(2, (1, 5, 4), 3, (1, 2, 2), padding=(1, 1, 1), weight_layout="nchw"),
    "more channels than a run": layer(35, (2, 2, 2), 33, (1, 1, 1)),
}


def fallback(problem):
    accepted, _ = candidates(problem, replace(H100, workspace_limit=0))
    (candidate,) = (each for each in accepted if each.algorithm.name.startswith("direct_3d"))
    return candidate


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sizes", LAYERS.values(), ids=LAYERS)
def test_small_integers_are_exact(sizes, layout, direction):
    problem = Problem(**sizes, layout=layout, direction=direction)
    emulator.check_exactly(problem, fallback(problem))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_grid_with_too_few_blocks_takes_turns(direction, monkeypatch):
    monkeypatch.setattr("algosel.algorithms.cuda.direct_3d.INT32_MAX", 3)
    problem = Problem(**LAYERS["all sides differ"], direction=direction)
    emulator.check_exactly(problem, fallback(problem))


@pytest.mark.parametrize(
    ("direction", "sizes"),
    [
        ("forward", layer(20_000, (2, 2, 2), 1, (2, 2, 2))),
        ("input_grad", layer(1, (2, 1, 1), 150_000, (1, 1, 1))),
        ("weight_grad", layer(1, (50, 50, 50), 1, (1, 1, 1))),
    ],
)
def test_a_long_sum_of_equal_terms_does_not_drift(direction, sizes):
    problem = Problem(**sizes | {"bias": False}, direction=direction)
    arrays = [np.full(each.shape, 0.7, np.float32) for each in problem.operands[:2]]
    result = emulator.run(fallback(problem).plan(problem, H100), problem, *arrays)
    assert reference.errors(result, *reference.compute(problem, *arrays)).peak < 1e-6
