"""examples/training.py, on a small network on the CPU."""

import runpy
from functools import partial
from pathlib import Path

import pytest

from algosel.dispatch.call import Call

torch = pytest.importorskip("torch")
nn = torch.nn
EXAMPLES = Path(__file__).parents[2] / "examples"


def small():
    layers = nn.Conv2d(3, 8, 3, 2, bias=False), nn.SiLU(), nn.Conv2d(8, 8, 3, groups=8, bias=False)
    return nn.Sequential(*layers, nn.Flatten())


@pytest.fixture
def run(no_known_losses):
    run = runpy.run_path(EXAMPLES / "training.py")["run"]
    run.__globals__["SECONDS"] = 0
    torch.manual_seed(0)
    return partial(run, {"small": small}, torch.randn(3, 3, 16, 16))


def test_it_prints_a_row_for_each_setting(run, capsys):
    assert run() == []
    printed = capsys.readouterr()
    assert printed.out.count("| small |") == 2 and not printed.err


def test_it_notices_wrong_gradients(run, monkeypatch):
    right = Call.run

    def wrong(call, *arguments):
        return right(call, *arguments) * (1.1 if call.request.problem.direction == "weight_grad" else 1)

    monkeypatch.setattr(Call, "run", wrong)
    assert len(run()) == 2
