"""Across every limit at which an algorithm refuses, the predicted time follows the work."""

from dataclasses import replace

import pytest

from algosel.algorithms.registry import candidates
from algosel.device import H100
from algosel.problem import Problem
from algosel.selection import WITHOUT_TRANSFORMS
from tests.support.cliffs import WALKS, limits

DEVICE = replace(H100, workspace_limit=40 << 30)  # running out of workspace is the user's limit, not ours
MOST_JUMP = 2


def weights(problem):
    return problem.k * problem.group_c * problem.r * problem.s


# The limits that jump by more, each with its figure in docs/algorithms.md.
KNOWN = {
    "huge weights": (45, lambda limit: weights(limit.before) < 1 << 30 <= weights(limit.after)),
    "too many taps for direct_tiled": (
        4,
        lambda limit: limit.algorithms == {"direct_tiled"} and limit.after.group_c > limit.before.group_c,
    ),
    "beyond a tensor map": (
        3,
        lambda limit: (
            limit.algorithms == {"implicit_gemm_wgmma"}
            and max(limit.after.r - 2, limit.after.s - 2, *limit.after.padding) == 128
        ),
    ),
    "too long a row for direct_depthwise": (
        2.5,
        lambda limit: limit.algorithms == {"direct_depthwise"} and limit.after.h == 1,
    ),
}


def known(limit):
    return next((name for name, (_, holds) in KNOWN.items() if holds(limit)), None)


@pytest.fixture(scope="module")
def jumps():
    """Each limit with the larger of its jumps, with and without the transforms."""
    found = [limit for make in WALKS.values() for limit in limits(make, DEVICE)]
    assert len(found) > 400
    return [(limit, max(limit.jump(DEVICE), limit.jump(DEVICE, WITHOUT_TRANSFORMS))) for limit in found]


def test_no_other_limit_is_a_cliff(jumps):
    cliffs = {str(limit.after): jump for limit, jump in jumps if jump > MOST_JUMP and not known(limit)}
    assert cliffs == {}


@pytest.mark.parametrize("name", KNOWN)
def test_a_known_cliff_is_still_there_and_no_higher(jumps, name):
    assert MOST_JUMP < max(jump for limit, jump in jumps if known(limit) == name) <= KNOWN[name][0]


@pytest.mark.parametrize("direction", ["input_grad", "weight_grad"])
@pytest.mark.parametrize(
    ("sizes", "limit_mib"),
    [
        ({"n": 32, "c": 512, "h": 256, "w": 256, "k": 512, "precision": "tf32"}, 1024),
        ({"n": 256, "c": 256, "h": 56, "w": 56, "k": 256, "precision": "tf32"}, 64),
        ({"n": 64, "c": 1024, "h": 128, "w": 128, "k": 1024, "precision": "fp32", "layout": "nhwc"}, 1024),
        ({"n": 1, "c": 256, "h": 1024, "w": 1024, "k": 256, "precision": "tf32"}, 1024),
        ({"n": 1, "c": 128, "h": 2048, "w": 2048, "k": 256, "precision": "tf32", "stride": 2}, 1024),
        ({"n": 1, "c": 32, "h": 4096, "w": 4096, "k": 32, "precision": "fp16", "layout": "nhwc"}, 1024),
        ({"n": 64, "c": 256, "h": 256, "w": 256, "k": 256, "precision": "bf16", "layout": "nhwc"}, 1024),
    ],
)
def test_a_gradient_that_outgrows_the_workspace_keeps_its_speed(direction, sizes, limit_mib):
    problem = Problem(**sizes, r=3, s=3, padding=1, direction=direction)
    smaller = replace(problem, n=1, h=256, w=256)
    devices = replace(H100, workspace_limit=limit_mib << 20), H100
    rates = [
        each.flops / min(candidate.cost.time_us for candidate in candidates(each, device)[0])
        for each, device in zip((problem, smaller), devices, strict=True)
    ]
    assert rates[0] > rates[1] / 1.5
