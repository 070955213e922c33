"""3-D calls on tensors, on the CPU and beside stock PyTorch."""

from functools import partial
from itertools import product

import pytest

import algosel
from algosel.backends.arrays.library import View
from algosel.dispatch.layouts import suggested_layout

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from tests.unit.test_one_dimension_torch import steps  # noqa: E402
from tests.unit.test_torch_backward import assert_nine_calls_are_reported_and_saved  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Using padding=")
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)

# The function, the depths of the input and of the weight, and the other arguments.
CALLS = [
    ("conv3d", 5, 3, {"stride": (2, 1, 2), "padding": (1, 0, 2), "groups": 2}),
    ("conv3d", 4, 2, {"padding": "same", "dilation": (3, 1, 1)}),
    ("conv3d", 1, 1, {"stride": (3, 2, 1), "dilation": (2, 1, 1)}),
    ("conv3d", 1, 1, {"padding": "same"}),
    ("conv3d", 1, 1, {"padding": 2, "stride": 2}),
    ("conv3d", 1, 1, {"padding": 1, "stride": 3}),  # the only output plane sees nothing but padding
    ("conv_transpose3d", 3, 3, {"stride": 2, "padding": 1, "output_padding": (1, 0, 1), "groups": 2}),
    ("conv_transpose3d", 1, 1, {"stride": 2}),
    ("conv_transpose3d", 1, 1, {"stride": 3, "output_padding": 2}),
    ("conv_transpose3d", 1, 1, {"dilation": 2, "output_padding": 1}),
    ("conv_transpose3d", 1, 1, {"dilation": 2, "output_padding": (0, 1, 1)}),
    ("conv_transpose3d", 3, 1, {"padding": 1}),
]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def channels_last(tensor):
    return tensor.movedim(-4, -1).contiguous().movedim(-1, -4)


def operands(name, d, t, window, batch=(2,), dtype=torch.float32):
    shapes = (*batch, 4, d, 4, 5), (4, 4 // window.get("groups", 1), t, 2, 3), (4,)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def with_gradients(y, arrays):
    return y, *torch.autograd.grad(y.sin().sum(), arrays)


@pytest.mark.parametrize(("name", "d", "t", "window"), CALLS, ids=str)
@pytest.mark.parametrize("backward", ["as on the CPU", "as on a GPU"])
def test_results_and_gradients_are_pytorchs(name, d, t, window, backward, monkeypatch):
    if backward == "as on a GPU":
        monkeypatch.setattr("algosel.torch.losses.keeps_backward", lambda x: False)
    for batch, dtype, arrange in product(
        [(2,), ()], [torch.float32, torch.float64], [torch.clone, channels_last]
    ):
        x, w, bias = arrays = operands(name, d, t, window, batch, dtype)
        ours = getattr(algosel, name)(arrange(x), arrange(w), bias, **window, activation="silu")
        stock = F.silu(getattr(F, name)(*(each.double() for each in arrays), **window)).to(dtype)
        assert (ours if arrange is torch.clone else ours.movedim(-4, -1)).is_contiguous()
        assert_close(with_gradients(ours, arrays), with_gradients(stock, arrays))


@pytest.mark.parametrize(("name", "d", "t", "window"), [CALLS[index] for index in (0, 1, 4, 6, 7)], ids=str)
def test_a_compiled_call_knows_its_strides_and_has_gradients(name, d, t, window):
    def convolve(x, w, bias):
        y = getattr(algosel, name)(channels_last(x), w, bias, **window)
        return y, y.stride()

    torch.compiler.reset()
    arrays = operands(name, d, t, window)
    y, strides = torch.compile(convolve, backend="aot_eager", fullgraph=True)(*arrays)
    assert strides == y.stride() and y.is_contiguous(memory_format=torch.channels_last_3d)
    assert_close(with_gradients(y, arrays), with_gradients(getattr(F, name)(*arrays, **window), arrays))


def test_the_gradient_functions_compile_once_for_every_depth():
    def gradients(grad, x, w, dy):
        return grad.conv3d_input(x.shape, w, dy, padding=1), grad.conv3d_weight(x, w.shape, dy, padding=1)

    graphs, w = [], torch.randn(6, 4, 3, 3, 3)
    compiled = torch.compile(gradients, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True)
    for depth in (9, 10, 11):
        x, dy = (torch.randn(2, channels, depth, 5, 7) for channels in (4, 6))
        assert_close(compiled(algosel.grad, x, w, dy), gradients(nn.grad, x, w, dy))
    assert len(graphs) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    arrays = operands(*CALLS[0])
    with torch.autocast("cpu", dtype):
        ours, stock = (module.conv3d(*arrays, **CALLS[0][3]) for module in (algosel, F))
    assert_close(*((y, *torch.autograd.grad(y.sum(), arrays)) for y in (ours, stock)), rtol=0.02, atol=0.1)


def test_a_layout_is_read_from_strides_as_pytorch_does():
    from torch._prims_common import suggest_memory_format

    for shape in product([1, 2], repeat=5):
        for each in (torch.empty(shape), torch.empty(shape, memory_format=torch.channels_last_3d)):
            is_last = suggest_memory_format(each) == torch.channels_last_3d
            assert (suggested_layout(View(shape, each.stride(), "", None), 3) == "nhwc") == is_last


@pytest.mark.parametrize(("name", "d", "t", "window"), CALLS, ids=str)
def test_routed_calls_have_pytorchs_results_and_strides(name, d, t, window, no_known_losses):
    def results(x, w, bias):
        return with_gradients(getattr(F, name)(x, w, bias, **window), (x, w, bias))

    x, w, bias = operands(name, d, t, window)
    for arrange_x, arrange_w in product([torch.clone, channels_last], repeat=2):
        arrays = arrange_x(x), arrange_w(w), bias
        expected = results(*arrays)
        with algosel.torch.enable() as routing:
            found = results(*arrays)
        assert_close(found, expected)
        assert list(map(steps, found)) == list(map(steps, expected))
        if arrange_x is arrange_w is torch.clone:
            assert routing.routes[0].chosen, str(routing)


def test_a_step_over_volumes_and_images_is_routed_reported_and_saved(no_known_losses, tmp_path):
    layers = nn.Conv3d(4, 8, 3, (1, 2, 2), 1), nn.ConvTranspose3d(8, 4, 2, 2, groups=2)
    model = nn.Sequential(*layers, nn.Flatten(1, 2), nn.Conv2d(24, 4, 3))
    x = torch.randn(2, 4, 3, 5, 6, requires_grad=True)
    assert_nine_calls_are_reported_and_saved(model, x, tmp_path)


def test_an_output_padding_of_a_stride_on_any_side_leaves_the_gradients_to_pytorch(no_known_losses):
    x, w, _ = operands("conv_transpose3d", 3, 3, {})
    with algosel.torch.enable() as routing:
        F.conv_transpose3d(x, w, dilation=2, output_padding=(0, 1, 0)).sum().backward()
    assert routing.routes[-1].reason == "output_padding is a stride or more"


def test_the_cpu_keeps_its_volumes_and_the_report_has_their_problems():
    layer = nn.Conv3d(4, 4, 3)
    with algosel.torch.enable() as routing:
        layer(torch.randn(2, 4, 5, 5, 5)).sum().backward()
    assert [(route.reason, route.problem.d) for route in routing.routes] == [("faster on the CPU", 5)] * 2
