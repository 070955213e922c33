"""The backward pass of direct calls, on the CPU and beside stock PyTorch."""

from functools import partial

import pytest

import algosel
from algosel import dispatch
from algosel.problem import ACTIVATIONS

torch = pytest.importorskip("torch")
F = torch.nn.functional
X, W, Y = (2, 4, 7, 6), (6, 2, 3, 2), (2, 6, 4, 3)
WINDOW = {"stride": 2, "padding": (1, 0), "groups": 2}
WIDE = {"stride": (1, 2), "padding": (4, 0), "output_padding": (2, 2), "dilation": 3, "groups": 2}
X1, W1, Y1 = (2, 4, 9), (6, 2, 4), (2, 6, 4)
LINE = {"stride": 2, "padding": 1, "groups": 2}
WIDE1 = {"stride": 2, "padding": 1, "output_padding": 2, "dilation": 3, "groups": 2}
# What to call, in either of two namespaces; and the shapes of its arrays.
CALLS = {
    "conv2d": (lambda f, grad, *arrays: f.conv2d(*arrays, **WINDOW), (X, W, (6,))),
    "same": (lambda f, grad, *arrays: f.conv2d(*arrays, padding="same", groups=2), (X, W, (6,))),
    "unbatched": (lambda f, grad, *arrays: f.conv2d(*arrays, **WINDOW), (X[1:], W, (6,))),
    "transposed": (lambda f, grad, *arrays: f.conv_transpose2d(*arrays, **WINDOW), (Y, W, (4,))),
    "one image": (lambda f, grad, *arrays: f.conv_transpose2d(*arrays, **WINDOW), (Y[1:], W, (4,))),
    "output_padding": (lambda f, grad, *arrays: f.conv_transpose2d(*arrays, **WIDE), (Y, W, (4,))),
    "input": (lambda f, grad, w, dy: grad.conv2d_input(X, w, dy, **WINDOW), (W, Y)),
    "weight": (lambda f, grad, x, dy: grad.conv2d_weight(x, W, dy, **WINDOW), (X, Y)),
    "conv1d": (lambda f, grad, *arrays: f.conv1d(*arrays, **LINE), (X1, W1, (6,))),
    "1-D same": (lambda f, grad, *arrays: f.conv1d(*arrays, padding="same", groups=2), (X1[1:], W1, (6,))),
    "1-D transposed": (lambda f, grad, *arrays: f.conv_transpose1d(*arrays, **LINE), (Y1[1:], W1, (4,))),
    "1-D output_padding": (lambda f, grad, *arrays: f.conv_transpose1d(*arrays, **WIDE1), (Y1, W1, (4,))),
    "1-D input": (lambda f, grad, w, dy: grad.conv1d_input(X1, w, dy, **LINE), (W1, Y1)),
    "1-D weight": (lambda f, grad, x, dy: grad.conv1d_weight(x, W1, dy, **LINE), (X1, Y1)),
}
pytestmark = pytest.mark.filterwarnings("ignore:Using padding=")


@pytest.fixture(autouse=True)
def own_backward(monkeypatch):
    monkeypatch.setattr("algosel.torch.losses.keeps_backward", lambda x: False)
    dispatch._shared.calls.clear()
    torch.manual_seed(0)


def leaves(shapes, layout=torch.contiguous_format):
    arrays = [torch.randn(shape) for shape in shapes]
    if layout == torch.channels_last:
        arrays = [each.mT.contiguous().mT if each.shape in (X1, W1, Y1) else each for each in arrays]
    return [(each.to(memory_format=layout) if each.ndim == 4 else each).requires_grad_() for each in arrays]


def derivatives(function, arrays, second=True):
    y = function(*arrays)
    first = torch.autograd.grad(y.sin().sum(), arrays, create_graph=second)
    return y, *first, *(torch.autograd.grad(sum(map(torch.norm, first)), arrays) if second else ())


def assert_close(actual, expected, **options):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, **options)


