"""The modes of compiling, with the real compiler and an empty cache."""

import subprocess
import sys

import pytest

import algosel
from algosel import dispatch
from algosel.backends.cuda import background

torch = pytest.importorskip("torch")
F = torch.nn.functional


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ALGOSEL_CACHE", str(tmp_path))
    monkeypatch.setattr(background, "COMPILERS", background.Compilers(4))
    dispatch._shared.calls.clear()
    yield
    background.COMPILERS.close()
    dispatch._shared.calls.clear()


def finish_compiling():
    background.COMPILERS.wait(list(background.COMPILERS._jobs.values()))
    assert not background.COMPILERS._jobs  # a failed one would stay


def integers(*shape):
    """So small that every candidate's sums are exact."""
    values = torch.randint(-1, 2, shape, device="cuda", dtype=torch.float16)
    return values.contiguous(memory_format=torch.channels_last)


def exact(x, w):
    return F.conv2d(x.double(), w.double(), padding=1).half()


def test_a_training_step_moves_from_pytorch_to_algosel():
    x, w = integers(2, 32, 9, 11).requires_grad_(), integers(48, 32, 3, 3).requires_grad_()
    dy = integers(2, 48, 9, 11)

    def step(convolve):
        y = convolve(x, w)
        return y, *torch.autograd.grad(y, (x, w), dy)

    expected = step(exact)
    with algosel.torch.enable(compile="background") as routing:
        torch.testing.assert_close(step(lambda x, w: F.conv2d(x, w, padding=1)), expected, atol=0.5, rtol=0)
        assert routing.routes[0].reason == "its kernels were being compiled"
        finish_compiling()
        for _ in range(2):  # the second finds its backward pass by a guard
            assert all(map(torch.equal, step(lambda x, w: F.conv2d(x, w, padding=1)), expected))
    assert sum(route.calls for route in routing.routes) == 9 and routing.compilations > 0
    assert len([route for route in routing.routes if route.chosen]) == 3


def test_a_capture_waits_for_the_best_candidate():
    x, w, graph = integers(2, 64, 13, 7), integers(64, 64, 3, 3), torch.cuda.CUDAGraph()
    with algosel.torch.enable(compile="background") as routing:
        F.conv2d(x, w, padding=1)
        with torch.cuda.graph(graph):
            y = F.conv2d(x, w, padding=1)
    graph.replay()
    assert torch.equal(y, exact(x, w))
    assert [(route.calls, bool(route.chosen)) for route in routing.routes] == [(1, False), (1, True)]


def test_never_runs_what_is_in_the_cache():
    x, w = integers(2, 24, 10, 10), integers(24, 24, 3, 3)
    with algosel.options(compile="never"), pytest.raises(algosel.BackendError, match="algosel warmup"):
        algosel.conv2d(x, w, padding=1)
    with algosel.options(compile="background"):
        algosel.conv2d(x, w, padding=1, algorithm="direct")
    with algosel.options(compile="never"):
        assert torch.equal(algosel.conv2d(x, w, padding=1), exact(x, w))


def test_a_process_forks_and_ends_in_the_middle_of_compiling():
    program = """
import os, torch, algosel
algosel.torch.enable(compile="background")
for filters in range(16, 272, 16):
    torch.nn.Conv2d(64, filters, 3).cuda()(torch.rand(filters // 16, 64, 56, 56, device="cuda"))
if not os.fork():
    os._exit(0)
assert os.wait()[1] == 0
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
