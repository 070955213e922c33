"""The compiler back end through all of Inductor. Most graphs fuse whole, so that little C++ is compiled."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch._dynamo.utils import counters  # noqa: E402
from torch._inductor import config  # noqa: E402
from torch._inductor.custom_graph_pass import CustomGraphPass  # noqa: E402
from torch._inductor.utils import fresh_cache, run_and_get_code  # noqa: E402

import algosel  # noqa: E402
from algosel.selection import WITHOUT_TRANSFORMS  # noqa: E402
from algosel.torch import compiler  # noqa: E402
from algosel.torch.compiler import emitting, layouts, rewrite  # noqa: E402
from tests.support.compiling import Net, assert_alike, batch_norm, conv  # noqa: E402

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _channels_first_and_in_place(monkeypatch, no_known_losses):
    monkeypatch.setattr(layouts, "choose", lambda *arguments: "nchw")
    monkeypatch.setattr(emitting, "_IN_PLACE_SHARE", 0)
    monkeypatch.setattr(rewrite, "_MOST_SLOWDOWN", 1e4)
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def block(norm):
    return Net(lambda m, x: (m.norm(m.b(x)) + m.a(x)).relu(), a=conv(4, 12), b=conv(4, 12), norm=norm)


def test_a_cached_frozen_graph_serves_other_weights_and_other_sizes():
    counters.clear()
    with fresh_cache(), config.patch(freezing=True):
        for hits in range(2):
            torch.compiler.reset()
            model = block(batch_norm(12))
            compiled = torch.compile(model, backend="algosel", dynamic=True, mode="reduce-overhead")
            x, other = torch.randn(2, 4, 6, 5), torch.randn(3, 4, 7, 9)
            y, (code,) = run_and_get_code(compiled, x)
            assert_alike([y, compiled(other)], [model(x), model(other)])
            assert code.count("torch.ops.algosel.layer_in_place.default(") == 1 and "cpp_fused" not in code
            assert counters["inductor"]["fxgraph_cache_hit"] == hits


def test_two_biases_in_bfloat16_share_a_gradient(monkeypatch):
    monkeypatch.undo()
    model = Net(lambda m, x: (m.a(x) + m.b(x)).relu(), a=conv(64, 64), b=conv(64, 64))
    with torch.enable_grad(), torch.autocast("cpu"), algosel.options(algorithm=WITHOUT_TRANSFORMS):
        y = torch.compile(model, backend="algosel")(torch.randn(2, 64, 12, 10))
    gradient = torch.randn_like(y)
    found = torch.autograd.grad(y, [model.a.bias, model.b.bias], gradient)
    assert_alike(found, [(gradient.float() * (y > 0)).sum((0, 2, 3))] * 2, torch.bfloat16)
    assert found[0].data_ptr() != found[1].data_ptr()


def test_layers_that_freezing_packs_for_the_cpu_are_reported(monkeypatch):
    monkeypatch.undo()
    model, x = Net(lambda m, x: m.a(x), a=conv()), torch.randn(2, 4, 6, 5)
    with fresh_cache(), config.patch(freezing=True), pytest.warns(RuntimeWarning, match=r"on the CPU \(1\)"):
        torch.testing.assert_close(torch.compile(model, backend="algosel")(x), model(x))


class Watching(CustomGraphPass):
    def __init__(self):
        self.seen = set()

    def __call__(self, graph):
        self.seen |= {str(node.target) for node in graph.nodes}

    def uuid(self):
        return None


def test_a_users_passes_run_on_either_side_of_ours():
    joint, before, after = Watching(), Watching(), Watching()
    model, x = block(torch.nn.Identity()), torch.randn(2, 4, 6, 5)
    options = {"joint_custom_post_pass": joint, "post_grad_custom_post_pass": after}
    with config.patch(post_grad_custom_pre_pass=before):
        assert_alike(torch.compile(model, backend="algosel", options=options)(x), model(x))
        assert config.post_grad_custom_pre_pass is before and config.joint_custom_post_pass is None
    for each in (joint, before):
        assert "aten.relu.default" in each.seen and "algosel.layer.default" not in each.seen
    assert "algosel.layer.default" in after.seen and "aten.relu.default" not in after.seen


def test_an_unknown_option_is_refused_as_by_inductor():
    with pytest.raises(RuntimeError, match="Unexpected optimization option speed"):
        torch.compile(conv(), backend="algosel", options={"speed": 1})(torch.randn(2, 4, 6, 5))


def test_the_caches_key_follows_the_options_the_flags_and_the_model(monkeypatch):
    keys = [compiler._digest([]), compiler._digest([])]
    with algosel.options(algorithm="direct"):
        keys.append(compiler._digest([]))
    with torch.backends.cudnn.flags(enabled=False):
        keys.append(compiler._digest([]))
    monkeypatch.setenv("ALGOSEL_MODEL", str(ROOT / "tests/data/model_v5"))
    keys.append(compiler._digest([]))
    assert keys[0] == keys[1] and len(set(keys)) == 4


def test_importing_offers_the_entry_point_without_importing_dynamo():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    program = f"""
import sys, algosel.torch
assert "torch._dynamo" not in sys.modules
from torch._dynamo.backends import registry
assert registry._BACKENDS["algosel"].value == {declared["torch_dynamo_backends"]["algosel"]!r}
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
