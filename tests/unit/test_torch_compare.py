"""`algosel.torch.compare` on the CPU, and its way of timing on a simulated GPU."""

import copy
import math
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import algosel
from algosel.dispatch.call import Call
from tests.support.fake_torch_cuda import FakeCuda

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from algosel.bench import gpu_timer, turns  # noqa: E402
from algosel.torch import compare, survey, switch  # noqa: E402
from tests.support.wrapped import Wrapped  # noqa: E402


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(turns, "LEAST_ROUNDS", 1)
    monkeypatch.setattr("algosel.bench.cpu_timer.wait_until_idle", lambda: None)
    monkeypatch.setattr("algosel.torch.survey._MOST_CPU_CALLS", 2)
    monkeypatch.setattr("algosel.torch.comparison._TIMING_S", 0)
    monkeypatch.setattr("algosel.torch.comparison._TURN_S", 1e-9)
    torch.manual_seed(0)


def small():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Conv2d(4, 2, 1))


def images():
    return torch.randn(2, 2, 6, 6)


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_each_convolution_has_a_row_under_its_module(no_known_losses, mode):
    def forward(self, x):
        x = self.blur(self.thrice(self.thrice(self.thrice(x))))
        self.thrice(x[:1])
        self.rest[0](x.flatten(2)), self.rest[1](x), self.rest[2](x[:, :, None])
        return F.conv2d(x.double(), self.thrice.weight.double())

    blur = Wrapped(lambda self, x: F.conv2d(x, self.taps, groups=2), taps=torch.ones(2, 1, 2, 2))
    rest = nn.ModuleList([nn.Conv1d(2, 3, 3), nn.ConvTranspose2d(2, 3, 2, 2), nn.Conv3d(2, 3, 1)])
    with mode():
        result = compare(Wrapped(forward, thrice=nn.Conv2d(2, 2, 1), blur=blur, rest=rest), images())
    *routed, left = result.rows
    found = [(row.path, row.calls) for row in routed]
    assert found == [("thrice", 3), ("blur", 1), ("thrice", 1), ("rest.0", 1), ("rest.1", 1), ("rest.2", 1)]
    assert all(row.chosen and row.algosel_us > 0 and row.pytorch_us > 0 for row in routed)
    assert (left.path, left.algosel_us, left.reason) == ("", None, "no fast kernel for the dtype")
    assert result.difference < 1e-5 and 0 < result.convolution_share <= 1
    assert list(pd.DataFrame(result.rows)["calls"]) == [3, 1, 1, 1, 1, 1, 1]


def test_the_table_adds_up_and_spells_names_out():
    found = compare(nn.Conv2d(2, 2, 1), images())
    assert "algosel runs none of them" in str(found) and "The outputs are equal." in str(found)
    left = replace(found.rows[0], call="b", pytorch_us=40.0)
    ours = replace(left, path="[b]\x1b", call="a", calls=2, chosen="direct", pytorch_us=30.0, algosel_us=10.0)
    result = replace(found, rows=(ours, left), pytorch_us=200.0, algosel_us=160.0, difference=2e-3)
    assert repr(replace(result, relative_difference=1e-4)).split("\n") == [
        "Module            Calls  PyTorch, us  algosel, us  Speed-up  Convolution",
        "[b]\\x1b               2         60.0         20.0      3.00  a",
        "(the model)           1         40.0            -         -  b: stays with PyTorch (faster on the CPU)",  # noqa: E501
        "All convolutions      3        100.0         60.0      1.67",
        "Whole model                    200.0        160.0      1.25",
        "",
        "Convolutions take 50% of the model's time in PyTorch. With algosel the model runs 1.25 times as fast.",  # noqa: E501
        "The outputs differ by at most 2.0e-03, and by at most 1.0e-04 of a tensor's largest value.",
    ]


