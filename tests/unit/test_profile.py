"""`algosel profile` on the CPU, and its verdicts."""

import json

import pytest

from algosel import cli
from algosel.profiling.results import KernelUse, StepProfile
from algosel.sweep import meter

SHAPES = ["--input", "2x4x10x10", "--weight", "8x4x3x3"]


def test_it_profiles_what_explain_reports(capsys):
    arguments = [*SHAPES, "--precision", "bf16", "--layout", "nhwc", "--bias", "--device", "cpu", "--json"]
    assert cli.run(["explain", *arguments]) == 0
    explained = json.loads(capsys.readouterr().out)
    assert cli.run(["profile", *arguments]) == 0
    found = json.loads(capsys.readouterr().out)
    (layer,) = found["layers"]
    assert (layer["problem"], layer["chosen"]) == (explained["problem"], explained["chosen"])
    assert [(step["time_us"], step["share"]) for step in layer["steps"]] == [(found["total_us"], 1)]
    assert [each["name"] for each in found["one_off"]] == ["choice", "first_call"]


def test_a_workload_is_counted_and_its_names_stay_text(tmp_path, capsys):
    path = tmp_path / "layers.csv"
    path.write_text("name,count,c,h,w,k,r,s\n[red]a\x1b[2J,3,4,9,9,8,3,3\nb,2,4,9,9,8,1,1\nc,1,4,9,9,8,1,1\n")
    arguments = ["profile", "--workload", str(path), "--device", "cpu"]
    assert cli.run([*arguments, "--json"]) == 0
    printed = capsys.readouterr()
    found = json.loads(printed.out)
    a, b, c = (layer["time_us"] for layer in found["layers"])
    assert b == c and found["total_us"] == pytest.approx(3 * a + 3 * b) and "3 of 3" in printed.err
    assert cli.run(arguments) == 0
    text = capsys.readouterr().out
    assert "[red]a\\x1b[2J" in text and "\x1b" not in text and "for 6 calls" in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give --input"),
        ([*SHAPES, "--device", "h100"], "'cpu', 'cuda'"),
        ([*SHAPES, "--stride", "2", "--algorithm", "winograd"], "cannot run"),
        (["--input", "1000000x4x100000x1000", "--weight", "8x4x3x3"], "memory"),
        (["--input", "2000000000x4x2000000000x1000", "--weight", "8x4x3x3"], "memory"),
    ],
)
def test_a_mistake_is_one_line(arguments, cause, capsys):
    assert cli.run(["profile", "--device", "cpu", *arguments]) == 1
    printed = capsys.readouterr()
    assert cause in printed.err and printed.err.count("\n") == 1 and not printed.out


def test_a_wrong_result_gets_no_profile(monkeypatch, capsys):
    monkeypatch.setattr(meter, "judge", lambda *_: "L2 error 1")
    assert cli.run(["profile", *SHAPES, "--device", "cpu"]) == 1
    assert "wrong: L2 error 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("time_us", "flops", "size_bytes", "waves", "limit"),
    [
        (10, 800, 60, 1, "compute"),
        (10, 600, 80, 1, "memory"),
        (2, 10, 1, 0.01, "launch"),
        (10, 10, 1, 0.1, "small grid"),
        (10, 10, 1, 0.3, "stalls"),
        (10, None, None, 1, None),
    ],
)
def test_the_limit_of_a_step(time_us, flops, size_bytes, waves, limit):
    kernel = KernelUse(
        name="k", grid=(1, 1, 1), threads=256, registers=32, local_bytes=0, shared_bytes=0,
        resident_blocks=4, occupancy=0.5, waves=waves,
    )  # fmt: skip
    step = StepProfile(
        name="k", runs=1, time_us=time_us, flops=flops, bytes=size_bytes, peak_flops_per_us=100,
        peak_bytes_per_us=10, kernels=(kernel,),
    )  # fmt: skip
    assert step.limit == limit
