"""Files of other tools: what they state is read or warned of, and a bad layer costs only itself."""

import json
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

from algosel import Problem, cli, workloads
from algosel.workloads import files

DATA = Path(__file__).parents[1] / "data" / "workloads"
SIZES = {"c": 4, "h": 8, "w": 8, "k": 4, "r": 3, "s": 3}
PLAIN = Problem(n=1, **SIZES)


def read(source):
    """With no warning."""
    layers, messages = warned(lambda: files.load(source))
    assert not messages
    return layers


def warned(function, *arguments):
    with warnings.catch_warnings(record=True, action="always") as caught:
        layers = function(*arguments)
    return layers, [str(each.message).partition(": ")[2] for each in caught]


@pytest.fixture
def write(tmp_path):
    def written(text):
        (tmp_path / "layers").write_text(text, encoding="utf-8")
        return tmp_path / "layers"

    return written


@pytest.fixture(params=["table", "json"])
def save(request, write):
    def saved(*rows):
        if request.param == "json":
            return write("\n" + "\n".join(json.dumps(SIZES | row) for row in rows))
        names = list(SIZES | {name: "" for row in rows for name in row})
        cells = [[(SIZES | row).get(name, "") for name in names] for row in rows]
        return write("\n".join(",".join(map(str, row)) for row in (names, *cells)))

    return saved


def test_the_cutlass_profilers_table(write):
    sizes = {"n": 8, "c": 128, "h": 224, "w": 224, "k": 128, "r": 3, "s": 3}
    forward = Problem(**sizes, padding=1, precision="fp16", layout="nhwc")
    rows = [line.split(",") for line in (DATA / "cutlass_profiler.csv").read_text().splitlines()]
    at = rows[0].index("Activation")
    shorter = write("\n".join(",".join(row[:at] + row[at + 1 :]) for row in rows))
    for path in (DATA / "cutlass_profiler.csv", shorter):
        assert [each.problem for each in read(path)] == [forward, replace(forward, direction="weight_grad")]


def test_a_log_of_miopen():
    full = Problem(n=32, c=64, h=256, w=256, k=64, r=3, s=3, padding=1)
    half = replace(full, precision="fp16")
    found = [(each.count, each.problem) for each in read(DATA / "miopen_find.log")]
    assert found == [(3, full), (1, half), (1, replace(half, direction="weight_grad"))]


def test_a_topology_of_scale_sim():
    assert [(each.name, each.problem) for each in read(DATA / "scalesim_topology.csv")] == [
        ("stem", Problem(n=1, c=3, h=224, w=224, k=64, r=7, s=7, stride=2)),
        ("mid", Problem(n=1, c=64, h=56, w=56, k=64, r=3, s=3)),
        ("down", Problem(n=1, c=256, h=56, w=56, k=512, r=1, s=1, stride=2)),
    ]


def test_a_model_that_onnxruntime_optimised():
    pytest.importorskip("onnx")
    assert [(each.name, each.problem) for each in read(f"{DATA}/ort_fusedconv.onnx@1x3x48x320")] == [
        ("first", Problem(n=1, c=3, h=48, w=320, k=4, r=3, s=3, padding=1, activation="relu")),
        ("second", Problem(n=1, c=4, h=48, w=320, k=4, r=1, s=1)),
    ]


def test_commands_get_the_gradients_too(save, capsys):
    path = save({"name": "back", "direction": "dgrad", "k": 8}, {"name": "ahead"})
    assert cli.run(["explain", "--workload", str(path), "--device", "cpu", "--json"]) == 0
    printed = capsys.readouterr()
    assert ([each["name"] for each in json.loads(printed.out)], printed.err) == (["back", "ahead"], "")


@pytest.mark.parametrize(
    ("cells", "changes"),
    [
        ({"direction": "BWD_W"}, {"direction": "weight_grad"}),
        ({"Pass": "backward data"}, {"direction": "input_grad"}),
        ({"op": "Conv2DBackpropFilter"}, {"direction": "weight_grad"}),
        ({"type": "torch.bfloat16"}, {"precision": "bf16"}),
        ({"format": "NHWC"}, {"layout": "nhwc", "weight_layout": None}),
        ({"in_layout": "NHWC", "wei_layout": "NCHW"}, {"layout": "nhwc"}),
        ({"mode": "fp16 channels_last"}, {"precision": "fp16", "layout": "nhwc", "weight_layout": None}),
        ({"dtype": "tf32", "Output": "f32:nchw"}, {"precision": "tf32"}),
        ({"type": "Conv2d", "transposed": 0, "t": 6, "quantized": "no", "note": "half of it"}, {}),
        ({"ind": 7, "d": 2, "directory": "runs"}, {}),
        ({"padding": 0, "output_padding": "(0 0)"}, {}),
        ({"dtype": "\uff46\uff50\uff11\uff16"}, {"precision": "fp16"}),  # in full-width letters
    ],
)
def test_a_type_layout_or_direction_is_read_under_other_names(save, cells, changes):
    assert read(save(cells))[0].problem == replace(PLAIN, **changes)


