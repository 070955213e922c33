"""Gradients and transposed layers on CUDA tensors, beside cuDNN. Few shapes, as each compiles kernels."""

import copy
from functools import partial
from itertools import product

import pytest

import algosel

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of PyTorch")

LAYOUTS = torch.contiguous_format, torch.channels_last
DIRECTIONS = {"forward", "input_grad", "weight_grad"}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def model():
    layers = nn.Conv2d(3, 32, 3, 2, 1), nn.SiLU(), nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 64, 1)
    return nn.Sequential(*layers, nn.ConvTranspose2d(64, 32, 4, 2, 1)).cuda()


@pytest.fixture
def x():
    return torch.randn(8, 3, 32, 32, device="cuda")


def assert_close(actual, expected, bound=5e-3):
    for ours, stock in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (stock.dtype, stock.shape)
        for layout in LAYOUTS if ours.ndim == 4 else ():
            assert ours.is_contiguous(memory_format=layout) == stock.is_contiguous(memory_format=layout)
        assert (ours.double() - stock.double()).norm() <= bound * stock.double().norm()


def step(model, x, dtype=None):
    with torch.autocast("cuda", dtype, enabled=dtype is not None, cache_enabled=False):
        y = model(x)
    return torch.autograd.grad(y.float().square().sum() / 16, list(model.parameters()))


def directions(routing):
    assert all(route.chosen for route in routing.routes), str(routing)
    return {route.problem.direction for route in routing.routes}


@pytest.mark.parametrize(("dtype", "layout"), list(product([None, torch.bfloat16], LAYOUTS)))
def test_a_routed_step_agrees_and_repeats_its_bits(model, x, dtype, layout):
    model.to(memory_format=layout)
    expected = step(model, x, dtype)
    with algosel.torch.enable() as routing:
        first, *others = (step(model, x, dtype) for _ in range(5))
    assert directions(routing) == DIRECTIONS
    assert_close(first, expected, 3e-2 if dtype else 5e-3)
    assert all(all(map(torch.equal, first, each)) for each in others)


@pytest.mark.filterwarnings("error")
def test_disable_restores_pytorchs_kernels(model, x):
    with algosel.torch.enable() as routing:
        during = step(model, x)
    routes = routing.routes
    assert_close(step(model, x), during)
    assert routing.routes == routes


def test_a_captured_step_follows_its_input(model, x):
    graph = torch.cuda.CUDAGraph()
    with algosel.torch.enable():
        step(model, x)
        with torch.cuda.graph(graph):
            captured = step(model, x)
        x.normal_()
        graph.replay()
        assert all(map(torch.equal, captured, step(model, x)))


def test_a_compiled_model_and_a_gradient_penalty(model, x):
    def penalty():
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    x.requires_grad_()
    expected = step(model, x), penalty()
    with algosel.torch.enable() as routing:
        assert_close(step(torch.compile(model, fullgraph=True, backend="aot_eager"), x), expected[0])
        assert directions(routing) == DIRECTIONS
        assert_close(penalty(), expected[1], 1e-2)


def test_the_forward_calls_options_reach_autograds_thread(model, x):
    with algosel.torch.enable() as routing:
        with algosel.options(precision="fp32"):
            y = model(x)
        y.sum().backward()
    assert directions(routing) == DIRECTIONS
    assert {route.problem.precision for route in routing.routes} == {"fp32"}


def test_a_grad_scaler_sees_an_overflow_and_skips_the_step(x):
    layer = nn.Conv2d(3, 32, 3).cuda()
    before, optimizer = copy.deepcopy(layer.weight), torch.optim.SGD(layer.parameters(), 0.1)
    scaler = torch.amp.GradScaler(init_scale=1024)  # each pixel's gradient fits fp16, but their sum does not
    with algosel.torch.enable() as routing:
        with torch.autocast("cuda"):
            y = layer(x.abs())
        scaler.scale(y.float().sum()).backward()
    assert "weight_grad" in directions(routing)
    assert layer.weight.grad.isposinf().all() and layer.bias.grad.isposinf().all()
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(layer.weight, before) and scaler.get_scale() == 512


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("name", "side"), [("conv2d", 32), ("conv_transpose2d", 16)])
def test_direct_calls_and_their_derivatives(name, side, layout):
    shapes = (4, 32, side, side), (32, 16, 3, 3)
    arrays = [torch.randn(shape, device="cuda").to(memory_format=layout) for shape in shapes]
    arrays = [each.requires_grad_() for each in (*arrays, torch.randn(32, device="cuda"))]

    def derivatives(function):
        y = function(*arrays, stride=2, padding=1, groups=2)
        first = torch.autograd.grad(y.square().sum(), arrays, create_graph=True)
        second = torch.autograd.grad(sum(map(torch.norm, first)), arrays)
        return y, *first, *(each.flatten() for each in second)  # PyTorch's have no settled layout

    assert_close(derivatives(getattr(algosel, name)), derivatives(getattr(F, name)))


@pytest.mark.filterwarnings("ignore:algosel has no GPU kernels")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cupy_arrays_give_exact_small_integers(dtype):
    cupy = pytest.importorskip("cupy")
    x, w, dy = (torch.randint(-2, 3, each).double() for each in ((2, 4, 9, 9), (8, 4, 3, 3), (2, 8, 4, 4)))
    put = partial(cupy.asarray, dtype=dtype)
    transposed = {"stride": 2, "output_padding": 2, "dilation": 3}
    pairs = [
        (algosel.grad.conv2d_input(x.shape, put(w), put(dy), 2), nn.grad.conv2d_input(x.shape, w, dy, 2)),
        (algosel.grad.conv2d_weight(put(x), w.shape, put(dy), 2), nn.grad.conv2d_weight(x, w.shape, dy, 2)),
        (algosel.grad.conv2d_weight(put(x)[:0], w.shape, put(dy)[:0], 2), torch.zeros_like(w)),
        (algosel.conv_transpose2d(put(dy), put(w), **transposed), F.conv_transpose2d(dy, w, **transposed)),
    ]
    assert all(ours.get().tolist() == stock.tolist() for ours, stock in pairs)
