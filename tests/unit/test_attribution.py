"""LightGBM's contributions, and the words for them."""

import gzip
import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import algosel
from algosel import measurements, selection, workloads
from algosel.algorithms import registry
from algosel.device import H100
from algosel.explanation.account import Explanation
from algosel.model.choice import features, store
from algosel.model.explanation import attribution, vocabulary
from algosel.model.training import samples, trainer
from algosel.problem import Problem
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
def toy(toy_models, tmp_path):
    shutil.copytree(toy_models / "first", tmp_path / "model")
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
def test_a_time_that_a_stored_winner_raised_says_so(toy):
    chosen = accounts(PROBLEM, toy_gpu.DEVICE, toy)[0]
    factors = chosen.explanation.attribution.factors(
        chosen.ranked.id, 2 * chosen.ranked.predicted_us, has_winner=True
    )
    assert (factors.pop(1).factor, factors) == (2, chosen.factors)


def _of_another_model(path):
    texts = json.loads(gzip.decompress(path.read_bytes()))
    path.write_bytes(gzip.compress(json.dumps(dict.fromkeys(texts, texts["winograd"])).encode()))


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: path.write_bytes(path.read_bytes()[:100]),
        lambda path: path.write_bytes(gzip.compress(b"{}")),
        _of_another_model,
    ],
)
def test_without_lightgbms_own_file_the_correction_stays_whole(toy, damage):
    damage(toy / store.LIGHTGBM)
    found = accounts(PROBLEM, toy_gpu.DEVICE, toy)
    with pytest.warns(RuntimeWarning, match=store.LIGHTGBM) as caught:
        assert_they_add_up(found)
    assert len(caught) == 1 and len(found[-1].factors) == 1


def test_without_lightgbm_the_correction_stays_whole(toy, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    monkeypatch.setattr(attribution, "_lightgbm", attribution._lightgbm.__wrapped__)
    with pytest.warns(RuntimeWarning, match="lightgbm"):
        assert_they_add_up(accounts(PROBLEM, toy_gpu.DEVICE, toy))


def test_lightgbm_comes_without_its_slow_companions_and_whole_for_the_next_importer():
    script = """
import sys
from algosel.cli import run
run("explain --input 8x64x56x56 --weight 64x64x3x3 --device h100".split())
assert not {"sklearn", "pandas", "matplotlib"} & set(sys.modules)
import lightgbm
assert lightgbm.compat.SKLEARN_INSTALLED
"""
    root = Path(algosel.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and ": algorithm (" in done.stdout


def test_every_feature_of_every_algorithm_has_plain_words():
    wordless, seen = set(), set()
    for device in (H100, selection.resolve_device("cpu")):
        for layer in workloads.load("networks")[::12]:
            found = registry.candidates(layer.problem, device)[0]
            rows = features.matrix(layer.problem, device, found).tolist()
            for signature, row in dict(zip(features.signatures(found), rows, strict=True)).items():
                seen.add(signature.algorithm)
                for feature, value in zip(features.NAMES, row, strict=True):
                    name, words = vocabulary.lookup(feature, signature)
                    text = vocabulary.describe(feature, signature, value)
                    assert "_" not in text and not re.search(r"(,\d{3}){3}", text), "a ratio to nothing"
                    is_spare_slot = name == feature and name.rpartition("_")[2].isdecimal()
                    if words is None and not is_spare_slot:
                        wordless.add(f"{signature.algorithm}: {name}")
    assert seen == {each.name for listed in registry.ALGORITHMS.values() for each in listed}
    assert not wordless, f"add words to algosel/model/vocabulary.py for {sorted(wordless)}"
