"""examples/variations.py, with a stand-in for the GPU's timer."""

import os
from types import SimpleNamespace

import variations

from algosel.device import H100


class Meter:
    """A bias costs a tenth, and launches that do not overlap a half."""

    def __init__(self, device):
        assert device is H100

    def measure(self, problem, candidates):
        time_us = 10 + problem.bias + 5 * (os.environ["ALGOSEL_OVERLAP"] == "0")
        return [SimpleNamespace(status="ok", time_us=time_us) for _ in candidates]


def test_each_variation_is_set_against_its_plain_problem(monkeypatch, capsys):
    cases = variations.varied_problems()
    assert len({plain for _, plain, _ in cases}) == 520
    monkeypatch.setattr(variations, "varied_problems", lambda: cases[:6])
    monkeypatch.setattr(variations, "Meter", Meter)
    monkeypatch.setattr(variations, "fill_cache", lambda kernels, device: [])
    monkeypatch.setattr(variations.selection, "resolve_device", lambda name: H100)
    monkeypatch.setenv("ALGOSEL_OVERLAP", "1")
    variations.main()
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert [row[-1] for row in rows] == ["1.000", *["1.100"] * 4, "1.500"]
