"""A failure that may pass is tried again by later sweeps, but not for ever."""

import math
from dataclasses import replace

import pytest

from algosel import measurements
from algosel.algorithms import registry
from algosel.backends import cpu
from algosel.problem import Problem
from algosel.sweep import runner as sweep
from algosel.sweep.sites import manifest_of
from algosel.sweep.stored import StoredRows
from tests.support.toy_cpu import Starved, Toy

SMALL = Problem(n=1, c=4, h=8, w=8, k=4, r=3, s=3)
FAILED = measurements.Measurement(
    problem=SMALL,
    candidate="toy:a",
    family="direct",
    status="failed",
    time_us=math.nan,
    full=False,
    fingerprint="r1",
)
NO_MEMORY = "BackendError: CUDA failed while allocating 4,294,967,296 bytes: CUDA_ERROR_OUT_OF_MEMORY"


@pytest.fixture
def folder(tmp_path):
    measurements.create(tmp_path / "data", manifest_of(cpu.describe()))
    return tmp_path / "data"


def statuses(folder):
    table = measurements.read(folder).table
    return dict(zip(table["candidate"], table["status"], strict=True))


@pytest.mark.parametrize(
    ("note", "tries"),
    [
        (NO_MEMORY, 10),
        ("MemoryError: Unable to allocate 3.00 GiB for an array with shape (805306368,)", 10),
        ("BackendError: cuFFT could not plan 64 transforms of (48, 48): CUFFT_ALLOC_FAILED", 10),
        ("OSError: [Errno 28] No space left on device", 10),
        ("BackendError: the GPU back end needs cupy (No module named 'cupy')", 10),
        ("the worker ended with status -9", 3),
        ("the worker was lost: its node is gone", 3),
        ("The actor died unexpectedly before finishing this task.", 3),
        ("no answer in 4 s", 3),
        ("BackendError: CUDA failed while running a kernel: CUDA_ERROR_LAUNCH_TIMEOUT", 3),
        ("BackendError: CUDA failed while running a kernel: CUDA_ERROR_ILLEGAL_ADDRESS", 1),
        ("BackendError: NVRTC could not compile direct for sm_90: uses too much shared memory", 1),
        ("ValueError: no such factor", 1),
        ("", 1),
    ],
)
def test_how_often_each_failure_is_tried(folder, note, tries):
    row = replace(FAILED, note=note)
    measurements.append(folder, [row] * (tries - 1))
    assert measurements.read(folder).table["retry"].tolist() == [True] * (tries > 1)
    measurements.append(folder, [row])
    measurements.compact(folder)
    assert measurements.read(folder).table["retry"].tolist() == [False]


def test_tries_count_by_problem_candidate_revision_and_kind(folder):
    late = replace(FAILED, note="no answer in 4 s")
    others = (
        {"problem": replace(SMALL, n=2)},
        {"candidate": "toy:b"},
        {"fingerprint": "r0"},
        {"note": NO_MEMORY},
    )
    measurements.append(folder, [*(replace(late, **change) for change in others), late, late])
    assert measurements.read(folder).table["retry"].tolist() == [True] * 3


def test_a_sweep_short_of_memory_is_made_good_by_the_next(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(registry.ALGORITHMS, "cpu", (Starved(flag := tmp_path / "short"),))
    flag.touch()
    assert "try them again" in str(sweep.run(folder, cpu.describe(), workload=[SMALL]))
    assert statuses(folder) == {"starved:a": "ok", "starved:b": "failed"}
    flag.unlink()
    assert sweep.run(folder, cpu.describe(), workload=[SMALL], retries=False).already_stored == 2
    summary = sweep.run(folder, cpu.describe(), workload=[SMALL])
    assert "1 already stored, 1 retried" in str(summary) and "try them again" not in str(summary)
    assert statuses(folder) == {"starved:a": "ok", "starved:b": "ok"}


def test_a_guided_sample_returns_to_the_problems_to_retry(folder, monkeypatch):
    monkeypatch.setitem(registry.ALGORITHMS, "cpu", (Toy("toy", "a"),))
    measurements.append(
        folder, [replace(FAILED, note=NO_MEMORY), replace(FAILED, problem=replace(SMALL, n=2))]
    )
    assert list(StoredRows(folder).outdated(cpu.describe())) == [SMALL]


def test_a_candidate_that_always_crashes_is_given_up_and_holds_up_no_other(folder, monkeypatch):
    monkeypatch.setitem(registry.ALGORITHMS, "cpu", (Toy("toy", "dies", "right"),))
    summaries = [sweep.run(folder, cpu.describe(), workload=[SMALL]) for _ in range(4)]
    assert [(each.crashes, each.measured) for each in summaries] == [(1, 0), (1, 1), (1, 0), (0, 0)]
    assert statuses(folder) == {"toy:dies": "failed", "toy:right": "ok"}
