"""Across every limit at which an algorithm refuses, the predicted time follows the work."""

from dataclasses import replace

import pytest

from algosel.device import H100
from algosel.selection import WITHOUT_TRANSFORMS
from tests.support.cliffs import WALKS, limits

DEVICE = replace(H100, workspace_limit=40 << 30)  # running out of workspace is the user's limit, not ours
MOST_JUMP = 2


def weights(problem):
    return problem.k * problem.group_c * problem.r * problem.s


# The limits that jump by more, each with its figure in docs/algorithms.md.
KNOWN = {
    "huge weights": (45, lambda limit: weights(limit.before) < 1 << 30 <= weights(limit.after)),
    "a second channel": (8, lambda limit: (limit.before.group_c, limit.after.group_c) == (1, 2)),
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
