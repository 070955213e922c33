"""3-D layers on a GPU, through the public functions."""

from dataclasses import replace
from functools import partial
from itertools import product

import pytest

import algosel
from algosel.algorithms.registry import candidates
from algosel.backends.cuda import driver
from algosel.problem import DIRECTIONS, Problem
from algosel.sweep.meter import Meter

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of PyTorch")

DEVICE = "cuda"
HUGE_SIDE = 1300  # a cube of over 2^31 elements

# The function, its dtype, the shapes of the input and the weight, and the other arguments.
LAYERS = {
    "dense": ("conv3d", "bfloat16", (2, 40, 6, 9, 11), (18, 40, 3, 3, 3), {"padding": 1}),
    "strided": ("conv3d", "float32", (2, 6, 9, 12, 13), (10, 3, 3, 2, 4), {"stride": (2, 1, 3), "groups": 2}),
    "same": ("conv3d", "float16", (1, 8, 7, 8, 9), (8, 1, 2, 3, 4), {"padding": "same", "groups": 8}),
    "one plane": ("conv3d", "float32", (2, 5, 1, 9, 9), (7, 5, 1, 3, 3), {"padding": 1}),
    "up": (
        "conv_transpose3d",
        "float32",
        (2, 8, 4, 5, 6),
        (8, 6, 3, 3, 3),
        {"stride": 2, "output_padding": 1},
    ),
}
BOUNDS = {"float32": 5e-6, "float16": 1e-3, "bfloat16": 8e-3}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def channels_last(tensor):
    return tensor.movedim(-4, -1).contiguous().movedim(-1, -4)


@pytest.mark.filterwarnings("ignore:Using padding=")
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_direct_call_and_its_gradients(layer, arrange):
    name, dtype, x_shape, w_shape, window = LAYERS[layer]
    shapes = x_shape, w_shape, (w_shape[name != "conv3d"],)
    x, w, bias = given = [torch.randn(shape).to(getattr(torch, dtype)) for shape in shapes]
    exact = [each.double().requires_grad_() for each in given]
    arrays = [each.to(DEVICE).requires_grad_() for each in (arrange(x), arrange(w), bias)]
    expected = getattr(F, name)(*exact, **window)
    dy = torch.randn(expected.shape).to(x.dtype)

    def results():
        with algosel.options(precision="fp32"):  # PyTorch's default allows TF32
            y = getattr(algosel, name)(*arrays, **window)
        return y, *torch.autograd.grad(y, arrays, dy.to(DEVICE))

    found, wanted = results(), (expected, *torch.autograd.grad(expected, exact, dy.double()))
    assert found[0].is_contiguous() == (arrange is torch.clone)
    for ours, again, right in zip(found, results(), wanted, strict=True):
        assert ours.shape == right.shape and torch.equal(ours, again)
        assert (ours.cpu().double() - right).norm() <= BOUNDS[dtype] * right.norm()


@pytest.mark.filterwarnings("ignore:Using padding=")
@pytest.mark.parametrize("layer", LAYERS)
def test_routed_calls_have_pytorchs_results_and_strides(layer):
    name, dtype, x_shape, w_shape, window = LAYERS[layer]
    shapes = x_shape, w_shape, (w_shape[name != "conv3d"],)
    x, w, bias = (torch.randn(shape).to(DEVICE, getattr(torch, dtype)) for shape in shapes)

    def results(arrays):
        y = getattr(F, name)(*arrays, **window)
        return y, *torch.autograd.grad(y, arrays, torch.ones_like(y).cumsum(-1))

    for arrange_x, arrange_w in product([torch.clone, channels_last], repeat=2):
        arrays = [each.requires_grad_() for each in (arrange_x(x), arrange_w(w), bias)]
        expected = results(arrays)
        with algosel.torch.enable() as routing:
            found = results(arrays)
        for ours, stock in zip(found, expected, strict=True):
            assert ours.stride() == stock.stride(), str(routing)
            assert (ours.float() - stock.float()).norm() <= 2 * BOUNDS["bfloat16"] * stock.float().norm()
        if arrange_x is arrange_w is torch.clone:
            assert all(route.chosen for route in routing.routes), str(routing)


def test_a_long_sum_keeps_its_bound():
    x, dy = torch.rand(2, 1, 4, 100, 100, 100, device=DEVICE)
    dw = algosel.grad.conv3d_weight(x, (4, 1, 1, 1, 1), dy, groups=4)
    exact = (x.double() * dy.double()).sum((0, 2, 3, 4))
    torch.testing.assert_close(dw.flatten().double(), exact, rtol=5e-6, atol=0)


def test_a_volume_of_over_two_billion_elements():
    side, step = HUGE_SIDE, HUGE_SIDE - 2
    if DEVICE == "cuda" and torch.cuda.mem_get_info()[0] < 3 * side**3:
        pytest.skip("needs 7 GB of free memory")
    w, dy = torch.randint(1, 3, (2, 1, 1, 2, 2, 2)).to(DEVICE, torch.bfloat16)
    x = algosel.conv_transpose3d(dy, w, stride=step)  # a copy of the filter in each corner
    assert x.shape == (1, 1, side, side, side)
    assert torch.equal(x[0, 0, step:, step:, step:], w[0, 0] * dy[0, 0, 1, 1, 1])
    assert not x[0, 0, -3].any()
    assert torch.equal(algosel.conv3d(x, w, stride=step), dy * w.square().sum())
    assert torch.equal(algosel.grad.conv3d_weight(x, w.shape, dy, stride=step), w * dy.square().sum())


def test_cupy_arrays_give_exact_small_integers():
    cupy = pytest.importorskip("cupy")
    shapes = (2, 4, 5, 7, 9), (8, 4, 3, 3, 3), (2, 8, 2, 3, 4)
    tensors = [torch.randint(-2, 3, each).double() for each in shapes]

    def results(f, grad, x, w, dy):
        found = (
            f.conv3d(x, w, None, 2),
            f.conv_transpose3d(dy, w, None, 2),
            grad.conv3d_weight(x, w.shape, dy, 2),
        )
        return [each.tolist() for each in found]

    arrays = (cupy.asarray(each.float().numpy()) for each in tensors)
    assert results(algosel, algosel.grad, *arrays) == results(F, nn.grad, *tensors)


def test_a_compiled_call():
    x, w = torch.randn(2, 4, 5, 6, 7, device=DEVICE), torch.randn(6, 4, 3, 3, 3, device=DEVICE)
    convolve = partial(algosel.conv3d, padding=1)
    assert torch.equal(torch.compile(convolve, backend="eager", fullgraph=True)(x, w), convolve(x, w))


def test_a_sweep_times_and_checks_each_direction():
    device = driver.describe(0)
    meter, layer = Meter(device), Problem(n=2, c=6, d=9, h=10, w=11, k=8, t=3, r=3, s=3, padding=1, bias=True)
    try:
        for direction in DIRECTIONS:
            problem = replace(layer, direction=direction, stride=(2, 1, 1), layout="nhwc")
            results = meter.measure(problem, candidates(problem, device)[0])
            assert {result.status for result in results} == {"ok"}
    finally:
        meter.timer.close()
