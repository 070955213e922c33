"""The compiler pass against eager results, and what it fuses. See also test_compiler_inductor.py."""

import copy
import logging
import random
from contextlib import nullcontext
from functools import partial

import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from torch._inductor.fx_passes.reinplace import reinplace_inplaceable_ops_core  # noqa: E402

import algosel  # noqa: E402
from algosel.torch.compiler import costs, emitting, layouts, operators, rewrite  # noqa: E402
from tests.support import fake_compiler  # noqa: E402
from tests.support.compiling import TOLERANCES, Net, assert_alike, batch_norm, conv, without_code_generation  # noqa: E402

pytestmark = pytest.mark.usefixtures("no_known_losses")

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "relu6": F.relu6,
    "silu": F.silu,
    "gelu": F.gelu,
    "hardswish": F.hardswish,
    "leaky_relu": F.leaky_relu,
    "leaky_relu(0.2)": partial(F.leaky_relu, negative_slope=0.2),
    "leaky_relu(-1.5)": partial(F.leaky_relu, negative_slope=-1.5),
}


@torch.no_grad()
def check(model, *inputs, freezing=True, dtype=torch.float32):
    inputs = inputs or [torch.randn(2, 4, 6, 5)]
    expected = copy.deepcopy(model)(*inputs)
    with without_code_generation(freezing) as graphs:
        assert_alike(torch.compile(model, backend="algosel", fullgraph=True)(*inputs), expected, dtype)
    return graphs


@pytest.fixture(autouse=True)
def _same_on_every_machine(monkeypatch):
    """What is fused must not depend on the times that this CPU's model predicts."""
    monkeypatch.setattr(rewrite, "_MOST_SLOWDOWN", 1e4)
    torch.manual_seed(0)


@pytest.fixture
def force_layout(monkeypatch):
    return lambda layout: monkeypatch.setattr(layouts, "choose", lambda *arguments: layout)


class Block(nn.Module):
    """A random layer that keeps its input's shape, amid a random choice of what the pass fuses."""

    def __init__(self, rng, rank, channels, activation):
        super().__init__()
        taps, dilation, transposed = rng.choice([1, 3, 3, 4]), rng.choice([1, 2]), rng.random() < 0.3
        taps -= transposed and taps == 4
        reach = dilation * (taps - 1)
        is_explicit = not transposed and (reach % 2 or rng.random() < 0.3)
        self.zeros = [reach // 2, reach - reach // 2] * rank if is_explicit and reach else None
        self.layer = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")(
            channels,
            channels,
            taps,
            padding=0 if is_explicit else reach // 2,
            dilation=dilation,
            groups=rng.choice([1, 1, 2, channels]),
            bias=rng.random() < 0.5,
        )
        self.norm = batch_norm(channels, rank) if rng.random() < 0.6 else nn.Identity()
        self.scale = nn.Parameter(torch.rand(channels, *[1] * rank) + 0.5) if rng.random() < 0.3 else None
        self.adds, self.activate = rng.choice([None, "left", "right"]), ACTIVATIONS[activation]
        self.epilogue = activation, self.adds is not None

    def forward(self, x):
        y = self.norm(self.layer(F.pad(x, self.zeros) if self.zeros else x))
        y = y if self.scale is None else self.scale.to(y.dtype) * y / 2 - 0.25
        return self.activate(y if self.adds is None else x + y if self.adds == "left" else y + x)


@pytest.mark.parametrize("seed", range(8))
def test_random_blocks_become_one_call_each(seed, force_layout):
    rng, rank, dtype = random.Random(seed), seed % 3 + 1, [*TOLERANCES, "autocast"][seed % 4]
    blocks = [Block(rng, rank, 6, name) for name in rng.sample(list(ACTIVATIONS), 4)]
    model, x = nn.Sequential(*blocks).eval(), torch.randn(rng.choice([1, 2]), 6, *[5, 6, 4][:rank])
    force_layout(rng.choice(["nchw", "nhwc"]))
    if dtype == "autocast":
        with torch.autocast("cpu", torch.bfloat16):
            graphs = check(model, x.bfloat16(), dtype=torch.bfloat16)
    else:
        graphs = check(model.to(dtype), x.to(dtype), dtype=dtype)
    assert graphs.epilogues == [block.epilogue for block in blocks]
    assert not graphs.others


