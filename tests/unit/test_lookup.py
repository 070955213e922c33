"""Which model and which measured winners choose. The sample of winners is of format 1: never rewrite it."""

import copy
import json
import pickle
import shutil
import warnings
from dataclasses import asdict, replace
from pathlib import Path

import pytest

import algosel
from algosel import selection
from algosel.algorithms import registry, revisions
from algosel.cli import run
from algosel.device import H100, H200
from algosel.errors import FileError
from algosel.model.choice import lookup, staleness, winners
from algosel.model.choice.predictor import Model
from algosel.resources import data_folder
from tests.support import toy_gpu
from tests.support.gpus import A100
from tests.support.toy_gpu import DEVICE, SAMPLE_MODEL

SAMPLE_WINNERS = Path(__file__).parents[1] / "data" / "winners_v1.json"
PROBLEM = algosel.Problem(n=8, c=64, h=56, w=56, k=64, r=3, s=3)
WINNER, SECOND, THIRD = "winograd:64x64", "direct:32x16", "implicit_gemm:64x32"


@pytest.fixture(autouse=True)
def fingerprints(tmp_path, monkeypatch):
    today = dict.fromkeys(("direct", "implicit_gemm", "winograd"), "0a1b2c3d")
    monkeypatch.setattr(revisions, "fingerprints", lambda kind: today)
    monkeypatch.setattr(lookup, "data_folder", lambda name: tmp_path / name)
    selection._announce_borrowing.cache_clear()
    with toy_gpu.registered():
        yield today


@pytest.fixture
def shipped(tmp_path):
    return model_in(tmp_path / "models/toy")


@pytest.fixture
def own(data_home, shipped):
    """This machine's folder, with winners alone."""
    folder = data_home / "models/toy"
    folder.mkdir(parents=True)
    shutil.copy(SAMPLE_WINNERS, folder / "winners.json")
    return folder


def model_in(folder):
    return Path(shutil.copytree(SAMPLE_MODEL, folder, dirs_exist_ok=True))


def choice(device=DEVICE, problem=PROBLEM, **options):
    decision = selection.decide(problem, device, **options)
    assert decision.chosen == decision.candidates[0].id == selection.choose(problem, device, **options).id
    times_us = [
        each.predicted_us
        for each in decision.candidates
        if decision.source != "measured" or each is not decision.candidates[0]
    ]
    assert times_us == sorted(times_us)
    return decision.chosen, decision.source


def test_the_order_of_lookup(tmp_path, data_home, shipped, monkeypatch):
    assert lookup.find(DEVICE).folder == shipped
    assert model_in(data_home / "models/toy") == lookup.find(DEVICE).folder
    monkeypatch.setenv("ALGOSEL_MODEL", str(SAMPLE_MODEL))
    assert lookup.find(DEVICE).folder == SAMPLE_MODEL
    assert lookup.find(DEVICE, model_in(tmp_path / "mine")).folder == tmp_path / "mine"


def test_with_no_model_anywhere_the_estimates_choose():
    assert (lookup.locate(DEVICE).origin, choice()[1]) == ("none", "estimate")


@pytest.mark.parametrize(("like", "lender"), [(A100, "h100"), (replace(H200, processors=120), "h200")])
def test_an_unknown_gpu_borrows_the_nearest_model_with_one_notice(tmp_path, like, lender):
    for key in ("h100", "h200"):
        model_in(tmp_path / "models" / key)
    device = replace(like, key="unknown", name="Unknown GPU")
    with pytest.warns(RuntimeWarning, match="no model ships for Unknown GPU.*algosel tune") as notices:
        decisions = [selection.decide(replace(PROBLEM, n=n), device) for n in (1, 2)]
    assert len(notices) == 1
    assert (decisions[0].source, decisions[0].model_folder.name) == ("model", lender)
    borrowed, old = decisions[1].to_dict()["cautions"]  # the sample is of format 1
    assert "not on Unknown GPU" in borrowed and "predates" in old


