"""examples/networks.py, on a small network on the CPU."""

import runpy
from pathlib import Path

import pytest

from algosel.dispatch.call import Call

torch = pytest.importorskip("torch")
nn = torch.nn


def small():
    layers = nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 3, groups=8)
    return nn.Sequential(*layers, nn.Flatten())


@pytest.fixture
def run(no_known_losses, monkeypatch):
    monkeypatch.setattr("algosel.bench.turns.LEAST_ROUNDS", 2)
    run = runpy.run_path(Path(__file__).parents[2] / "examples" / "networks.py")["run"]
    settings = run.__wrapped__.__globals__
    settings.update(HOST_CALLS=1, SAMPLE_SECONDS=1e-4, SECONDS=dict.fromkeys(settings["SECONDS"], 0))
    torch.manual_seed(0)
    return lambda: run({"Small": small}, torch.randn(3, 3, 32, 32), (1, 3))


def test_it_prints_a_row_for_each_case(run, capsys):
    assert run() == []
    printed = capsys.readouterr()
    assert printed.out.count("| Small |") == 4 and printed.out.count("with bias") == 2 and not printed.err


def test_it_notices_wrong_results(run, monkeypatch):
    right = Call.run
    monkeypatch.setattr(Call, "run", lambda *arguments: right(*arguments) * 1.02)
    faults = run()
    assert sum("outputs differ" in fault for fault in faults) == 4 and len(faults) == 4 + 8
