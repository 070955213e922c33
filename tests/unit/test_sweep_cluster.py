import importlib.util
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from algosel import cli, measurements
from tests.support.ray_cluster import offline

ROOT = Path(__file__).parents[2]


@pytest.fixture
def failure(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setitem(sys.modules, "ray", None)

    def failure(address):
        assert cli.run(["sweep", "--ray", address, "--out", str(tmp_path / "out")]) == 1
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().err

    return failure


@pytest.mark.parametrize("address", ["", "local", "127.0.0.1", "127.0.0.1:port", "ray://127.0.0.1:1", "[:1"])
def test_a_malformed_address_is_refused(failure, address):
    assert "HOST:PORT" in failure(address)


def test_an_address_without_a_cluster_and_a_missing_ray_are_named(failure):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{server.getsockname()[1]}"
        assert f"no Ray cluster answers at {address}" in failure(address)
        server.listen()
        assert "install algosel's `ray` extra" in failure(address)


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
def test_a_cluster_measures_everything_though_a_worker_is_killed(tmp_path):
    (tmp_path / "layers.csv").write_text("c,h,w,k,r,s\n4,8,8,4,3,3\n")
    arguments = ["--workload", tmp_path / "layers.csv", "--vary", "n=1..20:1", "--out", tmp_path / "out"]
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.ray_cluster", tmp_path, *arguments, "--json"], cwd=ROOT,
        env=os.environ | offline(tmp_path) | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True,
        timeout=300,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)
    assert (summary["ended"], summary["problems"], summary["measured"]) == ("finished", 20, 40)
    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("worker-*"))) >= 2
    table = measurements.read(tmp_path / "out").table
    assert (len(table), set(table["status"]) - {"cut"}) == (40, {"ok"})
