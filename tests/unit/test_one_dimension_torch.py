"""1-D calls on tensors, direct and routed, on the CPU and beside stock PyTorch."""

from functools import partial
from itertools import product

import pytest

import algosel
from algosel.problem import DIRECTIONS

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from algosel.torch.router import Router  # noqa: E402
from tests.unit.test_torch_backward import (  # noqa: E402
    assert_nine_calls_are_reported_and_saved,
    beside_stock,
    directions,
    gradients,
)

STOCK = nn.Conv1d._conv_forward
pytestmark = pytest.mark.filterwarnings("ignore:Using padding=")
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4, check_stride=True)


@pytest.fixture(autouse=True)
def seed(no_known_losses):
    torch.manual_seed(0)


@pytest.fixture
def model():
    layers = nn.Conv1d(4, 8, 5, 2, 1), nn.SiLU(), nn.Conv1d(8, 8, 4, padding="same", dilation=3, groups=8)
    return nn.Sequential(*layers, nn.ConvTranspose1d(8, 4, 4, 2, 1, 1, groups=2))


@pytest.fixture
def x():
    return torch.randn(2, 4, 19, requires_grad=True)


def views(*shape):
    """Channels first, channels last, and with gaps."""
    *batch, channels, length = shape
    return torch.randn(shape), torch.randn(*batch, length, channels).mT, torch.randn(*shape, 2)[..., 0]


@pytest.mark.parametrize(("batch", "c", "s"), list(product([(2,), (1,), ()], [1, 4], [1, 3])))
def test_results_have_pytorchs_strides(batch, c, s):
    def results(f, grad, x, w, dy):
        found = [f.conv1d(x, w), f.conv_transpose1d(dy, w)]
        if batch:
            found += [grad.conv1d_input(x.shape, w, dy), grad.conv1d_weight(x, w.shape, dy)]
        return found

    for arrays in product(views(*batch, c, 9), views(6, c, s), views(*batch, 6, 10 - s)):
        expected = results(F, nn.grad, *arrays)
        with algosel.torch.enable() as routing:
            routed = results(F, nn.grad, *arrays)
        assert all(route.chosen for route in routing.routes), str(routing)
        for found in (routed, results(algosel, algosel.grad, *arrays)):
            assert_close(found, expected, check_stride=False)
            assert list(map(steps, found)) == list(map(steps, expected))


def steps(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def test_a_step_is_routed_reported_and_saved(model, x, tmp_path):
    assert_nine_calls_are_reported_and_saved(model, x, tmp_path)


def test_routed_under_autocast_in_a_compiled_model_and_without_a_batch(model, x):
    halved = torch.autocast("cpu")(model.forward)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for run, given, tolerance in ((halved, x, 0.05), (compiled, x, 1e-4), (model, x[0], 1e-4)):
        assert directions(beside_stock(partial(gradients, model, given, run), tolerance)) == set(DIRECTIONS)


def test_the_cpu_keeps_its_faster_calls_and_reports_their_problems(model, x, monkeypatch):
    monkeypatch.undo()
    routes = beside_stock(lambda: gradients(model, x)).routes
    assert [(route.reason, route.problem.h) for route in routes] == [("faster on the CPU", 1)] * 9


@torch.no_grad()
def test_a_plain_layer_skips_the_dispatcher_at_any_length(monkeypatch):
    layer = nn.Conv1d(4, 4, 3, padding=1)
    monkeypatch.setattr(Router, "convolution", lambda *given: pytest.fail("reached the dispatcher"))
    signals = [torch.randn(2, 4, length) for length in (9, 10, 9)]
    routing = beside_stock(lambda: list(map(layer, signals)))
    assert [route.calls for route in routing.routes] == [2, 1] and nn.Conv1d._conv_forward is STOCK


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_layer_can_be_scripted_under_the_switch(model, x):
    assert directions(beside_stock(lambda: torch.jit.script(model[0])(x))) == {"forward"}


def test_an_invalid_call_raises_pytorchs_error(x):
    with algosel.torch.enable(), pytest.raises(RuntimeError) as caught:
        F.conv1d(x, torch.randn(4, 4, 3), stride=(1, 1))
    assert not isinstance(caught.value, algosel.AlgoselError)


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("batch", [(2,), ()])
def test_a_direct_call_has_pytorchs_gradients(batch, activation):
    arrays = [torch.randn(shape, requires_grad=True) for shape in ((*batch, 4, 9), (6, 4, 4), (6,))]
    ours = algosel.conv1d(*arrays, padding="same", activation=activation)
    stock = F.conv1d(*arrays, padding="same")
    stock = getattr(F, activation)(stock) if activation else stock
    assert_close(*(torch.autograd.grad(y.sin().sum(), arrays) for y in (ours, stock)), check_stride=False)


def test_a_direct_call_under_autocast(x):
    w = torch.randn(6, 4, 3)
    with torch.autocast("cpu"):
        assert_close(algosel.conv1d(x, w), F.conv1d(x, w), rtol=0.02, atol=0.02)


def test_a_compiled_call_knows_its_strides_and_serves_every_length():
    graphs, w = [], torch.randn(6, 3, 4).mT

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def convolve(x):
        y = algosel.conv1d(x, w, padding=1)
        return y, y.stride()

    compiled = torch.compile(convolve, backend=backend, fullgraph=True, dynamic=True)
    for length in (9, 10, 31):
        y, strides = compiled(x := torch.randn(2, 4, length))
        assert_close(y, F.conv1d(x, w, padding=1))
        assert strides == y.stride()
    assert len(graphs) == 1
