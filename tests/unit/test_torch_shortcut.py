"""The way past the dispatcher for plain `nn.Conv2d` calls is taken only where nobody could tell."""

import copy
import pickle
from contextlib import nullcontext

import pytest

import algosel
from algosel import dispatch

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.overrides import TorchFunctionMode  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from algosel.backends.arrays import torch_guards  # noqa: E402
from algosel.torch import shortcut  # noqa: E402
from algosel.torch.router import Router  # noqa: E402

STOCK = nn.Conv2d._conv_forward
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def dispatched(monkeypatch, no_known_losses):
    """The calls that came through the dispatcher."""
    dispatch._shared.calls.clear()
    seen, kernel = [], Router.convolution
    monkeypatch.setattr(Router, "convolution", lambda *given: seen.append(given) or kernel(*given))
    yield seen
    algosel.torch.disable()


@pytest.fixture
def layer(dispatched):
    torch.manual_seed(0)
    return nn.Conv2d(4, 4, 3, padding=1).requires_grad_(False)


@pytest.fixture
def x(layer):
    return torch.randn(2, 4, 6, 6)


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_stride=True)


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("bias", [False, True])
def test_a_plain_call_skips_the_dispatcher_and_is_counted(dispatched, layer, x, mode, bias):
    layer.requires_grad_(mode is not nullcontext)
    layer.bias = layer.bias if bias else None
    with algosel.torch.enable() as routing, mode():
        results = [layer(x) for _ in range(3)]
        assert not dispatched
        expected = F.conv2d(x, layer.weight, layer.bias, padding=1)
    assert [route.calls for route in routing.routes] == [4]
    for y in results:
        assert torch.equal(y, expected) and y.stride() == expected.stride()
        assert (y.requires_grad, y.is_inference()) == (False, expected.is_inference())
    assert nn.Conv2d._conv_forward is STOCK


def changed(**attributes):
    def work(layer, x):
        other = copy.copy(vars(layer))
        vars(layer).update(attributes)
        try:
            return layer(x)
        finally:
            vars(layer).update(other)

    return work


def with_parameters(change):
    return lambda layer, x: torch.func.functional_call(layer, change(layer.weight, layer.bias), x)


def under_autocast(layer, x):
    with torch.autocast("cpu"):
        return layer(x)


def with_a_dual(layer, x):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.cos()))).tangent


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        return 2 * result if function is F.conv2d else result


class Tripling(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        return 3 * result if function is torch.ops.aten.convolution.default else result


class Hidden(Tripling):
    """A mode that PyTorch's guards overlook on purpose."""

    @classmethod
    def ignore_compile_internals(cls):
        return True


class Negating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        result = super().__torch_function__(function, types, arguments, options)
        return -result.as_subclass(torch.Tensor) if function is F.conv2d else result


def under(mode):
    def work(layer, x):
        with mode():
            return layer(x)

    return work


def with_conv2d_replaced(layer, x):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "conv2d", lambda *arguments: torch.conv2d(*arguments) + 1)
        return layer(x)


def profiled(layer, x):
    with torch.profiler.profile() as profile:
        layer(x)
    return sum(event.name == "aten::conv2d" for event in profile.events())


def gradient_of(name):
    def work(layer, x):
        tensors = {"x": x, **dict(layer.named_parameters())}
        leaf = tensors[name].requires_grad_()
        try:
            return torch.autograd.grad(layer(x).square().sum(), leaf)
        finally:
            leaf.requires_grad_(False)

    return work


DIFFERENCES = {
    "another size": lambda layer, x: layer(x[:, :, 1:].contiguous()),
    "other strides": lambda layer, x: layer(x.mT),
    "channels-last": lambda layer, x: layer(x.contiguous(memory_format=torch.channels_last)),
    "unbatched": lambda layer, x: layer(x[0]),
    "empty": lambda layer, x: layer(x[:0]),
    "lazily negated": lambda layer, x: layer(torch._neg_view(x)),
    "new weights": with_parameters(lambda w, bias: {"weight": w + 1}),
    "transposed weights": with_parameters(lambda w, bias: {"weight": nn.Parameter(w.mT, False)}),
    "fewer filters": with_parameters(lambda w, bias: {"weight": w[:2], "bias": bias[:2]}),
    "broadcast bias": with_parameters(lambda w, bias: {"bias": nn.Parameter(bias[:1].expand(4), False)}),
    "no bias": with_parameters(lambda w, bias: {"bias": None}),
    "stride": changed(stride=(2, 1)),
    "stride as a list": changed(stride=[2, 1]),
    "stride as a number": changed(stride=2),
    "padding": changed(padding=(0, 2)),
    "padding by name": changed(padding="valid"),
    "padding mode": changed(padding_mode="circular"),
    "dilation": changed(dilation=(2, 2)),
    "autocast": under_autocast,
    "input gradient": gradient_of("x"),
    "weight gradient": gradient_of("weight"),
    "bias gradient": gradient_of("bias"),
    "dual": with_a_dual,
    "jvp": lambda layer, x: torch.func.jvp(layer, (x,), (x.cos(),)),
    "vmap": lambda layer, x: torch.vmap(layer)(torch.stack([x, -x])),
    "functionalize": lambda layer, x: torch.func.functionalize(layer)(x),
    "function mode": under(Doubling),
    "dispatch mode": under(Tripling),
    "hidden dispatch mode": under(Hidden),
    "subclass": lambda layer, x: layer(x.as_subclass(Negating)),
    "F.conv2d replaced": with_conv2d_replaced,
    "profiler": profiled,
    "trace": lambda layer, x: torch.jit.trace(layer, x, check_trace=False)(x + 1),
    "script": lambda layer, x: torch.jit.script(layer)(x + 1),
    "fx": lambda layer, x: torch.fx.symbolic_trace(layer)(x + 1),
    "make_fx": lambda layer, x: make_fx(layer)(x)(x + 1),
    "export": lambda layer, x: torch.export.export(layer, (x,)).module()(x + 1),
    "pickled": lambda layer, x: pickle.loads(pickle.dumps(layer))(x),
}


