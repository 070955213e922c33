"""The GPU benchmark's method, on CPU tensors and a simulated GPU whose kernels have known times."""

import threading
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

import algosel
from algosel import Problem
from algosel.backends.cuda import compiler, driver
from algosel.device import H100
from tests.support.fake_torch_cuda import FakeCuda

torch = pytest.importorskip("torch")

from algosel.bench import gpu_timer, operands  # noqa: E402
from algosel.bench.comparison import Comparison  # noqa: E402

PROBLEM = Problem(n=2, c=8, h=6, w=6, k=8, r=3, s=3, padding=1)


@pytest.fixture
def gpu(monkeypatch):
    cuda = FakeCuda()
    cuda.times_us = {"algosel": 2.0, "prepared": 1.5, "heuristic": 5.0, "autotuned": 4.0}
    cuda.tf32, cuda.calls, cuda.spoil = set(), Counter(), lambda y: y
    cudnn = SimpleNamespace(benchmark=False, allow_tf32=True, version=lambda: 91900)
    convolve, make_operands, plans = torch.nn.functional.conv2d, operands.Operands, threading.local()

    def run(variant, x, w, precision=None, algorithm=None, **geometry):
        cuda.calls[variant] += 1
        cuda.launch((variant, x.data_ptr(), w.data_ptr()), cuda.times_us[variant])
        return convolve(x, w, **geometry)

    def peer(x, w, **geometry):
        cuda.tf32.add(cudnn.allow_tf32)
        variant = vars(plans).setdefault(str(x.shape), "autotuned" if cudnn.benchmark else "heuristic")
        return run(variant, x, w, **geometry)

    def prepare(w, **arguments):
        transformed = []

        def prepared(x):
            if not transformed:
                cuda.launch("transform", 3.0)
                transformed.append(True)
            return run("prepared", x, w, **arguments)

        return prepared

    monkeypatch.setattr(gpu_timer, "time", cuda)
    faked = {"cuda": cuda, "backends": SimpleNamespace(cudnn=cudnn), "_C": None}
    monkeypatch.setattr(gpu_timer, "torch", SimpleNamespace(**vars(torch) | faked))
    monkeypatch.setattr(driver, "driver_version", lambda: "13.0")
    monkeypatch.setattr(operands, "Operands", lambda _: make_operands("cpu"))
    monkeypatch.setattr(torch.nn.functional, "conv2d", peer)
    monkeypatch.setattr(algosel, "conv2d", lambda x, w, **rest: cuda.spoil(run("algosel", x, w, **rest)))
    monkeypatch.setattr(algosel, "prepare", prepare)
    return cuda


def start(prepared=False, algorithm=None):
    return Comparison(H100, algorithm, prepared)


def test_short_kernels_are_timed_without_the_launch_cost(gpu):
    comparison = start(prepared=True)
    outcome = comparison.measure(PROBLEM)
    assert (outcome.status, outcome.note) == ("ok", "")
    measured = outcome.algosel_us, outcome.prepared_us, outcome.peer_us, outcome.autotuned_us
    assert measured == pytest.approx((2.0, 1.5, 5.0, 4.0), abs=0.07)
    assert "cuDNN 9.19.0" in comparison.setup.versions


def test_all_variants_rotate_over_the_same_sixteen_buffers(gpu):
    start().measure(PROBLEM)
    graphs = [[pointers for _, *pointers in graph] for graph in gpu.captured if graph]
    assert len(graphs) == 3 and graphs[0] == graphs[1] == graphs[2]
    assert len({pointer for pair in graphs[0] for pointer in pair}) == 32


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_tf32_is_allowed_only_in_its_own_mode(gpu, precision):
    start().measure(replace(PROBLEM, precision=precision))
    assert gpu.tf32 == {precision == "tf32"}


def test_a_hopeless_variant_runs_once_and_slow_ones_get_short_graphs(gpu):
    gpu.times_us.update(heuristic=1.5e6, autotuned=25e3, algosel=900.0)
    outcome = start().measure(PROBLEM)
    assert (outcome.peer_us, outcome.autotuned_us) == pytest.approx((1.5e6, 25e3), rel=1e-3)
    assert outcome.algosel_us == pytest.approx(900, rel=0.01)
    assert gpu.calls == {"heuristic": 1, "autotuned": 3, "algosel": 3}


def test_the_cache_is_emptied_only_when_memory_runs_short(gpu):
    comparison = start()
    assert [comparison.measure(PROBLEM).status for _ in range(2)] == ["ok", "ok"]
    assert gpu.emptied == 0
    gpu.reserved_bytes = 70 << 30
    assert comparison.measure(PROBLEM).status == "ok"
    assert gpu.emptied == 1


