"""The manual's links lead somewhere, its commands are real, and its figures are the measured ones."""

import csv
import re
import shlex
from pathlib import Path
from statistics import fmean, geometric_mean, quantiles

import pytest
import typer

from algosel.cli import app, run

ROOT = Path(__file__).parents[2]
README, PERFORMANCE, RESULTS = ROOT / "README.md", ROOT / "docs/performance.md", ROOT / "docs/results"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = re.compile(r"^```\w*\n(.*?)^```", re.DOTALL | re.MULTILINE)
MODES = [("fp16", "nhwc"), ("tf32", "nhwc"), ("fp16", "nchw"), ("tf32", "nchw"), ("fp32", "nchw")]
TRAINING_MODES = [("bf16", "nhwc"), ("bf16", "nchw"), ("tf32", "nchw")]
DENSE = {"pointwise", "spatial"}
NETWORKS = {*DENSE, "depthwise", "grouped", "stem"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def commands(page):
    """The arguments of each `algosel` command in a block of code, but for synopses."""
    blocks = "".join(CODE.findall(page.read_text())).replace("\\\n", " ")
    lines = re.findall(r"^algosel (?!.*\[--)(.*)", blocks, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@each_page
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@each_page
def test_the_paths_that_it_names_exist(page):
    folders = "algosel|datasets|docs|examples|kernels|tests|tools"
    paths = re.findall(rf"[` ]((?:{folders})/[\w./-]*)(?=[`\s])", page.read_text())
    assert [each for each in paths if not (ROOT / each).exists()] == []


@each_page
def test_commands_have_the_options_that_the_manual_gives_them(page):
    known = typer.main.get_command(app).commands
    for name, *arguments in commands(page):
        options = {option for parameter in known[name].params for option in parameter.opts}
        assert {each for each in arguments if each.startswith("--")} <= options


def test_the_readmes_commands_run_in_turn(tmp_path, monkeypatch):
    """Those that measure get small layers, so that they end at once."""
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{c},8,8,{c},3,3,{groups}\n" for c in (2, 4, 8, 16) for groups in (1, c))
    Path("layers.csv").write_text("c,h,w,k,r,s,groups\n" + rows)
    small = ["--workload", "layers.csv", "--device", "cpu"]
    more = {"sweep": small, "bench": small, "tune": [*small, "--budget", "3"]}
    on_cpu = {"explain", "profile"}
    found = commands(README)
    assert found
    for name, *arguments in found:
        extra = more.get(name, ["--device", "cpu"] * (name in on_cpu and "--device" not in arguments))
        assert run([name, *arguments, *extra]) == 0, name


def rows_of(name, families=NETWORKS):
    with (RESULTS / name).open() as file:
        return [row for row in csv.DictReader(file) if row["family"] in families]


def speed_ups(rows, ours="algosel_us"):
    """From the times, with none of the package's code."""
    return [
        min(float(row[peer] or "inf") for peer in ("peer_us", "autotuned_us")) / float(row[ours])
        for row in rows
    ]


def mean(rows, ours="algosel_us"):
    return f"{geometric_mean(speed_ups(rows, ours)):.2f}"


def by_mode(rows, modes=MODES):
    return " | ".join(
        mean([row for row in rows if (row["precision"], row["layout"]) == mode]) for mode in modes
    )


def facing(rows, direction):
    return [row for row in rows if row["direction"] == direction]


def losses(rows):
    return sum(each < 1 for each in speed_ups(rows))


def lowest(rows):
    return f"{min(speed_ups(rows)):.2f}"


def prose(page):
    return " ".join(CODE.sub("", page.read_text()).split())


def missing(page, phrases):
    return [each for each in phrases if each not in prose(page)]


def cells(title):
    """Of the one row of docs/performance.md that begins so."""
    (row,) = re.findall(rf"^\| {re.escape(title)} \|(.*)\|$", PERFORMANCE.read_text(), re.MULTILINE)
    return [each.strip() for each in row.split("|")]


def test_the_readmes_benchmark_figures_follow_from_the_saved_rows():
    rows, gradients = rows_of("scoreboard.csv"), rows_of("gradients.csv")
    phrases = [
        f"input gradients are {mean(facing(gradients, 'input_grad'))} times",
        f"weight gradients {mean(facing(gradients, 'weight_grad'))} times",
        f"faster on {losses(gradients)} of those {len(gradients)}, and the lowest is {lowest(gradients)}.",
        f"over {len(rows) // len(MODES) // 2} layers of real networks at two batch sizes",
        f"| dense layers | {by_mode(rows_of('scoreboard.csv', DENSE))} |",
        f"| all layers | {by_mode(rows)} |",
        f"faster on {losses(rows)} of these {len(rows)} problems; the lowest speed-up is {lowest(rows)}.",
        f"reach {mean(rows_of('cpu-resnet50.csv'))} of PyTorch's speed",
    ]
    assert missing(README, phrases) == []


def test_the_readmes_other_figures_are_those_of_the_performance_page():
    _, eager_1, graph_1, eager_64, graph_64 = cells("Speed-up, geometric mean")
    compiling_ms, cached_ms, stock_ms = (
        float(cells(title)[1])
        for title in (
            "algosel, a new shape, empty cache",
            "algosel, a new shape, kernels cached",
            "PyTorch, a new shape",
        )
    )
    default, mixed = cells("Speed-up, default"), cells("Speed-up, bf16 channels-last")
    _, _, fused_1, _, _, fused_64 = cells("Geometric mean of the four")
    phrases = [
        f"{fused_1} times as fast as Inductor's at batch 1, and {fused_64} at batch 64",
        f"{default[1]} times as fast in PyTorch's default settings, and {mixed[1]} in bf16",
        f"In eager mode, {default[2]} and {mixed[2]}.",
        f"CUDA graphs | {graph_1} times as fast at batch 1, and {graph_64} at batch 64 |",
        f"eager mode | {eager_1} and {eager_64} |",
        f"{compiling_ms:.0f} ms if it must compile and {cached_ms} ms from the disk cache",
        f"cache, against {stock_ms} ms",
    ]
    assert missing(README, phrases) == []
    stated, quoted = (
        set(re.findall(r"(?<!Python )(?<!PyTorch )\b\d+\.\d+", prose(page))) for page in (PERFORMANCE, README)
    )
    assert quoted - stated == set()


def test_the_scoreboards_tables_are_what_its_saved_rows_print(capsys):
    assert run(["bench", "--from", str(RESULTS / "scoreboard.csv"), "--markdown"]) == 0
    _, *titles_and_tables = capsys.readouterr().out.strip().split("\n\n")
    stated = PERFORMANCE.read_text().split("\n\n")
    means, lost, worst = (stated[stated.index(title) + 1] for title in titles_and_tables[:6:2])
    assert [means, lost] == titles_and_tables[1:4:2]
    assert titles_and_tables[5].startswith(worst) and worst.count("\n") > 1  # the page has the first few


def gradient_lines():
    for direction, title in (("input_grad", "Input"), ("weight_grad", "Weight")):
        for kind in ("dense", "depthwise", "grouped", "stem"):
            rows, others = (
                facing(rows_of(name, DENSE if kind == "dense" else {kind}), direction)
                for name in ("gradients.csv", "other-gradients.csv")
            )
            if rows:
                own = f"{by_mode(rows, TRAINING_MODES)} | {mean(rows)} | {losses(rows)} of {len(rows)}"
                yield f"| {title}, {kind} | {own} | {lowest(rows)} | {mean(others)} | {lowest(others)} |"


def rank_lines(name, *families):
    """A row's direction is its problem's, and a transposed layer is an input gradient."""
    for family in families:
        rows, first = rows_of(name, {family}), ["forward", "input_grad"]
        directions = *first[:: -1 if family.startswith("transposed") else 1], "weight_grad"
        parts = (facing(rows, direction) for direction in directions)
        means = " | ".join(f"{mean(each)} ({len(each)})" if each else "-" for each in parts)
        yield f"| `{family}` | {means} | {losses(rows)} | {lowest(rows)} |"


def test_the_figures_of_gradients_and_other_ranks_follow_from_the_saved_rows():
    both = "1d", "1d-depthwise", "3d", "3d-depthwise", "transposed", "transposed-depthwise"
    lines = [
        *gradient_lines(),
        *rank_lines("ranks.csv", *both, "transposed-3d", "transposed-3d-depthwise"),
        *rank_lines("other-ranks.csv", *both),
    ]
    assert len(lines) == 21 and missing(PERFORMANCE, lines) == []


def other_forward_lines():
    grouped, planes = (rows_of("other-forward.csv", {kind}) for kind in ("grouped", "pointwise"))
    large = [
        row for row in grouped if (row["precision"], row["layout"]) == MODES[0] and row["n"] in ("32", "48")
    ]
    groups = {"grouped": grouped, "those in fp16 NHWC at batch 32 or 48": large}
    groups |= {
        f"1x1 on ragged planes, {each}": [row for row in planes if row["precision"] == each]
        for each in ("tf32", "fp16")
    }
    return [
        f"| {title} | {mean(rows)} | {losses(rows)} of {len(rows)} | {lowest(rows)} |"
        for title, rows in groups.items()
    ]


def test_the_figures_of_other_networks_layers_follow_from_the_saved_rows():
    assert missing(PERFORMANCE, other_forward_lines()) == []


@pytest.mark.parametrize(
    ("name", "title"),
    [("further-layers.csv", "all"), ("further-layers-h200.csv", "all, on an H200 with its model")],
)
def test_the_shares_on_real_layers_follow_from_the_saved_rows(name, title):
    shares = [float(row["fastest_us"]) / float(row["chosen_us"]) for row in rows_of(name)]
    tenth = quantiles(shares, n=10, method="inclusive")[0]
    line = f"| {title} | {len(shares)} | {fmean(shares):.3f} | {tenth:.3f} | {min(shares):.3f} |"
    assert missing(PERFORMANCE, [line]) == []


def test_the_figures_of_long_sums_and_large_filters_follow_from_the_saved_rows():
    with (RESULTS / "long.csv").open() as file:
        phrases = [f"| {float(row['algosel_us']) / 1e3:.2f} |" for row in csv.DictReader(file)]
    large = [row for row in rows_of("without-transforms.csv", {"cliff"}) if row["r"] == "51"]
    phrases += [f"| {each:.1f} |" for each in speed_ups(large)]
    assert len(phrases) == 12 and missing(PERFORMANCE, phrases) == []


def test_the_performance_pages_other_benchmark_figures_follow_from_the_saved_rows():
    portable, prepared, cpu = map(rows_of, ("portable.csv", "prepared.csv", "cpu-resnet50.csv"))
    large = [row for row in rows_of("scoreboard.csv", DENSE) if row["n"] != "1"]
    phrases = [
        f"average {by_mode(large, MODES[:1])} in fp16 and {by_mode(large, MODES[1:2])} in tf32",
        f"| Portable kernels only | {by_mode(portable)} | {mean(portable)} |",
        f"lose {losses(portable)} of the {len(portable)} rows",
        f"the worst at {lowest(portable)}",
        f"| Prepared weights | | | | {mean(prepared, 'prepared_us')} |",
        f"plain weights, give {mean(prepared)}",
    ]
    for family in ("pointwise", "spatial", "stem", "all"):
        rows = [row for row in cpu if family in (row["family"], "all")]
        means = by_mode(rows, [("fp32", "nhwc"), ("fp32", "nchw")])
        phrases.append(f"| {family} | {means} | {losses(rows)} of {len(rows)} | {lowest(rows)} |")
    assert missing(PERFORMANCE, phrases) == []
