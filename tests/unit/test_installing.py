"""Each machine gets the packages that suit it, or is told which those are."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from algosel.backends.cuda import packages
from algosel.errors import BackendError

ROOT = Path(__file__).parents[2]
# As these versions of NVRTC list them.
ARCHS = {
    (12, 8): [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120],
    (13, 5): [75, 80, 86, 87, 88, 89, 90, 100, 103, 107, 110, 120, 121],
}


@pytest.mark.parametrize(
    ("platform", "bindings", "torch", "advice"),
    [
        (
            "linux",
            None,
            None,
            "^install algosel's `cuda13` extra, or `cuda12` for a PyTorch built for CUDA 12",
        ),
        ("linux", None, "12.8", "^install algosel's `cuda12` extra, as your PyTorch"),
        ("win32", "13.0.3", "13.0", "^install algosel's `cuda13` extra, as your PyTorch"),
        ("linux", "13.0.3", "12.8", "`cuda12` extra after `pip uninstall cupy-cuda13x`, or a PyTorch.* 13$"),
        ("linux", "12.9.4", "13.0", "`cuda13` extra after `pip uninstall cupy-cuda12x`, or a PyTorch.* 12$"),
        ("linux", "12.9.4", "11.8", "can fail: install a PyTorch built for CUDA 12$"),
        ("darwin", None, None, "^macOS has no CUDA"),
    ],
)
def test_the_advice_follows_pytorch(monkeypatch, platform, bindings, torch, advice):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(__version__=bindings))
    monkeypatch.setitem(sys.modules, "torch.version", SimpleNamespace(cuda=torch))
    assert re.search(advice, packages.install_hint())


@pytest.mark.parametrize(
    ("arch", "nvrtc", "advice"),
    [
        (70, (13, 5), "install algosel's `cuda12` extra"),
        (37, (13, 5), "it is too old"),
        (37, (12, 8), "it is too old"),
        (110, (12, 8), "install algosel's `cuda13` extra"),
        (121, (12, 8), "install algosel's `cuda13` extra"),
        (130, (13, 5), "upgrade"),
    ],
)
def test_a_gpu_too_old_or_too_new_for_nvrtc_gets_its_remedy(arch, nvrtc, advice):
    assert f"sm_{arch}: {advice}" in packages.unknown_arch(arch, nvrtc, ARCHS[nvrtc])


@pytest.mark.parametrize(("platform", "count"), [("darwin", 0), ("linux", 4), ("win32", 4)])
def test_macos_gets_no_cuda_packages(platform, count):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for name in ("cuda12", "cuda13"):
        markers = (Requirement(each).marker for each in extras[name])
        assert sum(each.evaluate({"sys_platform": platform}) for each in markers) == count


def test_a_missing_openmp_library_is_named(tmp_path, monkeypatch):
    (tmp_path / "lightgbm.py").write_text("raise OSError('Library not loaded: @rpath/libomp.dylib')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lightgbm", raising=False)
    with pytest.raises(BackendError, match="brew install libomp"):
        runpy.run_path(str(ROOT / "algosel/model/training/boosting.py"))


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("gpu", "torch_cuda", "arguments", "installed"),
    [
        ("", None, ["demo"], "-e ."),
        ("", None, ["test"], "-e .[dev,cuda13] torch==2.13.0"),
        ("580.65.06, 10.0", None, ["demo"], "-e .[cuda13]"),
        ("580.65.06, 7.5", "13.0", ["test"], "-e .[dev,cuda13] torch==2.13.0"),
        ("570.86.10, 9.0", "12.8", ["test"], "-e .[dev,cuda12] torch==2.10.0"),
        ("580.65.06, 7.0", "12.8", ["test"], "-e .[dev,cuda12] torch==2.10.0"),
        ("580.65.06, 9.0", "12.8", ["demo"], "-e .[cuda12]"),
        ("580.65.06, 9.0", "12.8", ["test", "TORCH=torch==2.9.1"], "-e .[dev,cuda12] torch==2.9.1"),
    ],
)
def test_make_installs_the_extra_that_suits(tmp_path, gpu, torch_cuda, arguments, installed):
    """On a `python` that only prints what it is told to install, and a made-up PyTorch."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "torch.py").write_text(f"class version: cuda = {torch_cuda!r}")
    python = f'case "$2" in "import torch"*) exec "{sys.executable}" -S "$@";; pip) echo "$@";; esac'
    for name, script in {"python": python, "nvidia-smi": f"echo {gpu}"}.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": str(tmp_path)}
    command = ["make", "--silent", f"VENV={tmp_path}", *arguments]
    printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert printed.splitlines()[-1] == f"-m pip install --quiet {installed}"