def test_each_time_belongs_to_its_side(no_known_losses, monkeypatch):
    """On a clock that only algosel's calls advance by much."""
    clock, run = SimpleNamespace(now=0.0), Call.run

    def advanced(seconds):
        clock.now += seconds
        return clock.now

    monkeypatch.setattr(Call, "run", lambda *arguments: advanced(1.0) and run(*arguments))
    for module in ("turns", "cpu_timer"):
        monkeypatch.setattr(
            f"algosel.bench.{module}.time", SimpleNamespace(perf_counter=partial(advanced, 1e-3))
        )
    result = compare(small(), images())
    assert (result.pytorch_us, result.algosel_us) == pytest.approx((1e3, 2001e3))
    assert [(row.pytorch_us, row.algosel_us) for row in result.rows] == [pytest.approx((1e3, 1001e3))] * 2


@dataclass(slots=True)
class Record:
    value: object


@pytest.mark.parametrize(
    ("pack", "expected"),
    [
        (lambda y: y, (2, 0.5)),
        (lambda y: {"a": [None, "text", (10 * y, torch.empty(0))], "b": Record(y - 3)}, (20, 2)),
        (lambda y: torch.distributions.Normal(y, 1), (2, 0.5)),
        (lambda y: (y.numpy(), y.to_sparse(), 1j * y), (2, 0.5)),
        (lambda y: y.sum().item(), (2, 0.5)),
        (lambda y: torch.cat([y, y * math.inf, y * math.nan]), (2, 0.5)),
        (lambda y: (5 - y).sqrt(), (math.inf, math.inf)),
        (lambda y: y[y > 5], (math.inf, math.inf)),
        (lambda y: None, (None, None)),
    ],
)
def test_the_difference_is_found_in_any_output(no_known_losses, monkeypatch, pack, expected):
    right, x = Call.run, torch.full((1, 1, 1, 1), 2.0)
    monkeypatch.setattr(Call, "run", lambda *arguments: right(*arguments) * 1.5)
    result = compare(Wrapped(lambda self, x: pack(F.conv2d(x, x))), x)
    assert (result.difference, result.relative_difference) == expected
    assert "The outputs" in str(result)


def random_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("switched_on", [False, True])
def test_everything_is_left_as_it_was(no_known_losses, switched_on, fails):
    def forward(self, x, skips):
        self.history.append(random.random() + np.random.rand())
        self.steps, self.added = self.steps + 1, None
        self.body[0].weight.data = self.body[0].weight * 0.9
        self.body[3].bias.data += 1
        y = self.body(x.relu_() + skips.pop().squeeze_(0)) + self.history[-1] + self.steps
        self.eval()
        if fails and isinstance(switch._router, survey._Watcher):
            raise KeyError
        return y

    model, x, skip = Wrapped(forward, body=small(), history=[], steps=0), images(), images()[None]
    model.body(x).sum().backward()
    pending, skips = model.body(images()).sum(), [skip]

    def state():
        gradients = [each.grad for each in model.parameters()]
        return model.state_dict(), gradients, x, skips, [each.data_ptr() for each in model.parameters()]

    before, states, method = copy.deepcopy(state()), random_states(), nn.Conv2d._conv_forward
    with algosel.torch.enable(transforms=True) if switched_on else nullcontext() as routing:
        with pytest.raises(KeyError) if fails else nullcontext():
            assert compare(model, x, skips).difference < 1e-4  # so both sides drew the same numbers
        torch.testing.assert_close(state(), before, rtol=0, atol=0)
        assert random_states() == states and skips[0] is skip and torch.is_grad_enabled()
        assert (model.history, model.steps, hasattr(model, "added")) == ([], 0, False)
        assert all(each.training and not each._forward_hooks for each in model.modules())
        assert switch.current_policy().transforms == switched_on
        if switched_on:
            assert not routing.routes
            model.body(x)
            assert len(routing.routes) == 2
    assert nn.Conv2d._conv_forward is method
    pending.backward()  # raises if a tensor that it saved has a new version


def test_strides_expanded_tensors_and_a_models_own_gradients_are_left_as_they_were():
    def forward(self, x, expanded):
        with torch.enable_grad():
            self.body(x.transpose_(2, 3)).sum().backward()
        return self.count.add_(1)

    count, layer, x = torch.zeros(1), nn.Conv2d(4, 4, 3), torch.randn(2, 4, 5, 5)
    layer.weight.grad, strides = torch.zeros_like(layer.weight), x.stride()
    compare(Wrapped(forward, body=layer, count=count), x, count.expand(3))
    assert x.stride() == strides and not count and layer.bias.grad is None and not layer.weight.grad.any()