def test_a_borrowed_model_corrects_the_borrowers_own_estimates(tmp_path):
    model_in(tmp_path / "models/h100")
    with pytest.warns(RuntimeWarning):
        small = selection.decide(PROBLEM, replace(H100, key="small", processors=13))
    assert small.candidates[0].predicted_us > 3 * selection.decide(PROBLEM, H100).candidates[0].predicted_us


def test_a_cpu_borrows_nothing_from_a_gpu(tmp_path):
    model_in(tmp_path / "models/h100")
    assert lookup.find(selection.resolve_device("cpu")) is None


def test_a_winner_outranks_every_prediction_for_its_exact_problem(own):
    assert choice() == (WINNER, "measured")
    decision = selection.decide(PROBLEM, DEVICE)
    assert decision.candidates[0].predicted_us == 900.0
    assert len(decision.candidates) == len(registry.candidates(PROBLEM, DEVICE)[0])
    predicted = selection.decide(PROBLEM, DEVICE, model=SAMPLE_MODEL).candidates
    unaltered = [each for each in decision.candidates if not each.measured]
    assert set(unaltered) < set(predicted) and unaltered[0].predicted_us < 900.0
    assert choice(problem=replace(PROBLEM, bias=True))[1] == "model"


def test_explain_says_when_times_are_stored_ones(own, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(selection, "resolve_device", lambda name: DEVICE)
    path = tmp_path / "layers.csv"
    for batches, stored in (([4], False), ([4, 8], True)):
        path.write_text("n,c,h,w,k,r,s\n" + "".join(f"{n},64,56,56,64,3,3\n" for n in batches))
        assert run(["explain", "--workload", str(path)]) == 0
        assert ("as measured by `algosel tune`" in capsys.readouterr().out) == stored


def test_explain_says_that_a_winner_goes_before_a_faster_prediction(own, monkeypatch, capsys):
    monkeypatch.setattr(selection, "resolve_device", lambda name: DEVICE)
    assert run(["explain", "--input", "8x64x56x56", "--weight", "64x64x3x3"]) == 0
    assert "a measured winner goes first" in " ".join(capsys.readouterr().out.split())


def test_options_narrow_the_winners_too(own):
    assert choice(algorithm=[SECOND, THIRD]) == (SECOND, "measured")
    assert choice(algorithm=THIRD) == (THIRD, "pinned")
    chosen, source = choice(replace(DEVICE, workspace_limit=0))
    assert source == "model" and not chosen.startswith("winograd")
    assert choice(replace(DEVICE, portable_only=True))[1] == "model"


def test_a_winner_whose_kernel_changed_is_dropped(own, fingerprints):
    fingerprints["direct"] = "changed"
    assert choice() == (WINNER, "measured")
    assert not any(each.measured for each in selection.decide(PROBLEM, DEVICE, algorithm="direct").candidates)
    fingerprints["winograd"] = "changed"
    assert choice()[1] == "model"


@pytest.mark.parametrize(("name", "value"), [("tiles", (toy_gpu.Tile(128, 64),)), ("workspace_share", 3)])
def test_a_winner_that_is_retired_or_planned_otherwise_is_dropped(own, monkeypatch, name, value):
    monkeypatch.setattr(toy_gpu.Winograd, name, value)
    assert choice()[1] == "model"


def test_a_named_model_is_not_overridden_by_this_machines_winners(own, monkeypatch):
    assert choice(model=SAMPLE_MODEL)[1] == "model"
    monkeypatch.setenv("ALGOSEL_MODEL", str(SAMPLE_MODEL))
    assert choice()[1] == "model"


@pytest.mark.parametrize("with_model", [True, False])
def test_a_copied_folder_chooses_alike_on_another_machine(own, tmp_path, monkeypatch, with_model):
    if with_model:
        model_in(own)
    problems = [PROBLEM, *toy_gpu.problems(5, seed=3)]
    here = [selection.decide(each, DEVICE) for each in problems]
    carried = shutil.copytree(own, tmp_path / "carried")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "other"))
    theirs = model_in(lookup.tuned_folder(DEVICE)) / "model.json"
    theirs.write_text(json.dumps(json.loads(theirs.read_text()) | {"shortlist": 0}))
    assert [selection.decide(each, DEVICE) for each in problems[1:]] != here[1:]
    assert [selection.decide(each, DEVICE, model=carried) for each in problems] == here
    assert choice(H200, model=carried)[1] != "measured"


