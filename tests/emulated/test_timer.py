"""The GPU timer and the meter's rules, on a fake driver that runs the timer's kernels in the emulator."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from algosel.backends.cuda.probes import Arena
from algosel.errors import BackendError
from algosel.problem import DIRECTIONS, Problem
from algosel.sweep.meter import Meter, Request
from tests.support.fake_driver import DEVICE, FakeDriver, scripted

SMALL = Problem(n=1, c=2, h=5, w=5, k=3, r=3, s=3, padding=1, precision="fp16")
VOLUME = {"n": 2, "c": 4, "d": 4, "h": 3, "w": 5, "k": 6, "t": 2, "r": 3, "s": 2, "groups": 2}
SAMPLED = Problem(n=3, c=8, h=15, w=13, k=9, r=1, s=1, precision="fp16", layout="nhwc")


@pytest.fixture
def gpu(monkeypatch):
    return FakeDriver().install(monkeypatch)


def statuses(results):
    return [result.status for result in results]


def test_neither_the_launch_of_a_graph_nor_reading_the_clock_counts(gpu):
    times_us = [2.0, 2.1, 30.0, 700.0, 9000.0]
    results = Meter(DEVICE).measure(SMALL, [scripted(time_us, estimate_us=5) for time_us in times_us])
    assert [result.time_us for result in results] == pytest.approx(times_us)
    assert not gpu.graphs
    assert not gpu.executables


@pytest.mark.parametrize(("time_us", "copies"), [(2.0, 16), (50.0, 5), (400.0, 2)])
def test_calls_rotate_over_inputs_and_weights(gpu, time_us, copies):
    Meter(DEVICE).measure(SMALL, [scripted(time_us)])
    assert len({x for _, x, _ in gpu.calls}) == len({w for _, _, w in gpu.calls}) == copies


@pytest.mark.parametrize(
    "problem",
    [
        Problem(n=2, c=6, h=9, w=8, k=4, r=3, s=2, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
        Problem(n=1, c=5, h=6, w=7, k=3, r=2, s=4, padding="same", layout="nhwc", weight_layout="nchw"),
        replace(SMALL, precision="bf16", weight_layout="nhwc", bias=True, activation="gelu"),
        Problem(n=1, c=40, h=3, w=3, k=1, r=3, s=3, precision="fp16", bias=True),
        replace(SAMPLED, precision="tf32", activation="relu"),
        Problem(
            **VOLUME, stride=(2, 1, 3), padding=(2, 0, 1), dilation=(2, 1, 1), bias=True, activation="relu"
        ),
        Problem(**VOLUME, padding="same", precision="bf16", layout="nhwc", bias=True),
        Problem(**VOLUME, stride=2, layout="nhwc", weight_layout="nchw"),
    ],
    ids=str,
)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_right_output_passes(gpu, problem, direction):
    activation = None if direction == "weight_grad" else problem.activation
    problem = replace(problem, direction=direction, activation=activation)
    assert Meter(DEVICE).measure(problem, [scripted(300.0)])[0].status == "ok"


@pytest.mark.parametrize(
    ("mistake", "note"),
    [
        ("corner", "peak"),
        ("scale", "L2 error 0.002"),
        ("race", "peak"),
        ("gap", "unwritten"),
        ("underrun", "outside"),
        ("overrun", "outside"),
    ],
)
def test_a_wrong_output_is_caught_after_a_right_one(gpu, mistake, note):
    right, wrong = Meter(DEVICE).measure(SAMPLED, [scripted(300.0), scripted(301.0, mistake)])
    assert (right.status, wrong.status) == ("ok", "wrong")
    assert note in wrong.note
    assert math.isnan(wrong.time_us)


@pytest.mark.parametrize(
    "problem",
    [
        replace(SAMPLED, direction="input_grad", k=4, c=9, stride=2, bias=True),
        Problem(n=1, c=12, h=5, w=6, k=9, r=4, s=4, precision="fp16", direction="weight_grad"),
        replace(SMALL, k=6, direction="weight_grad", bias=True),
    ],
    ids=str,
)
def test_a_wrong_gradient_is_caught_and_so_is_that_of_the_bias(gpu, problem):
    notes = {"": "", "corner": "peak", "gap": "unwritten", "underrun": "outside", "overrun": "outside"}
    results = Meter(DEVICE).measure(problem, [scripted(6000.0, mistake) for mistake in notes])
    assert statuses(results) == ["ok", *["wrong"] * 4]
    assert all(note in result.note for note, result in zip(notes.values(), results, strict=True))


@pytest.mark.parametrize(
    "problem",
    [replace(SAMPLED, bias=True), Problem(**VOLUME, stride=2, layout="nhwc", direction="input_grad")],
    ids=str,
)
def test_the_check_adds_the_residual_before_the_activation(gpu, problem):
    problem = replace(problem, residual=True, activation="leaky_relu(0.2)")
    results = Meter(DEVICE).measure(problem, [scripted(300.0), scripted(301.0, "corner")])
    assert statuses(results) == ["ok", "wrong"]


def test_a_long_sum_is_shared_by_a_block(gpu):
    problem = Problem(n=3, c=1, h=41, w=40, k=2, r=2, s=1, direction="weight_grad", bias=True)
    assert statuses(Meter(DEVICE).measure(problem, [scripted(6000.0)])) == ["ok"]


def test_operands_are_normal(gpu):
    Meter(DEVICE).timer.stage(SAMPLED, 0)
    copies = Arena.of(SAMPLED, 0, DEVICE).places["input"]
    x = gpu.pool[copies.start : copies.stop].view(np.float16).astype(float)
    assert [x.mean(), x.std(), (x**4).mean() / 3, x[1:] @ x[:-1] / x.size] == pytest.approx(
        [0, 1, 1, 0], abs=0.04
    )


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_pool_has_room_for_the_operands_of_any_problem(direction):
    sizes = {"n": 2, "c": 3, "d": 5, "h": 9, "w": 9, "k": 4, "t": 2, "r": 3, "s": 3}
    problem = Problem(**sizes, direction=direction, bias=True, residual=direction != "weight_grad")
    arena = Arena.of(problem, 0, DEVICE)
    places = {
        (offset, offset + operand.size_bytes)
        for copy in range(arena.copies)
        for offset, operand in zip(arena.offsets(copy), problem.operands, strict=True)
    }
    assert len(places) == arena.copies * (2 + problem.residual) + 2
    assert all(one[1] <= other[0] for one, other in pairwise([*sorted(places), (arena.workspace, None)]))


def test_a_refused_launch_is_a_result_and_the_rest_goes_on(gpu):
    results = Meter(DEVICE).measure(SMALL, [scripted(200.0), scripted(201.0, "launch"), scripted(202.0)])
    assert statuses(results) == ["ok", "failed", "ok"]
    assert "CUDA_ERROR_INVALID_VALUE" in results[1].note
    assert not gpu.graphs


def test_a_fault_is_raised_while_the_watcher_names_its_candidate(gpu):
    watched = []
    candidates = [scripted(4.0), scripted(3.0, "fault"), scripted(2.0)]
    with pytest.raises(BackendError, match="ILLEGAL_ADDRESS"):
        Meter(DEVICE).answer(Request(SMALL, candidates), lambda index, loading: watched.append(index))
    assert watched == [2, 1]


def test_hopeless_candidates_are_cut_or_not_run(gpu):
    loads = []
    candidates = [
        *(scripted(time_us) for time_us in (100.0, 200.0, 500.0, 6000.0)),
        scripted(400.0, family="fft", loads=loads),
    ]
    results = Meter(DEVICE).measure(SMALL, candidates, full=False)
    assert statuses(results) == ["ok", "ok", "cut", "cut", "cut"]
    assert [each.time_us for each in results] == pytest.approx(
        [100, 200, 500, math.nan, math.nan], nan_ok=True
    )
    assert not loads


def test_a_problem_timed_in_full_has_every_family(gpu):
    candidates = [
        *(scripted(time_us) for time_us in (100.0, 2000.0, 9000.0)),
        scripted(9001.0, family="winograd"),
        *(scripted(time_us, family="fft", loads=[]) for time_us in (800.0, 900.0)),
    ]
    assert statuses(Meter(DEVICE).measure(SMALL, candidates)) == ["ok", "ok", "cut", "ok", "ok", "cut"]


def test_estimates_that_are_all_too_high_skip_nothing(gpu):
    candidates = [scripted(200.0 - index, estimate_us=9000 + index) for index in range(4)]
    assert statuses(Meter(DEVICE).measure(SMALL, candidates, full=False)) == ["ok"] * 4


def test_the_pool_is_allocated_once_and_a_problem_too_large_fails_alone(gpu):
    meter = Meter(DEVICE)
    for problem in (SMALL, SAMPLED):
        meter.measure(problem, [scripted(300.0)])
    assert gpu.allocations == 1
    (result,) = meter.measure(replace(SMALL, n=10**6), [scripted(300.0)])
    assert result.status == "failed"
    assert "OUT_OF_MEMORY" in result.note
    assert meter.measure(SMALL, [scripted(300.0)])[0].status == "ok"
    meter.timer.close()
    assert gpu.pool is None


def calls_of(gpu, candidates):
    return [sum(script == each.config for script, _, _ in gpu.calls) for each in candidates]


def test_predicted_contenders_are_never_cut_and_need_no_first_call(gpu):
    candidates = [
        scripted(100.0),
        scripted(110.0),
        scripted(900.0),
        scripted(120.0, "corner"),
        scripted(9000.0),
    ]
    results = Meter(DEVICE).answer(Request(SMALL, candidates, full=False, predicted_us=[20, 21, 22, 23, 900]))
    assert statuses(results) == ["ok", "ok", "ok", "wrong", "cut"]
    assert [each.time_us for each in results[:3]] == pytest.approx([100, 110, 900])
    # Predictions that are all five times too low do not change the calls of a round.
    assert calls_of(gpu, candidates) == [2 + 2 * 2, 2 * 2, 2 * 2, 2 * 2, 0]
    assert not gpu.executables


def test_a_favourite_needs_no_first_call_where_it_could_not_change_the_calls_of_a_round(gpu):
    meter, loads, watched = Meter(DEVICE), [], []
    meter.measure(SMALL, [scripted(300.0)])
    candidates = [scripted(2.0), scripted(2.1, "corner"), scripted(2.2, loads=loads), scripted(90.0)]
    request = Request(SMALL, candidates, full=False, predicted_us=[3, 3.1, 3.2, 30])
    results = meter.answer(request, lambda *told: watched.append(told))
    assert statuses(results) == ["ok", "wrong", "ok", "cut"]
    assert [results[index].time_us for index in (0, 2, 3)] == pytest.approx([2, 2.2, 90])
    assert calls_of(gpu, candidates) == [32, 32, 32, 1]
    assert (len(loads), (2, True) in watched, gpu.executables) == (1, True, {})


def test_a_favourite_that_fails_leaves_the_other_contenders_their_times(gpu):
    candidates = [scripted(200.0, "launch"), scripted(210.0), scripted(220.0)]
    results = Meter(DEVICE).answer(Request(SMALL, candidates, full=False, predicted_us=[1, 2, 3]))
    assert statuses(results) == ["failed", "ok", "ok"]
    assert [each.time_us for each in results[1:]] == pytest.approx([210, 220])


def test_candidates_in_a_tie_with_the_best_get_more_passes(gpu):
    candidates = [scripted(150.0), scripted(153.0), scripted(170.0)]
    Meter(DEVICE).measure(SMALL, candidates)
    assert calls_of(gpu, candidates) == [2 + 3 * 6, 1 + 3 * 6, 1 + 6]
