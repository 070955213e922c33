"""Every number and name of a stored file, replaced in turn by one that makes no sense."""

import json
import math
import shutil
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from algosel import cli, measurements
from algosel.algorithms import registry
from algosel.backends import cpu
from algosel.device import H100
from algosel.errors import FileError
from algosel.model.choice import store, winners
from algosel.problem import Problem
from algosel.tuning import home
from tests.support.gpus import OTHER_GPUS, card

TESTS = Path(__file__).parents[1]
DATASET = TESTS / "support/dataset_v2"
TUNED = TESTS / "release/data_home/algosel"
NO_NUMBERS = -1000, 10**400, 1e300, math.nan, math.inf, "7", True, None, []
NO_NAMES = 7, None, []


def leaves(node, path=()):
    """Of a list, only those of its first item, unless its items differ in type."""
    if isinstance(node, dict):
        return [leaf for key in node for leaf in leaves(node[key], (*path, key))]
    if isinstance(node, list):
        count = len(node) if len(set(map(type, node))) > 1 else min(1, len(node))
        return [leaf for at in range(count) for leaf in leaves(node[at], (*path, at))]
    return [(path, node)]


def put(file, text, path, value):
    stored = json.loads(text)
    reduce(getitem, path[:-1], stored)[path[-1]] = value
    file.write_text(json.dumps(stored))


@pytest.mark.parametrize(
    ("source", "name", "read", "unread"),
    [
        (DATASET, "manifest.json", measurements.read, ()),
        (TUNED / "tuning/cpu/5663e9eb2d2f", "manifest.json", measurements.read, ()),
        (TESTS / "data/model_v5", "model.json", store.read, ()),
        (TUNED / "models/cpu", "model.json", store.read, ("margin", "excluded")),
        (
            TUNED / "models/h100",
            "winners.json",
            lambda folder: winners.read(folder / winners.FILE),
            ("problem",),
        ),
    ],
    ids=["a GPU's dataset", "a tuning's timings", "a model", "a tuned model", "winners"],
)
def test_each_is_refused_with_the_files_name(tmp_path, source, name, read, unread):
    folder = shutil.copytree(source, tmp_path / "copy")
    text, accepted = (folder / name).read_text(), []
    read(folder)
    for path, sound in leaves(json.loads(text)):
        if sound is None or set(path) & set(unread):
            continue
        for value in NO_NAMES if isinstance(sound, str | bool) else NO_NUMBERS:
            put(folder / name, text, path, value)
            try:
                read(folder)
            except FileError as error:
                assert name in str(error) and len(str(error)) < len(str(folder)) + 200
            else:
                accepted.append((path, value))
    assert accepted == []


@pytest.mark.parametrize(
    ("entry", "value", "message"),
    [
        ("processors", 0, "processors must be a whole number from 1 to 16384, got 0"),
        ("processors", 1.5, "processors must be a whole number"),
        ("processors", 10**9, "processors must be a whole number"),
        ("workspace_limit", -1, "workspace_limit must be a whole number from 0"),
        *(
            (each, 0, f"{each} must be")
            for each in ("bytes_per_us", "tensor_flops_per_us", "clock_mhz", "arch")
        ),
        ("shared_bytes", 64 << 10, "shared_bytes must be at least 99 KiB from sm_80 on"),
        ("kind", "tpu", "kind must be one of 'cpu', 'cuda'"),
        ("key", "../h100", "key must be a folder's name"),
    ],
)
def test_the_commands_refuse_a_manifest_in_one_line(tmp_path, capsys, entry, value, message):
    file = shutil.copytree(DATASET, tmp_path / "data") / "manifest.json"
    put(file, file.read_text(), ("device", entry), value)
    for command in (["train", "--out", str(tmp_path / "model")], ["sweep", "--device", "cpu", "--out"]):
        assert cli.run([*command, str(file.parent)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert f"{file} is damaged: {message}" in line


@pytest.mark.parametrize(
    "device", [cpu.describe(), card("v100"), card("thor"), *OTHER_GPUS], ids=lambda d: d.key
)
def test_real_devices_are_read_back(tmp_path, device):
    measurements.create(tmp_path, measurements.Manifest(device=device, driver="", method=""))
    assert measurements.read(tmp_path).device == device


@pytest.mark.filterwarnings("ignore:.* encountered in")  # one multiprocessor holds no pair of blocks
@pytest.mark.parametrize("end", [0, 1], ids=["least", "most"])
def test_what_a_manifest_may_say_can_be_costed(end):
    problem = Problem(n=8, c=64, h=56, w=56, k=64, r=3, s=3, precision="fp16")
    ranges = measurements._RANGES | measurements._GPU_RANGES | {"shared_bytes": (99 << 10, 1 << 30)}
    for device in (measurements.read(DATASET).device, cpu.describe()):
        for name, limits in ranges.items():
            candidates, _ = registry.candidates(problem, replace(device, **{name: limits[end]}))
            assert candidates and all(0 < each.cost.time_us < math.inf for each in candidates), name


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("k", None, "a row has no k"),
        ("status", "fine", "status 'fine'"),
        ("n", 0, "no convolution: n must be"),
    ],
)
def test_a_row_that_makes_no_sense_is_refused(tmp_path, column, value, message):
    (file,) = shutil.copytree(DATASET, tmp_path / "data").glob("*.parquet")
    table = pq.read_table(file)
    values = pa.array([value] * len(table), table[column].type)
    pq.write_table(table.set_column(table.column_names.index(column), column, values), file)
    with pytest.raises(FileError, match=message):
        list(map(measurements.problem_of, measurements.read(file.parent).rows_by_problem()))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "algosel-tun', "is truncated"),
        ("[]", "does not record a tuning"),
        ('{"format": "algosel-tuning"}', "is damaged: forest_sha256 must be"),
        ('{"format": "algosel-tuning", "forest_sha256": -1}', "is damaged: forest_sha256 must be"),
    ],
)
def test_a_damaged_tuning_record_is_named_and_its_model_is_kept(text, message, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    folder = shutil.copytree(TUNED / "models/cpu", tmp_path / "algosel/models/h100")
    assert not home.is_users(folder)
    (folder / home.RECORD).write_text(text)
    with pytest.warns(match=f"counts as your own: .*tuning.json {message}"):
        assert home.reset(H100).kept
    assert (folder / store.FOREST).exists()


@pytest.mark.parametrize(("key", "times"), [("h20", 4), ("l40", 2)])
def test_a_tensor_rate_that_the_release_overstated_is_read_as_todays(key, times, tmp_path):
    gpu = card(key)
    stored = replace(gpu, tensor_flops_per_us=times * gpu.tensor_flops_per_us)
    measurements.create(tmp_path, measurements.Manifest(device=stored, driver="", method=""))
    assert measurements.read(tmp_path).device == gpu


@pytest.mark.parametrize(
    ("entry", "value", "message"),
    [
        ("coarse_trees", 10**6, "fewer trees than the coarse_trees"),
        ("device_processors", 10**6, "device_processors must be a whole number from 0 to 16384"),
        ("default_band", [1.0, -1.0], "default_band ends before it begins"),
        ("features", "nchw", "features must be a list"),
        ("version", "9" * 5000, "its version is '999"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_model_that_cannot_be_is_refused(tmp_path, entry, value, message):
    file = shutil.copytree(TESTS / "data/model_v5", tmp_path / "model") / store.MANIFEST
    put(file, file.read_text(), (entry,), value)
    with pytest.raises(FileError, match=message):
        store.read(file.parent)
