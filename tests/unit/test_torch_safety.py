"""`enable` changes no program's results, and leaves to PyTorch what it would run more slowly."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import algosel
from algosel import dispatch, workloads
from algosel.algorithms import registry
from algosel.backends.arrays.library import View
from algosel.backends.cuda import driver
from algosel.device import KNOWN_GPUS
from algosel.dispatch.request import Request
from algosel.dispatch.settings import ACTIVE, UNSET
from tests.support.gpus import A100, T4, card
from tests.support.problems import random_problems

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from torch.utils.checkpoint import checkpoint  # noqa: E402

from algosel.backends.arrays.torch_library import LIBRARY  # noqa: E402
from algosel.torch import losses  # noqa: E402


@pytest.fixture(autouse=True)
def clean_state():
    dispatch._shared.calls.clear()
    torch.manual_seed(0)
    yield
    algosel.torch.disable()


def operands():
    return [torch.randn(shape) for shape in ((2, 4, 7, 6), (6, 4, 3, 3), (6,))]


def dilated(value, side=96):
    """One pixel under a 31x31 filter of ones."""
    x = torch.zeros(1, 1, side, side)
    x[0, 0, 40, 40] = value
    return F.conv2d(x, torch.ones(1, 1, 31, 31), padding=15)


def in_another_thread(work):
    """As autograd runs a GPU's backward pass."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_zeros_signs_and_the_reach_of_a_nan_are_exact(no_known_losses):
    with algosel.torch.enable() as routing:
        mask, poisoned = dilated(1), dilated(torch.nan)
    assert routing.routes[0].chosen
    assert [int(each.sum()) for each in (mask > 0, mask < 0, poisoned.isnan())] == [961, 0, 961]


def test_transforms_run_when_they_are_allowed_or_named():
    with algosel.torch.enable() as routing:
        dilated(1)
        with algosel.options(algorithm="fft"):
            dilated(1)
        with algosel.torch.enable(transforms=True):
            dilated(1)
        dilated(1)
    families = [(route.calls, route.chosen and route.chosen.partition(":")[0]) for route in routing.routes]
    assert families == [(2, None), (1, "fft"), (1, "fft")]


@pytest.mark.parametrize("family", ["winograd", "fft"])
def test_no_estimate_brings_a_transform_in(no_known_losses, monkeypatch, family):
    only = tuple(each for each in registry.ALGORITHMS["cpu"] if each.family == family)
    monkeypatch.setitem(registry.ALGORITHMS, "cpu", only)
    for transforms in (False, True):
        with algosel.torch.enable(transforms=transforms) as routing:
            F.conv2d(*operands())
        assert (routing.routes[0].chosen or "").startswith(family) == transforms


@torch.no_grad()
def test_devices_can_change_under_a_remembered_layer(no_known_losses):
    layer, x = nn.Conv2d(4, 6, 3), operands()[0]
    expected = layer(x)
    with algosel.torch.enable(devices=["cpu"]) as routing:
        layer(x)
        with algosel.torch.enable(devices="cuda"):
            assert torch.equal(layer(x), expected)
        layer(x)
    assert [(each.calls, each.reason) for each in routing.routes] == [
        (2, None),
        (1, "`devices` leaves out cpu"),
    ]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"devices": "gpu"}, algosel.ArgumentError, "'cuda'"),
        ({"devices": ["cuda:0"]}, algosel.ArgumentError, "cuda:0"),
        ({"devices": []}, algosel.ArgumentError, "empty"),
        ({"devices": None}, algosel.ArgumentTypeError, "devices"),
        ({"transforms": "no"}, algosel.ArgumentTypeError, "True or False"),
    ],
)
def test_wrong_arguments_leave_the_switch_off(arguments, error, words):
    with pytest.raises(error, match=words):
        algosel.torch.enable(**arguments)
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::convolution", "CPU")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_known_loss_is_pytorchs_and_its_problem_is_saved(mode, tmp_path):
    model, x = nn.Sequential(nn.Conv2d(4, 8, 1), nn.Conv2d(8, 8, 3, groups=8)), operands()[0]
    expected = model(x)
    with algosel.torch.enable() as routing, mode():
        assert torch.equal(model(x), expected) and torch.equal(model(x), expected)
    assert [(each.chosen, each.reason) for each in routing.routes] == [(None, "faster on the CPU")] * 2
    routing.save(tmp_path / "calls.csv")
    saved = workloads.load(tmp_path / "calls.csv")
    assert [(each.problem.groups, each.count) for each in saved] == [(1, 2), (8, 2)]


