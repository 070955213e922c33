"""Finding and reading models. There is a sample of each format, which later releases must still read."""

import gzip
import hashlib
import io
import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import lightgbm
import numpy as np
import pytest

from algosel.algorithms import registry
from algosel.algorithms.contract import Candidate
from algosel.errors import ArgumentError, FileError
from algosel.model.choice import features, lookup, store
from algosel.problem import Problem
from tests.support import toy_gpu
from tests.support.toy_gpu import DEVICE, SAMPLE_MODEL

PROBLEM = Problem(n=8, c=64, h=56, w=56, k=64, r=3, s=3)
SAMPLE_2 = SAMPLE_MODEL.with_name("model_v2")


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
        ({"version": 5}, "model.json has format version 5"),
        ({"margin": -1}, "the margin is -1"),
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
    low, high = model.intervals_us(PROBLEM, DEVICE, offered, predicted)
    np.testing.assert_allclose(np.transpose([low, predicted, high]), [recorded[each.id] for each in offered])
    assert "fp16" in model.novelty(Problem(**PROBLEM.to_dict() | {"precision": "fp16"}))[0]
    assert (
        set(model.description.kernels)
        == set(store.lightgbm_texts(SAMPLE_2))
        == {each.family for each in offered}
    )


def test_format_1_claims_no_intervals_and_no_novelty(offered):
    model = store.load(SAMPLE_MODEL)
    assert model.intervals_us(PROBLEM, DEVICE, offered, model.predict_us(PROBLEM, DEVICE, offered)) is None
    assert model.novelty(PROBLEM) == ()


def test_format_1s_single_lightgbm_text_is_read_as_its_two_stages(folder):
    rows = np.random.default_rng(0).normal(size=(100, 2))
    booster = lightgbm.train(
        {"verbosity": -1, "num_threads": 1}, lightgbm.Dataset(rows, rows.sum(axis=1)), 30
    )
    text = booster.model_to_string().replace("tree_sizes=", "unused=")
    (folder / store.LIGHTGBM).write_bytes(gzip.compress(json.dumps({"direct": text}).encode()))
    parts = store.lightgbm_texts(folder)["direct"]
    coarse, fine = (lightgbm.Booster(model_str=part.text) for part in parts)
    assert ([part.stage for part in parts], coarse.num_trees()) == ([0, 1], 24)
    np.testing.assert_allclose(coarse.predict(rows) + fine.predict(rows), booster.predict(rows))


@pytest.mark.parametrize(
    "content",
    [b"", b"text", gzip.compress(b"{}")[:-4], gzip.compress(b'{"direct": 1}')],
    ids=["empty", "text", "truncated", "foreign"],
)
def test_damaged_lightgbm_texts_are_named(folder, content):
    (folder / store.LIGHTGBM).write_bytes(content)
    with pytest.raises(FileError, match=r"mine/lightgbm\.json\.gz"):
        store.lightgbm_texts(folder)


def test_trees_are_not_used_on_details_that_mean_something_else(tmp_path, offered):
    folder = Path(shutil.copytree(SAMPLE_2, tmp_path / "two"))
    algorithms = json.loads((folder / "model.json").read_text())["algorithms"]
    edit_manifest(folder, algorithms=[each | {"details": ["gone"]} for each in algorithms])
    assert corrections(folder, offered[:1]) == pytest.approx([algorithms[0]["offset"]])
