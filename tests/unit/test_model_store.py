"""Finding and reading models. There is a sample of each format, which later releases must still read."""

import gzip
import hashlib
import io
import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from algosel import selection
from algosel.algorithms import registry
from algosel.algorithms.contract import Candidate
from algosel.errors import ArgumentError, FileError
from algosel.explanation.account import Explanation
from algosel.model.choice import features, lookup, store
from algosel.problem import Problem
from tests.support import toy_gpu
from tests.support.toy_gpu import DEVICE, SAMPLE_MODEL

PROBLEM = Problem(n=8, c=64, h=56, w=56, k=64, r=3, s=3)
SAMPLE_2 = toy_gpu.sample_model(2)


@pytest.fixture
def offered():
    with toy_gpu.registered():
        return registry.candidates(PROBLEM, DEVICE)[0]


@pytest.fixture
def folder(tmp_path):
    return copy_sample(tmp_path / "mine")


def copy_sample(folder):
    return Path(shutil.copytree(SAMPLE_MODEL, folder))


def edit_manifest(folder, **changes):
    path = folder / "model.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def corrections(folder, candidates):
    predicted = store.load(folder).predict_us(PROBLEM, DEVICE, candidates)
    return np.log(predicted / [each.cost.time_us for each in candidates])


def test_the_sample_still_gives_the_predictions_recorded_with_it(offered):
    recorded = json.loads((SAMPLE_MODEL / "predictions.json").read_text())
    predicted = store.load(SAMPLE_MODEL).predict_us(PROBLEM, DEVICE, offered)
    assert dict(zip([each.id for each in offered], predicted, strict=True)) == pytest.approx(recorded)


def test_only_the_shortlist_goes_through_the_fine_trees(tmp_path, offered):
    none, three = copy_sample(tmp_path / "none"), copy_sample(tmp_path / "three")
    edit_manifest(none, shortlist=0)
    edit_manifest(three, shortlist=3)
    expected = corrections(none, offered)
    fastest = store.load(none).predict_us(PROBLEM, DEVICE, offered).argsort()[:3]
    expected[fastest] = corrections(SAMPLE_MODEL, offered)[fastest]
    assert not np.array_equal(expected, corrections(none, offered))
    np.testing.assert_array_equal(corrections(three, offered), expected)


def test_an_algorithm_added_later_gets_its_estimate_times_the_typical_correction(offered):
    class Newer(toy_gpu.Direct):
        name = "direct_newer"

    newcomer = Candidate(Newer(), offered[0].config, offered[0].cost)
    *known, new = corrections(SAMPLE_MODEL, [*offered, newcomer])
    assert new == pytest.approx(store.load(SAMPLE_MODEL).description.default_offset)
    np.testing.assert_array_equal(known, corrections(SAMPLE_MODEL, offered))


def test_a_feature_added_later_changes_nothing(folder, offered, monkeypatch):
    before = corrections(SAMPLE_MODEL, offered)
    wider = np.insert(features.matrix(PROBLEM, DEVICE, offered), 0, 7, axis=1)
    monkeypatch.setattr(features, "NAMES", ("newer", *features.NAMES))
    monkeypatch.setattr(features, "matrix", lambda *_: wider)
    np.testing.assert_array_equal(corrections(folder, offered), before)


def test_trees_whose_features_are_gone_give_way_to_their_algorithms_offset(folder, offered):
    description = store.load(SAMPLE_MODEL).description
    edit_manifest(folder, features=[f"old_{name}" for name in description.features])
    offsets = {each.name: each.offset for each in description.algorithms}
    assert corrections(folder, offered) == pytest.approx([offsets[each.algorithm.name] for each in offered])


def test_a_configuration_may_gain_fields_but_not_swap_them(offered):
    @dataclass(frozen=True)
    class Longer(toy_gpu.Tile):
        stages: int

    @dataclass(frozen=True)
    class Swapped:
        filters: int
        pixels: int

    first = offered[0]
    longer = replace(first, config=Longer(first.config.pixels, first.config.filters, 3))
    swapped = replace(first, config=Swapped(first.config.filters, first.config.pixels))
    offset = store.load(SAMPLE_MODEL).description.algorithms[0].offset
    expected = [corrections(SAMPLE_MODEL, [first])[0], offset]
    assert corrections(SAMPLE_MODEL, [longer, swapped]) == pytest.approx(expected)


def test_a_model_is_read_once_until_it_changes(folder):
    assert lookup.find(DEVICE, folder) is lookup.find(DEVICE, folder)
    edit_manifest(folder, device_name="Another")
    assert lookup.find(DEVICE, folder).description.device_name == "Another"


def test_a_model_for_another_kind_of_device_is_refused(folder):
    with pytest.raises(ArgumentError, match=r"mine was trained for a cuda device \(Toy GPU\).* a cpu device"):
        lookup.find(replace(DEVICE, kind="cpu"), folder)


@pytest.mark.parametrize("name", ["model.json", "forest.npz"])
@pytest.mark.parametrize("damage", ["missing", "empty", "truncated", "foreign"])
def test_a_damaged_file_is_named(folder, name, damage):
    content = (folder / name).read_bytes()
    (folder / name).unlink()
    if damage != "missing":
        left = {"empty": b"", "truncated": content[: len(content) // 2], "foreign": b'{"learner": 1}'}
        (folder / name).write_bytes(left[damage])
    with pytest.raises(FileError, match=f"mine/{name}"):
        lookup.find(DEVICE, folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 6}, "model.json has format version 6"),
        ({"base": "h1"}, "model.json builds on the shipped model h1: cannot read"),
        ({"base": "h200"}, "model.json builds on the shipped model h200: that cannot be its base"),
        ({"base": "cpu"}, "that cannot be its base"),
        ({"base": 3}, "model.json is damaged"),
        ({"version": "one"}, "model.json is damaged"),
        ({"algorithms": [{"name": "direct"}]}, "model.json is damaged: it lacks the entry 'config_fields'"),
        ({"default_offset": float("nan")}, "model.json is damaged"),
        ({"algorithms": []}, "forest.npz does not have the algorithms and features"),
        ({"features": ["n"]}, "forest.npz does not have the algorithms and features"),
    ],
)
def test_a_manifest_that_makes_no_sense_is_named(folder, changes, message):
    edit_manifest(folder, **changes)
    with pytest.raises(FileError, match=message):
        store.load(folder)


