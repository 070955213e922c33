"""`algosel tune` and `algosel info`: on a GPU whose times are a formula, and then on the real CPU."""

import errno
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import algosel
from algosel import cli, measurements, selection
from algosel.algorithms import registry, revisions
from algosel.backends.cuda import driver
from algosel.errors import BackendError
from algosel.model.choice import lookup
from algosel.model.training import trainer
from algosel.sweep import runner as sweep
from algosel.sweep.summary import Summary
from algosel.tuning import home, outcome, runner
from algosel.tuning.runner import Clock
from tests.support import toy_gpu
from tests.support.toy_gpu import DEVICE, SAMPLE_MODEL

ROOT = Path(__file__).parents[2]
LAYERS = [algosel.Problem(n=1, c=c, h=8, w=8, k=4, r=3, s=3) for c in (4, 6)]


class ToySweeps:
    """Stands in for `sweep.run`: each call measures some new problems by the formula."""

    def __init__(self):
        self.calls, self.layers, self.ended, self.keep = [], 25, "budget", slice(None)

    def __call__(self, folder, device, *, workload=None, **options):
        self.calls.append(options)
        rows = toy_gpu.measure(workload or toy_gpu.problems(self.layers, seed=len(self.calls)))[self.keep]
        measurements.append(folder, rows)
        summary = Summary(device.key, device.name, str(folder), ended=self.ended)
        summary.statuses["ok"] = len(rows)
        return summary


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    sweeps = ToySweeps()
    monkeypatch.setattr(sweep, "run", sweeps)
    monkeypatch.setattr(trainer, "adapt", partial(trainer.adapt, folds=2))
    monkeypatch.setattr(driver, "missing", lambda: None)
    monkeypatch.setattr(driver, "describe", lambda index: DEVICE)
    monkeypatch.setattr(driver, "driver_version", lambda: "13.0")
    monkeypatch.setattr(lookup, "data_folder", lambda name: tmp_path / name)
    with toy_gpu.registered():
        yield sweeps


