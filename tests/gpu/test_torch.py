"""`algosel.torch` on CUDA tensors, beside cuDNN. Few shapes, because each compiles kernels."""

import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

import algosel

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
Router = pytest.importorskip("algosel.torch.router").Router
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
    """Of the forward calls."""
    routes = [each for each in routing.routes if not each.problem or each.problem.direction == "forward"]
    assert all(route.chosen for route in routes), str(routing)
    return [route.problem.precision for route in routes]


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
    expected = F.conv2d(x.double(), w.double())
    with algosel.torch.enable() as routing:
        assert_close(F.conv2d(x.double(), w.double()), expected)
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


@torch.no_grad()
def test_plain_calls_skip_the_dispatcher_and_still_follow_the_settings(model, x, monkeypatch):
    dispatched, kernel = [], Router.convolution
    monkeypatch.setattr(Router, "convolution", lambda *given: dispatched.append(1) or kernel(*given))
    layer, stream = model[2], torch.cuda.Stream()
    expected = layer(x)
    with algosel.torch.enable() as routing:
        assert_close(layer(x), expected)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000)  # a launch on any other stream would read too early
            y = layer(x + 0)
        stream.synchronize()
        assert_close(y, expected)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        assert_close(layer(x), expected)
        assert not dispatched
        with torch.autocast("cuda"):
            assert_close(layer(x), expected.half())
        assert_close(torch.jit.script(layer)(x), expected)
        assert_close(torch.func.jvp(layer, (x,), (x,))[1], expected - layer.bias[:, None, None])
    assert precisions(routing)[:3] == ["tf32", "fp32", "fp16"]


@torch.no_grad()
def test_out_of_memory_in_pytorchs_allocator_runs_a_candidate_that_fits(model):
    gc.collect()
    torch.cuda.empty_cache()  # so that these get blocks of their own, with no free remainder to lend
    x, out = (torch.randn(64, 32, 112, 112, device="cuda") for _ in range(2))
    w = model[0].weight
    candidates = algosel.explain(x, w, padding=1).candidates
    frugal = next(each for each in reversed(candidates) if not each.workspace_bytes)
    hungry = max(candidates[: candidates.index(frugal)], key=lambda each: each.workspace_bytes)
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (8 << 20)) / total)
    try:
        with pytest.warns(RuntimeWarning, match="out of memory"):
            algosel.conv2d(x, w, padding=1, algorithm=[hungry.id, frugal.id], out=out)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_close(out, F.conv2d(x, w, padding=1))


@torch.no_grad()
def blurred(size):
    layer = nn.Conv2d(1, 1, 3, bias=False)
    layer.weight.fill_(1)
    return float(layer(torch.ones(1, 1, size, size)).mean())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_forked_after_the_gpu_was_used_convolves_on_the_cpu(model, x):
    with algosel.torch.enable():
        model(x)
        with multiprocessing.get_context("fork").Pool(1, torch.set_num_threads, (1,)) as pool:
            assert pool.map_async(blurred, [8, 9]).get(timeout=60) == pytest.approx([9, 9])


@pytest.mark.parametrize("layouts", list(product([torch.contiguous_format, torch.channels_last], repeat=2)))
@pytest.mark.parametrize(
    ("c", "side", "size", "groups"), [(8, 1, 5, 1), (8, 3, 5, 8), (1, 3, 5, 1), (8, 1, 1, 1)]
)
def test_the_result_has_the_strides_that_it_has_in_pytorch(layouts, c, side, size, groups):
    shapes = (2, c, size, size), (8, c // groups, side, side)
    x, w = (
        torch.randn(shape, device="cuda").clone(memory_format=layout)
        for shape, layout in zip(shapes, layouts, strict=True)
    )
    expected = F.conv2d(x, w, groups=groups)
    with algosel.options(algorithm="direct"), algosel.torch.enable():
        assert_close(F.conv2d(x, w, groups=groups), expected)
        assert_close(algosel.conv2d(x, w, groups=groups), expected)
