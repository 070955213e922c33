import json
import re
from collections import Counter
from dataclasses import replace
from itertools import islice, product
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from algosel import cli, workloads
from algosel.backends import cpu
from algosel.device import H100
from algosel.errors import ArgumentError, FileError
from algosel.problem import Problem
from algosel.workloads import Layer, fields, files, grid, sampler

PROBLEM = Problem(n=8, c=1024, h=14, w=14, k=64, r=3, s=3, stride=2, padding=1, precision="fp16")
PLAIN = "name,n,c,h,w,k,r,s,stride,padding,precision\nété,8,1024,14,14,64,3,3,2,1,fp16\n"
HEADER = "c,h,w,k,r,s"


@pytest.fixture
def load(tmp_path):
    def written(content):
        path = tmp_path / "layers.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return workloads.load(path)

    return written


def test_shipped_workloads():
    scoreboard = workloads.load("scoreboard")
    assert len(scoreboard) == 890
    assert Counter(layer.kind for layer in scoreboard)["cliff"] == 40
    assert len({layer.name for layer in workloads.load("networks")}) == 54
    with pytest.raises(FileError, match="networks, ranks, scoreboard"):
        workloads.load("netwerks")


@pytest.mark.parametrize(
    "content",
    [
        *(PLAIN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        PLAIN.replace(",", "\t").replace("\n", "\r\n"),
        "sep=;\nMy layers;;\n\n" + PLAIN.replace(",", ";").replace(";64;", ";64,0;") + ";;;\n",
        PLAIN.replace("1024", '"1,024"').replace(",64,", ", 64.0 ,") + "# the end",
        "Layer,Batch,In Channels,Height,Width,out_channels,Kernel Size,Stride,Pad,dtype,time\n"
        'été,8,1024,14,14,64,3x3,"(2, 2)",1,torch.Float16,12.5',
        json.dumps([{"name": "été", **PROBLEM.to_dict()}], indent=2),
        json.dumps({"about": {"layers": []}, "layers": [{"name": "été", "problem": PROBLEM.to_dict()}]}),
        'name,input,weight,stride,padding,dtype\nété,"(8, 1024, 14, 14)",64x1024x3x3,"2, 2",1,np.float16',
        "name;n;c;h;w;k;r;s;stride;padding;dtype\nété;8,0;1024,0;14,0;14,0;64,0;3,0;3,0;2,0;1,0;FP-16",
        "| name | bs | C (channels) | input size | K | kernel | u | v | pad | dtype |\n"
        f"|{'---|' * 10}\n| été | 8 | 1024 | 14 | 64 | 3 | 2 | 2 | 1 | half |",
        PLAIN.replace("precision", "precision,weight,bs").replace("fp16", "fp16,0.3,7"),
    ],
)
def test_the_same_layer_however_it_is_saved(load, content):
    assert load(content) == [Layer("été", "spatial", 1, PROBLEM)]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *product(["Größe", "½ res", "camada_ação", "“stem” €"], ["cp1252", "utf-8", "utf-16-le", "utf-32"]),
        *product(["Свёртка", "畳み込み", "łódź", "합성곱"], ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
        *product(["№1", "conv①", "ÀÉÎÕÜ", "\x1b[32mgreen\x1b[0m", "coding: cp1252 é"], ["utf-8"]),
    ],
)
def test_names_survive_in_a_file_too_short_to_guess_from(load, name, encoding):
    for end in ("", "\n"):  # an even and an odd length
        assert load(f"name,{HEADER}\n{name},4,8,8,4,3,3{end}".encode(encoding))[0].name == name


def test_a_layers_key_is_what_stored_models_hold_and_its_gradients_share_it():
    key = workloads.layer_key(PROBLEM)
    assert key == (1024, 14, 14, 64, 3, 3, (2, 2), (1, 1), (1, 1), 1)
    assert workloads.layer_key(replace(PROBLEM, n=1, direction="input_grad")) == key
    volumes = [
        Problem(n=1, c=4, d=d, h=8, w=8, k=4, t=t, r=3, s=3) for d, t in ((1, 1), (5, 1), (5, 3), (6, 3))
    ]
    assert len(set(map(workloads.layer_key, volumes))) == 4


