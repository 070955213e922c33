"""3-D layers in workloads and commands."""

import json
from dataclasses import replace

import pytest

import algosel
from algosel import cli, workloads
from algosel.bench import results
from algosel.problem import Problem

SIZES = {"n": 2, "c": 4, "h": 8, "w": 9, "k": 6}
PLAIN = Problem(**SIZES, d=7, t=3, r=3, s=3)
VOLUME = replace(PLAIN, stride=(2, 1, 1), padding=(1, 1, 1))
IMAGE = Problem(**SIZES, r=3, s=3)
UP = replace(VOLUME, d=8, direction="input_grad")
SHAPES = {"input": "2x4x7x8x9", "weight": "6x4x3x3x3"}
WINDOW = {"stride": "2x1x1", "padding": 1}
HALVES = {"stride_d": 2, "stride_h": 1, "stride_w": 1, "pad_d": 1, "pad_h": 1, "pad_w": 1}
FLAGS = "--input 2x4x7x8x9 --weight 6x4x3x3x3 --stride 2x1x1 --padding 1"
LINE = "MIOpenDriver conv -n 2 -c 4 -H 8 -W 9 -k 6 -y 3 -x 3 -p 1 -q 1 -F 1"


@pytest.fixture
def layers(tmp_path):
    rows = ["name,direction,transposed,input,weight,stride,padding,output_padding,layout,precision"]
    for direction in ("forward", "input_grad", "weight_grad"):
        rows.append(f"down,{direction},0,2x4x7x8x9,6x4x1x3x3,2x1x1,1,0,ndhwc,fp32")
        rows.append(f"up,{direction},1,2x6x3x4x5,6x4x2x2x2,2,0,1x0x1,ncdhw,bf16")
    (tmp_path / "layers.csv").write_text("\n".join(rows))
    return tmp_path / "layers.csv"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (SHAPES | WINDOW, VOLUME),
        (SHAPES | {"layout": "NDHWC"}, replace(PLAIN, layout="nhwc", weight_layout="nhwc")),
        (SIZES | {"d": 7, "t": 3, "r": 3, "s": 3} | HALVES, VOLUME),
        (SIZES | {"depth": 7, "kd": 3, "kh": 3, "kw": 3} | WINDOW, VOLUME),
        (SIZES | {"d": 7, "kernel_size": "3x3x3"}, PLAIN),
        (SIZES | {"d": 7, "kernel_size": 3, "type": "Conv3d"} | WINDOW, VOLUME),
        (SHAPES | WINDOW | {"input": "2x6x4x8x9", "type": "ConvTranspose3d", "output_padding": "1x0x0"}, UP),
        ({"input": "2x4x1x8x9", "weight": "6x4x1x3x3", "stride": "2x1x1"}, IMAGE),
        (SIZES | {"d": 1, "t": 1, "r": 3, "s": 3} | HALVES, replace(VOLUME, d=1, t=1)),
        (SIZES | {"d": 1, "t": 1, "r": 3, "s": 3, "stride": "1x1"}, IMAGE),
        (SIZES | {"layer": "conv3/dw", "r": 3, "s": 3}, IMAGE),
        (SIZES | {"t": 30, "depth": 50, "r": 3, "s": 3}, IMAGE),
        (SIZES | {"filter_depth": 4, "r": 3, "s": 3}, IMAGE),
        (SIZES | {"d_in": 7, "t": 3, "r": 3, "s": 3}, PLAIN),
        (SHAPES | {"t": 0.5}, PLAIN),
        (SHAPES | {name.replace("_d", "_t"): value for name, value in HALVES.items()}, VOLUME),
        (SHAPES | {"type": "Conv3DBackpropInputV2"}, replace(PLAIN, direction="input_grad")),
        (SHAPES | {"type": "Conv3DBackpropFilterV2"}, replace(PLAIN, direction="weight_grad")),
    ],
)
def test_a_row(load, row, expected):
    assert load(row).problem == expected


@pytest.mark.parametrize(
    "depths",
    [{"input_depth": 4, "filter_depth": 4}, {"in_depth": 8, "t": 3}, {"in_d": 8, "sd": 2}],
    ids=str,
)
def test_a_depth_that_is_ignored_is_named(load, depths):
    with pytest.warns(RuntimeWarning, match=f"'{next(iter(depths))}' is ignored"):
        assert load(SIZES | {"kernel_size": 3} | depths).problem == IMAGE


