"""A choice sends only the candidates that may still win through the fine trees."""

import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from algosel import measurements, selection
from algosel.algorithms import registry
from algosel.explanation.account import Explanation
from algosel.model.choice import store
from algosel.model.choice.forest import Forest
from algosel.model.training import calibration, evaluation
from algosel.model.training.samples import collect
from algosel.problem import Problem
from algosel.workloads import Layer
from tests.support import toy_gpu
from tests.support.toy_gpu import DEVICE, measure, problems, write

SAMPLE_3, SAMPLE_4 = (toy_gpu.SAMPLE_MODEL.with_name(f"model_v{version}") for version in (3, 4))
PROBLEM = Problem(n=8, c=64, h=56, w=56, k=64, r=3, s=3, layout="nhwc")


@pytest.fixture(scope="module", autouse=True)
def toy_algorithms():
    with toy_gpu.registered():
        yield


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("data"), measure(problems(600, seed=5)))
    return collect(measurements.read(folder)).samples


def changed(**changes):
    model = store.read(SAMPLE_4)
    model.description = replace(model.description, **changes)
    return model


def choices(model, drawn):
    return [model.choose(each, DEVICE, registry.candidates(each, DEVICE)[0]).id for each in drawn]


def favourites(model, drawn):
    offered = [registry.candidates(each, DEVICE)[0] for each in drawn]
    return [own[model.predict_us(p, DEVICE, own).argmin()].id for p, own in zip(drawn, offered, strict=True)]


def test_the_sample_of_format_4_still_gives_what_was_recorded_with_it():
    recorded = json.loads((SAMPLE_4 / "predictions.json").read_text())
    decision = selection.decide(PROBLEM, DEVICE, model=SAMPLE_4)
    assert {each.id: each.predicted_us for each in decision.candidates} == pytest.approx(recorded["times_us"])
    assert store.load(SAMPLE_4).description.margin == recorded["margin"] > 0


def test_an_older_model_has_no_margin_and_chooses_its_least_prediction():
    model, drawn = store.load(SAMPLE_3), problems(100, seed=6)
    assert model.description.margin is None
    assert choices(model, drawn) == favourites(model, drawn)


def test_no_room_leaves_the_choice_to_the_coarse_trees_and_plenty_to_the_fine_ones():
    drawn = problems(100, seed=6)
    coarse, fine = favourites(changed(shortlist=0), drawn), favourites(changed(shortlist=99), drawn)
    assert choices(changed(margin=0.0), drawn) == coarse != fine
    assert choices(changed(margin=50.0, shortlist=99), drawn) == fine
    assert choices(changed(shortlist=0), drawn) == coarse


def test_a_learned_margin_spares_walks_and_hardly_changes_a_choice(samples):
    learned = changed(margin=calibration.margin(changed(), samples, np.ones(len(samples), bool)))
    drawn, walked, chosen = problems(200, seed=6), [], []
    for model in (learned, changed(margin=50.0)):
        with mock.patch.object(Forest, "predict", autospec=True, side_effect=Forest.predict) as predict:
            chosen.append(choices(model, drawn))
        walked.append(sum(len(call.args[1]) for call in predict.call_args_list if call.args[3].start))
    assert walked[0] < walked[1] / 2
    assert np.not_equal(*chosen).mean() <= 0.01


def test_few_problems_give_no_margin_but_a_fold_of_enough_does(samples):
    assert calibration.margin(changed(), samples[:200], np.ones(200, bool)) is None
    assert calibration.margin(changed(), samples[:1000], np.arange(1000) < 750) > 0


def test_a_candidate_that_the_margin_left_behind_is_not_said_to_be_excluded(tmp_path):
    model = changed(margin=0.0)
    model.exclusions = None
    store.save(tmp_path, model, {store.LIGHTGBM: (SAMPLE_4 / store.LIGHTGBM).read_bytes()})
    drawn = problems(100, seed=6)
    pairs = zip(drawn, choices(model, drawn), favourites(model, drawn), strict=True)
    problem, favourite = next((each, favourite) for each, chosen, favourite in pairs if chosen != favourite)
    decision = selection.decide(problem, DEVICE, model=tmp_path)
    accounts = Explanation(Layer("", "spatial", 1, problem), decision, DEVICE).accounts
    (held,) = [each.factors[1] for each in accounts if each.ranked.id == favourite]
    assert (held.feature, held.text) == ("shortlist", "held behind the choice")


def test_a_model_is_scored_on_the_decisions_that_its_margin_leads_to(samples, tmp_path):
    store.save(tmp_path, changed(margin=0.0), {})
    model, some = store.load(tmp_path), samples[:200]
    decisions = [selection.decide(each.problem, DEVICE, model=tmp_path) for each in some]
    assert [each.chosen for each in decisions] != favourites(model, [each.problem for each in some])
    for sample, times_us, decision in zip(some, evaluation.predict(model, some), decisions, strict=True):
        assert sample.ids[times_us.argmin()] == decision.chosen == decision.candidates[0].id
