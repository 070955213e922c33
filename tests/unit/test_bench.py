"""`algosel bench`: which rows it takes, what it saves and prints, and a real run on the CPU."""

import json
import multiprocessing
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from algosel import AlgoselError, Problem, cli, workloads
from algosel.backends import cpu
from algosel.bench import cases, results, runner, tables
from algosel.bench.cases import Filters
from algosel.bench.results import Outcome, Row, Setup

SETUP = Setup(device_name="A card", peer="cuDNN", versions="cuDNN 9")
PROBLEM = Problem(n=1, c=8, h=6, w=6, k=8, r=3, s=3)


def row(family, algosel_us, status="ok", name="net", **changes):
    outcome = Outcome(
        status=status, chosen="direct:x", source="model", algosel_us=algosel_us, peer_us=9.0, autotuned_us=8.0
    )
    problem = replace(PROBLEM, **changes, weight_layout=None)
    return Row(workloads.Layer(name, family, 1, problem), outcome, SETUP)


ROWS = [
    row("spatial", 1.0),
    row("pointwise", 16.0, c=3, name="[b]a|b"),
    row("depthwise", 4.0, precision="fp16", layout="nhwc", stride=(2, 1)),
    row("cliff", 0.5, r=2, padding="same"),
    row("spatial", 0.1, status="wrong"),
]


@pytest.fixture(scope="module")
def scoreboard():
    return workloads.load("scoreboard")


def test_a_short_run_covers_every_family_and_mode(scoreboard):
    chosen = cases.choose(scoreboard, Filters())
    ordered = cases.interleave(chosen)
    groups = {(case.kind, cases.mode_of(case)) for case in chosen}
    assert len(ordered) == len(scoreboard) and set(ordered) == set(chosen)
    assert {(case.kind, cases.mode_of(case)) for case in ordered[: len(groups)]} == groups


def test_filters_keep_rows_and_give_values_that_no_row_has(scoreboard):
    kept = cases.choose(scoreboard, Filters(kinds=["dense"], precisions=["fp16"], batches=[1]))
    assert {case.kind for case in kept} == {"pointwise", "spatial"}
    assert {case.problem for case in kept} < {layer.problem for layer in scoreboard}
    given = cases.choose(scoreboard, Filters(kinds=["dense"], precisions=["bf16"], batches=[1]))
    assert {case.problem for case in given} == {replace(case.problem, precision="bf16") for case in kept}


def test_problems_are_distinct_without_bias_and_with_weights_in_the_layout():
    chosen = cases.choose(workloads.load("networks"), Filters(names=["alexnet"], layouts=["nhwc"] * 2))
    assert len(chosen) == 5
    assert {(case.problem.bias, case.problem.weight_layout) for case in chosen} == {(False, "nhwc")}


def test_speed_up_is_the_geometric_mean_over_the_better_peer_without_wrong_rows():
    summary = tables.summarize(ROWS)
    means, losses, worst = ({line[0]: line[1:] for line in each.lines} for each in summary.sections)
    assert summary.sections[0].header == ["family", "fp16 NHWC", "fp32 NCHW", "all modes"]
    assert means["dense"] == ["", "2.00", "2.00"]
    assert means["dense, C and K multiples of 8"] == ["", "8.00", "8.00"]
    assert means["network rows"] == ["2.00", "2.00", "2.00"]
    assert losses["all rows"][-1] == "1/4 (0.50)"
    assert next(iter(worst)) == "[b]a|b"
    assert "Rows: 4 ok, 1 wrong." in summary.preamble


def test_each_row_is_saved_before_the_next_is_measured(tmp_path):
    path = tmp_path / "new" / "run.csv"
    for count, _ in enumerate(results.saving(ROWS, path), 1):
        assert results.read(path) == ROWS[:count]
    path.write_bytes(path.read_bytes()[:-20])
    assert results.read(path) == ROWS[:-1]


def test_a_field_gets_its_column_once_a_row_uses_it(tmp_path):
    path = tmp_path / "run.csv"
    volume = Problem(n=1, c=8, d=7, h=6, w=6, k=8, t=3, r=3, s=3, stride=(2, 1, 1), residual=True)
    rows = [ROWS[0], row("spatial", 2.0, direction="input_grad"), ROWS[3]]
    rows.append(replace(ROWS[0], case=replace(ROWS[0].case, problem=volume)))
    added = []
    for count, _ in enumerate(results.saving(rows, path), 1):
        assert results.read(path) == rows[:count]
        added.append(path.read_text().partition("\n")[0].partition(",algorithm")[2])
    assert added == ["", ",direction", ",direction", ",direction,d,t,stride_d,pad_d,dil_d,residual"]
    path.write_bytes(path.read_bytes()[:-8])
    assert results.read(path) == rows[:-1]


