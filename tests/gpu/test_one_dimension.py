"""1-D layers on CUDA tensors, beside float64 on the CPU. Few shapes, as each compiles kernels."""

from dataclasses import replace

import pytest

import algosel
from tests.support import gpu
from tests.support.far_signals import BY_DIRECTION, FAR_SIGNALS

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of PyTorch")

# The function, its dtype, the shapes of the input and the weight, and the other arguments.
LAYERS = {
    "thin": ("conv1d", "bfloat16", (1, 32, 5001), (32, 32, 11), {"padding": 25, "dilation": 5}),
    "far apart": ("conv1d", "float16", (2, 128, 1500), (128, 128, 3), {"padding": 300, "dilation": 300}),
    "waveform": ("conv1d", "float32", (2, 1, 4003), (64, 1, 10), {"stride": 5}),
    "grouped": (
        "conv1d",
        "bfloat16",
        (2, 128, 515),
        (128, 32, 41),
        {"stride": 2, "padding": 20, "groups": 4},
    ),
    "depthwise": ("conv1d", "float16", (256, 499), (256, 1, 4), {"padding": "same", "groups": 256}),
    "up": ("conv_transpose1d", "bfloat16", (1, 128, 203), (128, 64, 16), {"stride": 8, "padding": 4}),
    "depthwise up": ("conv_transpose1d", "float32", (2, 96, 321), (96, 1, 12), {"stride": 2, "groups": 96}),
}
BOUNDS = {"float32": 2e-3, "float16": 2e-3, "bfloat16": 1e-2}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_close(actual, expected, bound):
    for ours, exact in zip(actual, expected, strict=True):
        assert ours.shape == exact.shape and ours.is_contiguous() == exact.is_contiguous()
        assert (ours.cpu().double() - exact.cpu()).norm() <= bound * exact.norm().item()


@pytest.mark.filterwarnings("ignore:Using padding=")
@pytest.mark.parametrize("layer", LAYERS)
def test_a_direct_call_and_its_gradients(layer):
    name, dtype, x_shape, w_shape, window = LAYERS[layer]
    channels = w_shape[0] if name == "conv1d" else w_shape[1] * window.get("groups", 1)
    given = [torch.randn(shape).to(getattr(torch, dtype)) for shape in (x_shape, w_shape, (channels,))]
    exact = [each.double().requires_grad_() for each in given]
    arrays = [each.cuda().requires_grad_() for each in given]
    y, expected = getattr(algosel, name)(*arrays, **window), getattr(F, name)(*exact, **window)
    dy = torch.randn(y.shape).to(y.dtype)
    assert_close([y], [expected], BOUNDS[dtype])
    gradients = torch.autograd.grad(y, arrays, dy.cuda())
    wanted = [each.contiguous() for each in torch.autograd.grad(expected, exact, dy.double())]
    assert_close(gradients, wanted, BOUNDS[dtype])


@pytest.mark.parametrize("direction", BY_DIRECTION)
def test_filters_that_reach_far(direction):
    problems = [replace(each, n=32, direction=direction) for each in FAR_SIGNALS.values()]
    assert gpu.faults_of(gpu.cases_of(problems, lambda each: each.family == "implicit_gemm")) == []


def test_a_routed_step_and_a_new_length():
    layers = (
        nn.Conv1d(32, 64, 7, padding=3),
        nn.Conv1d(64, 64, 4, groups=64),
        nn.ConvTranspose1d(64, 32, 4, 2, 1),
    )
    model, x = nn.Sequential(*layers).cuda(), torch.randn(2, 32, 1000, device="cuda")

    def results():
        y = model(x)
        with torch.no_grad():
            shorter = model(x[..., :997])
        return y, shorter, *torch.autograd.grad(y.square().sum(), list(model.parameters()))

    expected = results()
    with algosel.torch.enable() as routing:
        assert_close(results(), expected, 5e-3)
    assert all(route.chosen for route in routing.routes), str(routing)
    assert {route.problem.direction for route in routing.routes} == {"forward", "input_grad", "weight_grad"}


@torch.no_grad()
def test_channels_last_weights_give_the_strides_that_cudnn_does():
    x, w = torch.randn(2, 32, 300, device="cuda"), torch.randn(32, 3, 32, device="cuda").mT
    expected = F.conv1d(x, w)
    with algosel.torch.enable() as routing:
        results = F.conv1d(x, w), algosel.conv1d(x, w), algosel.prepare(w)(x)
    assert [y.stride() for y in results] == [expected.stride()] * 3 and routing.routes[0].chosen
    assert_close(results, [expected] * 3, 5e-3)


def test_cupy_arrays_give_exact_small_integers():
    cupy = pytest.importorskip("cupy")
    x, w, dy = (torch.randint(-2, 3, each).float() for each in ((2, 4, 19), (8, 4, 3), (2, 8, 9)))

    def results(f, grad, x, w, dy):
        return (
            f.conv1d(x, w, None, 2),
            f.conv_transpose1d(dy, w, None, 2),
            grad.conv1d_weight(x, w.shape, dy, 2),
        )

    with algosel.options(algorithm="direct"):
        ours = results(algosel, algosel.grad, *(cupy.asarray(each.numpy()) for each in (x, w, dy)))
    assert [each.tolist() for each in ours] == [each.tolist() for each in results(F, nn.grad, x, w, dy)]
