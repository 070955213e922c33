"""Hopper's kernel on NCHW planes that it reads as they lie, whatever their size and number."""

from dataclasses import replace

import numpy as np
import pytest

from algosel.algorithms.contract import Candidate
from algosel.device import H100
from tests.support import emulator
from tests.support.gpus import candidates_of
from tests.support.ragged_planes import CASES

DEVICE = replace(H100, processors=2)  # so that a block takes several tiles
every_case = pytest.mark.parametrize(("algorithm", "problem", "tile"), CASES.values(), ids=CASES)


@every_case
def test_sums_are_exact(algorithm, problem, tile):
    emulator.check_exactly(problem, Candidate(algorithm, tile, None), DEVICE)


@every_case
def test_nan_stays_in_its_image_and_group(algorithm, problem, tile):
    first, *others = emulator.operands(problem, np.random.default_rng(0))
    group, channels = problem.groups // 2, first.shape[1] // problem.groups
    kept = np.s_[1, group * channels : (group + 1) * channels]
    poisoned = np.full_like(first, np.nan)
    poisoned[kept] = first[kept]
    result = emulator.run(algorithm.plan(problem, tile, DEVICE), problem, poisoned, *others)
    assert np.isfinite(np.split(result[1], problem.groups)[group]).all()


@every_case
def test_they_are_offered_beside_a_packed_copy(algorithm, problem, tile):
    problem = replace(problem, n=64)
    copies = {
        each.id.endswith("-ragged"): each.cost.workspace_bytes >= problem.operands[0].size_bytes
        for each in candidates_of(algorithm, problem)
    }
    assert copies == {True: False, False: True}
