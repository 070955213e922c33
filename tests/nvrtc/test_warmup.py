"""`algosel warmup`, for a GPU that is not there."""

import json

import pytest

from algosel import Problem, cli, explain
from algosel.backends.cuda import compiler
from algosel.device import H100

LAYER = "MIOpenDriver conv -n 1 -c 8 -H 9 -W 9 -k 8 -y 3 -x 3 -g 8"
WARMUP = ["warmup", "--workload", LAYER, "--vary", "n=1,2", "--precision", "fp16", "--device", "h100"]


def test_afterwards_the_choices_compile_nothing(nvrtc, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ALGOSEL_CACHE", str(tmp_path))
    assert cli.run([*WARMUP, "--json"]) == 0
    kernels = len(list(tmp_path.iterdir()))
    summary = json.loads(capsys.readouterr().out)
    assert kernels and summary == {
        "device": "h100",
        "problems": 2,
        "kernels": kernels,
        "cache": str(tmp_path),
    }

    monkeypatch.setattr(compiler, "build", lambda kernel, arch: pytest.fail(f"compiled {kernel}"))
    for n in (1, 2):
        problem = Problem(n=n, c=8, h=9, w=9, k=8, r=3, s=3, groups=8, precision="fp16")
        program = explain(problem, device="h100").candidates[0].candidate.plan(problem, H100)
        assert all(compiler.cubin(kernel, H100.arch) for kernel in program.kernels)


def test_an_unwritable_cache_is_an_error(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ALGOSEL_CACHE", str(tmp_path / "file" / "cache"))
    assert cli.run(WARMUP) == 1
    assert "set ALGOSEL_CACHE" in capsys.readouterr().err


def test_the_cpu_needs_nothing(capsys):
    assert cli.run([*WARMUP, "--device", "cpu"]) == 0
    assert "no kernels to compile" in capsys.readouterr().err
