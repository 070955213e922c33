"""Every CPU candidate in the registry, against the float64 reference."""

import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from algosel import reference
from algosel.algorithms import registry
from algosel.algorithms.contract import FAMILIES
from algosel.backends import cpu
from algosel.backends.cpu import blas, storage
from algosel.errors import ArgumentError
from algosel.problem import ACTIVATIONS, LAYOUTS, PRECISIONS, Problem

CPU = cpu.describe()
GUARD = 64


def random_problem(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def pair(*choices):
        return pick(*choices), pick(*choices)

    while True:
        groups = pick(1, 1, 2, 5, 12)
        general = {"r": pick(1, 2, 3, 5), "s": pick(1, 2, 3, 7), "dilation": pair(1, 1, 2, 3)}
        geometry = pick(
            {"r": 1, "s": 1},
            {"r": 3, "s": 3, "padding": pair(0, 1, 1, 4)},
            {**general, "padding": "same"},
            {**general, "padding": pair(0, 1, 2, 6), "stride": pair(1, 2, 2, 3, 4)},
            {**general, "padding": pair(0, 1, 2, 6), "stride": pair(1, 2, 2, 3, 4)},
        )
        try:
            problem = Problem(
                n=pick(1, 2, 5),
                c=groups * pick(1, 1, 3, 8, 19),
                k=groups * pick(1, 1, 2, 7, 16),
                h=pick(1, 4, 7, 18, 33),
                w=pick(1, 5, 8, 21, 45),
                groups=groups,
                **geometry,
                precision=pick("fp32", *PRECISIONS),
                layout=pick(*LAYOUTS),
                weight_layout=pick(*LAYOUTS),
                bias=pick(False, True),
                activation=pick(None, *ACTIVATIONS),
            )
        except ArgumentError:
            continue
        if np.prod(problem.output_shape) >= 1024 and problem.flops < 3e7:
            return problem


def operands(problem, rng, positive=False):
    """Read-only x, w and bias whose sums are of order one, so that every activation has work to do."""
    draw = rng.random if positive else rng.standard_normal

    def stored(shape, layout, scale):
        array = storage.empty(shape, layout, problem.precision)
        array[...] = storage.to_storage(draw(shape) * scale, problem.precision)
        array.flags.writeable = False
        return array

    x = stored(problem.input_shape, problem.layout, 1)
    w = stored(problem.weight_shape, problem.weight_layout, problem.terms ** (-1 if positive else -0.5) * 3)
    return x, w, storage.to_storage(draw(problem.k), problem.precision) if problem.bias else None


def run(problem, plan, arrays):
    """The result as float32, written over NaN and between guard bands."""
    n, k, p, q = problem.output_shape
    memory = storage.to_storage(np.full(n * k * p * q + 2 * GUARD, np.nan), problem.precision)
    out = memory[GUARD:-GUARD]
    out = (
        out.reshape(n, k, p, q) if problem.layout == "nchw" else out.reshape(n, p, q, k).transpose(0, 3, 1, 2)
    )
    plan(dict(zip(("input", "weight", "bias"), arrays, strict=True), output=out))
    assert np.isnan(storage.to_float32(np.r_[memory[:GUARD], memory[-GUARD:]], problem.precision)).all()
    return storage.to_float32(out, problem.precision)


def check_all(problem, device=CPU, positive=False, seed=0):
    arrays = operands(problem, np.random.default_rng(seed), positive)
    values = [storage.to_float32(array, problem.precision) for array in arrays if array is not None]
    expected = reference.convolve(problem, *values)
    candidates, _ = registry.candidates(problem, device)
    assert len({candidate.id for candidate in candidates}) == len(candidates) > 0
    for candidate in candidates:
        errors = reference.errors(run(problem, candidate.plan(problem, device), arrays), expected)
        assert errors.within(reference.error_bound(problem, candidate.family)), (str(problem), candidate.id)
        assert 0 < candidate.cost.fill <= 1 and candidate.cost.time_us > 0
    return candidates


@pytest.mark.parametrize("seed", range(200))
def test_random_problems(seed):
    check_all(random_problem(np.random.default_rng(seed)), positive=seed % 2, seed=seed)


@pytest.mark.parametrize("seed", range(200, 280))
def test_random_problems_in_small_blocks(seed):
    problem = random_problem(np.random.default_rng(seed))
    limit = 4 * problem.weight_bytes + (problem.input_bytes + problem.output_bytes) // (1 + seed % 8)
    check_all(problem, replace(CPU, workspace_limit=limit), positive=seed % 2, seed=seed)


@pytest.mark.parametrize("seed", range(280, 340))
def test_a_residual_apart_from_the_result_and_in_it(seed):
    rng = np.random.default_rng(seed)
    problem = replace(random_problem(rng), residual=True)
    device = replace(CPU, workspace_limit=4 * problem.weight_bytes + problem.output_bytes // (1 + seed % 4))
    x, w, bias = operands(problem, rng)
    residual = storage.empty(problem.output_shape, problem.layout, problem.precision)
    residual[...] = storage.to_storage(rng.standard_normal(residual.shape), problem.precision)
    residual.flags.writeable = False
    values = [
        storage.to_float32(each, problem.precision) for each in (x, w, bias, residual) if each is not None
    ]
    (expected,) = reference.compute(problem, *values)
    for candidate in registry.candidates(problem, device)[0]:
        plan, arrays = candidate.plan(problem, device), {"input": x, "weight": w, "bias": bias}
        apart, shared = np.zeros_like(residual), residual.copy("K")
        plan(arrays | {"residual": residual, "output": apart})
        plan(arrays | {"residual": shared, "output": shared})
        errors = reference.errors(storage.to_float32(apart, problem.precision), expected)
        assert errors.within(reference.error_bound(problem, candidate.family)), (str(problem), candidate.id)
        assert np.array_equal(apart, shared), (str(problem), candidate.id)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape",
    [
        {"c": 1820, "h": 8, "w": 8, "k": 32, "r": 3, "s": 3},
        {"c": 16_384, "h": 6, "w": 6, "k": 32, "r": 1, "s": 1},
        {"c": 2, "h": 74, "w": 74, "k": 2, "r": 51, "s": 51, "groups": 2},
        {"c": 262, "h": 5, "w": 5, "k": 266, "r": 3, "s": 3, "groups": 2},
    ],
)
def test_long_positive_sums_and_wide_groups(shape, layout):
    check_all(Problem(n=1, **shape, layout=layout, bias=True), positive=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_family_splits_its_work_under_a_limit(layout):
    problem = Problem(n=2, c=4, h=6, w=300, k=6, r=3, s=3, groups=2, padding=1, layout=layout)
    candidates = check_all(problem, replace(CPU, workspace_limit=16_000))
    assert {candidate.family for candidate in candidates} == set(FAMILIES)


def test_direct_takes_any_geometry_without_workspace():
    far = 10**9
    problem = Problem(n=1, c=2, h=1, w=1, k=1, r=2, s=2, padding=far, stride=far, dilation=far)
    (candidate,), _ = registry.candidates(problem, replace(CPU, workspace_limit=0))
    arrays = np.ones((1, 2, 1, 1), np.float32), np.arange(8, dtype=np.float32).reshape(1, 2, 2, 2), None
    assert run(problem, candidate.plan(problem, CPU), arrays).tolist() == [[[[10, 8], [6, 4]]]]


@pytest.mark.parametrize("limit", [1 << 20, 1 << 30])
@pytest.mark.parametrize(
    "options",
    [
        {"r": 3, "s": 3, "precision": "bf16", "activation": "silu", "bias": True},
        {"r": 3, "s": 3, "layout": "nhwc", "weight_layout": "nchw", "groups": 2},
        {"r": 5, "s": 5, "groups": 32, "stride": 2, "precision": "fp16", "layout": "nhwc"},
        {"r": 1, "s": 1, "activation": "gelu"},
    ],
)
def test_workspace_figures_cover_what_is_allocated(options, limit):
    problem, device = Problem(n=3, c=32, h=60, w=60, k=64, **options), replace(CPU, workspace_limit=limit)
    arrays = operands(problem, np.random.default_rng(0))
    out = storage.empty(problem.output_shape, problem.layout, problem.precision)
    for candidate in registry.candidates(problem, device)[0]:
        plan = candidate.plan(problem, device)
        by_role = dict(zip(("input", "weight", "bias"), arrays, strict=True), output=out)
        plan(by_role)  # imports what it needs
        with ThreadPoolExecutor(1) as fresh_thread:  # which has no scratch yet
            tracemalloc.start()
            fresh_thread.submit(plan, by_role).result()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        fixed = 1 << 20 if candidate.algorithm.name == "direct" else 1 << 17  # tiles; NumPy's loop buffers
        assert peak <= candidate.cost.workspace_bytes + fixed, candidate.id


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("groups", [1, 4])
def test_nan_stays_in_its_sample_and_out_of_later_calls(layout, groups):
    problem = Problem(
        n=3, c=4, h=7, w=7, k=4, r=3, s=3, padding=1, groups=groups, layout=layout, activation="relu"
    )
    x, w, _ = operands(problem, np.random.default_rng(0))
    spoilt = x.copy(order="K")
    spoilt[1, :, :4], spoilt[1, :, 4:] = np.nan, np.inf
    for candidate in registry.candidates(problem, CPU)[0]:
        plan = candidate.plan(problem, CPU)
        clean, result = run(problem, plan, (x, w, None)), run(problem, plan, (spoilt, w, None))
        assert np.isnan(result[1, :, :4]).all(), candidate.id
        assert np.array_equal(result[::2], clean[::2]), candidate.id
        assert np.array_equal(run(problem, plan, (x, w, None)), clean), candidate.id


def test_numpy_settings_are_left_alone():
    before = np.geterr(), np.getbufsize()
    check_all(Problem(n=1, c=1, h=34, w=34, k=1, r=3, s=3))
    assert (np.geterr(), np.getbufsize()) == before


def test_threads_share_a_plan():
    problem = Problem(n=2, c=16, h=20, w=20, k=16, r=3, s=3, padding=1)
    inputs = [operands(problem, np.random.default_rng(seed)) for seed in range(16)]
    with ThreadPoolExecutor(8) as pool:
        for candidate in registry.candidates(problem, CPU)[0]:
            plan = candidate.plan(problem, CPU)
            together = list(pool.map(run, [problem] * 16, [plan] * 16, inputs))
            assert np.array_equal(together, [run(problem, plan, each) for each in inputs]), candidate.id


@pytest.mark.parametrize("layout", LAYOUTS)
def test_without_access_to_sgemm(layout, monkeypatch):
    monkeypatch.setattr(blas, "_sgemm", lambda: None)
    candidates = check_all(Problem(n=2, c=6, h=12, w=12, k=8, r=3, s=3, groups=2, layout=layout))
    assert "implicit_gemm" in {candidate.family for candidate in candidates}


def test_costs_do_not_import_scipy(pytestconfig):
    script = (
        "import sys; from algosel.algorithms import registry; from algosel.backends import cpu;"
        "from algosel.problem import Problem;"
        "registry.candidates(Problem(n=1, c=4, h=9, w=9, k=4, r=3, s=3), cpu.describe());"
        "sys.exit('scipy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath).returncode == 0
