"""What `algosel explain` says beyond the ranking."""

import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import algosel
from algosel import selection
from algosel.algorithms import registry
from algosel.algorithms.contract import FAMILIES
from algosel.cli import run
from algosel.device import H100
from algosel.errors import BackendError
from algosel.explanation import measuring
from algosel.model.choice.predictor import Model
from algosel.problem import Problem
from algosel.sweep.meter import Result
from algosel.units import microseconds, size
from tests.support import toy_cpu, toy_gpu

LAYER = "--input 8x64x56x56 --weight 64x64x3x3 --padding 1 --device h100"
SMALL = "--input 1x4x12x12 --weight 4x4x3x3 --device cpu"
LAYERS = "name,count,n,c,h,w,k,r,s\nonce,1,8,64,56,56,64,3,3\noften,50,8,64,28,28,64,3,3\n"


@pytest.fixture
def text(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    Path("layers.csv").write_text(LAYERS)

    def of(arguments):
        assert run(["explain", *arguments.split()]) == 0
        return capsys.readouterr().out

    return of


@pytest.fixture
def data(text):
    return lambda arguments: json.loads(text(f"{arguments} --json"))


@pytest.fixture
def no_model(monkeypatch, tmp_path):
    monkeypatch.setattr("algosel.model.choice.lookup.data_folder", lambda name: tmp_path / name)


@pytest.fixture
def toy_meter(monkeypatch, no_model):
    """An H100 on which the toy algorithms take their true times."""

    def measure(problem, candidates):
        return [Result("ok", toy_gpu.true_us(problem, each)) for each in candidates]

    meter = SimpleNamespace(measure=measure, timer=SimpleNamespace(close=lambda: None))
    monkeypatch.setattr(measuring, "Meter", lambda device: meter)
    monkeypatch.setattr(measuring, "check_present", lambda device: None)
    monkeypatch.setattr(measuring, "_compile_ahead", lambda *arguments: None)
    with toy_gpu.registered():
        yield meter


@pytest.mark.parametrize(("columns", "most_lines"), [(80, 26), (100, 24)])
@pytest.mark.parametrize("layer", [LAYER, f"{LAYER} --precision fp16", f"{LAYER} --device cpu"])
def test_one_screen_holds_all_five_families(text, monkeypatch, layer, columns, most_lines):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setattr(selection, "_cautions", lambda *_: ())
    lines = text(layer).splitlines()
    assert all(len(line) <= columns or "/" in line for line in lines) and len(lines) <= most_lines
    assert all(any(f" {family}" in f" {line}" for line in lines) for family in FAMILIES)


@pytest.mark.parametrize("columns", [40, 60, 80, 200])
@pytest.mark.parametrize("more", ["", "--all"])
def test_a_narrow_screen_loses_no_figure(text, data, monkeypatch, columns, more):
    monkeypatch.setenv("COLUMNS", str(columns))
    arguments = f"{LAYER} --algorithm winograd:f2x2 {more}"
    record, screen = data(arguments), " ".join(text(arguments).split())
    (analysis,) = record["analysis"]
    row = screen.rpartition("winograd:f2x2")[2]
    figures = size(record["candidates"][0]["workspace_bytes"]), microseconds(analysis["roofline"]["floor_us"])
    assert all(f" {each} " in row for each in (*figures, analysis["launches"], analysis["bound"]))
    assert analysis["arithmetic"] in row and "%)" in row


def test_one_screen_has_the_refusals_of_whole_families_and_all_has_the_rest(text):
    arguments = f"{LAYER} --weight 64x64x5x5"
    assert "winograd: " in text(arguments) and "direct_depthwise: " not in text(arguments)
    assert "direct_depthwise: " in text(f"{arguments} --all")


def test_the_json_is_the_decision_and_more(data):
    record = data(LAYER)
    decision = algosel.explain(Problem(**record["problem"]), device="h100").to_dict()
    assert {name: record[name] for name in decision} == decision
    assert all(each["contributions"][0]["feature"] == "baseline" for each in record["analysis"])
    first, second, *_ = record["candidates"]
    assert record["margin"] == second["predicted_us"] / first["predicted_us"]
    assert [each["id"] for each in data(f"{LAYER} --all")["analysis"]] == [
        each["id"] for each in decision["candidates"]
    ]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--algorithm winograd:f2x2", "2.25 times fewer multiplications: 16 for 36"),
        ("--algorithm winograd:f4x4", "4 times fewer multiplications: 36 for 144"),
        ("--algorithm winograd --device cpu --input 1x64x7x7", "2.25 times fewer multiplications (1.72 with"),
        ("--algorithm unroll_gemm --precision fp16", "copy of 27.6 MiB, 9.0x the input"),
        ("--algorithm unroll_gemm --precision fp16 --device cpu", "copy of 55.1 MiB"),
        # A transform of 16 yields 14 outputs, so an image is 4 x 4 tiles.
        ("--algorithm fft:16x16-256m", "16x16 transforms: 8,192 inputs, 4,096 filters, 8,192 outputs"),
        ("--algorithm fft:patch16 --device cpu", "16x16 transforms: 8,192 inputs, 4,096 filters"),
        ("--algorithm implicit_gemm", "a product of 25,088 x 64 x 576"),
        ("--algorithm direct", "576 multiplications for each output"),
    ],
)
def test_each_family_states_its_own_arithmetic(text, arguments, expected):
    assert expected in text(f"{LAYER} {arguments}")


