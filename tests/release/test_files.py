"""Files that release 0.1.0 (commit 54d3ccf) wrote open whole, and are still in effect.

`data_home` is a user's data folder: a tuning of a CPU on `layers.csv`, from the bare estimates, and an H100's
timings and winners of nine problems, one won by each algorithm. `decision.json` is what that release made of
the tuned model. Never write them again with a later release. Made-up samples of each format, models 1 to 3
and a benchmark's rows among them, are tested with their readers in tests/unit.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import algosel
from algosel import backends, measurements
from algosel.algorithms.registry import ALGORITHMS
from algosel.tuning.home import measurements_folder

HERE = Path(__file__).parent

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
each_device = pytest.mark.parametrize("key", ["cpu", "h100"])


@pytest.fixture(autouse=True)
def home(data_home):
    return Path(shutil.copytree(HERE / "data_home" / "algosel", data_home))


def timings(home, key):
    (folder,) = (home / "tuning" / key).iterdir()
    return folder


def revised(key):
    """The algorithms whose behaviour was declared to have changed since. Only they may be outdated."""
    return {each.name for each in ALGORITHMS["cpu" if key == "cpu" else "cuda"] if each.revision > 1}


def algorithm_of(candidate):
    return candidate.partition(":")[0]


@each_device
def test_the_winners_run(home, shell, key):
    stored = json.loads((home / "models" / key / "winners.json").read_text())["problems"]
    current = [each for each in stored if algorithm_of(each["timings"][0][0]) not in revised(key)]
    assert current
    for each in current:
        decision = algosel.explain(algosel.Problem(**each["problem"]), device=key)
        first = decision.candidates[0]
        assert (decision.source, first.interval_us) == ("measured", None)
        assert [first.id, first.predicted_us, first.workspace_bytes] == each["timings"][0][:3]
    model = shell(f"info --device {key} --json")["model"]
    assert (model["winners"], model["outdated_winners"]) == (len(stored), len(stored) - len(current))


@each_device
def test_the_timings_open_whole_and_are_not_outdated(home, shell, key):
    folder = timings(home, key)
    stored, table = pd.concat(map(pd.read_parquet, folder.glob("*.parquet"))), measurements.read(folder).table
    assert sorted(table[stored.columns].astype(str).values.tolist()) == sorted(
        stored.astype(str).values.tolist()
    )
    timed = set(stored.dropna().candidate.map(algorithm_of))
    assert set(shell("evaluate --json", folder)["outdated_measurements"]) == timed & revised(key)


def test_the_tuned_model_predicts_what_it_did(shell):
    recorded = json.loads((HERE / "decision.json").read_text())
    model = shell("info --device cpu --json")["model"]
    assert (model["origin"], model["changed_algorithms"], model["ignored"]) == ("tuned", [], [])

    # Named, it chooses for the threads that it was trained with.
    shape = "--input 8x64x56x56 --weight 64x64x3x3 --padding 1"
    found = shell(f"explain {shape} --device cpu --json --model", model["folder"])
    for name in ("problem", "chosen", "source", "cautions"):
        assert found[name] == recorded[name]
    for now, then in zip(found["candidates"], recorded["candidates"], strict=True):
        assert now == {name: pytest.approx(value) for name, value in then.items()}
    assert len(found["analysis"][0]["contributions"]) > 2  # split by feature, from lightgbm.json.gz


def test_the_tuned_model_serves_as_a_base(home, shell):
    card = shell("train --out mine --json --base", home / "models" / "cpu", timings(home, "cpu"))
    assert card["problems_known_to_base"] == card["problems"] == 109


def test_a_sweep_measures_only_what_the_timings_lack(home, shell):
    folder, here = timings(home, "cpu"), shell("info --device cpu --json")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["device"] |= {"name": here["device_name"], "processors": here["processors"]}
    (folder / "manifest.json").write_text(json.dumps(manifest))  # as if this machine had measured them
    sweep = "sweep --device cpu --json --workload", HERE / "layers.csv", "--out", folder
    before = len(measurements.read(folder).table)
    assert shell(*sweep)["measured"] == 0
    added = shell(*sweep, "--vary", "n=3")
    assert added["problems"] == 4
    assert len(measurements.read(folder).table) == before + added["measured"]


def test_the_next_tuning_finds_the_timings(home):
    device = measurements.read(timings(home, "cpu")).device
    assert measurements_folder(device, backends.of(device).timing_method) == timings(home, "cpu")


def test_the_record_marks_the_model_as_tuned_so_that_reset_removes_it(home, shell):
    undone = shell("tune --reset --device cpu --json")
    assert (undone["removed"], undone["kept"]) == (
        [str(home / "models/cpu"), str(home / "tuning/cpu")],
        False,
    )
