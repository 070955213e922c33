"""Every GPU algorithm in the emulator, against the float64 reference."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from algosel.algorithms.registry import ALGORITHMS
from algosel.device import H100
from tests.support import emulator
from tests.support.gpus import A100, accepted_problems, candidates_of

PROBLEMS_EACH = 6
FIRST_MODES = ("fp16", "nchw"), ("fp32", "nhwc"), ("tf32", "nchw"), ("bf16", "nhwc"), ("fp32", "nchw")


def emulated(algorithm, problem):
    """Candidates with their device. A plan that uses clusters does without them on an A100."""
    for device in (H100, A100):
        offered = candidates_of(algorithm, problem, device)
        if runnable := [(each, device) for each in offered if emulator.can_run(each.plan(problem, device))]:
            return runnable
    return []


def emulated_cases(algorithm):
    """Problems in as many precisions and layouts as can be, with the configurations taking turns."""
    by_mode = {mode: [] for mode in FIRST_MODES}
    for problem in accepted_problems(algorithm):
        by_mode.setdefault((problem.precision, problem.layout), []).append(problem)
    problems = filter(None, itertools.chain(*itertools.zip_longest(*by_mode.values())))
    for turn, problem in enumerate(itertools.islice(problems, 4 * PROBLEMS_EACH)):
        if offered := emulated(algorithm, problem):
            yield problem, *offered[turn % len(offered)]


@pytest.fixture(params=ALGORITHMS["cuda"], ids=lambda algorithm: algorithm.name, scope="module")
def cases(request):
    assert accepted_problems(request.param), "no random problem reaches this algorithm"
    found = list(itertools.islice(emulated_cases(request.param), PROBLEMS_EACH))
    assert found
    return found


def test_signed_data_is_within_the_bound(cases):
    for case in cases:
        emulator.check(*case)


def test_positive_data_with_prepared_weights_is_within_the_bound(cases):
    for case in cases[:3]:
        emulator.check(*case, positive=True, prepared=True)


def test_nan_and_infinity_stay_in_their_sample(cases):
    for problem, first_choice, _ in cases[:3]:
        if problem.direction == "weight_grad":
            pytest.skip("a weight gradient adds up all samples")
        problem = replace(problem, n=max(3, problem.n))
        offered = emulated(first_choice.algorithm, problem)
        candidate, device = max(offered, key=lambda pair: pair[0].id == first_choice.id)
        x, w, bias = emulator.operands(problem, np.random.default_rng(0))
        x[0], x[2] = np.nan, np.inf
        y = emulator.run(candidate.plan(problem, device), problem, x, w, bias, arch=device.arch)
        assert np.isfinite(y[1]).all(), f"{candidate.id} on {problem}"