@pytest.mark.parametrize(
    ("shapes", "bound", "floor_us"),
    [
        ("--input 64x512x28x28 --weight 512x512x3x3", "compute", 2 * 64 * 26**2 * 512**2 * 9 / 790e6),
        ("--input 256x32x112x112 --weight 32x32x1x1", "memory", (4 * 256 * 32 * 112**2 + 2048) / 3e6),
        ("--input 1x16x4x4 --weight 16x16x1x1 --stride 2", "latency", 2 * (64 + 256 + 64) / 3e6),
    ],
)
def test_floor_and_bound(data, shapes, bound, floor_us):
    record = data(f"{shapes} --precision fp16 --layout nhwc --device h100")
    assert record["roofline"]["floor_us"] == pytest.approx(floor_us)
    assert record["analysis"][0]["bound"] == bound


def test_the_interval_and_the_cautions_are_shown(text, monkeypatch):
    def intervals_us(self, signatures, predicted_us):
        return np.full_like(predicted_us, 1.25), np.full_like(predicted_us, 777.0)

    monkeypatch.setattr(Model, "intervals_us", intervals_us)
    monkeypatch.setattr(Model, "novelty", lambda self, problem: ("an odd size",) * (problem.h == 56))
    assert "(90%: 1.25 to 777.0)" in text(f"{LAYER} --html page.html")
    assert all(each in Path("page.html").read_text() for each in ("90% interval", "an odd size"))
    for arguments in (LAYER, f"{LAYER} --vary h=28,56", "--workload layers.csv --device h100"):
        assert text(arguments).count("an odd size") == 1


def test_measuring_on_the_cpu(data, capsys):
    record = data(f"{SMALL} --measure")
    measured = record["measurement"]
    times_us = {each["id"]: each["measured_us"] for each in measured["candidates"] if each["status"] == "ok"}
    assert {name.partition(":")[0] for name in times_us} >= set(FAMILIES)
    assert measured["cost_of_choice"] == times_us[record["chosen"]] / min(times_us.values())


def test_the_cost_of_a_bad_choice(text, data, toy_meter):
    record = data(f"{LAYER} --measure")
    offered = registry.candidates(problem := Problem(**record["problem"]), H100)[0]
    true_us = {each.id: toy_gpu.true_us(problem, each) for each in offered}
    fastest = min(true_us, key=true_us.get)
    loss = true_us[record["chosen"]] / true_us[fastest] - 1
    assert loss > 0.1 and record["measurement"]["fastest"] == fastest
    assert f"({loss:.1%}) over the fastest of {len(offered)} timed, {fastest}" in text(f"{LAYER} --measure")
    assert f"measured faster: {fastest}" in text(f"{LAYER} --measure --vary n=4,8")
    assert "the choices cost" in text("--workload layers.csv --device h100 --measure")


def test_a_choice_that_the_meter_skipped_is_timed_alone(data, toy_meter):
    measure = toy_meter.measure
    toy_meter.measure = lambda problem, found: [
        Result("cut") if len(found) > 1 and not place else each
        for place, each in enumerate(measure(problem, found))
    ]
    assert data(f"{LAYER} --measure")["measurement"]["chosen_us"] > 0


