"""Every command on gradients and transposed layers, on the CPU."""

from dataclasses import replace
from pathlib import Path

import pytest

from algosel import cli, measurements
from algosel.bench import results
from algosel.model.choice import store
from algosel.problem import DIRECTIONS
from tests.support import toy_gpu

HEADER = "name,direction,transposed,input,weight,stride,padding,output_padding,groups,bias,layout"
SHAPES = {
    "dense": "0,2x8x9x9,6x8x3x3,1,1,0,1,1,nchw",
    "depthwise": "0,2x8x10x9,8x1x3x3,2,1,0,8,0,nhwc",
    "up": "1,2x8x5x7,8x3x3x3,2,1,1x0,2,1,nchw",
}
ONE = "--input 2x8x9x9 --weight 6x8x3x3 --stride 2 --bias --device cpu"

each_gradient = pytest.mark.parametrize("direction", DIRECTIONS[1:])


@pytest.fixture
def layers(tmp_path):
    rows = [f"{name},{direction},{shape}" for name, shape in SHAPES.items() for direction in DIRECTIONS]
    (tmp_path / "layers.csv").write_text("\n".join([HEADER, *rows]))
    return tmp_path / "layers.csv"


def test_a_sweep_trains_a_model_that_chooses_in_every_direction(shell, layers, tmp_path):
    data, model = tmp_path / "data", tmp_path / "model"
    summary = shell(f"sweep --workload {layers} --device cpu --out {data} --json")
    assert summary["problems"] == 9 and summary["statuses"]["wrong"] == summary["statuses"]["failed"] == 0
    shell(f"train {data} --out {model}")
    explained = shell(f"explain --workload {layers} --model {model} --device cpu --json")
    assert {each["source"] for each in explained} == {"model"}
    assert "has not learned" not in shell(f"info --device cpu --model {model}")


def test_a_sample_has_the_direction_that_is_asked_for(shell, tmp_path):
    shell(f"sweep --direction weight_grad --budget 4 --device cpu --out {tmp_path}")
    table = measurements.read(tmp_path).table
    assert set(table["direction"]) == {"weight_grad"} and set(table["status"]) <= {"ok", "cut"}


def test_evaluate_scores_each_direction_apart(shell, tmp_path):
    forward = toy_gpu.problems(8, seed=0)
    with toy_gpu.registered(gradients=True):
        rows = toy_gpu.measure(forward + [replace(each, direction="input_grad") for each in forward])
        data = toy_gpu.write(tmp_path / "data", rows)
        shell(f"train {data} --out {tmp_path / 'model'}")
        groups = shell(f"evaluate {data} --model {tmp_path / 'model'} --json")["evaluation"]["groups"]
    counts = [groups[name]["model"]["problems"] for name in ("forward", "input_grad", "all")]
    assert counts[0] + counts[1] == counts[2] and "weight_grad" not in groups


@each_gradient
def test_explain_measures_and_draws_a_gradient(shell, tmp_path, direction):
    screen = shell(f"explain {ONE} --direction {direction} --measure --all --html {tmp_path / 'page.html'}")
    assert direction in screen and "Measured" in screen
    assert direction in (tmp_path / "page.html").read_text()


@each_gradient
def test_profile_runs_a_gradient(shell, direction):
    (layer,) = shell(f"profile {ONE} --direction {direction} --json")["layers"]
    assert layer["problem"]["direction"] == direction and layer["time_us"] > 0


def test_tuning_stores_the_winners_of_gradients(shell, layers):
    outcome = shell(f"tune --workload {layers} --direction weight_grad --budget 14 --device cpu --json")
    explained = shell(f"explain --workload {layers} --direction weight_grad --device cpu --json")
    assert outcome["winners"] == outcome["workload_problems"] and not outcome["faults"]
    assert {each["source"] for each in explained} == {"measured"}


def test_warmup_takes_each_layer_in_each_direction(shell, layers):
    both = "--direction input_grad --direction weight_grad"
    layers.write_text("\n".join([HEADER, *(f"{name},forward,{shape}" for name, shape in SHAPES.items())]))
    assert shell(f"warmup --workload {layers} {both} --device cpu --json")["problems"] == 2 * len(SHAPES)


def test_bench_agrees_with_pytorch_and_has_tables_for_each_direction(shell, layers, tmp_path):
    pytest.importorskip("torch")
    out = tmp_path / "run.csv"
    screen = shell(f"bench --workload {layers} --device cpu --out {out} --markdown")
    assert [row.outcome.status for row in results.read(out)] == ["ok"] * 9
    assert all(f"{title}: Speed-up" in screen for title in ("Forward", "Input gradient", "Weight gradient"))
    assert "| transposed |" in screen
    assert len(shell(f"bench --from {out} --direction weight_grad --json")) == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sweep --out unused --direction back", "--direction must be one of"),
        (f"explain {ONE} --direction back", "direction must be one of"),
        (f"explain {ONE} --direction weight_grad --activation relu", "takes no activation"),
        (f"explain {ONE} --output-padding 1", "only a transposed layer"),
        (f"explain {ONE} --transposed", "takes 6 channels"),
        ("explain --workload gradients --transposed", "--transposed cannot go with --workload"),
        ("explain --gemm 8 8 8 --direction input_grad", "takes no --direction"),
        ("tune --reset --direction input_grad", "takes no --direction"),
    ],
)
def test_a_mistake_is_named(capsys, line, message):
    assert cli.run(line.split()) == 1
    assert message in capsys.readouterr().err


def test_a_model_on_a_forward_base_learns_the_gradients_and_keeps_the_rest(shell, layers, tmp_path):
    data, model = tmp_path / "data", tmp_path / "model"
    base = Path(shell("info --device cpu --json")["model"]["folder"])
    shell(f"sweep --workload {layers} --direction weight_grad --device cpu --out {data}")
    shell(f"train {data} --base {base} --out {model}")
    explained = shell(f"explain --workload {layers} --model {model} --device cpu --json")
    learned = {each["problem"].get("direction", "forward") for each in explained if each["source"] == "model"}
    assert learned == {"weight_grad", *store.load(base).description.directions}
    assert shell(f"info --device cpu --model {model} --json")["model"]["changed_algorithms"] == []
