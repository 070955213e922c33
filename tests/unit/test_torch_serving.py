"""`enable()` in a process that runs for long: the modes of compiling, and what is remembered and counted."""

import gc
import weakref
from collections import Counter

import pytest

import algosel
from algosel import dispatch
from algosel.bounded import Recent
from algosel.dispatch.call import Call
from algosel.dispatch.dispatcher import Dispatcher
from tests.support import fake_compiler

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture
def written(monkeypatch):
    yield fake_compiler.pose_as_gpu(monkeypatch)
    algosel.torch.disable()


@pytest.fixture
def nvrtc(written, monkeypatch, tmp_path):
    fake = fake_compiler.Compiler(monkeypatch, tmp_path)
    yield fake
    fake.close()


def counts(routing):
    found = Counter()
    for route in routing.routes:
        found[route.reason] += route.calls
    return found


@pytest.mark.parametrize("is_a_layer", [True, False], ids=["shortcut", "dispatcher"])
def test_pytorch_serves_until_the_background_has_compiled(written, nvrtc, is_a_layer):
    layer, x = nn.Conv2d(16, 16, 3).requires_grad_(False), torch.randn(2, 16, 9, 9)
    expected, model = layer(x), layer if is_a_layer else lambda x: F.conv2d(x, layer.weight, layer.bias)
    with algosel.torch.enable(compile="background") as routing:
        assert torch.equal(model(x), expected) and torch.equal(model(x), expected) and not written
        nvrtc.finish()
        model(x)
    assert written == ["output"] and counts(routing) == {"its kernels were being compiled": 2, None: 1}
    assert routing.compilations == len(nvrtc.built) > 0
    assert f"Kernels compiled: {len(nvrtc.built)}" in str(routing)


def test_both_gradients_stay_with_pytorch_until_both_are_ready(written, nvrtc):
    layer, x = nn.Conv2d(16, 16, 3), torch.randn(2, 16, 9, 9, requires_grad=True)

    def gradients():
        return torch.autograd.grad(layer(x).sum(), (x, layer.weight, layer.bias))

    expected = gradients()
    with algosel.torch.enable(compile="background") as routing:
        assert all(map(torch.equal, gradients(), expected)) and not written
        nvrtc.finish()
        gradients()
    assert written == ["output", "input", "weight"]
    assert counts(routing) == {"its kernels were being compiled": 3, None: 3}


@pytest.mark.parametrize("flag", ["torch", "cudnn"])
def test_deterministic_mode_waits(written, nvrtc, monkeypatch, flag):
    layer, x = nn.Conv2d(16, 16, 3), torch.randn(2, 16, 9, 9)
    with algosel.torch.enable(compile="background"):
        layer(x)
        if flag == "torch":
            monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        else:
            monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
        nvrtc.may_finish.set()
        layer(x)
    assert written == ["output"]


def test_pytorch_goes_on_serving_if_nothing_compiles(written, nvrtc):
    layer, x = nn.Conv2d(16, 16, 3), torch.randn(2, 16, 9, 9)
    expected, routing = layer(x), algosel.torch.enable(compile="background")
    nvrtc.broken.add("direct")
    with algosel.options(algorithm="direct"), pytest.warns(RuntimeWarning, match="PyTorch runs") as caught:
        for _ in range(12):
            assert torch.equal(layer(x), expected)
            nvrtc.finish()
    assert len(caught) == 1 and not written
    assert counts(routing).total() == 12 and counts(routing)["NVRTC could not compile direct"]


def test_a_failed_compilation_keeps_no_tensor_alive(written, nvrtc):
    layer, inputs = nn.Conv2d(16, 16, 3).requires_grad_(False), []
    algosel.torch.enable(compile="background")
    nvrtc.broken.add("direct")
    with algosel.options(algorithm="direct"), pytest.warns(RuntimeWarning, match="PyTorch runs"):
        for side in (*[9] * 12, 10, 11):
            layer(x := torch.randn(2, 16, side, side))
            inputs.append(weakref.ref(x))
            nvrtc.finish()
    del x
    assert not any(each() is not None for each in inputs)


@pytest.mark.parametrize("mode", ["background", "never"])
def test_a_stand_in_does_not_round_to_tf32_where_pytorch_would_not(written, nvrtc, mode):
    layer, x = nn.Conv2d(64, 64, 3, groups=64, bias=False), torch.randn(8, 64, 56, 56)
    arguments = x, layer.weight.shape, torch.ones_like(layer(x))
    algosel.grad.conv2d_weight(*arguments, groups=64, precision="tf32", algorithm="implicit_gemm")
    with algosel.torch.enable(compile=mode) as routing:
        layer(x).backward(arguments[2])
    gradient = routing.routes[-1]
    assert gradient.problem.direction == "weight_grad"
    assert gradient.problem.precision == "fp32" or not gradient.chosen