@pytest.mark.parametrize(
    ("cells", "field"),
    [
        ({"note": "fp16"}, "precision"),
        ({"output_type": "fp16", "input_type": "fp32"}, "precision"),
        ({"weight_dtype": "int8", "dtype": "fp32"}, "precision"),
        ({"accum": "f16"}, "precision"),
        ({"quantization": "w8a8"}, "precision"),
        ({"channels_last": True}, "layout"),
        ({"tensor_layout": "blocked"}, "layout"),
        ({"stage": "wgrad"}, "direction"),
        ({"is_backward": 1}, "direction"),
        ({"forw": 4}, "direction"),
        ({"dir": "B"}, "direction"),
        ({"bits": 8}, "precision"),
    ],
)
def test_one_that_is_not_followed_gets_one_warning(save, cells, field):
    layers, (message,) = warned(workloads.load, save(cells, cells))
    assert [each.problem for each in layers] == [PLAIN, PLAIN]
    assert message.startswith(f"line 2, line 3: {next(iter(cells))!r} says ")
    assert message.endswith(f"is ignored; {field} is read as {getattr(PLAIN, field)}")


@pytest.mark.parametrize("form", ["// by hand\n[\n  // the first\n%s]", "# by hand\n\n  # the first\n%s"])
def test_comment_lines_in_json_are_passed_over(write, form):
    (layer,) = read(write(form % json.dumps(SIZES)))
    assert (layer.name, layer.problem) == ("line 4", PLAIN)


def test_what_stands_around_a_layer_in_json_counts(write):
    layers = [SIZES, SIZES | {"layout": "nchw"}, {"problem": SIZES, "pass": "wgrad"}]
    outer = {"dtype": "half", "batch": 8, "export": {"format": "NHWC"}, "layers": layers}
    found, messages = warned(lambda: files.load(write(json.dumps(outer))))
    half = replace(PLAIN, precision="fp16")
    assert [each.problem for each in found] == [half, half, replace(half, direction="weight_grad")]
    assert "'batch' is ignored" in messages[0]
    assert "'export.format' says 'NHWC'" in messages[1]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"h": "?"}, "h must be a whole number, got '?'"),
        ({"w": -1}, "w must be at least 1"),
        ({"r": 9}, "more than the padded input"),
        ({"count": 10**400}, "beyond the limit"),
        ({"dtype": "int8"}, "got 'int8'"),
        ({"Activation": "s8:nhwc"}, "got 's8'"),
        ({"format": "NCHW_VECT_C"}, "layout must be one of"),
        ({"direction": "backward"}, "direction must be one of"),
        ({"transposed": "maybe"}, "transposed must be true or false"),
        ({"padding": 1, "output_padding": 1}, "only a transposed layer"),
        ({"layer_type": "ConvTranspose3d"}, "without t in a 3-D layer"),
        ({"op": "MaxPool2d"}, "'op' says 'MaxPool2d'"),
        ({"d": 2, "t": 3}, "more than the padded input of 2x"),
    ],
)
def test_a_bad_layer_costs_only_itself(save, cells, cause):
    layers, (message,) = warned(workloads.load, save({"name": "a"}, {"name": "b"} | cells, {"name": "c"}))
    assert [(each.name, each.problem) for each in layers] == [("a", PLAIN), ("c", PLAIN)]
    assert message.startswith("left out 'b' (line 3): ")
    assert cause in message


@pytest.mark.parametrize("bad", ['"b,4,8,8,4,3,3', "b,4,8", "b,4,8,8,4,3,3,3", "b" * 200_000], ids=len)
def test_a_broken_row_costs_only_itself(write, bad):
    path = write(f'name,c,h,w,k,r,s\na,4,8,8,4,3,3\n{bad}\n"two\nlines",4,8,8,4,3,3\n"d" ,4,8,8,4,3,3')
    layers, (message,) = warned(workloads.load, path)
    assert [each.name for each in layers] == ["a", "two\nlines", "d"]
    assert "line 3" in message


def test_a_broken_line_of_json_costs_only_itself(write):
    line = json.dumps(SIZES)
    layers, messages = warned(workloads.load, write(f"{line}\n{line[:-1]}\n{line}\n{line[:-1]}\n"))
    assert [each.name for each in layers] == ["line 1", "line 3"]
    assert messages == ["left out line 2, line 4: not valid JSON: Expecting ',' delimiter"]


def test_many_bad_layers_do_not_flood_the_screen(save):
    rows = [{}, *[{"h": "?"}] * 50, *({"h": -number} for number in range(50))]
    layers, messages = warned(workloads.load, save(*rows))
    assert (len(layers), len(messages)) == (1, 21)
    assert "line 12 and 40 more: h must be" in messages[0]
    assert messages[-1].endswith("and 21 more: more causes than are shown")


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("name", ["007", "1e5", "wgrad", "[red]x[/red]", "=1+1", "{0} %s", "\x1b[2J"])
def test_a_name_stays_text(save, capsys, name):
    path = save({"name": name}, {"name": name, "h": "?"})
    assert cli.run(["explain", "--workload", str(path), "--device", "h100", "--json"]) == 0
    printed = capsys.readouterr()
    assert [(each["name"], each["problem"]) for each in json.loads(printed.out)] == [(name, PLAIN.to_dict())]
    assert f"left out {name!r} (line 3)" in printed.err