def requests():
    return [call.request for call in dispatch._shared.calls.values()]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives(name, layout):
    call, shapes = CALLS[name]
    arrays = leaves(shapes, layout)
    ours = derivatives(partial(call, algosel, algosel.grad), arrays)
    assert len({each.problem.direction for each in requests()}) == 3
    if "output_padding" in name:  # PyTorch's own second derivative fails here; float64 takes another path
        wide = [each.detach().double().requires_grad_() for each in arrays]
        assert_close(ours, derivatives(partial(call, algosel, None), wide), check_dtype=False)
    stock = derivatives(partial(call, F, torch.nn.grad), arrays, second="output_padding" not in name)
    assert_close(ours[: len(stock)], stock)
    assert ours[0].stride() == stock[0].stride() or shapes[0] in (X[1:], Y[1:])


@pytest.mark.parametrize("name", CALLS)
def test_in_a_compiled_graph(name):
    call, shapes = CALLS[name]
    function, arrays = partial(call, algosel, algosel.grad), leaves(shapes, torch.channels_last)
    torch.compiler.reset()
    compiled = torch.compile(
        function, backend="aot_eager", fullgraph=True, dynamic=name in ("transposed", "conv1d")
    )
    assert_close(derivatives(compiled, arrays, second=False), derivatives(function, arrays, second=False))


@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_a_transposed_layer_with_an_activation(activation):
    arrays = leaves((Y, W, (4,)))
    window = {**WINDOW, "output_padding": (1, 0)}
    ours = derivatives(partial(algosel.conv_transpose2d, **window, activation=activation), arrays)
    stock = derivatives(lambda *given: getattr(F, activation)(F.conv_transpose2d(*given, **window)), arrays)
    assert_close(ours, stock)


def test_gradients_have_the_layout_and_the_settings_of_the_forward_call():
    x, w, bias = leaves((X, W, (6,)))
    x = x.contiguous(memory_format=torch.channels_last)
    with algosel.options(precision="tf32"):
        y = algosel.conv2d(x, w, bias, **WINDOW, workspace_limit=0)
    with algosel.options(precision="fp32"):
        ours = torch.autograd.grad(y.sum(), (x, w, bias))
    assert_close(
        ours, torch.autograd.grad(F.conv2d(x, w, bias, **WINDOW).sum(), (x, w, bias)), check_stride=True
    )
    assert {(each.problem.precision, each.settings.workspace_limit) for each in requests()} == {("tf32", 0)}
    assert [each.problem.bias for each in requests()] == [True, False, True]  # summed with the weight's


def test_a_compiled_graphs_gradients_have_the_options_of_its_forward_pass():
    torch.compiler.reset()
    compiled = torch.compile(partial(algosel.conv2d, **WINDOW), backend="aot_eager", fullgraph=True)
    with algosel.options(workspace_limit=0):
        y = compiled(*leaves((X, W)))
    y.sum().backward()
    assert [each.settings.workspace_limit for each in requests()] == [0] * 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("algorithm", ["fft", "winograd", "direct:128x384", ["fft", "direct"]])
def test_an_algorithm_that_only_the_forward_pass_has(algorithm):
    arrays = leaves((X, (6, 4, 3, 3)))
    with algosel.options(algorithm=algorithm):
        assert_close(derivatives(algosel.conv2d, arrays), derivatives(F.conv2d, arrays))


def test_a_prepared_function_an_empty_batch_and_frozen_weights():
    x, w, bias = leaves((X, W, (6,)))
    stock = derivatives(partial(F.conv2d, **WINDOW), (x, w, bias))
    assert_close(derivatives(lambda x, *rest: algosel.prepare(*rest, **WINDOW)(x), (x, w, bias)), stock)
    y = algosel.conv2d(x, w.detach(), bias, **WINDOW)
    assert_close(torch.autograd.grad(y.sin().sum(), (x, bias)), stock[1:4:2])
    gradients = torch.autograd.grad(algosel.conv2d(x[:0], w, bias, **WINDOW).sum(), (x, w, bias))
    assert not any(each.any() for each in gradients)


def test_the_cpu_keeps_pytorchs_faster_backward(monkeypatch):
    monkeypatch.undo()
    derivatives(partial(algosel.conv2d, **WINDOW), leaves((X, W)))
    assert {each.problem.direction for each in requests()} == {"forward"}