UNFUSED = {
    "a second user": (lambda m, x: (F.relu(y := m.a(x)), y), (None, False)),
    "a second user of the sum": (lambda m, x: (F.relu(y := m.a(x) + x), y), (None, True)),
    "a second user inside silu": (lambda m, x: ((y := m.a(x)) * (gate := y.sigmoid()), gate), (None, False)),
    "a broadcast residual": (lambda m, x: F.relu(m.a(x) + x[:1]), (None, False)),
    "a residual that broadcasts the layer": (lambda m, x: m.a(x[:1]) + x, (None, False)),
    "a scaled residual": (lambda m, x: torch.add(m.a(x), x, alpha=2), (None, False)),
    "a residual of another dtype": (lambda m, x: m.a(x) + x.double(), (None, False)),
    "a subtracted layer": (lambda m, x: 1 - m.a(x), (None, False)),
    "the layer twice": (lambda m, x: (y := m.a(x)) + y, (None, False)),
    "a scale after the residual": (lambda m, x: (m.a(x) + x) * 2, (None, True)),
    "a residual after the activation": (lambda m, x: F.relu(m.a(x)) + x, ("relu", False)),
    "a scale for each column": (lambda m, x: m.a(x[..., :4]) * m.a.bias, (None, False)),
    "another clamp": (lambda m, x: F.hardtanh(m.a(x), -1, 6), (None, False)),
    "gelu by tanh": (lambda m, x: F.gelu(m.a(x), approximate="tanh"), (None, False)),
    "a narrower type between": (lambda m, x: F.relu(m.a(x).to(torch.int8)).float(), (None, False)),
    "padding with ones": (lambda m, x: m.a(F.pad(x, (1, 1, 1, 1), value=1.0)), (None, False)),
    "padding on one side": (lambda m, x: m.a(F.pad(x, (2, 0, 0, 0))), (None, False)),
    "padded channels": (lambda m, x: m.a(F.pad(x[:, :2], (0, 0, 0, 0, 1, 1))), (None, False)),
}


@pytest.mark.parametrize("name", UNFUSED)
def test_what_cannot_be_proved_stays_apart(name):
    function, epilogue = UNFUSED[name]
    graphs = check(Net(function, a=conv()))
    assert graphs.epilogues == [epilogue] and graphs.others


def test_batch_norm_in_training_mode_stays_apart():
    graphs = check(nn.Sequential(conv(), batch_norm(4), nn.ReLU()).train())
    assert graphs.epilogues == [(None, False)] and graphs.others["var_mean"] == 1


@pytest.mark.parametrize(("data", "weights", "scale"), [(1e-3, 100, 1e4), (1e3, 1, 1e-6)])
def test_a_scale_that_takes_the_filters_out_of_range_stays_apart(data, weights, scale):
    model = Net(lambda m, x: m.a(x) * scale, a=conv(bias=False)).half()
    model.a.weight.data.mul_(weights)
    assert check(model, torch.randn(2, 4, 6, 5).half() * data, dtype=torch.float16).others == {"mul": 1}


@pytest.mark.parametrize("step", [lambda y: torch.where(y > 0, y, y * 1e39), lambda y: y - 1e39])
def test_a_number_beyond_float32_stays_apart(step):
    model = Net(lambda m, x: step(m.a(x)).clamp_min(-1), a=conv())
    assert check(model).epilogues == [(None, False)]


def test_a_layer_that_is_applied_twice_keeps_one_copy_of_its_folded_weights():
    model = Net(lambda m, x: m.norm(m.a(m.norm(m.a(x)))), a=conv(), norm=batch_norm(4))
    (module,) = check(model)
    assert sorted(each.shape for each in module.buffers()) == [(1, 4), (4, 4, 3, 3)]


