"""Gradients and transposed layers under `enable()`, on the CPU and beside stock PyTorch."""

import contextvars
import copy
import gc
from functools import partial
from itertools import product

import pytest

import algosel
from algosel import workloads

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
LAYOUTS = torch.contiguous_format, torch.channels_last


@pytest.fixture(autouse=True)
def clean_state(no_known_losses):
    torch.manual_seed(0)
    yield
    algosel.torch.disable()


@pytest.fixture
def model():
    layers = nn.Conv2d(4, 8, 3, 2, 1), nn.SiLU(), nn.Conv2d(8, 8, 3, groups=8, bias=False)
    return nn.Sequential(*layers, nn.ConvTranspose2d(8, 4, 3, 2, 1, 1, groups=2))


@pytest.fixture
def x():
    return torch.randn(2, 4, 9, 10, requires_grad=True)


def beside_stock(work, tolerance=1e-4):
    expected = work()
    with algosel.torch.enable() as routing:
        torch.testing.assert_close(work(), expected, rtol=tolerance, atol=tolerance, check_stride=True)
    return routing


def directions(routing):
    assert all(route.chosen for route in routing.routes), str(routing)
    return {route.problem.direction for route in routing.routes}


def gradients(model, x, run=None):
    model.zero_grad()
    (run or model)(x).float().square().sum().backward()
    return [each.grad for each in model.parameters()]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("mask", list(product([True, False], repeat=3)))
def test_every_mask_layout_and_form_of_gradient(mask, transposed):
    x, w = torch.randn(2, 4, 7, 6), torch.randn(4, 2, 3, 3)
    geometry = [2, 1], [1, 1], [1, 1], transposed, [int(transposed), 0], 2
    y = torch.convolution(x, w, None, *geometry)
    forms = y, torch.ones(()).expand(y.shape), y.repeat(1, 1, 1, 2)[..., ::2], y.to(memory_format=LAYOUTS[1])

    def work():
        results = []
        for gradient, x_layout, w_layout in product(forms, LAYOUTS, LAYOUTS):
            arrays = gradient, x.to(memory_format=x_layout), w.to(memory_format=w_layout)
            found = torch.ops.aten.convolution_backward(*arrays, [4], *geometry, mask)
            results += [each for each, wanted in zip(found, mask, strict=True) if wanted]
        return results

    assert {bool(route.chosen) for route in beside_stock(work).routes} == {mask[0] or mask[1]}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_is_reported_and_saved(model, x, layout, tmp_path):
    model.to(memory_format=layout)
    assert_nine_calls_are_reported_and_saved(model, x, tmp_path)


def assert_nine_calls_are_reported_and_saved(model, x, tmp_path):
    routing = beside_stock(lambda: gradients(model, x))
    assert str(routing).startswith("9 convolutions ran in algosel and 0 in PyTorch")
    routing.save(tmp_path / "calls.csv")
    saved = {layer.problem for layer in workloads.load(tmp_path / "calls.csv")}
    assert saved == {route.problem for route in routing.routes}


def test_autocast(model, x):
    routing = beside_stock(lambda: gradients(model, x, torch.autocast("cpu")(model.forward)), tolerance=0.05)
    assert len(directions(routing)) == 3 and {route.problem.precision for route in routing.routes} == {"bf16"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(model, x, reentrant):
    routing = beside_stock(
        lambda: gradients(model, x, lambda x: checkpoint(model, x, use_reentrant=reentrant))
    )
    assert len(directions(routing)) == 3


def test_a_compiled_model(model, x):
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert len(directions(beside_stock(lambda: gradients(model, x, compiled)))) == 3


def test_a_gradient_penalty(model, x):
    def slope(x):
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0]

    assert len(directions(beside_stock(lambda: gradients(model, x, slope)))) == 3


