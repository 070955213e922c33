"""`algosel evaluate`."""

import json
import shutil
from dataclasses import replace

import pytest

from algosel import measurements
from algosel.cli import run
from algosel.device import H100, H200
from algosel.model.choice import lookup
from algosel.model.training import assessment, trainer
from tests.support import toy_gpu
from tests.support.toy_gpu import SAMPLE_MODEL, measure, problems

TRAINED, UNSEEN = problems(40, seed=0), problems(10, seed=1)


def write(folder, device, drawn):
    measurements.create(folder, measurements.Manifest(device=device, driver="none", method="formula"))
    measurements.append(folder, measure(drawn))
    return folder


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    root = tmp_path_factory.mktemp("shipped")
    with toy_gpu.registered(), pytest.MonkeyPatch.context() as patch:
        for module in (assessment, lookup):
            patch.setattr(module, "data_folder", lambda name: root / name)
        trainer.train([write(root / "datasets/h100", H100, TRAINED)], root / "models/h100")
        write(root / "datasets/h100-scoreboard", H100, UNSEEN)
        write(root / "datasets/h200-scoreboard", H200, UNSEEN[:8])
        yield root


@pytest.fixture
def evaluate(shipped, capsys, monkeypatch):
    monkeypatch.delenv("ALGOSEL_MODEL", raising=False)

    def output(*arguments, status=0):
        assert run(["evaluate", *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else err if status else out

    return output


def test_with_no_arguments_it_scores_the_shipped_model_on_the_shipped_test_set(evaluate):
    result = evaluate("--device", "h100", "--json")
    assert (result["scored"], result["problems"], result["trained_on"]) == ("unseen", len(UNSEEN), 0)
    overall = result["evaluation"]["groups"]["all"]
    assert overall["model"]["mean"] > overall["estimate"]["mean"]
    assert 0.7 < overall["model"]["coverage"] <= 1
    assert result["host"]["choose_ms"] > result["host"]["model_ms"] > 0 < result["host"]["load_ms"]

    text = evaluate()
    for expected in (
        "trained on none",
        f"{overall['model']['mean']:.3f}",
        overall["single_id"],
        "spatial",
        "loads in",
    ):
        assert expected in text


def test_it_says_when_the_layers_were_trained_on_and_leaves_them_out_if_there_are_others(evaluate, shipped):
    trained, unseen = shipped / "datasets/h100", shipped / "datasets/h100-scoreboard"
    assert "flatter" in evaluate(trained)
    assert f"{len(TRAINED)} of the {len(TRAINED) + len(UNSEEN)} problems are left out" in evaluate(
        trained, unseen
    )
    assert evaluate(trained, unseen, "--json")["evaluation"] == evaluate(unseen, "--json")["evaluation"]
    assert "does not record" in evaluate(trained, "--model", SAMPLE_MODEL)


def test_one_gpus_model_is_scored_on_anothers_measurements(evaluate, shipped, tmp_path):
    mine = shutil.copytree(shipped / "models/h100", tmp_path / "mine")
    by_device = evaluate(shipped / "datasets/h200-scoreboard", "--device", "h100", "--json")
    by_folder = evaluate("--model", mine, "--device", "h200", "--json")
    for result in (by_device, by_folder):
        assert (result["model_device"], result["device"], result["problems"]) == ("h100", "h200", 8)
    assert by_folder["model"] == str(mine)


def test_what_cannot_be_scored_is_an_error(evaluate, shipped, tmp_path):
    cpu = write(tmp_path / "cpu", replace(H100, key="cpu", kind="cpu", name="A CPU"), UNSEEN[:1])
    for arguments, message in (
        ([tmp_path], "holds no manifest.json"),
        ([write(tmp_path / "empty", H100, [])], "nothing to score"),
        (["--model", tmp_path], "not a model folder"),
        (["--device", "cpu"], "no measurements of cpu ship"),
        (["--device", "tpu"], "device must be one of"),
        ([shipped / "datasets/h100", "--device", "cpu"], "cannot be scored on"),
        ([cpu], "no model for A CPU"),
    ):
        assert message in evaluate(*arguments, status=1)
