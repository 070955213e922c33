"""A residual and the activations in flags, tables and JSON."""

import pytest

from algosel import Problem, measurements
from algosel.workloads import grid

ROW = {"c": 4, "h": 8, "w": 8, "k": 4, "r": 3, "s": 3}
FLAGS = "--input 2x4x8x8 --weight 4x4x3x3 --residual --activation hardswish --device cpu"


@pytest.mark.parametrize(
    ("written", "activation"),
    [
        ("LeakyReLU", "leaky_relu"),
        ("torch.leaky_relu", "leaky_relu"),
        ("leaky_relu(-1e-05)", "leaky_relu(-1e-05)"),
        ("Hard Swish", "hardswish"),
        ("h-swish", "hardswish"),
        ("ReLU-6", "relu6"),
    ],
)
def test_a_row_states_its_residual_and_activation(load, written, activation):
    layer = load(ROW | {"residual": "yes", "activation": written})
    assert layer.problem == Problem(n=1, **ROW, residual=True, activation=activation)


def test_a_similar_name_is_ignored(load):
    assert not load(ROW | {"residuals": 3}).problem.residual


@pytest.mark.parametrize(("name", "cell"), [("residual", "block 2"), ("Residual (ms)", 0.25)])
def test_a_residual_that_is_neither_true_nor_false_does_not_cost_its_row(load, name, cell):
    with pytest.warns(RuntimeWarning, match="neither true nor false, and is ignored"):
        assert load(ROW | {name: cell}).problem == Problem(n=1, **ROW)


@pytest.mark.parametrize("direction", ["input_grad", "weight_grad"])
def test_a_layers_gradients_have_no_residual(load, direction):
    assert not grid.changed(Problem(n=1, **ROW, residual=True), {"direction": direction}).residual
    row = ROW | {"transposed": True, "residual": True}
    assert load(row).problem.residual and not load(row | {"direction": direction}).problem.residual


@pytest.mark.parametrize(
    "flags", [FLAGS, f"{FLAGS} --transposed", "--gemm 64 8 8 " + FLAGS.split(maxsplit=4)[4]]
)
def test_explain_takes_the_flags(shell, flags):
    problem = shell(f"explain {flags} --json")["problem"]
    assert (problem["residual"], problem["activation"]) == (True, "hardswish")


def test_profile_runs_and_checks_a_residual(shell):
    assert "residual hardswish" in shell(f"profile {FLAGS}")


def test_a_sweep_varies_the_residual(shell, tmp_path):
    (tmp_path / "layers.csv").write_text("c,h,w,k,r,s,activation\n4,8,8,4,3,3,leaky_relu(0.2)\n")
    shell(f"sweep --workload {tmp_path}/layers.csv --vary residual=no,yes --device cpu --out {tmp_path}/out")
    table = measurements.read(tmp_path / "out").table
    problems = set(map(measurements.problem_of, table.itertuples()))
    assert {(each.residual, each.slope) for each in problems} == {(False, 0.2), (True, 0.2)}
    assert set(table["status"]) <= {"ok", "cut"}  # a slow candidate's timing is cut short
