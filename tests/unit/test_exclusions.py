"""A choice leaves out the algorithms that never won on such problems, and loses nothing by it."""

import copy
import json
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from algosel import measurements, selection
from algosel.algorithms import registry
from algosel.errors import FileError
from algosel.explanation.account import Explanation
from algosel.model.choice import features, store
from algosel.model.choice.exclusions import Exclusions
from algosel.model.choice.predictor import Model
from algosel.model.training import evaluation, losers, trainer
from algosel.model.training.samples import collect
from algosel.problem import Problem
from algosel.workloads import Layer
from tests.support import toy_gpu
from tests.support.toy_gpu import DEVICE, measure, problems, true_us, write

SAMPLE_3 = toy_gpu.SAMPLE_MODEL.with_name("model_v3")
NAMES = ["direct", "implicit_gemm", "winograd"]
USUAL = {"n": 8, "c": 64, "h": 56, "w": 56, "k": 64, "r": 3, "s": 3, "layout": "nhwc"}
PROBLEM = Problem(**USUAL)


@pytest.fixture(scope="module", autouse=True)
def toy_algorithms():
    with toy_gpu.registered():
        yield


def of_one_kind(layers, seed):
    return [each for each in problems(layers, seed) if each.r == 3 and min(each.c, each.k) > 8]


def samples_of(folder, drawn):
    return collect(measurements.read(write(folder, measure(drawn)))).samples


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return losers.Results.of(samples_of(tmp_path_factory.mktemp("data"), of_one_kind(2000, seed=0)))


def excluded(exclusions, problem):
    left_out, _ = exclusions.at(np.array(features.of_problem(problem), np.float32))
    return {name for name, is_out in zip(NAMES, left_out, strict=True) if is_out}


def excludes(model, problem=PROBLEM, device=DEVICE):
    contenders, offered = model.contenders(problem, device), registry.candidates(problem, device)[0]
    assert contenders and set(contenders) <= set(offered)
    return contenders != offered


def with_exclusions(folder, losing, present=NAMES):
    """The sample, but `losing` is said to lose everywhere."""
    model, wide = store.read(SAMPLE_3), np.full((len(losing), len(features.OF_PROBLEM)), np.inf, np.float32)
    loser = np.array([[name == each for name in NAMES] for each in losing])
    boxes = Exclusions(-wide, wide, loser, np.array([[name in present for name in NAMES]] * len(losing)))
    texts = {store.LIGHTGBM: (SAMPLE_3 / store.LIGHTGBM).read_bytes()}
    store.save(folder, Model(model.description, model.forest, boxes, folder, lambda: None), texts)
    return folder


def test_losers_are_learned_and_nearly_never_win_on_new_problems(results):
    exclusions = losers.learn(results, np.ones(len(results.values), bool), NAMES)
    new = of_one_kind(600, seed=1)
    left_out = [excluded(exclusions, each) for each in new]
    winners = [min(registry.candidates(p, DEVICE)[0], key=lambda each: true_us(p, each)).family for p in new]
    assert sum(map(bool, left_out)) > len(new) / 4
    assert sum(winner in out for winner, out in zip(winners, left_out, strict=True)) <= len(new) / 100
    assert excluded(exclusions, PROBLEM)
    for beyond in ({"n": 512}, {"precision": "fp16"}, {"stride": 2}):
        assert not excluded(exclusions, Problem(**USUAL | beyond))


def test_a_combination_of_kinds_that_training_lacked_is_in_no_box():
    def values(**changes):
        return np.array(features.of_problem(Problem(**USUAL | changes)), np.float32)

    count = losers.FEWEST_PROBLEMS
    rows = np.repeat([values(), values(stride=2, dilation=2)], count, axis=0)
    shares = {"direct": np.full(2 * count, 0.5), "implicit_gemm": np.ones(2 * count)}
    exclusions = losers.learn(losers.Results(rows, shares), np.ones(2 * count, bool), NAMES)
    assert [bool(exclusions.at(each)[0][0]) for each in (rows[0], rows[-1], rows.max(axis=0))] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("is_same_device", "count", "last_share", "is_kept"),
    [
        (True, 1, 0.5, True),
        (True, 50, 1.0, False),
        (False, losers.FEWEST_CONFIRMING - 1, 0.5, False),
        (False, losers.FEWEST_CONFIRMING, 0.5, True),
        (False, 50, 1.0, False),
    ],
)
def test_a_bases_box_is_kept_while_its_loser_goes_on_losing(is_same_device, count, last_share, is_kept):
    inside, outside = (np.array(features.of_problem(replace(PROBLEM, n=n)), np.float32) for n in (8, 9))
    box = Exclusions(inside[None], inside[None], np.array([[True, False]]), np.array([[True, True]]))
    heritage = losers.Heritage(box, ["winograd", "direct"], is_same_device)
    shares = {"winograd": np.array([1.0, *[0.0] * (count - 1), last_share]), "direct": np.ones(count + 1)}
    results = losers.Results(np.array([outside, *[inside] * count]), shares)
    kept = losers.learn(results, np.ones(count + 1, bool), NAMES, heritage)
    assert (kept is not None) == is_kept
    if is_kept:
        assert [mask.tolist() for mask in kept.at(inside)] == [[False, False, True], [True, False, False]]