def test_a_named_model_chooses_alike_on_any_number_of_threads(tmp_path):
    path = Path(shutil.copytree(data_folder("models") / "cpu", tmp_path / "models/cpu"), "model.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"device_processors": 2}))
    cpu = selection.resolve_device("cpu")
    one, many = (replace(cpu, processors=count, flops_per_us=1e5 * count) for count in (1, 16))
    assert selection.decide(PROBLEM, one) != selection.decide(PROBLEM, many)
    assert selection.decide(PROBLEM, one, model=path.parent) == selection.decide(
        PROBLEM, many, model=path.parent
    )


@pytest.mark.parametrize("name", ["model.json", "forest.npz"])
def test_a_damaged_tuned_model_gives_way_to_the_shipped_one(own, shipped, name):
    assert lookup.find(DEVICE).folder == shipped
    (model_in(own) / name).write_bytes(b"")
    with pytest.warns(RuntimeWarning, match=f"tuned model.*{name}"):
        assert lookup.find(DEVICE).folder == shipped
    with warnings.catch_warnings(action="error"):
        assert choice() == (WINNER, "measured")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n]}", "", "truncated"),
        ("algosel-winners", "other", "does not hold"),
        ('"version": 1', '"version": 2', "format version 2"),
        ('"version": 1', '"version": null', "damaged"),
        ("900.0", "NaN", "damaged"),
        ("900.0, ", "", "damaged"),
        ('"n": 8', '"n": 0', "damaged"),
        ('"n": 8', '"batch": 8', "damaged"),
        ('"timings"', '"times"', "lacks the entry 'timings'"),
    ],
)
def test_damaged_winners_are_named(own, old, new, message):
    (own / "winners.json").write_text(SAMPLE_WINNERS.read_text().replace(old, new))
    with pytest.warns(RuntimeWarning, match=f"ignoring the measured winners: .*winners.json.*{message}"):
        assert choice()[1] == "model"
    with pytest.raises(FileError, match=f"winners.json.*{message}"):
        choice(model=own)


def test_winners_are_written_as_the_sample_was():
    assert winners.read(SAMPLE_WINNERS).to_json() == SAMPLE_WINNERS.read_text()


def test_a_choice_pays_for_neither_intervals_nor_cautions(shipped, monkeypatch):
    asked = []
    monkeypatch.setattr(
        Model, "intervals_us", lambda *given: asked.append(1) or (given[-1] / 2, given[-1] * 2)
    )
    monkeypatch.setattr(Model, "novelty", lambda *_: asked.append(2) or ("far away",))
    monkeypatch.setattr(staleness, "changed", lambda *_: ("direct", "fft"))
    assert selection.choose(PROBLEM, DEVICE).cost and not asked
    decision = selection.decide(PROBLEM, DEVICE)
    for each in decision.to_dict()["candidates"]:
        assert each["interval_us"] == [each["predicted_us"] / 2, each["predicted_us"] * 2]
    assert decision.cautions[0] == "far away" and "predates today's direct;" in decision.cautions[1]
    assert "caution: far away" in str(decision) and asked == [1, 2]


def test_a_decision_is_a_plain_value(own):
    def fresh():
        return selection.decide(PROBLEM, DEVICE)

    for copied in (pickle.loads(pickle.dumps(fresh())), copy.deepcopy(fresh()), replace(fresh())):
        assert copied == fresh() and hash(copied) == hash(fresh())
        assert (repr(copied), copied.to_dict()) == (repr(fresh()), fresh().to_dict())
    assert b"Forest" not in pickle.dumps(fresh())
    assert list(asdict(fresh()))[:5] == ["problem", "device", "source", "candidates", "refused"]
    assert not hasattr(fresh(), "candidate")
    with pytest.raises(AttributeError):
        fresh().source = "pinned"