@pytest.mark.parametrize("devices", ["cpu", "cuda"], ids=["routed", "left"])
@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_remembered_call_does_not_stand_in_for_a_different_one(dispatched, layer, x, name, devices):
    work, plain = DIFFERENCES[name], layer(x)
    with algosel.torch.enable(devices=devices):
        layer(x)
        assert not dispatched
        results = work(layer, x), work(layer, x)
        assert_close(layer(x), plain)
    assert_close(results, (work(layer, x),) * 2, 0.02 if name == "autocast" else 1e-4)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda layer, x: layer(x.double()),
        lambda layer, x: layer(x.numpy()),
        lambda layer, x: layer(None),
        lambda layer, x: layer(x[:, :3]),
        lambda layer, x: layer(x.to_sparse()),
        changed(groups=2),
        changed(stride=(2.0, 2)),
        changed(padding=(-1, 0)),
        with_parameters(lambda w, bias: {"bias": nn.Parameter(bias.half(), False)}),
    ],
)
def test_mistakes_raise_pytorchs_errors(layer, x, mistake):
    with pytest.raises((RuntimeError, TypeError)) as expected:
        mistake(layer, x)
    with algosel.torch.enable():
        layer(x)
        with pytest.raises(expected.type) as actual:
            mistake(layer, x)
    assert str(actual.value)[:60] == str(expected.value)[:60]


def test_options_and_weights_changed_in_place_reach_a_remembered_call(layer, x):
    with algosel.torch.enable() as routing:
        for family in ("fft", "winograd", "fft"):
            layer.weight.mul_(2)
            with algosel.options(algorithm=family):
                assert torch.equal(layer(x), algosel.conv2d(x, layer.weight, layer.bias, padding=1))
    assert [route.calls for route in routing.routes] == [2, 1]


@pytest.mark.parametrize("enabled_first", [False, True])
def test_a_compiled_layer_follows_the_switch(layer, x, enabled_first):
    torch.compiler.reset()
    graphs, expected = [], layer(x)
    model = nn.Sequential(layer)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for turn in range(6):
        with algosel.torch.enable() if turn % 2 != enabled_first else nullcontext() as routing:
            assert_close(compiled(x), expected)
        assert routing is None or [route.calls for route in routing.routes] == [1]
    assert len(graphs) <= 2 and all("conv2d" in graph.code for graph in graphs)


def test_dynamo_keeps_out_of_a_layer_that_it_left_uncompiled(layer, x):
    graphs, expected = [], layer(x)
    uncompiled = torch.compiler.disable(
        lambda: layer._conv_forward(x, layer.weight, layer.bias), recursive=False
    )
    compiled = torch.compile(lambda: uncompiled(), backend=lambda graph, _: graphs.append(graph) or graph)
    with algosel.torch.enable():
        assert_close(compiled(), expected)
    assert not graphs


def test_another_librarys_method_is_neither_skipped_nor_removed(layer, x, monkeypatch):
    expected = layer(x) + 1
    with algosel.torch.enable() as routing:
        ours = nn.Conv2d._conv_forward
        theirs = nn.Conv2d._conv_forward = lambda *arguments: ours(*arguments) + 1
        assert_close(layer(x), expected)
    try:
        assert_close(layer(x), expected)
        with algosel.torch.enable() as later:
            assert nn.Conv2d._conv_forward is theirs
            assert_close(layer(x), expected)
    finally:
        nn.Conv2d._conv_forward = STOCK
    assert [route.calls for each in (routing, later) for route in each.routes] == [1, 1]


def in_a_compiled_graph(function):
    @torch.library.custom_op("algosel_tests::ask", mutates_args=())
    def ask(x: torch.Tensor) -> torch.Tensor:
        return function(x)

    ask.register_fake(lambda x: x.new_empty(()))
    return torch.compile(lambda x: ask(x), backend="aot_eager")


@pytest.mark.parametrize(
    "inside", [torch.vmap, torch.func.grad, torch.inference_mode(), make_fx, in_a_compiled_graph]
)
def test_the_guards_are_trusted_wherever_they_are_first_tried(inside):
    answers = []

    def ask(x):
        answers.append(torch_guards.guards_work.__wrapped__())
        return x.sum()

    inside(ask)(torch.ones(2))
    assert answers == [True]


def test_with_blind_guards_calls_go_through_the_dispatcher(dispatched, layer, x, monkeypatch):
    monkeypatch.setattr("algosel.torch.switch._shortcuts", [shortcut.Shortcut(2)])
    uncached = torch_guards.guards_work.__wrapped__
    monkeypatch.setattr(torch_guards, "guards_work", uncached)
    monkeypatch.setattr(shortcut, "guards_work", uncached)
    monkeypatch.setattr(torch_guards, "_guard", lambda *tensors: lambda *others: True)
    x = x[:1, :, :5, :3]
    expected = layer(x)
    with algosel.torch.enable() as routing:
        assert_close(layer(x), expected)
    assert len(dispatched) == 1 and routing.routes[0].chosen
