"""The features' contributions, and the words for them."""

import gzip
import json
import math
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import lightgbm
import numpy as np
import pytest

import algosel
from algosel import measurements, selection, workloads
from algosel.algorithms import registry
from algosel.device import H100
from algosel.explanation.account import Explanation
from algosel.model.choice import features, store
from algosel.model.explanation import vocabulary
from algosel.model.training import samples, trainer
from algosel.problem import DIRECTIONS, Problem
from tests.support import toy_gpu

PROBLEM = Problem(n=8, c=64, h=28, w=28, k=64, r=3, s=3, layout="nhwc")


def accounts(problem, device, model=None):
    return Explanation(None, selection.decide(problem, device, model=model), device).accounts


def assert_they_add_up(found):
    for each in found:
        product = math.prod(factor.factor for factor in each.factors)
        assert each.ranked.candidate.cost.time_us * product == pytest.approx(each.ranked.predicted_us)


@pytest.fixture(scope="module")
def toy_models(tmp_path_factory):
    """One trained from nothing, and one on top of it."""
    folder = tmp_path_factory.mktemp("toy")
    with toy_gpu.registered():
        data = toy_gpu.write(folder / "data", toy_gpu.measure(toy_gpu.problems(30, seed=0)))
        found = samples.collect(measurements.read([data])).samples
        trainer.save(folder / "first", trainer.adapt(found[:40], toy_gpu.DEVICE, None))
        trainer.save(
            folder / "second", trainer.adapt(found[40:], toy_gpu.DEVICE, store.load(folder / "first"))
        )
    return folder


@pytest.fixture
def old(tmp_path):
    shutil.copytree(toy_gpu.sample_model(4), tmp_path / "model")
    with toy_gpu.registered():
        yield tmp_path / "model"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["first", "second"])
def test_the_feature_that_the_estimate_ignores_is_named(toy_models, name):
    with toy_gpu.registered():
        found = accounts(PROBLEM, toy_gpu.DEVICE, toy_models / name)
        assert_they_add_up(found)
    baseline, strongest, *_ = next(each for each in found if each.algorithm == "direct").factors
    assert baseline.feature == "baseline" and "NHWC" in strongest.text and strongest.factor > 1.2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("device", ["h100", "cpu"])
def test_the_shipped_models_are_split_whatever_stage_a_candidate_reached(device):
    found = accounts(PROBLEM, selection.resolve_device(device))
    assert_they_add_up(found)
    assert any(len(each.factors) > 3 for each in found)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", [2, 3, 4])
def test_an_older_format_is_split_as_its_own_lightgbm_models_split_it(version):
    folder = toy_gpu.sample_model(version)
    with toy_gpu.registered():
        chosen = accounts(PROBLEM, toy_gpu.DEVICE, folder)[0]
        found = [math.log(each.factor) for each in chosen.factors[1:]]
    (row,) = features.matrix(PROBLEM, toy_gpu.DEVICE, [chosen.ranked.candidate])
    expected = np.zeros(len(row))
    for _, text in json.loads(gzip.decompress((folder / store.LIGHTGBM).read_bytes()))[chosen.algorithm]:
        booster = lightgbm.Booster(model_str=text)
        columns = [features.NAMES.index(name) for name in booster.feature_name()]
        expected[columns] += booster.predict(row[None, columns], pred_contrib=True, num_threads=1)[0, :-1]
    assert found and found == pytest.approx(sorted(expected[expected != 0], key=abs, reverse=True), abs=1e-6)


def _of_another_model(path):
    texts = json.loads(gzip.decompress(path.read_bytes()))
    path.write_bytes(gzip.compress(json.dumps(dict.fromkeys(texts, texts["winograd"])).encode()))


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: path.write_bytes(path.read_bytes()[:100]),
        lambda path: path.write_bytes(gzip.compress(b"{}")),
        lambda path: path.write_bytes(b"text"),
        lambda path: path.write_bytes(gzip.compress(b'{"direct": 1}')),
        _of_another_model,
    ],
)
def test_an_older_format_without_lightgbms_own_file_keeps_its_correction_whole(old, damage):
    damage(old / store.LIGHTGBM)
    found = accounts(PROBLEM, toy_gpu.DEVICE, old)
    with pytest.warns(RuntimeWarning, match=store.LIGHTGBM) as caught:
        assert_they_add_up(found)
    assert len(caught) == 1 and len(found[-1].factors) == 1


def test_an_explanation_imports_nothing_slow():
    script = """
import sys
from algosel.cli import run
run("explain --input 8x64x56x56 --weight 64x64x3x3 --device h100".split())
assert not {"lightgbm", "sklearn", "pandas", "matplotlib"} & set(sys.modules)
"""
    root = Path(algosel.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and ": algorithm (" in done.stdout


def test_every_feature_of_every_algorithm_has_plain_words():
    wordless, seen = set(), set()
    long_filter = Problem(n=1, c=8, h=1, w=50_000, k=8, r=1, s=5000, groups=8)
    few_channels = Problem(n=24, c=1, h=300, w=300, k=4, r=21, s=21)
    shapes = long_filter, few_channels, *(each.problem for each in workloads.load("networks")[::12])
    shapes += (replace(long_filter, s=4),)
    volume = Problem(n=1, c=8, d=6, h=6, w=6, k=8, t=3, r=3, s=3, precision="bf16")
    shapes += volume, replace(volume, stride=3), replace(volume, groups=8), replace(PROBLEM, precision="bf16")
    for device in (H100, selection.resolve_device("cpu")):
        for problem in (replace(each, direction=to) for each in shapes for to in DIRECTIONS):
            found = registry.candidates(problem, device)[0]
            rows = features.matrix(problem, device, found).tolist()
            for signature, row in dict(zip(features.signatures(problem, found), rows, strict=True)).items():
                seen.add(signature.algorithm)
                for feature, value in zip(features.NAMES, row, strict=True):
                    name, words = vocabulary.lookup(feature, signature)
                    _, text = vocabulary.describe(feature, signature, value)
                    assert "_" not in text and not re.search(r"(,\d{3}){3}", text), "a ratio to nothing"
                    is_spare_slot = name == feature and name.rpartition("_")[2].isdecimal()
                    if words is None and not is_spare_slot:
                        wordless.add(f"{signature.algorithm}: {name}")
    assert seen == {each.name for listed in registry.ALGORITHMS.values() for each in listed}
    assert not wordless, f"add words to algosel/model/explanation/vocabulary.py for {sorted(wordless)}"
