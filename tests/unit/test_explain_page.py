"""The page of `algosel explain --html`, and names that try to be more than text."""

import csv
import json
from collections import Counter
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from algosel.bench import results
from algosel.bench.results import Outcome, Row, Setup
from algosel.cli import run
from algosel.problem import Problem
from algosel.units import microseconds
from algosel.workloads import Layer

NAMES = ["<script>alert(1)</script>", r"$\frac{$ & {{ 7*7 }}", '</text><img src="x">', "卷积\x1b[2J"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.ids = Counter(), [], Counter()
        self.texts, self.plotted, self._in_plot = [], [], False
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self._in_plot |= tag == "svg"
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]
        self.ids.update(value for name, value in attributes if name == "id")

    def handle_endtag(self, tag):
        self._in_plot &= tag != "svg"

    def handle_data(self, data):
        (self.plotted if self._in_plot else self.texts).append(data.strip())


@pytest.fixture
def explain(tmp_path, capsys):
    def of(*arguments):
        path = tmp_path / "new" / "page.html"
        assert run(["explain", *map(str, arguments), "--html", str(path), "--json"]) == 0
        out, err = capsys.readouterr()
        assert "warning" not in err
        return Page(path), json.loads(out)

    return of


def test_a_page_has_three_plots_and_needs_nothing_else(explain):
    page, record = explain("--input", "8x64x56x56", "--weight", "64x64x3x3", "--device", "h100")
    assert page.tags["svg"] == 3 and not page.tags["script"] and not page.tags["link"]
    assert all(link.startswith("#") and page.ids[link[1:]] == 1 for link in page.links)
    assert {record["chosen"], "TFLOP/s", "512"} <= set(page.plotted)
    assert all(each["arithmetic"] in page.texts for each in record["analysis"])


def test_a_page_of_measured_steps(explain):
    page, records = explain("--gemm", 16, 8, 8, "--device", "cpu", "--measure", "--vary", "k=4,8")
    assert {"measured", "the choice, measured", "k"} <= set(page.plotted)
    assert all(microseconds(each["measurement"]["chosen_us"]) in page.texts for each in records)


def test_a_workloads_page_ranks_its_layers_and_their_names_stay_text(explain, tmp_path):
    with (workload := tmp_path / "<i>.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerow(["name", "count", "c", "h", "w", "k", "r", "s"])
        csv.writer(file).writerows([name, 10**place, 8, 9, 9, 8, 3, 3] for place, name in enumerate(NAMES))
    page, records = explain("--workload", workload, "--device", "h100")
    assert page.tags["svg"] == 5 and not any(page.tags[tag] for tag in ("script", "img", "i"))
    shown = [name.replace("\x1b", r"\x1b") for name in NAMES]
    assert [text for text in page.texts if text in shown] == shown[::-1]
    assert all(f"{name} #{number}" in page.plotted for number, name in enumerate(shown, start=1))
    assert microseconds(1111 * records[0]["candidates"][0]["predicted_us"]) in page.texts


def bench_row(name):
    case = Layer(name, name, 1, Problem(n=1, c=8, h=9, w=9, k=8, r=3, s=3))
    outcome = Outcome(status="ok", algosel_us=2.0, peer_us=1.0, note=name)
    return Row(case, outcome, Setup(device_name="A card", peer="cuDNN", versions="9"))


@pytest.mark.parametrize("name", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "'=1", "a;=1", 'a;"=1', "'plain"])
def test_no_cell_of_a_saved_benchmark_is_a_formula(tmp_path, name):
    path = tmp_path / "run.csv"
    rows = list(results.saving([bench_row(name)], path))
    for separator in ",;":
        cells = [
            cell for line in csv.reader(path.read_text().splitlines(), delimiter=separator) for cell in line
        ]
        assert not any(cell.lstrip(' "').startswith(tuple("=+-@")) for cell in cells)
    assert results.read(path) == rows


def test_a_benchmarks_names_hold_no_control_characters(tmp_path, capsys):
    path, row = tmp_path / "run.csv", bench_row("a\r=1")
    list(results.saving([row, replace(row, case=replace(row.case, name="ESCAPE"))], path))
    assert b"\r" not in path.read_bytes()
    path.write_text(path.read_text().replace("ESCAPE", "\x1b[2J"))
    assert run(["bench", "--from", str(path)]) == 0
    out = capsys.readouterr().out
    assert r"\x1b[2J" in out and "\x1b" not in out