def test_without_freezing_weights_are_read_in_every_call():
    model, x = (
        Net(lambda m, x: F.relu(m.b(m.norm(m.a(x))) + x), a=conv(), norm=batch_norm(4), b=conv()),
        torch.randn(2, 4, 6, 5),
    )
    with without_code_generation(freezing=False) as graphs, torch.no_grad():
        compiled = torch.compile(model, backend="algosel")
        for _ in range(2):
            assert_alike(compiled(x), model(x))
            for parameter in model.parameters():
                parameter.normal_()
    assert graphs.epilogues == [(None, False), ("relu", True)]
    assert not any(recipe.keeps_filters for recipe, _ in graphs.calls)


def test_the_sum_of_two_layers_is_the_residual_of_the_later_and_is_overwritten(monkeypatch):
    def function(m, x):
        y = F.relu(m.a(x) + m.b(x))
        z = m.d(m.c(y)) + y  # `y` is read again below, and `z` is the next layer's input
        return m.e(z) + z, y.sum()

    monkeypatch.setattr(emitting, "_IN_PLACE_SHARE", 0)
    graphs = check(Net(function, **{name: conv() for name in "abcde"}))
    assert graphs.epilogues == [(None, False), ("relu", True), (None, False), (None, True), (None, True)]
    assert graphs.others == {"auto_functionalized": 1, "sum": 1}


def test_linear_layers_on_channels_last_images_are_convolutions_if_something_fuses():
    def function(m, x):
        y = m.down(F.gelu(m.up(m.norm(m.a(x).permute(0, 2, 3, 1)))))
        return m.plain((y.permute(0, 3, 1, 2) * m.gamma.reshape(1, -1, 1, 1) + x).permute(0, 2, 3, 1))

    linear = {"up": nn.Linear(4, 12), "down": nn.Linear(12, 4, bias=False), "plain": nn.Linear(4, 3)}
    model = Net(
        function, a=conv(groups=4), norm=nn.LayerNorm(4), gamma=nn.Parameter(torch.randn(4)), **linear
    )
    graphs = check(model, torch.randn(2, 4, 4, 4).contiguous(memory_format=torch.channels_last))
    assert graphs.epilogues == [(None, False), ("gelu", False), (None, True)]
    assert graphs.others["addmm"] == 1 and all(recipe.strict for recipe, _ in graphs.calls)


@pytest.mark.parametrize(
    ("sides", "factors", "mode", "is_faster", "stride"),
    [
        ((5, 3), 2, "nearest", True, (2, 2)),
        ((7,), 2, "nearest-exact", True, (2,)),
        ((2, 3, 4), (1, 2, 2), "nearest", True, (1, 2, 2)),
        ((5, 3), 2, "nearest", False, (1, 1)),
        ((5, 3), 3, "nearest", True, (1, 1)),
        ((5, 5), 2.3, "nearest", True, (1, 1)),
    ],
)
def test_doubling_folds_into_a_transposed_layer_if_that_is_faster(
    sides, factors, mode, is_faster, stride, monkeypatch
):
    def time_us(self, layer):
        return 1.0 if (layer.recipe.function == "conv_transpose") == is_faster else 1e6

    monkeypatch.setattr(costs.Costs, "time_us", time_us)
    layer = getattr(nn, f"Conv{len(sides)}d")(4, 6, 3, padding=1, groups=2)
    model = nn.Sequential(
        nn.Upsample(scale_factor=factors, mode=mode), layer, batch_norm(6, len(sides)), nn.SiLU()
    )
    graphs = check(model.eval().half(), torch.randn(2, 4, *sides).half(), dtype=torch.float16)
    ((recipe, _),) = graphs.calls
    assert (recipe.stride, recipe.activation) == (stride, "silu")
    assert bool(graphs.others) == (2 not in stride)


@pytest.mark.parametrize("faster", ["nchw", "nhwc"])
def test_the_predicted_layout_is_chosen_and_results_keep_their_strides_and_aliases(faster, monkeypatch):
    def function(m, x):
        y = m.b(m.a(x))
        return *y.chunk(2, 1), y, m.a(x * 2).as_strided((3, 7), (11, 2), 5) + 1, m.b(x).view(2, -1)

    monkeypatch.setattr(costs.Costs, "time_us", lambda self, layer: 1 + 1e6 * (layer.recipe.layout != faster))
    assert {recipe.layout for recipe, _ in check(Net(function, a=conv(), b=conv())).calls} == {faster}


