"""The public functions on CPU tensors, beside `torch.nn.functional.conv2d`."""

import itertools

import pytest

import algosel
from algosel.backends.arrays import library_of
from algosel.dispatch.layouts import suggested_layout

torch = pytest.importorskip("torch")
F = torch.nn.functional


def operands(x=(2, 4, 7, 6), w=(6, 4, 3, 3), **options):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, **options) for shape in (x, w, w[:1])]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


CASES = [
    ((2, 4, 7, 6), (6, 4, 3, 3), {"padding": "valid"}),
    ((2, 4, 7, 6), (6, 2, 2, 4), {"padding": "same", "groups": 2, "dilation": (3, 1)}),
    ((4, 7, 6), (6, 4, 2, 3), {"padding": "same"}),
    ((2, 4, 7, 6), (4, 1, 3, 2), {"padding": (5, 0), "stride": [2], "groups": 4}),
    ((0, 4, 7, 6), (6, 4, 3, 3), {}),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("activation", [None, "relu", "relu6", "silu", "gelu"])
@pytest.mark.parametrize(("x", "w", "arguments"), CASES)
def test_results_and_gradients(x, w, arguments, activation):
    leaves = operands(x, w, requires_grad=True)
    with torch.no_grad():  # a cached call must not hide the need for a gradient
        plain = algosel.conv2d(*leaves, **arguments, activation=activation)
    actual = algosel.conv2d(*leaves, **arguments, activation=activation)
    expected = F.conv2d(*leaves, **arguments)
    expected = getattr(F, activation)(expected) if activation else expected
    assert torch.equal(plain, actual) and not plain.requires_grad
    assert_close(actual, expected)
    weights = torch.rand_like(expected)
    assert_close(*(torch.autograd.grad(y, leaves, weights) for y in (actual, expected)))


def test_second_derivatives_and_a_result_changed_in_place():
    x, w, _ = operands(requires_grad=True)

    def penalty(y):
        (slope,) = torch.autograd.grad(y.mul_(0.5).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().mean(), w)

    assert_close(penalty(algosel.conv2d(x, w, activation="silu")), penalty(F.silu(F.conv2d(x, w))))


def test_gradients_reach_the_weights_that_were_prepared():
    x, w, bias = operands()
    layer = algosel.prepare(w.requires_grad_(), bias)
    expected = torch.autograd.grad(F.conv2d(x, w, bias).sum(), w)
    for _ in range(2):
        assert_close(torch.autograd.grad(layer(x).sum(), w), expected)


def test_the_layout_read_from_strides_is_pytorchs():
    for shape in itertools.product((1, 2), repeat=4):
        for order, step in itertools.product(itertools.permutations(range(4)), (1, 2)):
            tensor = torch.empty(*shape[:3], shape[3] * step)[..., ::step].permute(order)
            for each in (tensor, tensor[0], tensor.expand([2 * (size == 1) or -1 for size in tensor.shape])):
                batched = each if each.ndim == 4 else each.unsqueeze(0)
                expected = torch.ops.aten.is_strides_like_format(batched, torch.channels_last)
                assert (suggested_layout(library_of("x", each).view("x", each)) == "nhwc") == expected


@pytest.mark.parametrize(
    "formats", list(itertools.product([torch.contiguous_format, torch.channels_last], repeat=2))
)
@pytest.mark.parametrize("shapes", [((2, 4, 5, 5), (6, 4, 1, 1)), ((2, 1, 5, 5), (6, 1, 3, 3))])
def test_the_result_has_pytorchs_strides(shapes, formats):
    x, w = (each.clone(memory_format=form) for each, form in zip(operands(*shapes), formats, strict=False))
    expected = F.conv2d(x, w)
    for actual in (algosel.conv2d(x, w), algosel.prepare(w)(x)):
        assert_close(actual, expected)
        assert actual.stride() == expected.stride()


def test_autocast():
    x, w, bias = operands(requires_grad=True)
    layer = algosel.prepare(w, bias)
    with torch.no_grad():
        algosel.conv2d(x, w, bias), layer(x)
    with torch.autocast("cpu"):
        expected, actual = F.conv2d(x, w, bias), algosel.conv2d(x, w, bias)
        with torch.no_grad():
            assert torch.equal(algosel.conv2d(x, w, bias), actual) and torch.equal(layer(x), actual)
        assert algosel.explain(x, w).problem.precision == "bf16"
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), w) for y in (actual, expected)))