def test_pickled_arrays_are_not_loaded(folder):
    packed = io.BytesIO()
    with np.load(folder / "forest.npz") as arrays:
        np.savez(packed, **{**arrays, "roots": arrays["roots"].astype(object)})
    (folder / "forest.npz").write_bytes(packed.getvalue())
    edit_manifest(folder, forest_sha256=hashlib.sha256(packed.getvalue()).hexdigest())
    with pytest.raises(FileError, match=r"forest\.npz is not an algosel forest.*allow_pickle"):
        store.load(folder)


def test_another_programs_manifest_is_not_overwritten(tmp_path):
    (tmp_path / "model.json").write_text('{"learner": 1}')
    with pytest.raises(FileError, match="does not describe an algosel model"):
        store.check_destination(tmp_path)


def test_the_sample_of_format_2_still_gives_what_was_recorded_with_it(offered):
    recorded, model = json.loads((SAMPLE_2 / "predictions.json").read_text()), store.load(SAMPLE_2)
    predicted = model.predict_us(PROBLEM, DEVICE, offered)
    low, high = model.intervals_us(features.signatures(PROBLEM, offered), predicted)
    np.testing.assert_allclose(np.transpose([low, predicted, high]), [recorded[each.id] for each in offered])
    assert "fp16" in model.novelty(Problem(**PROBLEM.to_dict() | {"precision": "fp16"}))[0]
    assert set(model.description.kernels) == {each.family for each in offered}
    assert (
        "image depth, 8,"
        in model.novelty(Problem(**PROBLEM.to_dict() | {"d": 8, "stride": 1, "padding": 0, "dilation": 1}))[0]
    )


@pytest.mark.parametrize("version", [3, 4])
def test_the_samples_with_exclusions_and_a_margin_still_give_what_was_recorded(version):
    folder = toy_gpu.sample_model(version)
    with toy_gpu.registered():
        decision = selection.decide(replace(PROBLEM, layout="nhwc", weight_layout=None), DEVICE, model=folder)
    recorded = json.loads((folder / "predictions.json").read_text())["times_us"]
    assert {each.id: each.predicted_us for each in decision.candidates} == pytest.approx(recorded)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("direction", ["forward", "input_grad"])
def test_the_sample_of_format_5_still_gives_what_was_recorded_with_it(direction):
    folder, problem = toy_gpu.sample_model(5), replace(PROBLEM, direction=direction)
    recorded = json.loads((folder / "predictions.json").read_text())[direction]
    with toy_gpu.registered(gradients=True):
        decision = selection.decide(problem, DEVICE, model=folder)
        strongest = Explanation(None, decision, DEVICE).chosen.factors[1]
    found = [(each.predicted_us, *each.interval_us) for each in decision.candidates]
    np.testing.assert_allclose(found, [recorded["times_us"][each.id] for each in decision.candidates])
    assert [strongest.feature, pytest.approx(strongest.factor)] == recorded["strongest"]
    assert not decision.cautions


@pytest.mark.parametrize("version", [2, 3, 4])
def test_an_older_model_predicts_the_same_once_it_is_saved_anew(tmp_path, offered, version):
    folder = Path(shutil.copytree(toy_gpu.sample_model(version), tmp_path / "mine"))
    before, old = corrections(folder, offered), store.read(folder)
    store.save(folder, old, {})
    assert not (folder / store.LIGHTGBM).exists()
    np.testing.assert_allclose(corrections(folder, offered), before, atol=1e-3)
    np.testing.assert_equal(store.load(folder).seen.columns, old.seen.in_order())


def test_format_1_claims_no_intervals_and_no_novelty(offered):
    model = store.load(SAMPLE_MODEL)
    assert (
        model.intervals_us(features.signatures(PROBLEM, offered), model.predict_us(PROBLEM, DEVICE, offered))
        is None
    )
    assert model.novelty(PROBLEM) == ()


@pytest.mark.filterwarnings("error")
def test_format_1s_single_lightgbm_text_gives_the_counts_of_both_stages(tmp_path):
    path = Path(shutil.copytree(SAMPLE_2, tmp_path / "mine"), store.LIGHTGBM)
    single = {
        name: parts[0][1].partition("\nTree=")[0]
        + "".join(text[text.index("\nTree=") :] for _, text in parts)
        for name, parts in json.loads(gzip.decompress(path.read_bytes())).items()
    }
    path.write_bytes(gzip.compress(json.dumps(single).encode()))
    signature = store.load(SAMPLE_2).description.algorithms[0].signature
    found, expected = (store.load(each).trees_of(signature, True).count for each in (path.parent, SAMPLE_2))
    assert found.any() and np.array_equal(found, expected)


def test_trees_are_not_used_on_details_that_mean_something_else(tmp_path, offered):
    folder = Path(shutil.copytree(SAMPLE_2, tmp_path / "two"))
    algorithms = json.loads((folder / "model.json").read_text())["algorithms"]
    edit_manifest(folder, algorithms=[each | {"details": ["gone"]} for each in algorithms])
    assert corrections(folder, offered[:1]) == pytest.approx([algorithms[0]["offset"]])
