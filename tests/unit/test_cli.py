"""The command line's frame, `explain` and `train`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import algosel
from algosel.cli import app, run
from algosel.problem import Problem
from tests.support import toy_gpu
from tests.support.toy_gpu import SAMPLE_MODEL

EXPLAIN = ["explain", "--input", "8x64x56x56", "--weight", "64x64x3x3", "--device", "h100"]


@pytest.fixture(autouse=True)
def no_models(tmp_path, monkeypatch):
    monkeypatch.delenv("ALGOSEL_MODEL", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr("algosel.model.choice.lookup.data_folder", lambda name: tmp_path / name)
    monkeypatch.chdir(tmp_path)
    with toy_gpu.registered():
        yield


@pytest.fixture
def output(capsys):
    def of(*arguments):
        assert run([str(each) for each in arguments]) == 0
        return capsys.readouterr().out

    return of


def test_version(output):
    assert output("--version") == f"algosel {algosel.__version__}\n"


@pytest.mark.parametrize("name", [each.name for each in app.registered_commands])
def test_every_command_has_json_an_example_and_a_line_in_the_manual(output, name):
    text = output(name, "--help")
    assert re.search(rf"algosel {name}\b", text.partition("Example")[2])
    assert "--json" in text.partition("Options:")[2]
    assert f"| `{name}` |" in (Path(algosel.__file__).parents[1] / "docs" / "commands.md").read_text()


def test_no_metavar_is_its_option_in_capitals():
    """Some Typer releases then name the option in capitals too."""
    for command in typer.main.get_command(app).commands.values():
        for parameter in command.params:
            assert (parameter.metavar or "").lower() != parameter.name
            assert all(name == name.lower() for name in parameter.opts)


def test_flags_have_the_defaults_of_problem(output):
    decision = json.loads(output(*EXPLAIN, "--json"))
    assert decision["problem"] == Problem(n=8, c=64, h=56, w=56, k=64, r=3, s=3).to_dict()
    assert (decision["device"], decision["source"]) == ("h100", "estimate")


def test_every_flag_reaches_the_decision(output):
    flags = (
        "--weight 64x16x3x3 --groups 4 --stride 2x1 --padding 1,2 --dilation 2 --precision bf16 --bias "
        "--layout nhwc --activation gelu --algorithm direct --algorithm winograd --workspace-limit 1KiB"
    )
    decision = json.loads(output(*EXPLAIN, *flags.split(), "--json", "--model", SAMPLE_MODEL))
    assert Problem(**decision["problem"]) == Problem(
        n=8, c=64, h=56, w=56, k=64, r=3, s=3, groups=4, stride=(2, 1), padding=(1, 2), dilation=2,
        precision="bf16", layout="nhwc", bias=True, activation="gelu",
    )  # fmt: skip
    assert decision["source"] == "model"
    assert {each["family"] for each in decision["candidates"]} == {"direct"}
    assert "limit of 1,024" in decision["refused"][0]["reason"]


def test_one_screen_has_the_leaders_and_each_familys_best_and_all_has_the_rest(output):
    arguments = [*EXPLAIN, "--model", SAMPLE_MODEL]
    ranked = json.loads(output(*arguments, "--json"))["candidates"]
    best_of_family = {each["family"]: each["id"] for each in reversed(ranked)}
    short, long = output(*arguments), output(*arguments, "--all")
    shown = {each["id"] for each in ranked if f"{each['id']} " in short}
    assert shown == {*(each["id"] for each in ranked[:2]), *best_of_family.values()}
    assert len(shown) < len(ranked) and "--all" in short and "from the model in" in short
    assert all(f"{each['id']} " in long for each in ranked)


def test_refusals_and_the_lack_of_a_model_are_said(output):
    text = output(*EXPLAIN, "--weight", "64x64x5x5")
    assert "winograd: needs a [3x3] filter" in text and "no model for h100" in text


def test_a_workload_keeps_its_order_and_its_names_stay_text(output):
    names = ["[/bold]", "[red]conv[/red] :smile:", "a\x1b[2Jb"]
    rows = "".join(f"{name},2,{n},8,9,9,8,3,3,fp16\n" for n, name in enumerate(names, start=1))
    Path("layers.csv").write_text("name,count,n,c,h,w,k,r,s,precision\n" + rows)
    arguments = ["explain", "--workload", "layers.csv", "--device", "h100", "--layout", "nhwc"]
    decisions = json.loads(output(*arguments, "--json"))
    assert [Problem(**each["problem"]) for each in decisions] == [
        Problem(n=n, c=8, h=9, w=9, k=8, r=3, s=3, precision="fp16", layout="nhwc") for n in (1, 2, 3)
    ]
    text = output(*arguments)
    assert names[0] in text and names[1] in text and "\x1b" not in text
    assert f"{sum(2 * each['candidates'][0]['predicted_us'] for each in decisions):.1f} us" in text


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["explain"], "--input"),
        (["explode"], "explode"),
        (["train", "nowhere"], "--out"),
        (["train", "nowhere", "--out", "model"], "nowhere"),
        (["train", "nowhere", "--out", "model", "--exclude", "absent.csv"], "absent.csv"),
        (["explain", "--workload", "absent.csv"], "absent.csv"),
        ([*EXPLAIN, "--workload", "networks"], "--input"),
        ([*EXPLAIN, "--input", "8x64x56"], "'8x64x56'"),
        ([*EXPLAIN, "--weight", "64x32x3x3"], "32 channels"),
        ([*EXPLAIN, "--weight", "64x64x99x3"], "99x3 filter"),
        ([*EXPLAIN, "--stride", "0"], "stride"),
        ([*EXPLAIN, "--padding", "full"], "--padding"),
        ([*EXPLAIN, "--groups", "two"], "--groups"),
        ([*EXPLAIN, "--precision", "[/fp8]"], "'[/fp8]'"),
        ([*EXPLAIN, "--device", "h1"], "h100"),
        ([*EXPLAIN, "--workspace-limit", "-1"], "--workspace-limit"),
        ([*EXPLAIN, "--model", "nowhere"], "nowhere"),
        ([*EXPLAIN, "--model", "no\x1b[2Jwhere"], r"no\x1b[2Jwhere"),
        ([*EXPLAIN, "--gemm", "8", "8", "8"], "--gemm"),
        (["explain", "--gemm", "8", "0", "8"], "--gemm's N"),
        (["explain", "--gemm", "8", "8"], "--gemm"),
        (["explain", "--gemm", "8", "8", "8", "--vary", "h=1..4"], "m, n, k"),
        (["explain", "--gemm", "8", "8", "8", "--vary", "m=big"], "m=big"),
        ([*EXPLAIN, "--vary", "depth=1..4"], "depth"),
        ([*EXPLAIN, "--vary", "n=1..4", "--vary", "n=8"], "twice"),
        ([*EXPLAIN, "--vary", "h=1,2"], "h=1: the 3x3 filter"),
        ([*EXPLAIN, "--vary", "n=1..900000:1"], "limit of 20,000"),
        ([*EXPLAIN, "--html", "."], "folder"),
        ([*EXPLAIN, "--html", f"{__file__}/page.html"], "in the way"),
        ([*EXPLAIN, "--weight", "64x64x5x5", "--algorithm", "winograd"], "[3x3]"),
    ],
)
def test_a_mistake_is_one_line_on_stderr(capsys, arguments, named):
    assert run(arguments) != 0
    out, err = capsys.readouterr()
    assert not out and err.startswith("error: ") and err.count("\n") == 1 and named in err


def test_a_warning_is_one_line_and_leaves_the_json_alone(capsys):
    assert run([*EXPLAIN, "--algorithm", "direct:retired", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["chosen"].startswith("direct:")
    assert err.startswith("warning: direct:retired") and err.count("\n") == 1


def test_train_writes_a_model_that_explain_uses(tmp_path, output, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    data = toy_gpu.write(tmp_path / "data", toy_gpu.measure(toy_gpu.problems(4, seed=0)))
    text = output("train", data, "--out", "[model]")
    assert "[model]" in text and "best single candidate" in text
    card = json.loads(output("train", data, "--out", "[model]", "--json"))
    assert card == json.loads(Path("[model]/model_card.json").read_text())
    assert json.loads(output(*EXPLAIN, "--model", "[model]", "--json"))["source"] == "model"


def test_explain_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "algosel", *EXPLAIN, "--model", SAMPLE_MODEL]
    done = subprocess.run(command, cwd=Path(algosel.__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-500:]
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "numpy" in imported and not imported & {
        "lightgbm",
        "sklearn",
        "pandas",
        "pyarrow",
        "torch",
        "cupy",
        "matplotlib",
        "jinja2",
    }


def test_a_name_that_the_locale_lacks_is_escaped(tmp_path, monkeypatch):
    (tmp_path / "layers.csv").write_text("name,c,h,w,k,r,s\ncafé,1,4,4,1,1,1\n", encoding="utf-8")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-m", "algosel", "explain", "--workload", tmp_path / "layers.csv"]
    assert rb"caf\xe9" in subprocess.check_output(command, cwd=Path(algosel.__file__).parents[1])


@pytest.mark.parametrize("target", ["layers.csv", "link.csv"])
@pytest.mark.parametrize(("command", "flag"), [("bench", "--out"), ("explain", "--html")])
def test_no_result_overwrites_the_workload(capsys, command, flag, target):
    table = "c,h,w,k,r,s\n1,1,1,1,1,1\n"
    Path("layers.csv").write_text(table)
    Path("link.csv").hardlink_to("layers.csv")
    assert run([command, "--workload", "layers.csv", flag, target]) == 1
    assert "would overwrite the workload" in capsys.readouterr().err
    assert Path("layers.csv").read_text() == table
