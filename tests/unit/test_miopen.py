"""MIOpenDriver lines, pasted and in files."""

import json
from dataclasses import replace

import pytest

from algosel import AlgoselError, Problem, cli, workloads
from algosel.workloads import miopen

pytestmark = pytest.mark.filterwarnings("error")

SIZES = "-n 8 -c 6 -H 20 -W 30 -k 4 -y 3 -x 5"
LINE = f"MIOpenDriver conv {SIZES}"
PLAIN = Problem(n=8, c=6, h=20, w=30, k=4, r=3, s=5)


def test_every_flag_and_the_drivers_own():
    (layer,) = workloads.read_pasted(
        f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convbfp16 {SIZES} -p 1 -q 2 -u 3 -v 4 "
        "-l 2 -j 1 -m conv -g 2 -F 1 -t 1 -r 9 -s 9 -w 1 -S -1 -b 1 --in_d 1 "
        "--in_layout NHWC --fil_layout NCHW --out_layout NHWC"
    )
    assert layer.problem == Problem(
        n=8, c=6, h=20, w=30, k=4, r=3, s=5, padding=(1, 2), stride=(3, 4), dilation=(2, 1), groups=2,
        precision="bf16", layout="nhwc", weight_layout="nchw", bias=True,
    )  # fmt: skip


@pytest.mark.parametrize("form", ["`{}`", 'run "{}".', "{} # -n 1", "{} 2>&1 | tee log", "{} > log", "{};"])
def test_what_surrounds_a_line_is_passed_over(form):
    assert workloads.load(form.format(LINE))[0].problem == PLAIN


@pytest.mark.parametrize("text", [LINE, f"conv {SIZES}", LINE.replace(" -", " \\\n  -"), f"$ {LINE}\r\n"])
def test_explain_gives_pasted_text_the_defaults_of_problem(text, capsys):
    assert cli.run(["explain", text, "--device", "h100", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["problem"] == PLAIN.to_dict()
    assert workloads.load(text)[0].problem == PLAIN


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("-z same -p 7", {"padding": (1, 2)}),
        ("-z same -u 2 -v 2", {"stride": 2, "padding": (0, 1)}),
        ("-z same -u 3 -v 7", {"stride": (3, 7), "padding": (0, 1)}),
        ("-z same -u 19 -v 29", {"stride": (19, 29), "padding": (1, 2)}),
        ("-z same -l 2 -p 3", {"dilation": (2, 1), "padding": (3, 0)}),
        ("-z valid -p 1 -q 1", {}),
        ("-z valid -j 2 -p 1 -q 1", {"dilation": (1, 2), "padding": 1}),
        ("-I NHWC -O NHWC", {"layout": "nhwc", "weight_layout": "nchw"}),
        ("-I NHWC -O NHWC -f NHWC", {"layout": "nhwc", "weight_layout": "nhwc"}),
    ],
)
def test_padding_and_layouts_are_the_drivers(flags, changes):
    assert workloads.load(f"{LINE} {flags}")[0].problem == replace(PLAIN, **changes)


def test_same_is_rounded_down_and_holds_for_a_dilated_filter_of_one_tap():
    start = "conv -n 1 -c 1 -H 8 -W 8 -k 1 -z same"
    assert workloads.load(f"{start} -y 4 -x 2")[0].problem.output_shape == (1, 1, 7, 7)
    assert workloads.load(f"{start} -y 1 -x 1 -l 2 -p 3")[0].problem.padding == (0, 0)


@pytest.mark.parametrize(
    ("flags", "remark"),
    [("-I NHWC", "without -O the driver's is NCHW"), ("--math_type 1", "--math_type is not")],
)
def test_a_type_or_layout_that_is_not_followed_gets_a_warning(flags, remark):
    with pytest.warns(RuntimeWarning, match=remark):
        assert workloads.load(f"{LINE} {flags}")[0].problem.weight_layout == "nchw"


@pytest.mark.parametrize(
    ("passes", "directions"),
    [(0, "forward input_grad weight_grad"), (2, "input_grad"), (5, "forward weight_grad")],
)
def test_each_pass_is_a_problem(passes, directions):
    found = [layer.problem for layer in miopen.read("", f"{LINE} -b 1 -F {passes}").layers()]
    assert found == [replace(PLAIN, direction=each, bias=each != "input_grad") for each in directions.split()]


def test_a_layer_that_was_only_searched_for_counts_once():
    (layer,) = workloads.load(f"MIOpen(HIP): Command [LogCmdFindConvolution] {LINE} -F 1\n" * 2)
    assert (layer.count, layer.problem) == (1, PLAIN)


def test_a_bad_line_costs_only_itself():
    with pytest.warns(RuntimeWarning) as caught:
        (layer,) = workloads.load(f"convint8 {SIZES}\n{LINE}\n{LINE} -_ 3\n{LINE}\n{LINE[:-2]}")
    assert (layer.count, layer.problem) == (2, PLAIN)
    expected = {"line 1": "convint8", "line 3": "no value for -!, -@", "line 5": "-x has no value"}
    for (line, cause), warning in zip(expected.items(), caught, strict=True):
        assert f"left out {line}: " in str(warning.message)
        assert cause in str(warning.message)


def test_a_log_yields_its_convolutions_and_a_table_may_quote_commands(tmp_path):
    path = tmp_path / "layers.txt"
    path.write_text(f"starting, please wait\n{LINE} \\\n -F 2\n# {LINE}\n{LINE} -F 1\n")
    found = [(layer.name, layer.problem) for layer in workloads.load(path)]
    assert found == [("line 2", replace(PLAIN, direction="input_grad")), ("line 5", PLAIN)]
    path.write_text(f"c,h,w,k,r,s,source\n1,1,1,1,1,1,{LINE}\n")
    assert workloads.load(path)[0].problem.c == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("resnet", "not a line such as"),
        (f"MIOpenDriver convint8 {SIZES}", "convint8"),
        ("MIOpenDriver conv -n 1 -c 1 -H 9 -W 9 -k 1 -r 3 -s 3", "pasted text:1: no value for -y, -x"),
        (f"{LINE} -m turned", "--mode must be one of"),
        (f"{LINE} --spatial_dim 3", "spatial_dim"),
        (f"{LINE} --spatial_dim 1", "written with -H 1 -y 1"),
        (f"{LINE} -m trans -X 1", "must be smaller than the stride"),
        (f"{LINE} -F 8", "-F must be from 0 to 7"),
        (f"{LINE} -U fp8", "--in_cast_type fp8 is a cast"),
        (f"{LINE} -Z 1 -L 4", "vectorised layout"),
        (f"{LINE} -I CHWN", "layout must be one of"),
        (f"{LINE} -z same -u 0", "stride must be at least 1"),
        (f"{LINE} -p {'9' * 5000}", "pad_h is 1.0+e.5000, beyond the limit"),
        (f"MIOpenDriver CBAInfer {SIZES}", "CBAInfer"),
        (f"{LINE} -n 9", "-n is given twice"),
        (f"{LINE} -p -q 1", "-p has no value"),
        (f"{LINE} --group_cont 2", "did you mean --group_count"),
        (f"{LINE} --out_layout NHWC", "out_layout"),
    ],
    ids=lambda value: value[-30:],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(AlgoselError, match=message):
        workloads.read_pasted(text)
