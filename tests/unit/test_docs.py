"""The manual's links lead somewhere, and its commands are real."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from algosel.cli import app, run

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = re.compile(r"^```\w*\n(.*?)^```", re.DOTALL | re.MULTILINE)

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
    found = commands(PAGES[0])
    assert found
    for name, *arguments in found:
        extra = more.get(name, ["--device", "cpu"] * (name in on_cpu and "--device" not in arguments))
        assert run([name, *arguments, *extra]) == 0, name