def test_what_explain_prints_is_a_workload_and_defaults_are_the_problems(load):
    assert load(json.dumps({"problem": PROBLEM.to_dict(), "chosen": "x"}))[0].problem == PROBLEM
    assert load(f"{HEADER},groups\n4,5,6,7,1,2,")[0].problem == Problem(n=1, c=4, h=5, w=6, k=7, r=1, s=2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"title\n{HEADER}\n\n4,8,8,4.5,3,3", ":4: k must be a whole number, got '4.5'"),
        (f"{HEADER}\n1.000,8,8,4,3,3", ":2: c is '1.000', which may mean 1 or 1000"),
        (f"{HEADER}\n4,8,8,4,3", ":2: the header has 6 cells and this row has 5"),
        (f"{HEADER}\n1,024,8,8,4,3,3", ":2: the header has 6 cells and this row has 7"),
        (f"{HEADER}\n4,8,,4,3,3", ":2: no value for w"),
        (f"n,{HEADER}\n,4,8,8,4,3,3", ":2: no value for n"),
        (f"{HEADER},groups\n4,8,8,4,3,3,3", ":2: groups=3 does not divide"),
        (f"{HEADER},dtype\n4,8,8,4,3,3,int8", ":2: precision must be one of"),
        (f"{HEADER},stride_h\n4,8,8,4,3,3,2", ":2: stride_h is given without stride_w"),
        (f"{HEADER},strde\n4,8,8,4,3,3,2", ":1: 'strde' is not a known column; did you mean 'stride'?"),
        (f"{HEADER},channels\n4,8,8,4,3,3,2", ":1: both 'c' and 'channels' give c"),
        (f'{HEADER},pad\n4,8,8,4,3,3,"1,0"', ":2: padding is '1,0', which may mean 1 or 1x0"),
        ("input,weight\n1x4x8x8,4x2x3x3", ":2: the weight has 2 channels, and a group of the input 4"),
        ("input,weight\n4x8x8,4x4x3x3", ":2: input must be four whole numbers"),
        (HEADER + ",x" * 1000, ":1: more columns than the limit of 1,000"),
        ('{"layers": [\n\n{"c": 4, "c": 8}]}', ":3: 'c' is given twice"),
        ("c,h,w,k\n4,8,8,4", ":1: no column for r, s"),
        (HEADER, ": holds no layers"),
        ("[\n\n{},\n7]", ":3: no value for c, h, w, k, r, s (none of the 2 layers is usable)"),
        (f"{HEADER},count\n4,8,8,4,3,3,{10**400}", ":2: count is 1.00000000000e+400, beyond the limit"),
        (f'{{"c": {"1" * 5000}}}', ":1: c is 1.11111111111e+4999, beyond the limit of 2,147,483,647"),
        ('{"count": 1e300}', ":1: count is 1e+300, beyond the limit"),
        ('{"c": NaN}', ":1: c must be a whole number"),
        (f"{HEADER}\n4,8,1e999999,4,3,3", ":2: w is 1e+999999, beyond the limit"),
        ('[\n{"c": }]', ":2: not valid JSON"),
        ("[" * 100_000, ":1: nested too deeply"),
        (b"PK\3\4\0\0", ": not a text file"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_fault_is_named_by_file_line_and_cause(load, content, message):
    with pytest.raises(FileError, match=re.escape(f"layers.txt{message}")):
        load(content)


@pytest.mark.parametrize(
    ("column", "field"), [("b", "n"), ("out_h", "padding"), ("stride in pixels", "stride")]
)
def test_an_ignored_column_that_may_hold_a_field_gets_a_warning(load, column, field):
    row = dict(zip([*HEADER.split(","), column], "4884332", strict=True))
    for content in (f"{','.join(row)}\n{','.join(row.values())}", json.dumps([row, row])):
        with pytest.warns(RuntimeWarning, match=f":1: '{column}' is ignored, and {field} has") as caught:
            load(content)
        assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_other_columns_are_ignored_quietly(load):
    (layer,) = load(f"{HEADER},v,batch_norm,padding_mode,time (ms)\n4,8,8,4,3,3,2,yes,zeros,0.5")
    assert layer.problem == Problem(n=1, c=4, h=8, w=8, k=4, r=3, s=3)


def test_a_huge_file_is_refused(load):
    with pytest.raises(FileError, match="limit of 16 MiB"):
        load(b" " * (files.LARGEST_FILE_BYTES + 1))


@pytest.mark.parametrize(
    ("text", "values"),
    [("n=1..8", [1, 2, 4, 8]), ("batch=3..20", [3, 6, 12, 20]), ("n=8..30:8,100", [8, 16, 24, 100])],
)
def test_ranges(text, values):
    assert sorted(problem.n for problem in grid.expand([PROBLEM], [text])) == values


def test_a_grid_crosses_axes_and_passes_over_what_is_no_convolution():
    found = set(grid.expand([PROBLEM, replace(PROBLEM, h=9)], ["h,w=7,28", "layout=nhwc", "groups=2,3"]))
    assert found == {
        replace(PROBLEM, h=h, w=h, groups=2, layout="nhwc", weight_layout="nhwc") for h in (7, 28)
    }


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        (["n"], "no values"),
        (["n=8..1"], "is empty"),
        (["n=two"], "whole number"),
        (["precision=fp16,fp8"], "got 'fp8'"),
        (["n=1", "batch=2"], "n twice"),
        (["groups=3"], "does not divide"),
        (["n=1..2000:1", "c=1..2000:1"], "over the limit"),
        (["n=1..2000000000:1"], "2,000,000,000 values, over the limit"),
        ([f"n=1..{10**400}"], "beyond the limit"),
        (["direction=back"], "direction must be one of"),
    ],
)
def test_a_bad_grid_is_refused(vary, message):
    with pytest.raises(ArgumentError, match=message):
        grid.expand([PROBLEM], vary)