def test_a_wrong_result_gets_no_time(no_model, capsys, monkeypatch):
    monkeypatch.setitem(registry.ALGORITHMS, "cpu", (toy_cpu.Toy("direct", "right", "off"),))
    assert run(["explain", *SMALL.split(), "--measure", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["measurement"]["candidates"][1]["measured_us"] is None
    assert "warning: wrong: direct:off" in err
    assert run(["explain", *SMALL.split(), "--measure", "--algorithm", "direct:off"]) == 1
    assert "cannot measure direct:off" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("missing", "arguments", "message"),
    [
        ("no driver", LAYER, "needs the h100 itself, and no GPU can be used: no driver"),
        (None, LAYER, "the GPU here is Another card"),
        (None, "--gemm 2000000000 4096 4096 --device cpu", "memory"),
    ],
)
def test_what_cannot_be_measured_here_is_refused(capsys, monkeypatch, missing, arguments, message):
    def describe(index):
        if missing:
            raise BackendError(missing)
        return replace(H100, key="a", name="Another card")

    monkeypatch.setattr("algosel.backends.cuda.driver.describe", describe)
    assert run(["explain", *arguments.split(), "--measure"]) == 1
    out, err = capsys.readouterr()
    assert not out and message in err


def test_vary_marks_where_the_winner_changes(text, data):
    records = data(f"{LAYER} --vary n=1..512")
    assert [each["problem"]["n"] for each in records] == [each["varied"]["n"] for each in records]
    assert [each["chosen"] for each in records] == [
        algosel.explain(Problem(**records[0]["problem"] | {"n": 2**power}), device="h100").chosen
        for power in range(10)
    ]
    changes = [False, *(before["chosen"] != after["chosen"] for before, after in pairwise(records))]
    assert any(changes) and [each["new_winner"] for each in records] == changes
    lines = [line for line in text(f"{LAYER} --vary n=1..512").splitlines() if line.startswith("n=")]
    assert [" *" in line for line in lines] == changes


def test_vary_names_a_change_of_algorithm(text, toy_meter):
    assert "from winograd to implicit_gemm between r,s=3 and r,s=5" in text(f"{LAYER} --vary r,s=3,5")


def test_vary_takes_a_grid_keeps_same_padding_and_passes_over_what_is_no_convolution(data, capsys):
    records = data(f"{LAYER} --padding same --vary kernel_size=3,7 --vary layout=nchw,nhwc")
    assert [(each["problem"]["layout"], each["problem"]["padding"][0]) for each in records] == [
        ("nchw", 1), ("nchw", 3), ("nhwc", 1), ("nhwc", 3),
    ]  # fmt: skip
    assert run(["explain", *LAYER.split(), "--vary", "groups=2,3,4", "--json"]) == 0
    out, err = capsys.readouterr()
    assert len(json.loads(out)) == 2 and "passed over 1 of the 3 steps, first groups=3" in err


@pytest.mark.parametrize("rows", [1, 1000, 4096, 7919])
def test_a_matrix_product_is_a_pointwise_layer(data, rows):
    record = data(f"--gemm {rows} 96 40 --precision fp16 --device h100")
    problem = Problem(**record["problem"])
    assert (problem.flops, problem.k, problem.c, problem.layout) == (2 * rows * 96 * 40, 96, 40, "nhwc")
    assert record["chosen"] == algosel.explain(problem, device="h100").chosen and record["source"] == "model"


def test_a_matrix_product_varies_by_its_own_names(data):
    records = data("--gemm 100 96 40 --precision bf16 --device h100 --vary M,N=64,128")
    problems = [Problem(**each["problem"]) for each in records]
    assert [(each.flops, each.precision) for each in problems] == [
        (2 * m * m * 40, "bf16") for m in (64, 128)
    ]


def test_a_workload_is_ranked_with_its_repeats(text, data):
    arguments = "--workload layers.csv --device h100"
    once, often = data(arguments)
    assert (often["name"], often["count"]) == ("often", 50)
    assert often["candidates"][0]["predicted_us"] < once["candidates"][0]["predicted_us"]
    assert text(arguments).index("often") < text(arguments).index("once")
    assert "51 calls of 2 layers" in text(f"{arguments} --vary n=64")
    assert "Predicted total us" in text(f"{arguments} --vary n=1,64")
