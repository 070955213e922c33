"""1-D layers in tables, flags, the sampler and the commands."""

from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest

from algosel import cli, measurements, selection, workloads
from algosel.bench import cases, results, tables
from algosel.device import H100
from algosel.errors import FileError
from algosel.problem import DIRECTIONS, Problem, ranks
from algosel.workloads import sampler
from tests.unit.test_gradient_commands import HEADER
from tests.unit.test_gradient_workloads import explained

# Conv1d(8, 6, 5, stride=2, padding=3) on 2x8x21, and the ConvTranspose1d that undoes it.
LINE = Problem(n=2, c=8, h=1, w=21, k=6, r=1, s=5, stride=(1, 2), padding=(0, 3))
UP = replace(LINE, w=22, direction="input_grad")
WINDOW = {"stride": 2, "padding": 3}
BY_SHAPES = {"input": "2x8x21", "weight": "6x8x5", **WINDOW}
BY_SIZES = {"n": 2, "in_channels": 8, "out_channels": 6, "kernel_size": 5, **WINDOW}
FLAGS = "--input 2x8x21 --weight 6x8x5 --stride 2 --padding 3"


@pytest.fixture
def layers(tmp_path):
    shapes = {"line": "0,2x8x21,6x8x5,2,3,0,1,0,nchw", "up": "1,2x6x12,6x1x5,2,3,1,6,0,nchw"}
    rows = [f"{name},{direction},{shape}" for name, shape in shapes.items() for direction in DIRECTIONS]
    (tmp_path / "lines.csv").write_text("\n".join([HEADER, *rows]))
    return tmp_path / "lines.csv"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (BY_SHAPES, LINE),
        (BY_SIZES | {"length": 21}, LINE),
        (BY_SIZES | {"h": 1, "w": 21, "type": "Conv1d"}, LINE),
        (BY_SHAPES | {"input": "2x6x12", "output_padding": 1, "type": "ConvTranspose1d"}, UP),
        (BY_SHAPES | {"stride": 1, "padding": "same"}, replace(LINE, stride=1, padding=(0, 2))),
    ],
)
def test_a_row_is_read_along_its_length(load, row, problem):
    assert load(row).problem == problem


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (BY_SHAPES | {"weight": "6x8x1x5"}, "input must be four whole numbers, unless both"),
        ({"input": "3x224x224", "k": 6, "kernel_size": 3}, "input must be four whole numbers, unless both"),
        (BY_SHAPES | {"stride": "2x1"}, "the stride of a 1-D layer is one number"),
        (BY_SHAPES | {"weight": "6x4x5"}, "the weight has 4 channels"),
        ({"c": 8, "length": 21, "k": 6, "r": 3, "s": 3}, "a 1-D layer has no height"),
    ],
)
def test_a_doubtful_row_is_refused(load, row, message):
    with pytest.raises(FileError, match=message):
        load(row)


def test_a_miopen_line_has_a_height_of_one():
    (layer,) = workloads.load("conv -n 2 -c 8 -H 1 -W 21 -k 6 -y 1 -x 5 -v 2 -q 3")
    assert layer.problem == LINE


def test_flags_and_their_variations_concern_the_length(capsys):
    assert explained(capsys, FLAGS) == [LINE]
    assert explained(capsys, f"{FLAGS} --input 2x6x12 --transposed --output-padding 1") == [UP]
    assert explained(capsys, f"{FLAGS} --vary kernel_size=5,7") == [LINE, replace(LINE, s=7)]
    assert explained(capsys, f"{FLAGS} --vary padding=3,1") == [LINE, replace(LINE, padding=(0, 1))]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--weight 6x8x1x5", "--input '2x8x21' is 1-D"),
        ("--stride 1x2", "--stride must be one integer for a 1-D input"),
        ("--vary h=2", "has no height"),
    ],
)
def test_a_mistaken_flag_is_named(capsys, flags, message):
    assert cli.run(f"explain {FLAGS} {flags} --device cpu".split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.filterwarnings("error")
def test_the_shipped_ranks_have_their_families_and_all_can_run():
    shipped = workloads.load("ranks")
    counts = {"1d": 51, "1d-depthwise": 10, "transposed": 45, "transposed-depthwise": 2}
    counts |= {"3d": 90, "3d-depthwise": 10, "transposed-3d": 10, "transposed-3d-depthwise": 5}
    assert Counter(each.kind for each in cases.choose(shipped, cases.Filters())) == counts
    assert all(selection.choose(each.problem, H100) for each in shipped)


def test_the_sampler_draws_audio_layers_in_every_direction():
    drawn = list(islice(sampler.sample(H100, directions=DIRECTIONS), 1500))
    lines = [each for each in drawn if ranks.least_rank(each) == 1]
    assert 0.08 < len(lines) / len(drawn) < 0.16
    assert {each.direction for each in lines} == set(DIRECTIONS)
    assert sum(each.layout == "nchw" for each in lines) > 0.8 * len(lines)
    assert any(each.dilation[1] > 100 for each in lines) and any(each.groups > 1000 for each in lines)
    assert any(each.direction == "input_grad" and each.bias and each.stride[1] == 8 for each in lines)


def test_a_sweep_leaves_out_the_shipped_ranks(shell, layers, tmp_path):
    with layers.open("a") as file:
        file.write("\nshipped,forward,0,4x80x800,512x80x7,1,3,0,1,0,nhwc")
    summary = shell(
        f"sweep --workload {layers} --exclude ranks --device cpu --out {tmp_path / 'data'} --json"
    )
    assert summary["problems"] == 6 and summary["statuses"]["wrong"] == summary["statuses"]["failed"] == 0
    assert 800 not in set(measurements.read(tmp_path / "data").table["w"])
    shell(f"train {tmp_path / 'data'} --exclude ranks --out {tmp_path / 'model'}")


def test_profile_runs_a_line(shell):
    (layer,) = shell(f"profile {FLAGS} --device cpu --json")["layers"]
    assert Problem(**layer["problem"]) == LINE and layer["time_us"] > 0


def test_bench_groups_a_transposed_layer_by_its_own_direction(shell, layers, tmp_path):
    pytest.importorskip("torch")
    shell(f"bench --workload {layers} --prepared --device cpu --out {tmp_path / 'run.csv'}")
    rows = results.read(tmp_path / "run.csv")
    assert [(row.outcome.status, row.outcome.note) for row in rows] == [("ok", "")] * 6
    sections = {each.title: each.lines for each in tables.summarize(rows).sections}
    forward = {line[0]: line[1].endswith("input_grad") for line in sections["Forward: Lowest speed-ups"]}
    assert forward == {"line": False, "up": True}
    assert any(title.startswith("Both gradients") for title in sections)
    kept = shell(f"bench --from {tmp_path / 'run.csv'} --direction forward --name up --json")
    assert [each["problem"]["direction"] for each in kept] == ["input_grad"]


def test_the_peer_is_the_layers_own_call(layers):
    pytest.importorskip("torch")
    from algosel.backends.arrays.torch_internals import TorchDispatchMode
    from algosel.bench import calls, operands

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            is_forward = operator.__name__ == "convolution.default"
            seen.append((is_forward, arguments[0].ndim, arguments[6 if is_forward else 7]))
            return operator(*arguments)

    for case in workloads.load(layers):
        (tensors,), seen = operands.Operands("cpu").copies(case.problem, most=1), []
        call = calls.Peer(case.problem, cases.is_transposed(case)).bind(tensors)
        with Noting():
            call()
        assert seen == [(cases.direction_of(case) == "forward", 3, case.name == "up")]