def test_a_file_of_the_first_release_is_read_whole_and_written_the_same(tmp_path):
    released = Path(__file__).parents[1] / "data" / "bench_v1.csv"
    list(results.saving(results.read(released), tmp_path / "run.csv"))
    assert (tmp_path / "run.csv").read_text() == released.read_text()


def test_a_saved_run_prints_with_names_as_text(tmp_path, capsys):
    path = tmp_path / "run.csv"
    list(results.saving(ROWS, path))
    assert cli.run(["bench", "--from", str(path)]) == 1
    assert "[b]a|b" in capsys.readouterr().out
    assert cli.run(["bench", "--from", str(path), "--family", "pointwise", "--markdown"]) == 0
    printed = capsys.readouterr().out
    assert "| pointwise | 0.50 | 0.50 |" in printed and r"| \[b\]a\|b |" in printed


def test_markdown_spells_out_control_characters():
    printed = tables.markdown(tables.summarize([row("a\x1b[2Jb", 1.0, name="c\x07d")]))
    assert printed.replace("\n", "").isprintable() and "x1b" in printed and "x07" in printed


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",16.0,", ",0,", "line 3: algosel_us"),
        (",fp16,", ",fp8,", "line 4: precision"),
        ("peer,", "", "'peer'"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, old, new, message):
    path = tmp_path / "run.csv"
    list(results.saving(ROWS, path))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(AlgoselError, match=f"run.csv.*{message}"):
        results.read(path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--family wide", "--family must be one of"),
        ("--name nonet", "--name must be one of"),
        ("--name lenet --family dense", "no layer"),
        ("--precision fp8", "--precision must be one of"),
        ("--device h100", "--device must be one of"),
        ("--algorithm fast", "algorithm must be a family"),
        ("--model nowhere", "not a model folder"),
        ("--from nowhere.csv", "cannot read nowhere.csv"),
        ("--from run.csv --prepared", "--prepared does not apply"),
    ],
)
def test_a_bad_option_is_named(arguments, message, capsys):
    assert cli.run(["bench", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_run_on_the_cpu_prints_the_same_again(tmp_path, capsys):
    pytest.importorskip("torch")
    workload, out = tmp_path / "layers.csv", tmp_path / "run.csv"
    workload.write_text("name,n,c,h,w,k,r,s\nfits,2,8,9,9,8,3,3\nwide,2,8,9,9,8,5,5\n")
    options = "--device cpu --layout nhwc --algorithm winograd --prepared".split()  # noqa: SIM905
    assert cli.run(["bench", "--workload", str(workload), "--out", str(out), *options]) == 0
    printed = capsys.readouterr().out
    rows = {each.case.name: each for each in results.read(out)}
    assert rows["fits"].outcome.chosen.startswith("winograd") and rows["fits"].speed_up(prepared=True)
    assert rows["wide"].outcome.status == "refused"
    assert cli.run(["bench", "--from", str(out)]) == 0
    assert capsys.readouterr().out == printed


def test_a_dead_worker_costs_one_row():
    pytest.importorskip("torch")
    others = set(multiprocessing.active_children())
    rows = runner.measure(
        [row("spatial", 1.0, n=n).case for n in (1, 2, 3)], runner.Settings(device=cpu.describe())
    )
    first = next(rows)
    (worker,) = set(multiprocessing.active_children()) - others
    os.kill(worker.pid, signal.SIGKILL)
    second, third = rows
    assert [each.outcome.status for each in (first, second, third)] == ["ok", "failed", "ok"]
    assert second.outcome.chosen and "ended with status -9" in second.outcome.note
    assert set(multiprocessing.active_children()) == others


def test_json_holds_every_row(tmp_path, capsys):
    list(results.saving(ROWS, tmp_path / "run.csv"))
    assert cli.run(["bench", "--from", str(tmp_path / "run.csv"), "--json"]) == 1  # one row is wrong
    printed = json.loads(capsys.readouterr().out)
    assert [Problem(**each["problem"]) for each in printed] == [each.case.problem for each in ROWS]
    assert [each["speed_up"] for each in printed] == [8, 0.5, 2, 16, None]


def test_a_saved_run_needs_no_final_newline(tmp_path):
    path = tmp_path / "run.csv"
    list(results.saving(ROWS, path))
    path.write_text(path.read_text().rstrip())
    assert results.read(path) == ROWS
