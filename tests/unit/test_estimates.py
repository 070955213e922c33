"""The GPU algorithms' estimates and shortlists."""

from dataclasses import replace

import pytest

from algosel.algorithms.registry import candidates
from algosel.backends.cuda.program import Launch
from algosel.device import H100
from algosel.problem import LAYOUTS, PRECISIONS, Problem
from tests.support.problems import random_problems

PROBLEMS = random_problems(21, 66)
LAYERS = {  # channels, filters, filter size, stride, groups
    "dense": (64, 64, 3, 1, 1),
    "odd channels": (70, 70, 3, 1, 1),
    "pointwise": (64, 64, 1, 1, 1),
    "depthwise": (64, 64, 3, 1, 64),
    "grouped": (128, 128, 3, 1, 16),
    "stem": (3, 64, 7, 2, 1),
    "few filters": (64, 3, 3, 1, 1),
    "one channel": (1, 1, 9, 1, 1),
}


def fastest(problem):
    return min(candidates(problem, H100)[0], key=lambda each: each.cost.time_us)


def test_the_launches_of_a_longer_plan_state_their_work():
    for problem in PROBLEMS:
        for each in {each.algorithm: each for each in candidates(problem, H100)[0]}.values():
            steps = each.plan(problem, H100).all_steps
            if len(steps) > 1:
                assert all(step.work.bytes > 0 for step in steps if isinstance(step, Launch)), each.id


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_one_image_past_two_to_the_32_elements_is_no_slower_an_output(layer, layout):
    c, k, size, stride, groups = layer
    side = int((2**27 / max(c, k / stride**2)) ** 0.5) // 8 * 8
    small = Problem(
        n=1, c=c, h=side, w=side, k=k, r=size, s=size, stride=stride, padding=size // 2, groups=groups,
        precision="fp16", layout=layout,
    )  # fmt: skip
    assert (
        fastest(replace(small, h=6 * side, w=6 * side)).cost.time_us < 1.1 * 36 * fastest(small).cost.time_us
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("groups", [1, 64])
def test_nor_is_one_long_row(groups, layout):
    short = Problem(n=1, c=64, h=1, w=2**21, k=64, r=1, s=7, groups=groups, precision="fp16", layout=layout)
    assert fastest(replace(short, w=2**26)).cost.time_us < 1.1 * 32 * fastest(short).cost.time_us


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_matrix_product_on_single_pixels_is_the_same_in_both_layouts(precision):
    def plans(layout):
        problem = Problem(n=256, c=112, h=1, w=1, k=608, r=1, s=1, precision=precision, layout=layout)
        offered = candidates(problem, H100)[0]
        return {each.id: each.plan(problem, H100) for each in offered if each.algorithm.name.endswith("mma")}

    assert plans("nchw") == plans("nhwc") != {}