def test_both_forms_of_the_tf32_setting_change_the_cache_key():
    x, w, _ = operands()
    library, cudnn = library_of("x", x), torch.backends.cudnn
    keys = {}
    changes = [(cudnn, "allow_tf32", False, False), (cudnn, "allow_tf32", True, True)]
    if hasattr(cudnn, "conv"):
        changes += [
            (cudnn.conv, "fp32_precision", "ieee", False),
            (cudnn.conv, "fp32_precision", "tf32", True),
        ]
    try:
        for holder, name, value, allowed in changes:
            setattr(holder, name, value)
            assert library.allows_tf32() == allowed == keys.setdefault(library.signature(x, w, None), allowed)
            assert algosel.explain(x, w).problem.precision == "fp32"  # the setting is not about the CPU
    finally:
        cudnn.allow_tf32 = True


@pytest.mark.filterwarnings("ignore")
def test_what_would_be_silently_wrong_is_refused_even_after_a_plain_call():
    x, w, _ = operands()
    algosel.conv2d(x, w)

    def layer(x):
        return algosel.conv2d(x, w)

    def dual():
        with torch.autograd.forward_ad.dual_level():
            layer(torch.autograd.forward_ad.make_dual(x, x.clone()))

    for message, attempt in [
        ("torch.func", lambda: torch.vmap(layer)(x[None])),
        ("torch.func", lambda: torch.func.jvp(layer, (x,), (x,))),
        ("torch.func", lambda: torch.func.functionalize(layer)(x)),
        ("dual tensor", dual),
        ("jit.trace", lambda: torch.jit.trace(layer, x)),
        ("make_fx", lambda: torch.fx.experimental.proxy_tensor.make_fx(layer)(x)),
        ("dense tensor", lambda: layer(x.to_sparse())),
        ("is on meta", lambda: layer(x.to("meta"))),
        ("input is a NumPy array but weight is a torch tensor", lambda: layer(x.numpy())),
    ]:
        with pytest.raises(algosel.ArgumentTypeError, match=message):
            attempt()


def test_a_compiled_function_calls_a_prepared_one_at_a_graph_break():
    x, w, _ = operands(requires_grad=True)
    layer = algosel.prepare(w)
    compiled = torch.compile(lambda x: layer(x.flip(3)) + 1, backend="eager")
    for image in (x, x, x[:, :, 1:]):
        actual, expected = compiled(image), F.conv2d(image.flip(3), w) + 1
        assert_close(actual, expected)
        assert_close(*(torch.autograd.grad(y.sum(), w) for y in (actual, expected)))


@pytest.mark.parametrize("which", range(3))
def test_a_lazily_negated_view_is_read_with_its_sign(which):
    arrays = [each.imag for each in operands((1, 1, 1, 1), (1, 1, 1, 1), dtype=torch.complex64)]
    algosel.conv2d(*arrays)
    arrays[which] = torch.complex(arrays[which], arrays[which]).conj().imag
    assert_close(algosel.conv2d(*arrays), F.conv2d(*arrays))


def test_a_subclass_comes_back_as_it_does_from_pytorch():
    class Marked(torch.Tensor):
        pass

    x, w, _ = operands()
    assert type(algosel.conv2d(x.as_subclass(Marked), w)) is type(F.conv2d(x.as_subclass(Marked), w))
    assert type(algosel.conv2d(torch.nn.Parameter(x, False), w)) is torch.Tensor


def test_out_and_autograd():
    x, w, _ = operands()
    out = algosel.conv2d(x, w)
    product = out * torch.ones((), requires_grad=True)
    algosel.conv2d(x, w, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
    with pytest.raises(algosel.ArgumentError, match="out requires a gradient"):
        algosel.conv2d(x, w, out=product)
    with pytest.raises(algosel.ArgumentError, match="out cannot be used"):
        algosel.conv2d(x, w.requires_grad_(), out=out)


@pytest.mark.parametrize("which", range(3))
def test_a_guarded_call_does_not_stand_in_for_other_tensors_of_its_shapes(which):
    plain = operands(x=(3, 4, 5, 5), w=(7, 4, 2, 2))
    for _ in range(3):
        algosel.conv2d(*plain)

    def replaced(tensor):
        return [*plain[:which], tensor, *plain[which + 1 :]]

    strided = replaced(torch.randn(*plain[which].shape, 2)[..., 0])
    assert_close(algosel.conv2d(*strided), F.conv2d(*strided))
    assert algosel.conv2d(*replaced(plain[which].clone().requires_grad_())).requires_grad
    with torch.autocast("cpu"):
        assert algosel.conv2d(*plain).dtype == torch.bfloat16
    for wrong in (plain[which].double(), plain[which].to("meta")):
        with pytest.raises(algosel.AlgoselError):
            algosel.conv2d(*replaced(wrong))
