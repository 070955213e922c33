"""The estimates agree with the plans and with the shipped timings, and can be refitted."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from algosel import measurements
from algosel.algorithms.registry import ALGORITHMS, candidates, in_direction
from algosel.backends.cuda.program import Launch
from algosel.device import H100
from algosel.problem import LAYOUTS, PRECISIONS, Problem
from algosel.resources import data_folder
from tests.support.gpus import A100
from tests.support.problems import random_problems
from tools import refit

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


@cache
def shipped(kind):
    names = {"cuda": ("h100-unseen", "h100-targeted"), "cpu": ("cpu",)}[kind]
    return measurements.read([data_folder("datasets") / name for name in names])


@pytest.mark.parametrize(
    ("kind", "algorithm"),
    [
        pytest.param(kind, each, id=f"{kind}/{each.name}")
        for kind in ALGORITHMS
        for each in in_direction(kind, "forward")
    ],
)
def test_estimates_are_near_the_shipped_times_of_the_same_candidates(kind, algorithm):
    errors = refit.log_errors(refit.sample(shipped(kind), algorithm, 150), shipped(kind).device)
    assert len(errors) >= 150
    assert np.isfinite(errors).mean() > 0.9, "what was measured is no longer what is offered"
    assert np.exp(np.nanmedian(abs(errors))) < {"cuda": 1.2, "cpu": 1.5}[kind]


@pytest.mark.parametrize("device", [H100, A100], ids=lambda device: device.key)
def test_a_cost_counts_the_launches_and_the_products_that_its_plan_makes(device):
    for problem in PROBLEMS:
        for each in candidates(problem, device)[0]:
            assert 0 < each.cost.fill <= 1 and each.cost.latency_us < each.cost.time_us, each.id
            steps = each.plan(problem, device).all_steps
            if all(isinstance(step, Launch) for step in steps):  # cuFFT makes launches of its own
                assert len(steps) == each.cost.launches, each.id
            if each.algorithm.name.endswith("mma"):
                products = (step.work.flops for step in steps if step.kernel.source != "add_parts")
                assert sum(products) == each.cost.flops, each.id


def test_a_refit_finds_the_coefficient_that_made_the_times():
    """This one lies behind a cache, which must not hide the change."""
    algorithm = next(each for each in ALGORITHMS["cuda"] if each.name == "implicit_gemm_mma")
    today, key = refit.coefficients([algorithm]), ("cuda.implicit_gemm_mma", "barrier_cycles")

    def times_us(problem):
        return {each.id: each.cost.time_us for each in algorithm.candidates(problem, H100)}

    problems = [problem for problem in PROBLEMS if not algorithm.refusal(problem, H100)]
    with refit.applied({key: 2 * today[key]}):
        timings = [refit.Timings(algorithm, problem, times_us(problem)) for problem in problems]
    assert refit.fit({key: today[key]}, timings, H100)[key] == pytest.approx(2 * today[key], rel=0.03)
    assert refit.coefficients([algorithm]) == today


def test_the_refit_command(capsys):
    dataset = str(data_folder("datasets") / "h100-unseen")
    refit.main([dataset, "winograd", "--shared", "cuda.matrix_product", "--problems", "40"])
    printed = capsys.readouterr().out
    assert all(each in printed for each in ("point_us: float", "line_cycles: float", "before", "after"))
    for wrong, hint in (["winogard"], "winograd"), (["fft", "--shared", "gemm"], "cuda.gemm.packing"):
        with pytest.raises(SystemExit):
            refit.main([dataset, *wrong])
        assert hint in capsys.readouterr().err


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
        n=1,
        c=c,
        h=side,
        w=side,
        k=k,
        r=size,
        s=size,
        stride=stride,
        padding=size // 2,
        groups=groups,
        precision="fp16",
        layout=layout,
    )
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
