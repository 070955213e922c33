"""The package as users get it: built, away from the checkout, and light to import."""

import compileall
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import algosel

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd, path=ROOT):
    environment = {name: value for name, value in os.environ.items() if name != "ALGOSEL_MODEL"}
    environment |= {"PYTHONPATH": str(path), "XDG_DATA_HOME": str(cwd)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def data_files(root):
    folders = [root / name for name in ("kernels", "datasets", "models")]
    return {path.relative_to(root) for folder in folders for path in folder.rglob("*") if path.is_file()}


USE_THE_DATA = """
import algosel
from algosel import workloads
from algosel.backends.cuda import compiler
from algosel.cli import run
from algosel.device import H100
from algosel.model.training.assessment import shipped_measurements

layers = workloads.load("scoreboard")
decision = algosel.explain(layers[0].problem, device="h100")
for kernel in decision.candidates[0].candidate.plan(decision.problem, H100).kernels:
    compiler.sources(kernel.source + ".cu")
assert run(["explain", "--gemm", "8", "8", "8", "--device", "h100", "--html", "page.html"]) == 0
assert algosel.explain(layers[0].problem, device="h200").source == "model"
assert all(map(shipped_measurements, ("h100", "h200", "cpu")))
print(algosel.__file__, len(layers), decision.source, sep="\\n")
"""


def test_the_wheel_works_away_from_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT, cwd=tmp_path)  # by way of the sdist
    site = tmp_path / "site"
    with zipfile.ZipFile(tmp_path / f"algosel-{algosel.__version__}-py3-none-any.whl") as wheel:
        wheel.extractall(site)
    assert {path.name for path in site.iterdir()} == {"algosel", f"algosel-{algosel.__version__}.dist-info"}
    assert (site / "algosel" / "py.typed").exists()
    names = "h100", "h100-gradient-sample", "h100-portable", "h100-targeted", "h200", "h200-targeted"
    sweeps = {Path("datasets", name) for name in names}
    assert data_files(site / "algosel" / "data") == {
        each for each in data_files(ROOT) if each.parent not in sweeps
    }
    assert compileall.compile_dir(site, quiet=1)  # as pip does
    assert sum(path.stat().st_size for path in site.rglob("*")) <= 20e6

    location, *found = python("-c", USE_THE_DATA, cwd=tmp_path, path=site).splitlines()[-3:]
    assert Path(location).is_relative_to(site)
    assert found == ["890", "model"]
    assert algosel.__version__ in python("-m", "algosel", "--version", cwd=tmp_path, path=site)


def test_a_dispatch_imports_nothing_heavy(tmp_path):
    code = """
import sys, numpy, algosel
algosel.conv2d(numpy.ones((1, 8, 9, 9), "float32"), numpy.ones((8, 8, 3, 3), "float32"))
print(*sys.modules)
"""
    imported = set(python("-c", code, cwd=tmp_path).split())
    assert "algosel.dispatch" in imported
    assert not imported & {"lightgbm", "sklearn", "pandas", "typer", "torch"}


def test_the_readme_examples_run(tmp_path):
    """NumPy stands in for CuPy."""
    first, filtering = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    filtering = filtering.replace("import cupy", "import numpy as cupy")
    printed = python("-c", f"{first}{filtering}print(blurred.shape, f'{{blurred.mean():.2f}}')", cwd=tmp_path)
    assert printed.startswith("(8, 64, 56, 56)\n") and printed.endswith("(4096, 4096) 0.50\n")