@pytest.mark.parametrize("depths", [{"d": 1}, {"t": 1}, {"d": 1, "t": 1}], ids=str)
def test_a_depth_of_one_survives_json(tmp_path, depths):
    problem = replace(VOLUME, **depths)
    (tmp_path / "layer.json").write_text(json.dumps(problem.to_dict()))
    assert [each.problem for each in workloads.load(tmp_path / "layer.json")] == [problem]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (SHAPES | {"stride": "2x2"}, "stride must be .* three in a 3-D layer; got 2x2"),
        (SHAPES | {"weight": "6x4x3x3"}, "five whole numbers each"),
        (SIZES | {"kernel_size": 3, "padding": "1x1x1"}, "padding must be one whole number or two"),
        (SIZES | {"kernel_size": 3, "layout": "NCDHW"}, "no value for d"),
        (SIZES | {"kd": 3, "kh": 3, "kw": 3}, "no value for d"),
        (SHAPES | {"stride": 2, "stride_d": 1}, "both stride and stride_d"),
        (SHAPES | {"strid_d": 2, "stride_h": 2, "stride_w": 2}, "stride_h is given without stride_d"),
    ],
)
def test_a_mistaken_row_is_named(load, row, message):
    with pytest.raises(algosel.FileError, match=message):
        load(row)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--spatial_dim 3 --in_d 7 --fil_d 3 --pad_d 1 --conv_stride_d 2 --dilation_d 1", VOLUME),
        ("-_ 3 -! 7 -@ 3 -$ 1 -# 2 -I NDHWC -O NDHWC", replace(VOLUME, layout="nhwc")),
        ("-_ 3 -! 7 -@ 3 -# 2 -z same", VOLUME),
        ("-_ 3 -! 4 -@ 3 -$ 1 -# 2 -% 1 -m trans", replace(UP, c=6, k=4)),
        ("--in_d 7 --fil_d 3 --pad_d 1 --trans_output_pad_d 0", replace(IMAGE, padding=1)),
    ],
)
def test_a_miopen_line(flags, expected):
    assert [each.problem for each in workloads.load(f"{LINE} {flags}")] == [expected]


def test_a_miopen_layout_of_volumes_needs_their_dimension():
    with pytest.raises(algosel.AlgoselError, match="NDHWC needs --spatial_dim 3"):
        workloads.load(f"{LINE} --in_d 7 --fil_d 3 -I NDHWC -O NDHWC")


@pytest.mark.parametrize(
    ("size", "shape"), [("@2", (2, 3, 16, 112, 112)), ("@1x3x8x64x64", (1, 3, 8, 64, 64))]
)
def test_a_video_model(size, shape):
    pytest.importorskip("torchvision")
    found = workloads.load(f"torchvision:r3d_18{size}")
    assert found[0].problem.input_shape == shape and sum(each.count for each in found) == 20


def test_explain_and_profile(shell, tmp_path):
    explained = shell(f"explain {FLAGS} --device h100 --json")
    assert Problem(**explained["problem"]) == VOLUME and explained["source"] == "model"
    assert "direct_3d:plain" in shell(f"explain {FLAGS} --device h100 --all --html {tmp_path / 'page.html'}")
    assert "direct_3d_wgrad" in shell(f"explain {FLAGS} --direction weight_grad --device cpu --measure")
    (layer,) = shell(f"profile {FLAGS} --device cpu --json")["layers"]
    assert Problem(**layer["problem"]) == VOLUME and layer["time_us"] > 0


def test_each_side_can_be_varied(shell, layers):
    varied = shell(
        f"explain {FLAGS} --vary d=4,6 --vary stride=2 --vary kernel_size=1x3x3 --device h100 --json"
    )
    expected = {replace(VOLUME, d=d, t=1, stride=2) for d in (4, 6)}
    assert {Problem(**each["problem"]) for each in varied} == expected
    varied = shell(f"explain --workload {layers} --vary dilation=1,2 --device h100 --json")
    assert {tuple(each["problem"]["dilation"]) for each in varied} == {(1, 1, 1), (2, 2, 2)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--dilation 2x2", "one integer or three"), ("--weight 6x4x3x3", "KxCxTxRxS, such as 64x64x3x3x3")],
)
def test_a_mistaken_flag_is_named(capsys, flags, message):
    assert cli.run(f"explain {FLAGS} {flags} --device cpu".split()) == 1
    assert message in capsys.readouterr().err


def test_a_model_of_volumes_chooses_for_them_and_not_for_images(shell, layers, tmp_path):
    summary = shell(f"sweep --workload {layers} --vary n=1,2 --device cpu --out {tmp_path / 'data'} --json")
    assert summary["problems"] == summary["statuses"]["ok"] == 12
    shell(f"train {tmp_path / 'data'} --out {tmp_path / 'model'}")
    with algosel.options(model=tmp_path / "model"):
        decisions = [algosel.explain(each, device="cpu") for each in (VOLUME, IMAGE)]
    assert [each.source for each in decisions] == ["model", "estimate"]
    assert "estimates choose for forward" in shell(f"info --device cpu --model {tmp_path / 'model'}")
    assert not any("predates" in each for each in decisions[0].cautions)


def test_tune_stores_a_winner(shell, tmp_path):
    (tmp_path / "one.csv").write_text("input,weight\n2x4x7x8x9,6x4x3x3x3\n")
    shell(f"tune --workload {tmp_path / 'one.csv'} --device cpu --budget 14")
    assert algosel.explain(PLAIN, device="cpu").source == "measured"


def test_bench(shell, layers, tmp_path):
    pytest.importorskip("torch")
    shell(f"bench --workload {layers} --prepared --device cpu --out {tmp_path / 'run.csv'}")
    rows = results.read(tmp_path / "run.csv")
    assert [(row.outcome.status, row.outcome.note) for row in rows] == [("ok", "")] * 6
    assert {each.problem for each in workloads.load(tmp_path / "run.csv")} == {
        row.case.problem for row in rows
    }
