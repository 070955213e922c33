"""`algosel.torch` on CUDA tensors, beside cuDNN. Few shapes, because each compiles kernels."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import algosel

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of PyTorch")


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.SiLU(), nn.Conv2d(32, 32, 3, groups=32)).cuda()


@pytest.fixture
def x(model):
    return torch.randn(2, 32, 14, 14, device="cuda")


def assert_close(actual, expected):
    """Within what a few layers in TF32 or fp16 allow."""
    assert (actual.dtype, actual.shape, actual.stride()) == (
        expected.dtype,
        expected.shape,
        expected.stride(),
    )
    assert (actual.float() - expected.float()).norm() < 5e-3 * expected.float().norm()


def precisions(routing):
    assert all(route.chosen for route in routing.routes), str(routing)
    return [route.problem.precision for route in routing.routes]


@pytest.mark.parametrize("mixed", [False, True])
def test_a_training_step(model, x, mixed):
    model.to(memory_format=torch.channels_last if mixed else torch.contiguous_format)

    def step():
        with torch.autocast("cuda", enabled=mixed):
            y = model(x)
        return y, *torch.autograd.grad(y.float().square().sum(), list(model.parameters()))

    expected = step()
    with algosel.torch.enable() as routing:
        for pair in zip(step(), expected, strict=True):
            assert_close(*pair)
    assert precisions(routing) == ["fp16" if mixed else "tf32"] * 2


def test_the_tf32_switch_is_followed(model, x, monkeypatch):
    with algosel.torch.enable() as routing:
        model[2](x)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        model[2](x)
    assert precisions(routing) == ["tf32", "fp32"]


@torch.no_grad()
def test_graph_capture_and_worker_threads(model, x):
    graph = torch.cuda.CUDAGraph()
    with algosel.torch.enable() as routing:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(model, x).result().isfinite().all()
        with torch.cuda.graph(graph):
            y = model(x)
    assert [route.calls for route in routing.routes if route.chosen] == [2, 2]
    x.normal_()
    graph.replay()
    assert_close(y, model(x))


def test_the_rest_stays_with_pytorch(model, x):
    w = model[0].weight
    expected = F.conv_transpose2d(x, w)
    with algosel.torch.enable() as routing:
        assert_close(F.conv_transpose2d(x, w), expected)
        with pytest.raises(RuntimeError, match=r"should be the same|same device"):
            F.conv2d(x, w.cpu())
    assert [route.chosen for route in routing.routes] == [None, None]


@torch.no_grad()
def test_routed_and_direct_calls_compile_whole(model, x):
    def layers(x):
        return model(x), algosel.conv2d(x, model[0].weight, model[0].bias, padding="same")

    with algosel.torch.enable() as routing:
        routed, direct = torch.compile(layers, fullgraph=True, backend="aot_eager")(x)
    assert precisions(routing) == ["tf32"] * 2
    assert_close(routed, model(x))
    assert_close(direct, model[0](x))