def test_never_leaves_a_call_to_pytorch_and_saves_it_for_warmup(written, nvrtc, shell, tmp_path, monkeypatch):
    layer, x = nn.Conv2d(16, 16, 3), torch.randn(2, 16, 9, 9, requires_grad=True)
    monkeypatch.setenv("ALGOSEL_COMPILE", "never")
    routing = algosel.torch.enable()
    layer(x).sum().backward()
    assert not written and not nvrtc.built
    assert [each.calls for each in routing.routes if "algosel warmup" in each.reason] == [1, 1, 1]
    routing.save(tmp_path / "calls.csv")
    algosel.torch.disable()

    nvrtc.may_finish.set()
    shell(f"warmup --workload {tmp_path / 'calls.csv'} --device h100")
    with algosel.torch.enable() as routing:
        layer(x).sum().backward()
    assert counts(routing) == {None: 3} and routing.compilations == 0


def test_options_override_enable_which_overrides_the_environment(written, nvrtc, monkeypatch):
    from algosel.torch.switch import current_policy

    monkeypatch.setenv("ALGOSEL_COMPILE", "background")
    assert current_policy().compile == "background"
    with algosel.torch.enable(compile="never"), algosel.options(compile="wait"):
        assert current_policy().compile == "never"
        nn.Conv2d(16, 16, 3)(torch.randn(2, 16, 9, 9))
    assert written == ["output"]
    with pytest.raises(algosel.ArgumentError, match="compile must be"):
        algosel.torch.enable(compile=True)


def test_a_named_algorithm_does_not_bring_on_the_slow_3d_fallback(written):
    with algosel.torch.enable() as routing, algosel.options(algorithm="direct"):
        nn.Conv3d(16, 16, 3)(torch.randn(1, 16, 5, 5, 5))
        nn.Conv3d(16, 16, 3, groups=16)(torch.randn(1, 16, 5, 5, 5))
    dense, depthwise = routing.routes
    assert "slow 3-D fallback" in dense.reason and depthwise.chosen.startswith("direct_depthwise_3d")


@pytest.mark.parametrize("trains", [False, True])
def test_a_popular_size_stays_while_others_come_and_go_and_all_are_counted(
    written, monkeypatch, tmp_path, trains
):
    monkeypatch.setattr("algosel.torch.router.MOST_KINDS", 8)
    monkeypatch.setattr("algosel.torch.router._BACKWARDS", 8)
    monkeypatch.setattr(dispatch, "_shared", Dispatcher(8))
    made, alive, make = Counter(), weakref.WeakSet(), Call.__init__

    def noting(call, library, request, filters):
        made[request.problem.w] += 1
        alive.add(call)
        make(call, library, request, filters)

    monkeypatch.setattr(Call, "__init__", noting)
    layer = nn.Conv2d(4, 4, 1).requires_grad_(trains)
    with algosel.torch.enable() as routing:
        for width in (each for rare in range(3, 43) for each in (2, rare, rare)):
            y = layer(torch.empty(1, 4, 2, width))
            if trains:
                y.backward(torch.empty_like(y))
        gc.collect()
        assert len(alive) <= 3 * 8
    assert set(made.values()) == {1 + trains}
    assert counts(routing) == {None: 120 * (1 + trains)} and len(written) == 120 * (1 + trains)
    with pytest.warns(RuntimeWarning, match=r"leaves out \d+ calls"):
        routing.save(tmp_path / "calls.csv")


def test_a_backward_pass_is_not_taken_for_another_of_the_same_counts(written):
    w = torch.empty(4, 4, 3, 3)
    with algosel.torch.enable() as routing:
        for _ in range(3):
            for sides, padding, dilation in (((6, 8), 1, 1), ((8, 6), 1, 1), ((6, 8), 2, 2)):
                x, geometry = (
                    torch.empty(1, 4, *sides),
                    ([1, 1], [padding] * 2, [dilation] * 2, False, [0, 0], 1),
                )
                for mask in ([True, False, False], [False, True, False]):
                    torch.ops.aten.convolution_backward(x.clone(), x, w, None, *geometry, mask)
    assert [each.calls for each in routing.routes] == [3] * 6 and written == ["input", "weight"] * 9


def test_as_many_entries_as_fit_are_all_kept():
    forgotten = []
    cache = Recent(100, forgotten.append)
    for key in range(100):
        cache.put(key, str(key))
    assert [cache.get(key) for key in (*range(1, 100), 0)] and len(cache.quick) == 100 and not forgotten
    assert cache.put(5, "late") == "5"
    cache.put(100, "100")
    assert forgotten == ["1"] and len(cache) == 100 and 1 not in cache.quick
