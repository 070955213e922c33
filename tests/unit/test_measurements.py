import json
import math
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from algosel import measurements
from algosel.device import H100, H200
from algosel.errors import FileError
from algosel.measurements import Manifest, Measurement
from algosel.problem import Problem

SUPPORT = Path(__file__).parents[1] / "support"
VERSION_1, VERSION_2 = SUPPORT / "dataset_v1", SUPPORT / "dataset_v2"  # made-up rows, as each wrote them
MANIFEST = Manifest(device=H100, driver="none", method="made up")
PROBLEMS = [
    Problem(n=2, c=6, h=9, w=8, k=4, r=3, s=2, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
    Problem(
        n=1,
        c=5,
        h=6,
        w=7,
        k=3,
        r=2,
        s=4,
        padding="same",
        precision="bf16",
        layout="nhwc",
        weight_layout="nchw",
        bias=True,
        activation="gelu",
    ),
]
ROW = Measurement(
    problem=PROBLEMS[0],
    candidate="toy:a",
    family="direct",
    status="ok",
    time_us=2.5,
    full=True,
    fingerprint="0123abcd",
)
ROWS = [ROW, replace(ROW, problem=PROBLEMS[1], status="failed", time_us=math.nan, full=False, note="no luck")]
NEW_PROBLEMS = [
    replace(PROBLEMS[0], direction="weight_grad"),
    replace(PROBLEMS[0], residual=True),
    Problem(
        n=1, c=2, d=7, h=6, w=5, k=3, t=3, r=2, s=1, stride=(3, 2, 1), padding=(2, 1, 0), dilation=(2, 1, 1)
    ),
    Problem(n=1, c=2, d=7, h=6, w=5, k=3, t=2, r=3, s=3, padding="same", direction="input_grad"),
]
NEW_ROWS = [replace(ROW, problem=problem) for problem in NEW_PROBLEMS]


@pytest.fixture
def folder(tmp_path):
    measurements.create(tmp_path / "data", MANIFEST)
    measurements.append(tmp_path / "data", ROWS)
    return tmp_path / "data"


def test_what_is_written_today_reads_like_the_sample_of_version_1(folder):
    sample = measurements.read(VERSION_1)
    assert sample.table.equals(measurements.read([folder]).table)
    assert sample.device.key == "h100"
    assert [measurements.problem_of(row) for row in sample.table.itertuples()] == PROBLEMS
    assert [measurements.problem_of(row) for _, row in sample.table.iterrows()] == PROBLEMS
    assert (sample.table["time_us"][0], sample.table["note"][1]) == (2.5, "no luck")


def test_a_folder_of_version_1_goes_on_growing_and_reads_like_the_sample_of_version_2(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "data")
    measurements.create(folder, MANIFEST)
    measurements.append(folder, NEW_ROWS)
    measurements.compact(folder)
    for each in (folder, VERSION_2):
        table = measurements.read(each).table
        assert {measurements.problem_of(row) for row in table.itertuples()} == {*PROBLEMS, *NEW_PROBLEMS}
        assert list(table["time_us"].dropna()) == [2.5] * 5


def test_an_unmerged_part_of_version_1_and_a_new_row_for_its_problem_are_one_row(tmp_path):
    shutil.copy(VERSION_1 / "manifest.json", tmp_path)
    shutil.copy(next(VERSION_1.glob("*.parquet")), tmp_path / f"{0:020}-0.part.parquet")
    measurements.append(tmp_path, [replace(ROW, time_us=4.0)])
    measurements.compact(tmp_path)
    assert list(measurements.read(tmp_path).table["time_us"].fillna(0)) == [0, 4.0]


def test_the_later_row_wins_before_and_after_merging(folder):
    measurements.compact(folder)
    for time_us in (3.0, 4.0):
        measurements.append(folder, [replace(ROW, time_us=time_us)])
    before = measurements.read(folder).table
    measurements.compact(folder)
    assert measurements.read(folder).table.equals(before)
    assert list(before["time_us"].dropna()) == [4.0]
    assert len(list(folder.iterdir())) == 3


def test_a_write_that_fails_leaves_the_dataset_as_it_was(folder, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    before = set(folder.iterdir())
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(FileError, match="No space left"):
        measurements.compact(folder)
    assert set(folder.iterdir()) == before


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), "truncated or damaged"),
        (lambda path: path.write_bytes(b""), "truncated or damaged"),
        (lambda path: pq.write_table(pa.table({"n": [1]}), path), "does not hold algosel's"),
        (
            lambda path: pq.write_table(
                pq.read_table(path).replace_schema_metadata({"algosel-measurements": "3"}), path
            ),
            "version 3",
        ),
        (lambda path: pq.write_table(pq.read_table(path).drop_columns("k"), path), "truncated or damaged"),
        (
            lambda path: pq.write_table(pq.read_table(path).append_column("sparse", [[True, False]]), path),
            "'sparse', which is new to this algosel",
        ),
    ],
)
def test_a_bad_part_is_named(folder, spoil, message):
    (part,) = folder.glob("*.parquet")
    spoil(part)
    with pytest.raises(FileError, match=f"{part.name}.*{message}"):
        measurements.read(folder)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "alg', "is truncated"),
        ("[]", "does not hold algosel's"),
        (json.dumps({"format": "algosel-measurements", "version": 3}), "version 3"),
        (json.dumps({"format": "algosel-measurements", "version": 1}), "is damaged"),
    ],
)
def test_a_bad_manifest_is_named_and_never_overwritten(folder, text, message):
    (folder / "manifest.json").write_text(text)
    with pytest.raises(FileError, match=f"manifest.json.*{message}"):
        measurements.create(folder, MANIFEST)
    assert (folder / "manifest.json").read_text() == text


def test_devices_and_methods_do_not_mix(folder, tmp_path):
    for other in (replace(MANIFEST, device=H200), replace(MANIFEST, method="guessed")):
        with pytest.raises(FileError, match="use another folder"):
            measurements.create(folder, other)
    measurements.create(tmp_path / "other", replace(MANIFEST, device=H200))
    assert measurements.read(tmp_path / "other").table.empty
    with pytest.raises(FileError, match="H200"):
        measurements.read([folder, tmp_path / "other"])


def test_a_folder_without_a_manifest_is_no_dataset(folder, tmp_path):
    shutil.copy(next(folder.glob("*.parquet")), tmp_path)
    with pytest.raises(FileError, match="holds no manifest"):
        measurements.read(tmp_path)
    with pytest.raises(FileError, match="belongs to no dataset"):
        measurements.create(tmp_path, MANIFEST)


def test_a_device_described_in_more_detail_is_still_read(folder):
    path = folder / measurements.MANIFEST
    stored = json.loads(path.read_text())
    stored["device"]["memory_bytes"] = 1 << 30
    path.write_text(json.dumps(stored))
    assert measurements.read(folder).device == H100


def test_of_two_sweeps_that_start_a_dataset_at_once_the_first_decides_its_device(tmp_path, monkeypatch):
    def overtaken(descriptor):
        monkeypatch.undo()
        measurements.create(tmp_path, replace(MANIFEST, device=H200))

    monkeypatch.setattr(os, "fsync", overtaken)
    with pytest.raises(FileError, match="was measured on 'NVIDIA H200'"):
        measurements.create(tmp_path, MANIFEST)
    assert [path.name for path in tmp_path.iterdir()] == ["manifest.json"]
