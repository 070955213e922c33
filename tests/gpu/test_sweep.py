from dataclasses import dataclass, replace

import pytest

from algosel import measurements
from algosel.algorithms import registry
from algosel.backends.cuda import driver
from algosel.problem import Problem
from algosel.sweep import runner as sweep
from algosel.sweep.meter import Meter

PROBLEM = Problem(
    n=2, c=32, h=14, w=14, k=32, r=3, s=3, padding=1, precision="fp16", layout="nhwc", bias=True
)


@dataclass(frozen=True)
class Mistaken:
    """An algorithm that plans another problem than it is asked."""

    algorithm: object
    problem: Problem

    def __getattr__(self, name):
        return getattr(self.algorithm, name)

    def plan(self, problem, config, device):
        return self.algorithm.plan(self.problem, config, device)


def test_a_sweep_times_every_candidate(tmp_path):
    device = driver.describe(0)
    (tmp_path / "layer.csv").write_text("c,h,w,k,r,s,pad,dtype,layout\n32,14,14,32,3,3,1,fp16,nhwc\n")
    summary = sweep.run(tmp_path / "out", device, workload=tmp_path / "layer.csv", vary=["n=1,2"])
    assert (summary.ended, summary.examples) == ("finished", [])
    table = measurements.read(tmp_path / "out").table
    assert set(table["candidate"][table["n"] == 2]) == {
        each.id for each in registry.candidates(replace(PROBLEM, bias=False), device)[0]
    }
    assert set(table["n"][(table["status"] == "ok") & (table["time_us"] > 0)]) == {1, 2}


@pytest.mark.parametrize(("changes", "note"), [({"activation": "relu"}, "L2 error"), ({"n": 1}, "unwritten")])
def test_a_wrong_output_is_caught(changes, note):
    device, other = driver.describe(0), replace(PROBLEM, **changes)
    right = min(registry.candidates(PROBLEM, device)[0], key=lambda each: each.cost.time_us)
    wrong = min(registry.candidates(other, device)[0], key=lambda each: each.cost.time_us)
    meter = Meter(device)
    results = meter.measure(PROBLEM, [right, replace(wrong, algorithm=Mistaken(wrong.algorithm, other))])
    meter.timer.close()
    assert [result.status for result in results] == ["ok", "wrong"]
    assert note in results[1].note


def test_a_guided_sweep_times_its_contenders_in_full(tmp_path):
    def guide(problem, device, candidates):
        return [each.cost.time_us for each in candidates]

    summary = sweep.run(tmp_path, driver.describe(0), workload=[PROBLEM], vary=["n=1..4"], guide=guide)
    assert (summary.ended, summary.problems, summary.examples) == ("finished", 3, [])
    assert summary.statuses["ok"] > 3
    assert summary.skipped