@pytest.mark.parametrize(
    "command",
    [
        "sweep --device cpu --out unused",
        "warmup --device h100 --workload scoreboard",
        "explain --device h100 --input 1x4x8x8 --weight 4x4x3x3",
        "explain --device h100 --gemm 8 8 8",
    ],
)
@pytest.mark.parametrize("vary", [["n=1..999999:1"] * 40, ["n=" + ",".join(["1..999999:1"] * 40)]])
def test_huge_ranges_are_refused_without_being_listed(command, vary, monkeypatch, capsys):
    parse = Mock(wraps=fields.parse)
    monkeypatch.setattr(grid, "fields", SimpleNamespace(**vars(fields) | {"parse": parse}))
    assert cli.run([*command.split(), *(f"--vary={each}" for each in vary)]) == 1
    assert re.fullmatch(r"error: --vary .{1,100}\n", capsys.readouterr().err)
    assert parse.call_count < 1000


@pytest.mark.parametrize("digits", [25, 401, 4200])
@pytest.mark.parametrize(
    "flags",
    [
        *(
            f"--input 1x4x8x8 --weight 4x4x3x3 {flag} #"
            for flag in ("--groups", "--stride", "--workspace-limit")
        ),
        "--input 1x4x8x8 --weight 4x4x3x3 --vary n=#",
        "--input 1x4x8x# --weight 4x4x3x3",
        "--gemm 8 # 8",
    ],
)
def test_an_absurd_number_in_a_flag_is_refused_in_a_short_line(flags, digits, capsys):
    assert cli.run(["explain", "--device", "h100", *flags.replace("#", "7" * digits).split()]) == 1
    assert re.fullmatch(r"error: .{1,90}, beyond the limit of [\d,]+\n", capsys.readouterr().err)


def test_the_sample_is_seeded_varied_and_free_of_excluded_layers():
    excluded = workloads.layer_keys(workloads.load("scoreboard"))
    problems = list(islice(sampler.sample(H100, excluded=excluded), 2000))
    assert problems[:50] == list(islice(sampler.sample(H100, excluded=excluded), 50))
    assert problems[:50] != list(islice(sampler.sample(H100, excluded=excluded, seed=1), 50))
    assert len(set(problems)) == 2000
    assert excluded.isdisjoint(map(workloads.layer_key, problems))
    assert 500 < sum(problem.n == 1 for problem in problems) < 800
    assert len({(problem.precision, problem.layout) for problem in problems}) == 8
    windows = {(problem.weight_shape[2:], problem.stride, problem.dilation) for problem in problems}
    images, volumes = (sum(len(taps) == rank for taps, *_ in windows) for rank in (2, 3))
    assert images < 85 and 10 < volumes < 25
    assert any(problem.r > 30 for problem in problems)
    assert any(problem.n > 4000 for problem in problems)
    assert max(problem.input_bytes + problem.output_bytes for problem in problems) <= 2 << 30


def test_the_sample_for_a_cpu_is_small():
    device = cpu.describe()
    assert max(each.flops for each in islice(sampler.sample(device), 300)) <= 10_000 * device.flops_per_us


def test_a_row_of_totals_and_a_code_fence_are_not_layers(tmp_path):
    path = tmp_path / "layers.csv"
    path.write_text("```csv\nname,c,h,w,k,r,s\na,1,4,4,1,1,1\nb,2,4,4,1,1,1\nTotal,3,8,8,2,2,2\n```\n")
    with pytest.warns(RuntimeWarning, match=r"layers.csv: left out 'Total' \(line 5\)"):
        assert [layer.name for layer in workloads.load(path)] == ["a", "b"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("last", ["Total", "Total,,,,,,", "sum,3,8,8,2,20,20"])
def test_a_row_of_totals_that_could_be_no_layer_needs_no_warning(tmp_path, last):
    path = tmp_path / "layers.csv"
    path.write_text(f"name,c,h,w,k,r,s\na,1,4,4,1,1,1\n{last}\n")
    assert [layer.name for layer in workloads.load(path)] == ["a"]
