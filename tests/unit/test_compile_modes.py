"""`compile="wait"`, `"background"` and `"never"` in direct calls, on the fake GPU."""

import os
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import algosel
from algosel import cli
from algosel.algorithms.registry import candidates
from algosel.backends.cuda import background, compiler
from algosel.device import H100
from algosel.dispatch import reach
from algosel.dispatch.readiness import NotCompiledError
from algosel.problem import LAYOUTS
from tests.support import fake_compiler, fake_dispatch

BEST, SECOND, LAST = "winograd:f2", "fft:whole", "direct:plain"


@pytest.fixture
def gpu(monkeypatch):
    return fake_dispatch.Gpu(monkeypatch)


@pytest.fixture
def nvrtc(gpu, monkeypatch, tmp_path):
    fake = fake_compiler.Compiler(monkeypatch, tmp_path / "cache")
    yield fake
    fake.close()


@pytest.fixture
def ran(gpu, nvrtc):
    """Makes a call, and returns the candidate that ran."""
    x, w = gpu.array(2, 4, 8, 8), gpu.array(4, 4, 3, 3)

    def call(mode=None, **keywords):
        with algosel.options(compile=mode):
            algosel.conv2d(x, w, **keywords)
        return gpu.launches[-1].id

    return call


def test_waiting_is_the_default_whatever_is_ready(ran):
    ran(algorithm=LAST)
    assert ran() == BEST


def test_in_the_background_the_best_that_is_ready_stands_in(ran, nvrtc, gpu):
    ran(algorithm=LAST), ran(algorithm="direct_tiled:small")
    assert [ran("background") for _ in range(2)] == ["direct_tiled:small"] * 2
    nvrtc.finish()
    assert ran("background") == BEST and nvrtc.built[2:] == [BEST]
    loads = len(gpu.loads)
    assert ran("background") == BEST and len(gpu.loads) == loads


def test_a_direct_call_with_nothing_ready_waits_for_the_one_compilation(ran, nvrtc):
    nvrtc.may_finish.set()
    assert ran("background") == BEST and nvrtc.built == [BEST]


@pytest.mark.parametrize("seen_before", [False, True])
@pytest.mark.parametrize("cause", ["capture", "determinism"])
def test_a_capture_and_deterministic_mode_wait(ran, nvrtc, gpu, cause, seen_before):
    ran(algorithm=LAST)
    if seen_before:
        assert ran("background") == LAST
    gpu.streams[0] = 5
    if cause == "capture":
        gpu.driver.capturing.add(5)
    else:
        gpu.wants_same_bits = lambda: True
    nvrtc.may_finish.set()
    assert ran("background") == BEST and nvrtc.built == [LAST, BEST]


def test_a_failed_compilation_is_tried_once_and_the_next_takes_its_place(ran, nvrtc):
    ran(algorithm=LAST)
    nvrtc.broken.add(BEST)
    for _ in range(2):
        assert ran("background") == LAST
        nvrtc.finish()
    with pytest.warns(RuntimeWarning, match=f"{BEST} could not be loaded, so {SECOND} runs instead: NVRTC"):
        assert ran("background") == SECOND
    assert nvrtc.built == [LAST, BEST, SECOND]


def test_a_prepared_function_moves_on_too(ran, nvrtc, gpu):
    ran(algorithm=LAST)
    with algosel.options(compile="background"):
        convolve = algosel.prepare(gpu.array(4, 4, 3, 3))
    for _ in range(2):
        convolve(gpu.array(2, 4, 8, 8))
        nvrtc.finish()
    found = [(each.id, each.kind) for each in gpu.launches[1:]]
    assert found == [(LAST, "whole"), (BEST, "filters"), (BEST, "prepared")]


def test_never_chooses_among_the_compiled_or_names_the_command(ran, nvrtc):
    with pytest.raises(algosel.BackendError, match=r"algosel warmup --all .* --precision fp32 --layout nchw"):
        ran("never")
    ran(algorithm=LAST), ran(algorithm=SECOND)
    assert ran("never") == SECOND and nvrtc.built == [LAST, SECOND]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("weight_layout", LAYOUTS)
def test_the_command_that_never_names_warms_that_very_problem(layout, weight_layout, monkeypatch, tmp_path):
    sizes, warmed = {"n": 1, "c": 8, "h": 9, "w": 9, "k": 8, "r": 3, "s": 3}, []
    problem = algosel.Problem(**sizes, precision="fp16", layout=layout, weight_layout=weight_layout)
    fake_compiler.Compiler(monkeypatch, tmp_path / "cache").close()  # so that it holds no thread back
    monkeypatch.chdir(tmp_path)
    Path("FILE.csv").write_text("c,h,w,k,r,s\n8,9,9,8,3,3\n")
    monkeypatch.setattr(reach, "kernels_at_any_size", lambda problem, device: warmed.append(problem) or set())
    _, *command = str(NotCompiledError(problem)).split("`")[1].replace("FILE", "FILE.csv").split()
    assert cli.run([*command, "--device", "h100"]) == 0
    assert [replace(each, n=1, h=9, w=9) for each in warmed] == [problem]


