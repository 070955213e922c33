"""`algosel.torch`, and `conv2d` in compiled graphs, on the CPU and beside stock PyTorch."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import algosel
from algosel import cli, dispatch, workloads
from algosel.algorithms import registry

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
conv2d_imported_early = F.conv2d


@pytest.fixture(autouse=True)
def clean_state(no_known_losses):
    dispatch._shared.calls.clear()  # a first call takes another path than a repeated one
    torch.manual_seed(0)
    yield
    algosel.torch.disable()


def operands(**options):
    return [torch.randn(shape, **options) for shape in ((2, 4, 7, 6), (6, 4, 3, 3), (6,))]


def assert_close(actual, expected, tolerance=1e-4, **options):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, **options)


def routed(routing):
    return sum(route.calls for route in routing.routes if route.chosen)


def beside_stock(work, tolerance=1e-4):
    """Checks that `work` gives the same with and without algosel, and returns the routing."""
    expected = work()
    with algosel.torch.enable() as routing:
        assert_close(work(), expected, tolerance, check_stride=True)
    return routing


class Standardised(nn.Conv2d):
    def forward(self, x):
        return conv2d_imported_early(x, self.weight - self.weight.mean(), self.bias, self.stride)


def network():
    """Has four convolutions."""
    return nn.Sequential(
        nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect"),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 8, (2, 3), padding="same", groups=8, bias=False),
        Standardised(8, 6, 3, stride=2),
        nn.Conv2d(6, 4, 1),
    )


def test_pytorch_is_imported_on_first_use():
    code = "import sys, algosel; assert 'torch' not in sys.modules; algosel.torch.enable()"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0
    with pytest.raises(AttributeError, match="nothing"):
        _ = algosel.nothing


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_every_convolution_of_a_model_is_routed(layout, mode):
    model, x = network().to(memory_format=layout), operands()[0]
    with mode():
        routing = beside_stock(lambda: [model(x), model(x)])
    assert [(route.calls, route.reason) for route in routing.routes] == [(2, None)] * 4
    assert str(routing).startswith("8 convolutions ran in algosel and 0 in PyTorch")


def test_what_runs_is_what_explain_says_under_the_options():
    x, w, bias = operands()
    with algosel.torch.enable() as routing:
        for family in ("fft", "winograd"):
            with algosel.options(algorithm=family):
                assert torch.equal(F.conv2d(x, w, bias), algosel.conv2d(x, w, bias))
                assert routing.routes[-1].chosen == algosel.explain(x, w, bias).chosen
                assert routing.routes[-1].chosen in str(routing)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_routed_calls_are_saved_as_a_workload(tmp_path):
    model, (x, w, _), path = network(), operands(), tmp_path / "calls.csv"
    with algosel.torch.enable() as routing:
        F.conv2d(x.double(), w.double())
        with pytest.raises(algosel.FileError, match="no convolution has run"):
            routing.save(path)
        model(x), model(x)
        for image in (x, x.flip(3), x.mT.contiguous().mT):  # two kinds of call, and one problem
            F.conv2d(image.bfloat16(), w.bfloat16(), None, (2, 1), (0, 3), (1, 2))
    routing.save(path)
    layers = workloads.load(path)
    assert [layer.problem for layer in layers] == [route.problem for route in routing.routes[1:6]]
    assert [layer.count for layer in layers] == [2, 2, 2, 2, 3]
    assert cli.run(["explain", "--workload", str(path), "--device", "h100"]) == 0
    with pytest.raises(algosel.FileError, match="cannot be written"):
        routing.save(tmp_path)


def test_routed_calls_follow_a_choice_that_explain_finds_changed(monkeypatch):
    layer, x = nn.Conv2d(4, 6, 3).requires_grad_(False), operands()[0]
    with algosel.torch.enable(transforms=True) as routing:
        layer(x)
        only_fft = tuple(each for each in registry.ALGORITHMS["cpu"] if each.family == "fft")
        monkeypatch.setitem(registry.ALGORITHMS, "cpu", only_fft)
        chosen = algosel.explain(x, layer.weight, layer.bias).chosen
        assert routing.routes[0].chosen != chosen
        assert torch.equal(layer(x), algosel.conv2d(x, layer.weight, layer.bias, algorithm=chosen))
    assert routing.routes[0].chosen == chosen


def test_blocks_nest_and_disable_leaves_no_trace():
    x, w, _ = operands()
    with pytest.raises(KeyError), algosel.torch.enable() as routing:
        with algosel.torch.enable():
            F.conv2d(x, w)
        F.conv2d(x, w)
        raise KeyError
    F.conv2d(x, w)
    assert routed(routing) == 2
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::convolution", "CPU")


def test_worker_threads_are_routed_and_survive_switching():
    x, w, _ = operands()
    expected = F.conv2d(x, w)
    with ThreadPoolExecutor(4) as pool:
        with algosel.torch.enable() as routing:
            results = list(pool.map(F.conv2d, [x] * 8, [w] * 8))
        assert routed(routing) == 8
        for _ in range(20):
            with algosel.torch.enable():
                running = [pool.submit(F.conv2d, x, w) for _ in range(8)]
                running[0].result()
            results += [each.result() for each in running]
    assert_close(results, [expected] * len(results))


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("reason", "work"),
    [
        ("dtype", lambda x, w: F.conv2d(x.double(), w.double())),
        ("dtype", lambda x, w: F.conv2d(x.long(), w.long())),
        ("empty", lambda x, w: F.conv2d(x[:0], w)),
        ("tensor subclass", lambda x, w: F.conv2d(x.as_subclass(Marked), w)),
    ],
)
def test_what_algosel_does_not_take_is_pytorchs_and_reported(reason, work):
    x, w, _ = operands()
    routing = beside_stock(lambda: work(x, w), tolerance=0)
    (route,) = routing.routes
    assert route.chosen is None and reason in route.reason and reason in str(routing)


@pytest.mark.filterwarnings("ignore")
def test_tensors_without_plain_memory_never_arrive():
    x, w, _ = operands()
    with algosel.torch.enable() as routing:
        assert F.conv2d(x.to("meta"), w.to("meta")).is_meta
        assert F.conv2d(x.to_mkldnn(), w.to_mkldnn()).is_mkldnn
        with torch._subclasses.FakeTensorMode():
            assert F.conv2d(*operands()).shape == (2, 6, 5, 4)
        assert torch.ao.nn.quantized.Conv2d(4, 6, 3)(
            torch.quantize_per_tensor(x, 0.1, 9, torch.quint8)
        ).numel()
    assert routing.routes == ()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x, w: F.conv2d(x[:, :3], w),
        lambda x, w: F.conv2d(x, w.half()),
        lambda x, w: F.conv2d(x, w, torch.ones(5)),
        lambda x, w: F.conv2d(x, w, stride=0),
        lambda x, w: F.conv2d(x, w, dilation=9),
    ],
)
def test_errors_are_pytorchs(mistake):
    x, w, _ = operands()
    with pytest.raises(RuntimeError) as expected:
        mistake(x, w)
    with algosel.torch.enable(), pytest.raises(RuntimeError) as actual:
        mistake(x, w)
    assert str(actual.value) == str(expected.value)


def test_a_refusal_or_a_broken_back_end_leaves_the_call_to_pytorch(monkeypatch):
    x, w, _ = operands()
    with algosel.options(algorithm="winograd"):
        assert "cannot run" in beside_stock(lambda: F.conv2d(x, w[..., :1, :1], stride=2)).routes[0].reason

    def broken(*_, **__):
        raise algosel.BackendError("install NVRTC")

    monkeypatch.setattr(dispatch, "find_call", broken)
    with pytest.warns(RuntimeWarning, match="install NVRTC"):
        assert routed(beside_stock(lambda: F.conv2d(x, w))) == 0


@pytest.mark.filterwarnings("ignore")
def test_traces_scripts_and_exports_hold_pytorchs_operator():
    model, x, other = network(), operands()[0], operands()[0]
    expected = model(other)
    with algosel.torch.enable() as routing:
        traced = torch.jit.trace(model, x, check_trace=False)
        assert routing.routes[-1].reason == "being traced"
        assert_close(traced(other), expected)
    with algosel.torch.enable() as routing:
        copies = torch.jit.script(model), torch.export.export(model, (x,)).module()
        assert_close([copy(other) for copy in copies], [expected] * 2)
    assert routed(routing) == 8


def test_training_and_second_derivatives():
    model, x = network(), operands(requires_grad=True)[0]

    def gradients():
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    assert routed(beside_stock(gradients)) >= 4


def test_autocast():
    x, w, bias = operands(requires_grad=True)

    def step():
        with torch.autocast("cpu"):
            y = F.conv2d(x, w, bias)
        return y, torch.autograd.grad(y.sum(), w)

    assert beside_stock(step, tolerance=0.02).routes[0].problem.precision == "bf16"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "transform",
    [
        lambda x, w: torch.func.jvp(F.conv2d, (x, w), (x.cos(), w.sin())),
        lambda x, w: torch.vmap(F.conv2d)(torch.stack([x, -x]), torch.stack([w, w + 1])),
        lambda x, w: torch.vmap(torch.func.grad(lambda w, x: F.conv2d(x, w).sin().sum()), (None, 0))(w, x),
        lambda x, w: torch.func.functionalize(F.conv2d)(x.flip(2).mT, w),
    ],
)
def test_torch_func(transform):
    x, w, _ = operands()
    assert routed(beside_stock(lambda: transform(x, w)))


@pytest.mark.filterwarnings("ignore")
def test_a_model_compiles_whole_and_stays_routed():
    model, x = network(), operands()[0]
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with algosel.torch.enable() as routing:
        actual = compiled(x)
    assert routed(routing) == 4
    assert_close(*((y, torch.autograd.grad(y.sum(), model[0].weight)) for y in (actual, model(x))))


def test_dynamo_keeps_out_of_the_kernel():
    x, w, _ = operands()
    graphs = []
    uncompiled = torch.compiler.disable(lambda: F.conv2d(x, w), recursive=False)
    compiled = torch.compile(lambda: uncompiled(), backend=lambda graph, _: graphs.append(graph) or graph)
    assert routed(beside_stock(compiled)) == 1 and not graphs


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("gradient", [False, True])
def test_a_direct_call_compiles_whole(gradient):
    def layers(x, w, bias):
        first = algosel.conv2d(x, w, bias, [2], 1, activation="silu", algorithm=["direct", "fft"])
        second = algosel.conv2d(x[0], w[..., :2], padding="same", dilation=(2, 1), activation="relu6")
        with torch.autocast("cpu"):
            return first, second, algosel.conv2d(x, w, padding="valid")

    torch.compiler.reset()
    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager")
    x, w, bias = operands(requires_grad=gradient)
    for image in (x, x[:, :, 1:].contiguous(memory_format=torch.channels_last)):  # the second is dynamic
        actual, expected = compiled(image, w, bias), layers(image, w, bias)
        assert_close(actual, expected)
        if gradient:
            totals = (ys[0].sum() + ys[1].square().sum() for ys in (actual, expected))
            assert_close(*(torch.autograd.grad(total, (image, w, bias)) for total in totals), tolerance=1e-3)


@pytest.mark.parametrize("channels_last", ["", "x", "w"])
@pytest.mark.parametrize("side", [1, 3])
def test_the_custom_operator_tells_the_compiler_the_truth(channels_last, side):
    from algosel.torch.operators import _conv2d

    x, w, bias = operands()
    x, w = (
        each.clone(memory_format=torch.channels_last if name == channels_last else torch.contiguous_format)
        for name, each in (("x", x), ("w", w[..., :side, :side]))
    )
    arguments = x, w, bias, [2, 1], [1, 0], [1, 2], 1, None, None, None, None
    checks = torch.library.opcheck(_conv2d, arguments, test_utils=("test_schema", "test_faketensor"))
    assert set(checks.values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_forward_derivative_of_a_direct_call_is_refused():
    x, w, _ = operands()
    derivative = torch.compile(
        lambda x: torch.func.jvp(lambda x: algosel.conv2d(x, w), (x,), (x,)), backend="eager"
    )
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        derivative(x)


def test_a_direct_call_compiles_before_anything_has_imported_the_operator():
    code = """
import torch, algosel
x, w = torch.ones(1, 1, 3, 3), torch.ones(1, 1, 3, 3)
assert torch.compile(lambda: algosel.conv2d(x, w), fullgraph=True, backend="eager")().round() == 9
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_the_operator_differentiates_a_fused_activation(activation):
    """As in a program that was exported without gradients."""
    leaves = operands(requires_grad=True)
    from algosel.torch.operators import _conv2d

    actual = _conv2d(*leaves, [1, 1], [], [1, 2], 1, activation, None, None, None)
    expected = getattr(F, activation)(F.conv2d(*leaves, padding="same", dilation=(1, 2)))
    assert_close(*(torch.autograd.grad(y.sum(), leaves) for y in (actual, expected)))
