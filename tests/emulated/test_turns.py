"""Workers that share a GPU."""

import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from algosel.problem import Problem
from algosel.sweep import turns
from algosel.sweep.meter import Meter
from tests.support.fake_driver import DEVICE, FakeDriver, scripted

SMALL = Problem(n=1, c=2, h=5, w=5, k=3, r=3, s=3, padding=1, precision="fp16")
HOLD = """
import sys, time
from algosel.sweep.turns import Turns
with Turns(sys.argv[1]).take():
    print(flush=True)
    time.sleep(60)
"""


@pytest.fixture
def lock(tmp_path):
    (tmp_path / "lock").touch()
    return str(tmp_path / "lock")


def test_the_gpu_gets_work_only_within_a_turn(lock, monkeypatch):
    gpu, clocks = FakeDriver().install(monkeypatch), [10**18]

    @contextmanager
    def take(self):
        assert (gpu.queue, gpu.clock_ns) == ([], clocks[-1])
        yield
        assert not gpu.queue
        clocks.append(gpu.clock_ns)

    monkeypatch.setattr(turns.Turns, "take", take)
    meter = Meter(DEVICE, turns.SharingTimer(lock))
    for _ in range(2):
        candidates = [scripted(200.0), scripted(205.0, "corner"), scripted(210.0)]
        results = meter.measure(SMALL, candidates, full=False, predicted_us=[1, 2, 3])
        assert [each.status for each in results] == ["ok", "wrong", "ok"]
        assert [each.time_us for each in results[::2]] == pytest.approx([200, 210])
    assert gpu.clock_ns == clocks[-1]


def test_only_the_holder_is_blamed_for_a_hang_and_its_end_frees_the_lock(lock):
    with subprocess.Popen([sys.executable, "-c", HOLD, lock], stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        time.sleep(0.6)
        verdicts = turns.is_kept_waiting(lock, 1), turns.is_kept_waiting(lock, holder.pid)
        holder.kill()
    assert verdicts == (True, False)
    with turns.Turns(lock).take():
        assert not turns.is_kept_waiting(lock, 1)