def test_never_compiles_nothing_even_for_want_of_memory(ran, nvrtc, gpu):
    ran(algorithm=SECOND), ran(algorithm=LAST)
    gpu.largest_bytes = 8192
    with pytest.warns(RuntimeWarning, match="out of memory"):
        assert ran("never") == LAST
    assert len(nvrtc.built) == 2


def test_the_environment_sets_the_default_and_options_override_it(ran, monkeypatch):
    monkeypatch.setenv("ALGOSEL_COMPILE", "never")
    with pytest.raises(algosel.BackendError, match="warmup"):
        ran()
    assert algosel.conv2d(np.ones((1, 1, 2, 2), "f"), np.ones((1, 1, 2, 2), "f")).item() == 4
    assert ran("wait") == BEST


def test_an_unknown_mode_is_named(ran, monkeypatch):
    with pytest.raises(algosel.ArgumentError, match=r"compile must be .*background"):
        algosel.options(compile="later")
    monkeypatch.setenv("ALGOSEL_COMPILE", "later")
    with pytest.raises(algosel.ArgumentError, match=r"ALGOSEL_COMPILE must be .*background"):
        ran()


def test_an_unwritable_cache_warns_once_and_still_serves(ran, nvrtc, tmp_path):
    (tmp_path / "cache").touch()
    with warnings.catch_warnings(record=True, action="always") as caught:
        ran(algorithm=LAST)
        assert ran("background") == LAST
        nvrtc.finish()
        assert ran("background") == BEST
    assert ["set ALGOSEL_CACHE" in str(each.message) for each in caught] == [True]


def test_info_shows_an_unwritable_cache_and_makes_no_folder(shell, tmp_path, monkeypatch):
    monkeypatch.setenv("ALGOSEL_CACHE", str(tmp_path / "home" / "cache"))
    assert "cannot be written" not in shell("info --device cpu") and not (tmp_path / "home").exists()
    (tmp_path / "home").touch()
    assert "cannot be written to, so each process compiles" in shell("info --device cpu")
    assert shell("info --device cpu --json")["caches"]["kernels"]["writable"] is False


@pytest.mark.parametrize("direction", ["forward", "input_grad", "weight_grad"])
def test_every_plan_has_a_kernel_named_after_its_family(direction):
    """The search for a candidate that is ready counts on it."""
    layers = [
        {"r": 1},
        {"r": 3},
        {"r": 3, "groups": 64},
        {"r": 3, "c": 3, "stride": 2},
        {"r": 31, "c": 1, "k": 1},
    ]
    for layer in layers:
        for more in ({}, {"layout": "nhwc"}, {"d": 4, "t": 3}):
            sizes = {"n": 2, "c": 64, "h": 40, "w": 40, "k": 64, "s": layer["r"], **layer, **more}
            problem = algosel.Problem(**sizes, precision="fp16", direction=direction)
            for each in candidates(problem, H100)[0]:
                sources = [kernel.source for kernel in each.plan(problem, H100).kernels]
                assert any(source.startswith(each.family) for source in sources), (each.id, sources)


_BUSY_PROGRAM = """
import os, threading, time
from algosel.backends.cuda import background, compiler
from algosel.backends.cuda.program import Kernel

started = threading.Event()
def cubin(kernel, arch):
    os.write(1, b"(")
    started.set()
    time.sleep(0.05)
    os.write(1, b")")
compiler.cubin = cubin
jobs = [background.COMPILERS.start(Kernel.of("any", NUMBER=number), 90) for number in range(400)]
started.wait()
waiting = threading.Thread(target=background.COMPILERS.wait, args=[jobs[8:9]])
waiting.start()
if not os.fork():
    os.write(1, b"child")
    assert all(job.is_done for job in jobs)
    background.COMPILERS.wait([own := background.COMPILERS.start(Kernel.of("own"), 90)])
    raise SystemExit(own.failure)
assert os.wait()[1] == 0
waiting.join()
assert jobs[8] == background.Job(is_done=True, failure=None)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_and_an_exit_wait_for_running_compilations_and_no_others():
    done = subprocess.run([sys.executable, "-c", _BUSY_PROGRAM], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert "child" in done.stdout and 8 < done.stdout.count("(") == done.stdout.count(")") < 400


@pytest.mark.parametrize(
    ("quota", "threads"), [("max 100000", 32), ("400000 100000", 2), ("50000 100000", 1)]
)
def test_half_of_a_containers_cores_compile(monkeypatch, tmp_path, quota, threads):
    (tmp_path / "cpu.max").write_text(f"{quota}\n")
    monkeypatch.setattr(background, "_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    assert background._spare_cores() == threads


def test_compilations_are_counted_when_they_happen(ran):
    before = compiler.compilations()
    ran(), ran(), ran(padding=1)
    assert compiler.compilations() == before + 1