@pytest.fixture
def run(capsys):
    def command(*arguments, status=0):
        assert cli.run(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out + err

    return command


@pytest.fixture
def workload(tmp_path):
    path = tmp_path / "layers.csv"
    path.write_text("c,h,w,k,r,s\n4,8,8,4,3,3\n6,8,8,4,3,3\n4,8,8,4,3,3\n")
    return path


@pytest.fixture
def own(data_home):
    return data_home / "models/toy"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def true_share():
    shares = []
    for problem in toy_gpu.problems(30, seed=99):
        best_us = min(toy_gpu.true_us(problem, each) for each in registry.candidates(problem, DEVICE)[0])
        shares.append(best_us / toy_gpu.true_us(problem, selection.decide(problem, DEVICE).best))
    return np.mean(shares)


def train_by_hand(folder):
    """A model that chooses as badly as the bare estimates."""
    shutil.copytree(SAMPLE_MODEL, folder, dirs_exist_ok=True)
    manifest = json.loads((folder / "model.json").read_text())
    for each in manifest["algorithms"]:
        each["name"] += "_gone"
    (folder / "model.json").write_text(json.dumps(manifest))
    return contents(folder)


def test_a_new_gpu_is_learned_in_two_rounds_and_forgotten_by_a_reset(gpu, run, own, data_home):
    before = true_share()
    result = run("tune", "--json")
    assert result["installed"] and result["problems"] == 100 and result["folder"] == str(own)
    assert before < 0.9 < 0.95 < true_share()
    first, second = gpu.calls
    assert first["budget_s"] < 60 and first["novelty"](LAYERS[0]) is True
    assert second["guide"].__self__.description.device_key == "toy"
    assert selection.decide(LAYERS[0], DEVICE).candidates[0].interval_us
    model = run("info", "--json")["model"]
    assert (model["origin"], model["folder"], model["predates_kernels"]) == ("tuned", str(own), False)

    assert f"Removed {own}" in run("tune", "--reset")
    assert true_share() == before
    assert [path.name for path in data_home.rglob("*") if path.is_file()] == ["toy.lock"]
    assert "Nothing is tuned for toy" in run("tune", "--reset")


def test_a_model_that_is_no_better_is_not_installed(gpu, run, own, monkeypatch):
    monkeypatch.setattr(toy_gpu, "true_us", lambda problem, candidate: 2 * candidate.cost.time_us)
    assert "not clearly better, so the model stays as it is" in run("tune", "--budget", 30)
    assert not own.exists()


def test_a_second_tuning_builds_on_the_first_and_is_judged_on_new_layers(gpu, run, own):
    first, second = (run("tune", "--budget", 30, "--json") for _ in range(2))
    assert (first["problems"], second["problems"], second["validation"]["problems"]) == (50, 100, 50)
    assert gpu.calls[1]["guide"].__self__.folder == own
    assert second["validation"]["share_in_use"] > first["validation"]["share_in_use"]


def test_training_starts_from_the_borrowed_model_unless_it_is_bare(gpu, tmp_path, own):
    train_by_hand(tmp_path / "models/h100")
    gpu.layers = 60
    for bare, base in ((False, "toy"), (True, None)):
        assert runner.run(DEVICE, budget_s=30, bare=bare, exclude=["scoreboard"]).installed
        assert json.loads((own / "tuning.json").read_text())["base"] == base
        assert gpu.calls[-1]["exclude"] == ["scoreboard"]
        home.reset(DEVICE)


def test_changed_kernels_outdate_the_model_the_winners_and_the_timings(gpu, run, workload, monkeypatch):
    run("tune", "--budget", 30, "--workload", workload)
    monkeypatch.setattr(
        revisions, "fingerprints", lambda kind, old=revisions.fingerprints: dict.fromkeys(old(kind), "x")
    )
    shown = run("info")
    assert "predates today's direct, implicit_gemm, winograd" in shown and "2 unused" in shown
    assert run("tune", "--budget", 30, "--json")["problems"] == 50


def test_winners_are_stored_and_outlast_later_tunings(gpu, run, workload, own):
    gpu.layers, gpu.keep = 0, slice(-1)
    assert "winners of 1 of 2 problems; the same command goes on" in run("tune", "--workload", workload)
    assert [selection.decide(each, DEVICE).source for each in LAYERS] == ["measured", "estimate"]
    gpu.layers, gpu.keep = 25, slice(None)
    workload.write_text("c,h,w,k,r,s\n6,8,8,4,3,3\n")
    assert run("tune", "--budget", 30, "--workload", workload, "--json")["installed"]
    assert [selection.decide(each, DEVICE).source for each in LAYERS] == ["measured", "measured"]
    (own / "winners.json").write_text("{")
    gpu.ended = "interrupted"
    assert "replacing the measured winners" in run("tune", "--workload", workload, status=130)
    assert selection.decide(LAYERS[1], DEVICE).source == "measured"


def test_the_gain_is_over_the_models_choices_and_follows_the_counts(gpu, run, workload, monkeypatch):
    gpu.layers = 0
    monkeypatch.setattr(toy_gpu, "true_us", lambda problem, candidate: 1e3 / candidate.cost.time_us)
    workload.write_text("c,h,w,k,r,s,count\n4,8,8,4,3,3,2\n256,56,56,256,3,3,5\n4,8,8,4,3,3,1\n")
    counts = {LAYERS[0]: 3, algosel.Problem(n=1, c=256, h=56, w=56, k=256, r=3, s=3): 5}

    def times_us(ids):
        stored = lookup.unnamed(DEVICE).winners
        return [n * next(t.time_us for t in stored[p] if t.id == ids[p]) for p, n in counts.items()]

    def choices():
        return {each: selection.decide(each, DEVICE).chosen for each in counts}

    before = choices()
    gain = run("tune", "--workload", workload, "--json")["gain"]
    before_us, after_us = times_us(before), times_us(choices())
    assert (gain["model_us"], gain["winners_us"]) == pytest.approx((sum(before_us), sum(after_us)))
    assert gain["problems"] == 2 and gain["improved"] == np.less(after_us, before_us).sum() > 0

    shown = run("tune", "--workload", workload)  # the stored winners are not their own rivals
    assert f"{sum(before_us) / sum(after_us):.2f} times as fast" in shown
    assert ": the winners." in shown and "installed" not in shown


def test_a_tuning_that_gains_nothing_or_compares_a_part_says_so():
    verdict, gain = outcome.Verdict(8, 0.9, 0.9, 0.1), outcome.Gain(2, 0, 5.0, 5.0)
    result = outcome.Outcome(
        "toy", "Toy", "home", validation=verdict, workload_problems=3, winners=2, gain=gain
    )
    assert "On the workload's 2 problems that could be compared they gain nothing" in str(result)
    assert "Saved in home: the winners." in str(result) and "installed" not in str(result)
    assert "Saved in home: the winners and the new model." in str(replace(result, installed=True))


def test_a_model_trained_by_hand_is_set_aside_and_put_back(gpu, run, workload, own):
    mine = train_by_hand(own)
    assert "did not write" in run("tune", "--reset") and contents(own) == mine
    result = run("tune", "--budget", 30, "--workload", workload, "--json")
    assert result["installed"] and mine.items() <= contents(Path(result["set_aside"])).items()
    assert run("tune", "--reset", "--json")["restored"]
    assert contents(own) == mine and os.listdir(own.parent) == ["toy"]


def test_a_model_trained_over_a_tuned_one_survives_a_reset(gpu, run, own):
    run("tune", "--budget", 30)
    mine = train_by_hand(own)
    assert run("tune", "--reset", "--json")["kept"] and contents(own) == mine


def test_a_damaged_tuned_model_is_shown_and_can_be_reset(gpu, run, own):
    run("tune", "--budget", 30)
    (own / "model.json").write_text("{")
    assert f"Damaged  ignoring the tuned model: {own}/model.json" in run("info")
    run("tune", "--reset")
    assert not own.exists()


@pytest.mark.parametrize("failing", ["writing", "moving"])
def test_a_failed_installation_changes_nothing(gpu, run, own, monkeypatch, failing):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def save_on_a_full_disk(*arguments):
        monkeypatch.setattr(os, "fsync", fail)
        save(*arguments)

    mine, rename, save = train_by_hand(own), Path.rename, trainer.save
    if failing == "writing":
        monkeypatch.setattr(trainer, "save", save_on_a_full_disk)
    else:
        monkeypatch.setattr(
            Path, "rename", lambda path, to: (fail if path.name == "new" else rename)(path, to)
        )
    error = run("tune", "--budget", 30, status=1)
    assert f"error: {own.parent}" in error and "cannot be written to: No space left" in error
    assert contents(own) == mine and os.listdir(own.parent) == ["toy"]


def test_an_interrupted_training_keeps_the_timings(gpu, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "adapt", lambda *_: signal.raise_signal(signal.SIGINT))
        assert "The timings are kept" in run("tune", "--budget", 30, status=130)
    gpu.layers = 0
    assert run("tune", "--budget", 30, "--json")["installed"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget", 0], "positive number of seconds"),
        (["--budget", "nan"], "positive number of seconds"),
        (["--budget", "inf"], "positive number of seconds"),
        (["--reset", "--budget", 5], "neither --budget nor --workload"),
        (["--device", "h100"], "'cpu', 'cuda'"),
        (["--workload", "absent.csv"], "absent.csv"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(gpu, run, data_home, arguments, message):
    assert message in run("tune", *arguments, status=1)
    assert not data_home.exists()


def test_one_tuning_at_a_time(gpu, run):
    with home.exclusive(DEVICE):
        assert "another `algosel tune` is running" in run("tune", status=1)


def test_a_named_model_is_neither_tuned_nor_a_rival(gpu, run, monkeypatch):
    monkeypatch.setenv("ALGOSEL_MODEL", str(SAMPLE_MODEL))
    shown = run("tune", "--budget", 30)
    assert "warning: ALGOSEL_MODEL names" in shown and "The new model is installed" in shown


def test_a_verdict_needs_enough_problems_and_a_gain_beyond_their_scatter():
    first, second, clear, upset = np.array([[1.0, 1.25], [1.25, 1.0], [2.0, 1.0], [1.0, 2.0]])

    def judged(measured):
        return outcome.compare(measured, [first] * len(measured), [second] * len(measured))

    assert judged([clear] * 7) is None
    assert judged([clear] * 8) == outcome.Verdict(8, 0.5, 1.0, 0.0) and judged([clear] * 8).is_better
    assert not judged([clear] * 6 + [upset] * 4).is_better
    untimed = outcome.compare(*([np.array(row)] * 8 for row in ([1, math.nan, 2], [1, 4, 2], [2, 1, 3])))
    assert (untimed.share_in_use, untimed.share_tuned) == (1.0, 0.25)


def test_training_gets_more_of_the_budget_as_timings_grow_but_never_most(monkeypatch):
    clock = Clock(0.0, 120.0)
    for now, problems, is_due in (
        (110, 100, False),
        (110, 3000, True),
        (59, 10**6, False),
        (61, 10**6, True),
    ):
        monkeypatch.setattr(Clock, "left_s", 120 - now)
        assert clock.must_train(problems, 8 * problems) == is_due
    assert clock.affordable(3000, 24_000) == 3000 < clock.affordable(10**6, 8 * 10**6) < 12_000


def test_info_without_a_gpu_says_what_is_missing_and_writes_nothing(run, data_home, tmp_path, monkeypatch):
    def no_driver():
        raise BackendError("no NVIDIA driver was found")

    monkeypatch.setattr(driver, "api", no_driver)
    monkeypatch.setenv("ALGOSEL_CACHE", str(tmp_path))
    (tmp_path / "kernel.cubin").write_bytes(bytes(2048))
    status = run("info", "--json")
    assert (status["device"], status["model"]["origin"]) == ("cpu", "shipped")
    kernels = {"folder": str(tmp_path), "files": 1, "bytes": 2048, "writable": True}
    assert status["caches"]["kernels"] == kernels
    assert (status["versions"]["numpy"], status["versions"]["cuda-driver"]) == (np.__version__, None)
    shown = run("info", "--device", "h100")
    assert "No GPU   no NVIDIA driver" in shown and "2.0 KiB in 1 file" in shown and "models/h100" in shown
    assert not data_home.exists()


def test_the_cpu_is_tuned_for_real_and_ctrl_c_loses_nothing(run, workload):
    command = [sys.executable, "-m", "algosel", "tune", "--device", "cpu", "--workload", workload, "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        assert any(line.startswith("Timing a sample") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        result = json.loads(process.communicate(timeout=120)[0])
    assert (process.returncode, result["interrupted"], result["winners"]) == (130, True, 2)
    x, w = (np.ones(shape, np.float32) for shape in (LAYERS[0].input_shape, LAYERS[0].weight_shape))
    assert algosel.explain(x, w).source == "measured"
    np.testing.assert_allclose(algosel.conv2d(x, w), 36, rtol=1e-5)

    again = run("tune", "--device", "cpu", "--workload", workload, "--budget", 1, "--json")
    assert again["winners"] == 2 and again["problems"] >= 2 and not again["interrupted"]
    run("tune", "--device", "cpu", "--reset")
    assert algosel.explain(x, w).source == "model"


def test_a_shortage_of_memory_names_no_winner_and_each_tuning_retries_once(gpu, run, workload, monkeypatch):
    def starved(problems):
        first, *rest = measure(problems)
        return [replace(first, status="failed", time_us=np.nan, note="MemoryError: "), *rest]

    measure = toy_gpu.measure
    with monkeypatch.context() as patch:
        patch.setattr(toy_gpu, "measure", starved)
        assert run("tune", "--workload", workload, "--budget", 30, "--json")["winners"] == 1
    assert run("tune", "--workload", workload, "--budget", 30, "--json")["winners"] == 2
    assert [call["retries"] for call in gpu.calls] == [True, False, True, False]