@pytest.mark.filterwarnings("ignore:TF32")
def test_16_bit_cpu_calls_are_routed_where_pytorch_has_only_plain_loops():
    with algosel.torch.enable() as routing, torch.backends.mkldnn.flags(enabled=False):
        F.conv2d(*(each.half() for each in operands()))
    assert routing.routes[0].chosen


def reason_on(device, problem, monkeypatch):
    monkeypatch.setattr(driver, "describe", lambda index: device)
    return losses.reason(Request(problem, UNSET, (View((), (), "", 0),)), False)


@pytest.mark.parametrize("device", [T4, card("v100")], ids=["t4", "v100"])
def test_before_ampere_only_dense_fp16_layers_are_left(device, monkeypatch):
    dense = algosel.Problem(n=8, c=64, h=28, w=28, k=64, r=3, s=3, precision="fp16")
    assert "tensor cores" in reason_on(device, dense, monkeypatch)
    for other in (replace(dense, groups=64), replace(dense, precision="fp32")):
        assert reason_on(device, other, monkeypatch) is None


@pytest.mark.parametrize("device", [KNOWN_GPUS["h100"], KNOWN_GPUS["h200"], A100], ids=lambda each: each.key)
def test_from_ampere_on_nothing_is_left_for_speed(device, monkeypatch):
    assert {reason_on(device, each, monkeypatch) for each in random_problems(seed=0, count=200)} == {None}


def test_tf32_is_allowed_only_where_pytorch_would_use_it(monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    tensors = operands()
    signatures = LIBRARY.signature(*tensors), LIBRARY.plain_signature(*tensors)
    assert LIBRARY.allows_tf32()
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "enabled", False)
        assert not LIBRARY.allows_tf32()
        assert not {LIBRARY.signature(*tensors), LIBRARY.plain_signature(*tensors)} & {*signatures}
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert not LIBRARY.allows_tf32()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("convolve", [F.conv2d, algosel.conv2d], ids=["routed", "direct"])
def test_a_checkpoint_recomputes_the_same_bits_under_the_forward_options(convolve, reentrant):
    (x, w, _), results = operands(), []

    def block(x):
        results.append(convolve(x, w))
        return results[-1].square()

    with algosel.torch.enable():
        with algosel.options(algorithm="fft"):
            y = checkpoint(block, x.requires_grad_(), use_reentrant=reentrant)
        in_another_thread(y.sum().backward)
        assert not torch.equal(results[0], convolve(x, w))
    assert len(results) == 2 and torch.equal(*results)


def test_each_backward_method_sees_the_options_of_its_own_forward_call():
    seen = []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            seen.append(ACTIVE.get().workspace_limit)
            return gradient

    with algosel.options(workspace_limit=1):
        y = Noting.apply(torch.ones((), requires_grad=True))
    y = Noting.apply(y)
    with algosel.options(workspace_limit=2):
        y.backward()
        assert ACTIVE.get().workspace_limit == 2
    assert seen == [None, 1]


def test_a_smooth_activation_is_recomputed_by_the_family_of_the_forward_call():
    x, w, _ = operands()
    y = algosel.conv2d(x.requires_grad_(), w, activation="silu", algorithm="winograd")
    in_another_thread(y.sum().backward)
    assert [call.request.choose().family for call in dispatch._shared.calls.values()] == ["winograd"] * 2


def routed(x, w, bias):
    with algosel.torch.enable(), algosel.options(algorithm="direct"):
        return F.conv2d(x, w, bias)


def under_autocast(x, w, bias):
    with torch.autocast("cpu"):
        return algosel.conv2d(x, w, bias)


USES = {
    "direct": algosel.conv2d,
    "routed": routed,
    "prepared": lambda x, w, bias: algosel.prepare(w, bias)(x),
    "autocast": under_autocast,
}


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize(("index", "name"), list(enumerate(["input", "weight", "bias"])))
@pytest.mark.parametrize("use", [*USES, "float64"])
def test_a_freed_storage_is_an_error_even_on_a_repeated_call(use, index, name, offset):
    tensors = [torch.stack([each, each])[offset] for each in operands()]
    if use == "float64":
        tensors = [each.double() for each in tensors]
    work = USES.get(use, algosel.conv2d)
    work(*tensors)
    tensors[index].untyped_storage().resize_(0)
    with pytest.raises(algosel.ArgumentError, match=f"{name}, of shape .* was freed"):
        work(*tensors)


def test_a_freed_out_is_an_error_and_an_empty_batch_is_none():
    x, w, _ = operands()
    out = algosel.conv2d(x, w)
    out.untyped_storage().resize_(0)
    with pytest.raises(algosel.ArgumentError, match=r"out, of shape .* was freed"):
        algosel.conv2d(x, w, out=out)
    assert algosel.conv2d(torch.empty(0, 4, 7, 6), w).shape == (0, 6, 5, 4)