def test_inductor_does_not_update_in_place_what_a_layer_has_yet_to_read(force_layout):
    def function(m, x, rows):
        z = m.a(y := x.exp())
        y[rows] = 0.0
        return z + y  # moves the layer to after the update

    force_layout("nhwc")
    graphs = check(Net(function, a=conv()), torch.randn(2, 4, 6, 5), torch.tensor([1]))
    reinplace_inplaceable_ops_core(graphs[0].graph)
    assert graphs.epilogues == [(None, True)] and "index_put" in graphs.others


def test_strides_stay_pinned_where_a_layer_has_the_same_array_stored_its_own_way(force_layout):
    force_layout("nhwc")
    (module,) = check(Net(lambda m, x: (m.a((y := x.exp())[:1]), y.view(torch.int32)), a=conv()))
    (view,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.dtype)
    assert view.args[0].target is operators.DENSE


def test_a_fusion_that_only_a_slow_kernel_takes_is_not_made(monkeypatch):
    monkeypatch.setattr(costs.Costs, "time_us", lambda self, layer: 1e6 if layer.recipe.activation else 1)
    assert check(Net(lambda m, x: F.relu(m.a(x) + x), a=conv())).epilogues == [(None, True)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_runs_all_three_directions(dynamic, force_layout):
    force_layout("nhwc")
    up = nn.ConvTranspose2d(6, 2, 3, 2, 1, 1, groups=2)
    model = nn.Sequential(conv(4, 6, stride=2), nn.ReLU(), conv(6, 6, bias=False), batch_norm(6), up)
    with without_code_generation() as graphs:
        compiled = torch.compile(model, backend="algosel", dynamic=dynamic)
        for size in [(3, 4, 9, 7), (5, 4, 11, 13)][: 1 + dynamic]:
            x = torch.randn(size, requires_grad=True)
            ours, theirs = (
                torch.autograd.grad(each(x).square().sum(), [x, *model.parameters()])
                for each in (compiled, model)
            )
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    functions = [recipe.function for recipe, _ in graphs.calls]
    assert [functions.count(each) for each in ("conv", "conv_transpose", "conv_input", "conv_weight")] == [
        3,
        1,
        2,
        3,
    ]
    assert not graphs.others.keys() & {"convolution", "convolution_backward"}


@torch.no_grad()
def test_reading_a_dynamic_size_does_not_keep_a_layer_from_fusing():
    def function(m, x):
        n, _, h, w = (y := m.a(x)).shape
        return m.up(m.norm(y).relu().permute(0, 2, 3, 1)).relu().reshape(n, h * w, -1)

    model = Net(function, a=conv(stride=2), norm=batch_norm(4), up=nn.Linear(4, 6))
    with without_code_generation() as graphs:
        compiled = torch.compile(model, backend="algosel", dynamic=True)
        for x in (torch.randn(2, 4, 9, 7), torch.randn(3, 4, 12, 15)):
            assert_alike(compiled(x), model(x))
    assert graphs.epilogues == [("relu", False)] * 2 and "convolution" not in graphs.others


BY_CHANCE = {
    "a linear layer's pixels": (
        lambda m, x: m.up(m.a(x).permute(0, 2, 3, 1).reshape(-1, 4)).reshape(2, 6, -1, 8).relu(),
        [[(2, 4, 6, 5)], [(2, 4, 3, 10)]],
    ),
    "same padding": (
        lambda m, x, w: F.conv2d(F.pad(x, (1, 2, 1, 2)), w),
        [[(2, 3, 9, 8), (5, 3, 4, 4)], [(2, 3, 9, 8), (5, 3, 6, 6)]],
    ),
}


@pytest.mark.parametrize("name", BY_CHANCE)
@torch.no_grad()
def test_dynamic_sizes_that_fit_a_fusion_in_the_first_call_need_not_in_the_next(name):
    function, calls = BY_CHANCE[name]
    model = Net(function, a=conv(), up=nn.Linear(4, 8))
    with without_code_generation():
        compiled = torch.compile(model, backend="algosel", dynamic=True)
        for shapes in calls:
            inputs = [torch.randn(each) for each in shapes]
            assert_alike(compiled(*inputs), model(*inputs))


def test_in_training_views_of_one_array_keep_its_strides(force_layout):
    force_layout("nhwc")
    model, x = Net(lambda m, x: ((y := m.a(x))[:, 1:], y.flatten(1)), a=conv()), torch.randn(2, 4, 6, 5)
    with without_code_generation():
        assert_alike(torch.compile(model, backend="algosel")(x), model(x))


@pytest.mark.parametrize("mode", ["wait", "never"])
@torch.no_grad()
def test_the_pass_compiles_what_the_first_call_launches_unless_that_is_forbidden(mode, monkeypatch, tmp_path):
    written, before_call = fake_compiler.pose_as_gpu(monkeypatch), []
    nvrtc, emit = fake_compiler.Compiler(monkeypatch, tmp_path), emitting.emit
    nvrtc.close()  # so that it holds no thread back
    monkeypatch.setattr(costs, "_gpu", lambda layer: 0)
    monkeypatch.setattr(emitting, "emit", lambda *given: before_call.extend(nvrtc.built) or emit(*given))
    model = nn.Sequential(conv(16, 32), nn.ReLU(), conv(32, 32, groups=32)).half()
    outcome = nullcontext() if mode == "wait" else pytest.raises(algosel.BackendError, match="never")
    with without_code_generation(freezing=False), algosel.options(compile=mode), outcome:
        torch.compile(model, backend="algosel")(torch.randn(2, 16, 9, 9).half())
    assert before_call == nvrtc.built and bool(before_call) == bool(written) == (mode == "wait")


def test_a_frozen_layer_remembers_a_thousand_sizes(monkeypatch):
    w, recipe = torch.ones(1, 1, 1), operators.Recipe("conv", (1,), (0,), (1,), 1, keeps_filters=True)
    inputs = [torch.ones(1, 1, length) for length in range(1, 1001)]
    with algosel.options(algorithm="direct"):
        for x in inputs:
            operators.LAYER(x, w, None, None, recipe.text(), [])
        monkeypatch.delattr("algosel.dispatch.dispatcher.read_request")  # which only a new kind needs
        assert all(torch.equal(operators.LAYER(x, w, None, None, recipe.text(), []), x) for x in inputs)


def test_a_recipe_fits_into_a_string_literal_of_the_cpp_wrapper():
    recipe = operators.Recipe("conv", (1,), "same", (2,), 3, activation="leaky_relu(0.2)", strict=True)
    assert operators.recipe_of(recipe.text()) == recipe and not set(recipe.text()) & set('"\\')


def test_refusals_stay_with_pytorch_and_say_why(caplog):
    model = Net(lambda m, x: m.b(m.a(x).double()), a=conv(), b=conv().double())
    with caplog.at_level(logging.INFO, "algosel.compile"), pytest.warns(RuntimeWarning, match=r"dtype \(1\)"):
        graphs = check(model)
    assert len(graphs.calls) == graphs.others["convolution"] == 1
    ours, theirs = caplog.messages
    assert ours.startswith("2x4x6x5 * 4x4x3x3 padding 1 fp32")
    assert theirs == "2x4x6x5 * 4x4x3x3 float64 on cpu: PyTorch (no fast kernel for the dtype)"


@pytest.mark.parametrize("algorithm", [None, "direct"])
def test_the_cpu_is_pytorchs_unless_an_algorithm_is_named(algorithm, monkeypatch):
    monkeypatch.undo()
    warning = nullcontext() if algorithm else pytest.warns(RuntimeWarning, match="faster on the CPU")
    with algosel.options(algorithm=algorithm), warning:
        graphs = check(nn.Sequential(nn.ConvTranspose2d(4, 4, 3), batch_norm(4)).eval())
    assert len(graphs.calls) == bool(algorithm)


def test_enable_works_once_the_back_end_is_imported():
    with algosel.torch.enable() as routing, torch.no_grad():
        conv()(torch.randn(2, 4, 6, 5))
    assert [route.calls for route in routing.routes] == [1] and routing.compilations == 0