def test_numpy_arrays_that_the_model_changes_are_left_as_they_were():
    def forward(self, x, steps):
        steps += 1
        self.counts += 1
        return self.layer(x) * float(steps[0] + self.counts[0])

    steps, model = np.ones(3), Wrapped(forward, layer=nn.Conv2d(2, 2, 1), counts=np.zeros(1))
    assert compare(model, images(), steps).difference == 0
    assert (steps.tolist(), model.counts.tolist()) == ([1, 1, 1], [0])


def test_the_arguments_of_an_enclosing_block_are_followed(no_known_losses):
    with algosel.torch.enable(devices="cuda"):
        assert compare(small(), images()).rows[0].reason == "`devices` leaves out cpu"


def test_under_autocast_it_times_the_cast_call_and_training_goes_on():
    model, x = small(), images()
    with torch.autocast("cpu"), algosel.options(algorithm="direct"):
        rows = compare(model, x).rows
        model(x).sum().backward()
    assert [(row.problem.precision, row.chosen[:6]) for row in rows] == [("bf16", "direct")] * 2
    assert all(each.grad is not None for each in model.parameters())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("convert", "paths"),
    [
        (partial(torch.compile, backend="eager", fullgraph=True), ["_orig_mod.0", "_orig_mod.3"]),
        (lambda model: nn.Sequential(nn.Sequential(torch.jit.script(model))), ["0", "0"]),
        (lambda model: torch.jit.trace(model.eval(), images()), []),
    ],
)
def test_compiled_and_scripted_models(no_known_losses, convert, paths):
    plain = small()
    result = compare(convert(plain), images())
    assert [row.path for row in result.rows] == paths and result.difference < 1e-4
    assert ("no convolution that algosel sees" in str(result)) == (not paths)
    assert not plain[1].running_mean.any()


def test_subclasses_stay_with_pytorch_and_other_threads_are_not_counted():
    def forward(self, x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(F.conv2d, x, x).result()
        return F.conv2d(x, x.as_subclass(type("Marked", (torch.Tensor,), {})))

    assert [row.reason for row in compare(Wrapped(forward), images()).rows] == ["tensor subclass"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda: (F.relu, images()), TypeError, "must be a torch.nn.Module, got function"),
        (lambda: (nn.LazyConv2d(2, 1), images()), ValueError, "run it once"),
        (lambda: (small().to("meta"), images()), ValueError, "the model has a tensor on meta"),
        (lambda: (small(), [images().to("meta")]), ValueError, "an input has a tensor on meta"),
    ],
)
def test_mistakes_are_named(arguments, error, message):
    with pytest.raises(error, match=message) as caught:
        compare(*arguments())
    assert isinstance(caught.value, algosel.AlgoselError)


def test_on_a_gpu_a_row_is_gpu_time_from_a_stream_of_its_own(monkeypatch):
    cuda, waited = FakeCuda(), []
    side = SimpleNamespace(synchronize=cuda.synchronize, device="cpu", wait_stream=waited.append)

    @contextmanager
    def on_stream(stream):
        cuda.set_stream(stream)
        yield
        cuda.set_stream(None)

    wait = cuda.synchronize
    cuda.stream, cuda.Stream, cuda.current_stream = on_stream, lambda device: side, lambda device: "caller's"
    cuda.synchronize = lambda gpu=None: wait()
    for module in (gpu_timer, survey, turns):
        monkeypatch.setattr(module, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))
    monkeypatch.setattr(turns, "time", cuda)
    calls = {name: partial(cuda.launch, name, time_us) for name, time_us in (("a", 2.0), ("b", 5.0))}
    times_us = survey._Watcher(switch.current_policy())._time(calls, torch.device("cuda", 0))
    assert times_us == pytest.approx({"a": 2.0, "b": 5.0}, abs=0.2) and waited == ["caller's"]
