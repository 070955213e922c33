"""Sweeps that are stopped, run out of disk, lose workers or share a folder."""

import os
import resource
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from algosel import backends, measurements
from algosel.algorithms import registry
from algosel.backends import cpu
from algosel.backends.cuda import driver
from algosel.device import H100, H200
from algosel.problem import Problem
from algosel.sweep import runner as sweep
from algosel.sweep.meter import Request, start_worker
from tests.support.toy_cpu import Toy, Victim, candidates_of

ROOT = Path(__file__).parents[2]
SMALL = Problem(n=1, c=4, h=8, w=8, k=4, r=3, s=3)

# The real command, with a slow toy, and with rows saved more often.
COMMAND = """
import pathlib, sys
from algosel import cli
from algosel.algorithms import registry
from algosel.sweep import runner
from tests.support.toy_cpu import Victim
toy = Victim(pathlib.Path(sys.argv[1]), n=0, behaviours=sys.argv[2].split(","), pause_s=0.1)
registry.ALGORITHMS["cpu"] = (toy,)
runner._SAVE_EVERY_S = 0.05
sys.exit(cli.run(["sweep", "--device", "cpu", *sys.argv[3:]]))
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "layers.csv").write_text("c,h,w,k,r,s\n4,8,8,4,3,3\n")
    started = []

    def start(batches, behaviours="a,b"):
        arguments = [
            "--workload",
            tmp_path / "layers.csv",
            "--vary",
            f"n={batches}",
            "--out",
            tmp_path / "out",
        ]
        command = [sys.executable, "-c", COMMAND, tmp_path, behaviours, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=ROOT, process_group=0, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def wait_for(process, folder, pattern):
    while process.poll() is None and not any(folder.glob(pattern)):
        time.sleep(0.01)


def measured(folder):
    table = measurements.read(folder).table
    assert set(table["status"]) <= {"ok", "cut"}
    return sorted(zip(table["n"], table["candidate"], strict=True))


def rows_of(last):
    return [(n, f"victim:{config}") for n in range(1, last + 1) for config in "ab"]


@pytest.mark.parametrize(
    ("stop", "status", "message"),
    [
        (lambda pid: os.killpg(pid, signal.SIGINT), 130, "the same command goes on"),
        (lambda pid: os.kill(pid, signal.SIGKILL), -signal.SIGKILL, ""),
        (lambda pid: resource.prlimit(pid, resource.RLIMIT_FSIZE, (500, 500)), 1, "cannot be written"),
    ],
    ids=["Ctrl-C", "kill -9", "no more room"],
)
def test_a_stopped_sweep_is_readable_and_resumes(tmp_path, start, monkeypatch, stop, status, message):
    if status == 1 and not hasattr(resource, "prlimit"):
        pytest.skip("only Linux can limit another process")
    out, process = tmp_path / "out", start("1..15:1")
    wait_for(process, out, "*.parquet")
    stop(process.pid)
    output = "".join(process.communicate(timeout=60))  # ends when the worker, which shares the pipes, has too
    assert (process.returncode, message in output, "Traceback" in output) == (status, True, False)
    kept = len(measured(out))
    assert 0 < kept < 30

    monkeypatch.setitem(registry.ALGORITHMS, "cpu", (Victim(tmp_path, n=0),))
    summary = sweep.run(out, cpu.describe(), workload=tmp_path / "layers.csv", vary=["n=1..15:1"])
    assert (summary.already_stored, summary.measured) == (kept, 30 - kept)
    assert measured(out) == rows_of(15)
    assert not list(out.glob("*.part.parquet"))


def test_a_worker_that_hangs_does_not_outlive_a_killed_sweep(tmp_path, start):
    process = start("1", behaviours="hangs")
    wait_for(process, tmp_path, "worker-*")
    process.kill()
    process.communicate(timeout=30)  # the toy would hold the pipes for 60 s
    assert measured(tmp_path / "out") == []


def test_two_sweeps_share_a_folder(tmp_path, start):
    processes = start("1..4:1"), start("3..6:1")
    wait_for(processes[0], tmp_path / "out", "*.parquet")
    while any(process.poll() is None for process in processes):
        assert set(measured(tmp_path / "out")) <= set(rows_of(6))
        time.sleep(0.1)
    assert [process.returncode for process in processes] == [0, 0]
    assert measured(tmp_path / "out") == rows_of(6)


def test_workers_share_the_problems_and_one_that_is_killed_costs_no_row(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.ALGORITHMS, "cpu", (Victim(tmp_path, n=7),))
    monkeypatch.setattr(backends.BY_KIND["cpu"], "worker_environments", lambda device: [{}, {}])
    monkeypatch.setattr(backends.BY_KIND["cpu"], "queue_depth", 3)
    summary = sweep.run(tmp_path / "out", cpu.describe(), workload=[SMALL], vary=["n=1..12:1"])
    assert (summary.workers, summary.crashes, summary.measured) == (2, 1, 24)
    assert len(list(tmp_path.glob("worker-*"))) >= 2
    assert measured(tmp_path / "out") == rows_of(12)


def test_requests_queued_behind_a_fault_go_to_the_next_worker():
    def request(behaviour):
        return Request(SMALL, candidates_of(Toy("toy", behaviour)), full=True, best_us=1e9)

    worker, outcomes = start_worker(cpu.describe(), {}), []
    for behaviour in ("right", "dies", "off"):
        worker.submit(request(behaviour))
    while len(outcomes) < 3:
        outcomes += filter(None, [worker.poll(0.1)])
    worker.close()
    assert [outcomes[0][0].status, outcomes[2][0].status] == ["ok", "wrong"]
    assert (outcomes[1].index, outcomes[1].from_outside) == (0, False)


@pytest.mark.parametrize(("visible", "slots"), [(None, ["0", "3"]), ("7, 5,GPU-a1,GPU-b2", ["7", "GPU-b2"])])
def test_only_gpus_of_the_first_ones_model_get_a_worker(monkeypatch, visible, slots):
    class Api:
        def cuDeviceGetCount(self):
            return 0, 4

    monkeypatch.setattr(driver, "api", Api)
    monkeypatch.setattr(driver, "describe", [H100, H200, replace(H100, processors=60), H100].__getitem__)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert backends.of(H100).worker_environments(H100) == [{"CUDA_VISIBLE_DEVICES": each} for each in slots]


def test_ctrl_c_while_the_worker_starts_prints_no_traceback(tmp_path, start):
    process = start("1..99:1")
    wait_for(process, tmp_path / "out", "manifest.json")
    time.sleep(0.15)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130
