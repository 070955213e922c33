"""MIOpenDriver lines, pasted and in files."""

import json

import pytest

from algosel import AlgoselError, Problem, cli, workloads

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


def test_a_log_yields_its_forward_convolutions_and_a_table_may_quote_commands(tmp_path):
    path = tmp_path / "layers.txt"
    path.write_text(f"starting, please wait\n{LINE} \\\n -F 2\n# {LINE}\n{LINE} -F 1\n")
    assert [(layer.name, layer.problem) for layer in workloads.load(path)] == [("line 5", PLAIN)]
    path.write_text(f"c,h,w,k,r,s,source\n1,1,1,1,1,1,{LINE}\n")
    assert workloads.load(path)[0].problem.c == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("resnet", "not a line such as"),
        (f"MIOpenDriver convint8 {SIZES}", "convint8"),
        ("MIOpenDriver conv -n 1 -c 1 -H 9 -W 9 -k 1 -r 3 -s 3", "pasted text:1: no value for -y, -x"),
        (f"{LINE} -m trans", "transposed"),
        (f"{LINE} --spatial_dim 3", "spatial_dim"),
        (f"{LINE} -F 4", "no forward convolution"),
        (f"{LINE} -n 9", "-n is given twice"),
        (f"{LINE} -p -q 1", "-p has no value"),
        (f"{LINE} --group_cont 2", "did you mean --group_count"),
        (f"{LINE} --out_layout NHWC", "out_layout"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(AlgoselError, match=message):
        workloads.read_pasted(text)
