"""`torch.compile(backend="algosel")` on a GPU, through all of Inductor."""

import copy
import logging

import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from torch._inductor import config  # noqa: E402

from algosel.torch.compiler import emitting  # noqa: E402
from tests.support.compiling import Net, assert_alike, batch_norm, conv  # noqa: E402

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of PyTorch"),
    pytest.mark.filterwarnings("error:algosel leaves"),
]


@pytest.fixture
def problems(caplog):
    """A function that gives those of the calls that the pass has made."""
    torch.manual_seed(0)
    torch.compiler.reset()
    with caplog.at_level(logging.INFO, "algosel.compile"):
        yield lambda: [record.args[0] for record in caplog.records if record.name == "algosel.compile"]


def blocks(m, x):
    x = F.relu(m.norm(m.a(F.pad(x, (1, 1, 1, 1)))) + m.b(x))
    y = m.down(F.gelu(m.up(F.layer_norm(m.c(x).permute(0, 2, 3, 1), (64,)))))
    return F.leaky_relu(m.last(x + y.permute(0, 3, 1, 2) * 0.5), 0.2)


@pytest.mark.parametrize(("mode", "batches"), [(None, (4, 6)), ("reduce-overhead", (4, 4, 4, 4))])
@torch.no_grad()
def test_a_frozen_network_is_fused_and_right(mode, batches, problems, monkeypatch):
    monkeypatch.setattr(emitting, "_IN_PLACE_SHARE", 0)
    layers = {"a": conv(32, 64, padding=0), "b": nn.Conv2d(32, 64, 1), "c": conv(64, 64, groups=64)}
    layers |= {
        "up": nn.Linear(64, 128),
        "down": nn.Linear(128, 64),
        "last": nn.ConvTranspose2d(64, 32, 4, 2, 1),
    }
    model = Net(blocks, norm=batch_norm(64), **layers).to(
        "cuda", torch.half, memory_format=torch.channels_last
    )
    compiled = torch.compile(model, backend="algosel", mode=mode, dynamic=len(set(batches)) > 1)
    with config.patch(freezing=True):
        for batch in batches:
            x = torch.randn(batch, 14, 14, 32, device="cuda", dtype=torch.half).permute(0, 3, 1, 2)
            assert_alike(compiled(x), model(x), torch.half)
    fused = [(each.activation, each.residual) for each in problems()]
    assert fused[:5] == [(None, False), ("relu", True), (None, False), ("gelu", False), (None, True)]
    assert fused[5:] == [("leaky_relu(0.2)", False)]


def test_training_under_autocast_runs_three_directions(problems):
    model = nn.Sequential(conv(32, 64, bias=False), batch_norm(64), nn.SiLU(), conv(64, 32, stride=2)).cuda()
    x, gradients = torch.randn(4, 32, 16, 16, device="cuda", requires_grad=True), []
    for each in (torch.compile(copy.deepcopy(model), backend="algosel"), model):
        # A cached compilation would not report its layers.
        with torch._functorch.config.patch(enable_autograd_cache=False):
            with torch.autocast("cuda", torch.bfloat16):
                loss = each(x).float().square().sum()
            gradients.append([part.flatten() for part in torch.autograd.grad(loss, [x, *each.parameters()])])
    assert_alike(*gradients, torch.bfloat16)
    assert sorted(each.direction for each in problems()) == sorted(
        ["forward", "input_grad", "weight_grad"] * 2
    )