def test_distributed_data_parallel(model, x, tmp_path, monkeypatch):
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_gloo_available()):
        pytest.skip("needs gloo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        expected = gradients(model, x)
        parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
        with algosel.torch.enable() as routing:
            for _ in range(2):
                torch.testing.assert_close(gradients(parallel, x), expected, rtol=1e-4, atol=1e-4)
        # As the group's last owner, the wrapper could deadlock with gloo's threads when it is freed.
        del parallel
        gc.collect()
    finally:
        distributed.destroy_process_group()
    assert len(directions(routing)) == 3


def test_output_padding_tells_calls_apart_and_may_exceed_the_stride(x):
    w = torch.randn(4, 2, 3, 3, requires_grad=True)

    def work():
        results = [F.conv_transpose2d(x, w, None, 2, 5, extra, 1, 3) for extra in (0, 1, 2)]
        return results, [torch.autograd.grad(y.sum(), (x, w)) for y in results]

    reasons = [route.reason for route in beside_stock(work).routes]
    assert reasons == [None] * 7 + ["output_padding is a stride or more"]


@pytest.mark.filterwarnings("error")
def test_a_family_without_gradients_still_trains(x):
    layer = nn.Conv2d(4, 4, 3)
    with algosel.options(algorithm="fft"):
        routing = beside_stock(lambda: gradients(layer, x), tolerance=1e-3)
    assert len(directions(routing)) == 3 and routing.routes[0].chosen.startswith("fft")


def test_options_reach_a_thread_of_autograds(x):
    """Such a thread has only the context that PyTorch keeps for the backward pass."""
    y = F.conv2d(x, torch.randn(4, 4, 3, 3))
    arguments = y.detach(), x.detach(), torch.randn(4, 4, 3, 3), None, [1], [0], [1], False, [0], 1
    backward, mask = torch.ops.aten.convolution_backward, [True, False, False]
    x.register_hook(lambda _: contextvars.Context().run(backward, *arguments, mask)[0])
    with algosel.torch.enable() as routing, algosel.options(precision="tf32"):
        x.sum().backward()
    assert [route.problem.precision for route in routing.routes] == ["tf32"]


@pytest.mark.parametrize("how", ["eager", "compiled", "checkpointed"])
def test_gradients_follow_the_options_of_their_forward_call(model, x, how):
    run = {
        "eager": model,
        "compiled": torch.compile(model, backend="aot_eager", fullgraph=True),
        "checkpointed": partial(checkpoint, model, use_reentrant=False),
    }[how]
    with algosel.torch.enable() as routing:
        with algosel.options(precision="tf32"):
            y = run(x)
        with algosel.options(precision="fp32"):
            y.sum().backward()
    assert directions(routing) == {"forward", "input_grad", "weight_grad"}
    assert {route.problem.precision for route in routing.routes} == {"tf32"}


def test_two_calls_of_one_layer_keep_their_own_options(x):
    layer = nn.Conv2d(4, 4, 3)
    with algosel.torch.enable() as routing:
        with algosel.options(precision="tf32"):
            first = layer(x)
        with algosel.options(precision="fp32"):
            with torch.no_grad():
                F.conv2d(x, layer.weight)
            second = layer(x)
        (first + second).sum().backward()
    found = [(each.problem.precision, each.calls) for each in routing.routes if "weight_grad" in each.call]
    assert sorted(found) == [("fp32", 1), ("tf32", 1)]


def test_a_wrong_gradient_raises_pytorchs_error(x):
    arguments = x[..., 1:].detach(), x.detach(), torch.randn(4, 4, 1, 1), None, [1], [0], [1], False, [0], 1
    with algosel.torch.enable(), pytest.raises(RuntimeError) as caught:
        torch.ops.aten.convolution_backward(*arguments, [True, True, False])
    assert not isinstance(caught.value, algosel.AlgoselError)


def test_the_cpu_keeps_its_faster_gradients_whatever_the_algorithm(model, x, monkeypatch):
    monkeypatch.undo()
    with algosel.options(algorithm="direct"):
        routes = beside_stock(lambda: gradients(model, x)).routes
    assert [route.reason for route in routes] == [None] * 2 + ["faster on the CPU"] * 7
