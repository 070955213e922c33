import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from threading import Event

import numpy as np
import pytest

from algosel import backends, cli, measurements
from algosel.algorithms import registry
from algosel.backends import cpu
from algosel.backends.cuda import compiler
from algosel.backends.cuda.program import Kernel
from algosel.backends.timing import SAMPLED_OUTPUTS, sample_positions
from algosel.errors import BackendError
from algosel.problem import Operand, Problem
from algosel.sweep import compilers, jobs, sites, triage
from algosel.sweep import runner as sweep
from algosel.sweep.meter import Meter
from tests.support.toy_cpu import Toy, candidates_of

SMALL = Problem(n=1, c=4, h=8, w=8, k=4, r=3, s=3)


@pytest.fixture
def layers(tmp_path):
    path = tmp_path / "layers.csv"
    path.write_text("c,h,w,k,r,s\n4,8,8,4,3,3\n")
    return path


def outcomes(folder):
    return {row.candidate: (row.status, row.note) for row in measurements.read(folder).table.itertuples()}


def test_the_command_measures_a_grid_and_then_only_what_is_missing(tmp_path, layers, capsys):
    def summary(batches):
        arguments = ["--workload", str(layers), "--vary", f"n={batches}", "--out", str(tmp_path / "out")]
        assert cli.run(["sweep", "--device", "cpu", "--json", *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    first, second = summary("1..2"), summary("1..4")
    assert (first["ended"], first["problems"], second["problems"]) == ("finished", 2, 1)
    assert second["already_stored"] == sum(first["statuses"].values())
    table = measurements.read(tmp_path / "out").table
    assert set(table["status"]) <= {"ok", "cut"}
    for n in (1, 2, 4):
        offered, _ = registry.candidates(replace(SMALL, n=n), cpu.describe())
        assert sorted(table["candidate"][table["n"] == n]) == sorted(each.id for each in offered)


def test_only_rows_of_changed_code_are_measured_again(tmp_path, layers, monkeypatch):
    monkeypatch.setitem(registry.ALGORITHMS, "cpu", (Toy("toy", "a", "b"),))
    measurements.create(tmp_path, sites.manifest_of(cpu.describe()))
    row = measurements.Measurement(
        problem=SMALL, candidate="toy:a", family="direct", status="failed", time_us=np.nan, full=False,
        fingerprint="r1",
    )  # fmt: skip
    measurements.append(tmp_path, [row, replace(row, candidate="toy:b", fingerprint="earlier")])
    sweep.run(tmp_path, cpu.describe(), workload=layers)
    assert outcomes(tmp_path) == {"toy:a": ("failed", ""), "toy:b": ("ok", "")}


def test_mistakes_crashes_and_hangs_are_results(tmp_path, layers, monkeypatch):
    toys = Toy("a", "dies", "dies_too"), Toy("b", "hangs"), Toy("c", "off", "idle", "raises", "right")
    monkeypatch.setitem(registry.ALGORITHMS, "cpu", toys)
    monkeypatch.setattr(backends.BY_KIND["cpu"], "patience_s", 3.0)
    summary = sweep.run(tmp_path, cpu.describe(), workload=layers)
    found = outcomes(tmp_path)
    assert found.pop("c:off")[0] == "wrong"
    assert found == {
        "a:dies": ("failed", "the worker ended with status 3"),
        "b:hangs": ("failed", "no answer in 3 s"),
        "c:idle": ("wrong", "left an output unwritten or not finite"),
        "c:raises": ("failed", "ValueError: no luck"),
        "c:right": ("ok", ""),
    }
    assert (summary.crashes, summary.left_out, summary.ended) == (2, 1, "finished")
    assert f"c:raises on {SMALL}: ValueError: no luck" in str(summary)


def test_the_budget_ends_a_sweep_even_while_a_candidate_hangs(tmp_path, layers, monkeypatch):
    monkeypatch.setitem(registry.ALGORITHMS, "cpu", (Toy("toy", "hangs"),))
    summary = sweep.run(tmp_path, cpu.describe(), workload=layers, budget_s=1.5)
    assert (summary.ended, summary.crashes, outcomes(tmp_path)) == ("budget", 0, {})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget", "0"], "positive number of seconds"),
        (["--device", "h100"], "'cpu', 'cuda'"),
        (["--vary", "depth=1..4"], "--vary depth=1..4"),
        (["--workload", "scoreboard", "--exclude", "scoreboard"], "all of its layers are excluded"),
    ],
)
def test_a_bad_option_is_named_before_anything_is_written(tmp_path, capsys, arguments, message):
    assert cli.run(["sweep", *arguments, "--out", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_tiny_outputs_raise_no_false_alarm(precision):
    device = cpu.describe()
    meter = Meter(device)
    for c in range(1, 9):
        problem = Problem(n=3, c=c, h=3, w=3, k=1, r=3, s=3, precision=precision, layout="nhwc", bias=True)
        results = meter.measure(problem, registry.candidates(problem, device)[0])
        assert not [result for result in results if result.status in ("wrong", "failed")]


@pytest.mark.parametrize("shape", [(70_000, 9, 1, 300), (3, 9, 40, 1, 300)])
def test_sampled_outputs_hold_every_corner_and_stay_inside(shape):
    positions = sample_positions(Operand("output", shape, "nchw", "fp32"))
    assert positions.shape == (SAMPLED_OUTPUTS, len(shape))
    assert ((positions >= 0) & (positions < shape)).all()
    assert set(product(*((0, size - 1) for size in shape))) <= set(map(tuple, positions.tolist()))


@pytest.mark.parametrize("direction", ["forward", "input_grad"])
def test_a_residual_is_checked_and_timed(direction):
    finish = {"residual": True, "activation": "hardswish"}
    problem = Problem(n=3, c=4, h=8, w=8, k=4, r=3, s=3, direction=direction, **finish)
    offered, _ = registry.candidates(problem, cpu.describe())
    assert {each.status for each in Meter(cpu.describe()).measure(problem, offered[:2])} <= {"ok", "cut"}


def test_a_tenth_of_problems_is_timed_in_full():
    assert 160 < sum(triage.is_timed_in_full(replace(SMALL, n=n)) for n in range(1, 2001)) < 240


def test_popular_kernels_compile_first_and_a_waiting_job_goes_out_in_pieces(monkeypatch):
    order, go_on = [], Event()

    def cubin(kernel, arch):
        order.append(kernel.source)
        if kernel.source == "rare":
            go_on.wait(60)
            raise BackendError("syntax error")

    def job(*sources):
        candidates = candidates_of(Toy("toy", *map(str, range(len(sources)))))
        entries = list(map(jobs.Entry, candidates, (frozenset([Kernel.of(each)]) for each in sources)))
        return jobs.Job(SMALL, entries, best_estimate_us=1)

    def take():
        while not (taken := backlog.take()):
            backlog.compile()
            time.sleep(0.005)
        return taken[0], [entry.candidate.config.id for entry in taken[1]], backlog.failure(taken[1][0])

    monkeypatch.setattr(compiler, "cubin", cubin)
    monkeypatch.setattr(compiler, "is_cached", lambda kernel, arch: False)
    monkeypatch.setattr(compilers.joblib, "cpu_count", lambda: 1)
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(compilers, "_start_pool", lambda size: pool)
        backlog = jobs.Backlog(compilers.Compilers(90, workers=1))
        first, second = job("rare", "common", "common"), job("common")
        backlog.add(first)
        backlog.add(second)
        assert take() == (second, ["0"], None)
        assert take() == (first, ["1", "2"], None)
        go_on.set()
        assert "syntax error" in take()[2].note
        assert (order, len(backlog)) == (["common", "rare"], 0)