def test_a_few_timings_on_top_of_a_model_keep_its_exclusions(tmp_path):
    samples, base = samples_of(tmp_path, problems(10, seed=3)), store.load(SAMPLE_3)
    assert excludes(trainer.adapt(samples, DEVICE, base, folds=0).model())
    assert trainer.adapt(samples, replace(DEVICE, key="another"), base, folds=0).exclusions is None


def test_too_few_problems_exclude_nothing(results):
    assert losers.learn(results, np.arange(len(results.values)) < losers.FEWEST_PROBLEMS - 1, NAMES) is None


def test_the_sample_of_format_3_still_gives_what_was_recorded_with_it():
    recorded, model = json.loads((SAMPLE_3 / "predictions.json").read_text()), store.load(SAMPLE_3)
    decision = selection.decide(PROBLEM, DEVICE, model=SAMPLE_3)
    assert {each.id: each.predicted_us for each in decision.candidates} == pytest.approx(recorded["times_us"])
    assert sorted({each.family for each in model.contenders(PROBLEM, DEVICE)}) == recorded["contenders"]
    assert set(store.lightgbm_texts(SAMPLE_3)) == set(NAMES) > set(recorded["contenders"])


def test_a_loser_is_costed_only_when_the_whole_ranking_is_read(tmp_path):
    folder, pointwise = with_exclusions(tmp_path, ["direct"], []), Problem(**USUAL | {"r": 1, "s": 1})
    with mock.patch.object(toy_gpu.Direct, "candidates", wraps=toy_gpu.Direct().candidates) as configs:
        decision = selection.decide(pointwise, DEVICE, model=folder)
        assert decision.chosen.startswith("implicit_gemm") and not configs.called
        assert [each.algorithm for each in decision.refused] == ["winograd"] and configs.called
    offered = registry.candidates(pointwise, DEVICE)[0]
    assert {each.id for each in decision.candidates} == {each.id for each in offered}
    assert copy.deepcopy(selection.decide(pointwise, DEVICE, model=folder)) == decision


def test_a_loser_that_is_predicted_to_win_is_held_behind_the_choice_and_scored_so(tmp_path):
    favourite = selection.decide(PROBLEM, DEVICE, model=SAMPLE_3).best
    folder = with_exclusions(tmp_path / "model", [favourite.family])
    decision = selection.decide(PROBLEM, DEVICE, model=folder)
    assert decision.candidates[0].id == decision.chosen != favourite.id

    accounts = Explanation(Layer("", "spatial", 1, PROBLEM), decision, DEVICE).accounts
    (held,) = [each for each in accounts if each.ranked.id == favourite.id]
    assert (held.factors[1].feature, held.factors[1].text) == ("exclusion", "held behind the choice")
    product = np.prod([each.factor for each in held.factors])
    assert favourite.cost.time_us * product == pytest.approx(held.ranked.predicted_us)

    (sample,) = samples_of(tmp_path / "data", [PROBLEM])
    scored = dict(zip(sample.ids, *evaluation.predict(store.load(folder), [sample]), strict=True))
    assert scored == {each.id: each.predicted_us for each in decision.candidates}


@pytest.mark.parametrize(
    "change", [{"workspace_limit": 1 << 20}, {"portable_only": True}, {"key": "another"}], ids=str
)
def test_nothing_is_excluded_on_a_device_unlike_that_of_training(change):
    model = store.load(SAMPLE_3)
    assert excludes(model)
    assert not excludes(model, device=replace(DEVICE, **change))


def test_nothing_is_excluded_where_a_usual_rival_cannot_run_or_none_is_left(tmp_path):
    rivalled = store.load(with_exclusions(tmp_path / "one", ["direct"]))
    assert excludes(rivalled)
    assert not excludes(rivalled, Problem(**USUAL | {"r": 5}))
    assert not excludes(store.load(with_exclusions(tmp_path / "all", NAMES)))


def test_a_list_of_algorithms_is_ranked_without_exclusions(tmp_path):
    favourite = selection.decide(PROBLEM, DEVICE, model=SAMPLE_3).best
    folder = with_exclusions(tmp_path, [favourite.family])
    assert selection.decide(PROBLEM, DEVICE, algorithm=NAMES, model=folder).chosen == favourite.id


def test_exclusions_over_features_that_are_gone_are_not_used(tmp_path):
    folder = shutil.copytree(SAMPLE_3, tmp_path / "old")
    path = folder / store.MANIFEST
    path.write_text(path.read_text().replace('"intensity"', '"gone"'))
    assert not excludes(store.load(folder))


def test_exclusions_that_do_not_fit_the_model_are_named(tmp_path):
    model = store.read(SAMPLE_3)
    model.exclusions = replace(model.exclusions, loser=model.exclusions.loser[:, 1:])
    store.save(tmp_path, model, {})
    with pytest.raises(FileError, match=r"forest\.npz.*exclusions do not fit"):
        store.load(tmp_path)