@pytest.mark.parametrize("error", [0.1, float("nan")])
def test_one_wrong_element_makes_a_wrong_row(gpu, error):
    def spoil(y):
        y[1, 2, 0, 5] += error
        return y

    gpu.spoil = spoil
    outcome = start().measure(PROBLEM)
    assert outcome.status == "wrong" and "the result is off by" in outcome.note


def test_a_failure_during_capture_costs_one_row(gpu):
    def spoil(y):
        if gpu.calls["algosel"] == 3:
            raise RuntimeError("out of\nmemory")
        return y

    gpu.spoil, comparison = spoil, start()
    outcome = comparison.measure(PROBLEM)
    assert (outcome.status, outcome.note) == ("failed", "RuntimeError: out of memory")
    assert outcome.chosen and comparison.recover()
    assert comparison.measure(PROBLEM).status == "ok"


@pytest.mark.parametrize("direction", ["input_grad", "weight_grad"])
def test_a_gradient_is_timed_beside_the_backward_operator_for_that_result_alone(gpu, monkeypatch, direction):
    backward, masks = torch.ops.aten.convolution_backward, set()
    name = f"conv2d_{direction.removesuffix('_grad')}"
    gradient = getattr(algosel.grad, name)

    def peer(*arguments):
        masks.add(tuple(arguments[-1]))
        gpu.launch("peer", 5.0)
        return backward(*arguments)

    def own(*arguments, **keywords):
        gpu.launch("algosel", 2.0)
        return gradient(*arguments, **keywords)

    monkeypatch.setattr(torch.ops.aten, "convolution_backward", peer)
    monkeypatch.setattr(algosel.grad, name, own)
    outcome = start(prepared=True).measure(replace(PROBLEM, direction=direction))
    assert (outcome.status, outcome.note, outcome.prepared_us) == ("ok", "", None)
    assert (outcome.algosel_us, outcome.best_peer_us) == pytest.approx((2.0, 5.0), abs=0.07)
    assert masks == {(direction == "input_grad", direction == "weight_grad", False)} and not gpu.calls


def test_a_gradient_with_uneven_padding_has_no_peer(gpu):
    outcome = start().measure(replace(PROBLEM, r=2, padding="same", direction="input_grad"))
    assert outcome.status == "refused" and "uneven padding" in outcome.note


def test_a_lost_device_is_reported(gpu):
    comparison = start()
    gpu.lost = True
    assert "illegal memory access" in comparison.measure(PROBLEM).note
    assert not comparison.recover()


def test_a_failure_of_prepare_keeps_the_other_times(gpu):
    del gpu.times_us["prepared"]
    outcome = start(prepared=True).measure(PROBLEM)
    assert (outcome.status, outcome.prepared_us) == ("ok", None)
    assert outcome.algosel_us and outcome.note.startswith("with prepared weights")


def test_warming_up_compiles_each_chosen_kernel_once(gpu, monkeypatch):
    problems = [PROBLEM, replace(PROBLEM, n=3), replace(PROBLEM, precision="fp16")]
    decisions = [algosel.explain(problem, device="h100") for problem in problems]
    answers, compiled = iter(decisions), []
    monkeypatch.setattr(algosel, "explain", lambda *_, **__: next(answers))
    monkeypatch.setattr(compiler, "cubin", lambda kernel, arch: compiled.append(kernel))
    assert start().warm_up(problems) == {each.problem: each.chosen for each in decisions}
    needed = set().union(
        *(each.candidates[0].candidate.plan(each.problem, H100).kernels for each in decisions)
    )
    assert Counter(compiled) == Counter({kernel.binary for kernel in needed})


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("filter_shape", [{}, {"r": 1, "s": 1}, {"groups": 8}])
def test_operands_are_aligned_random_and_in_the_layout(layout, filter_shape):
    problem = replace(PROBLEM, **filter_shape, precision="fp16", layout=layout, weight_layout=None)
    memory_format = torch.channels_last if layout == "nhwc" else torch.contiguous_format
    tensors = [tensor for pair in operands.Operands("cpu").copies(problem) for tensor in pair]
    for tensor in tensors:
        assert tensor.is_contiguous(memory_format=memory_format) and tensor.storage_offset() % 256 == 0
        assert 0.5 < tensor.float().std() < 1.5
    assert torch.nn.functional.conv2d(*tensors[:2], groups=problem.groups).is_contiguous(
        memory_format=memory_format
    )
