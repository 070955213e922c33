"""`residual=` in direct calls on the CPU, beside PyTorch."""

from functools import partial

import numpy as np
import pytest

import algosel
from algosel import dispatch
from algosel.algorithms.cpu import epilogue
from algosel.dispatch.dispatcher import Dispatcher
from algosel.problem import ACTIVATIONS

torch = pytest.importorskip("torch")
calls = pytest.importorskip("tests.support.residual_calls")
F = torch.nn.functional
BOUNDS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float64: 1e-13}
EVERY_PAIR = range(6 * len(ACTIVATIONS))  # of a function and an activation


@pytest.fixture
def layer():
    """An input, a weight and a residual for `padding=1`."""
    torch.manual_seed(0)
    return torch.randn(2, 3, 5, 4), torch.randn(3, 3, 3, 3), torch.randn(2, 3, 5, 4)


def expected(x, w, residual):
    return F.conv2d(x.double(), w.double(), padding=1) + residual


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
def test_random_calls_into_a_new_array_and_into_the_residual(dtype):
    for seed in range(2 * len(EVERY_PAIR)):
        case = calls.drawn(seed, dtype)
        exact, residual = case.exact(), case.arrays[3]
        before = residual.clone()
        y = case.ours(*case.arrays)
        calls.assert_near(y, exact, BOUNDS[dtype])
        assert y.dtype == dtype and torch.equal(residual, before)
        assert case.ours(*case.arrays, out=residual) is residual
        assert torch.equal(residual, y), seed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_numpy_arrays(dtype):
    for case in (calls.drawn(seed, dtype) for seed in EVERY_PAIR):
        y = case.ours(*case.converted(torch.Tensor.numpy))
        calls.assert_near(torch.from_numpy(y), case.exact(), BOUNDS[dtype])


@pytest.mark.parametrize("dtype", ["int32", "complex64"])
def test_integers_and_complex_numbers(dtype):
    x = np.arange(6).reshape(1, 1, 2, 3).astype(dtype)
    assert np.array_equal(algosel.conv2d(x, np.full((1, 1, 1, 1), 2, dtype), residual=x), 3 * x)
    for activation in ("hardswish", "leaky_relu"):
        with pytest.raises(algosel.ArgumentError, match=f"activation, for {dtype} data"):
            algosel.conv2d(x, x, activation=activation)


def test_a_residual_that_only_speaks_dlpack(layer):
    x, w, residual = (each.numpy() for each in layer)

    class Foreign:
        def __dlpack__(self, **keywords):
            return residual.__dlpack__(**keywords)

        def __dlpack_device__(self):
            return residual.__dlpack_device__()

    y = algosel.conv2d(x, w, padding=1, residual=Foreign())
    calls.assert_near(torch.from_numpy(y), expected(*layer), 1e-5)


def derivatives(function, case, second):
    arrays = case.converted(lambda each: each.detach().requires_grad_())
    leaves, y = [each for each in arrays if each is not None], function(*arrays)
    first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=second)
    return (
        y,
        *first,
        *(torch.autograd.grad(sum(each.sin().sum() for each in first), leaves) if second else ()),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("seed", EVERY_PAIR)
def test_first_and_second_derivatives(seed, dtype):
    case = calls.drawn(seed, dtype)
    ours, stock = derivatives(case.ours, case, True), derivatives(case.stock, case, True)
    for one, other in zip(ours, stock, strict=True):
        calls.assert_near(one, other.double(), 300 * BOUNDS[dtype])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_residual_alone_may_need_a_gradient(activation, layer):
    x, w, residual = layer
    case = calls.Case("conv2d", {"padding": 1}, activation, [x, w, None, residual])
    case.ours(*case.arrays)  # so that a call without a gradient is known
    residual.requires_grad_()
    ours, stock = (torch.autograd.grad(f(*case.arrays).sum(), residual) for f in (case.ours, case.stock))
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-4)
    with pytest.raises(algosel.ArgumentError, match="or residual requires a gradient"):
        case.ours(*case.arrays, out=residual)


@pytest.mark.parametrize("seed", [1, 5, 6, 9, 10, 14])
def test_in_a_compiled_graph(seed):
    case = calls.drawn(seed)
    torch.compiler.reset()
    compiled = torch.compile(case.ours, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*case.arrays), case.ours(*case.arrays))
    ours, stock = derivatives(compiled, case, False), derivatives(case.stock, case, False)
    torch.testing.assert_close(ours, stock, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("slope", [0.2, 0.0, -0.5])
def test_the_operator_takes_any_slope_and_has_its_derivative(slope, layer):
    pytest.importorskip("algosel.torch.operators")
    x, w, residual = arrays = [each.requires_grad_() for each in layer]
    window, form = ([1, 1], [1, 1], [1, 1], 1), ("conv", 2, None, None)
    arguments = x, w, None, *window, f"leaky_relu({slope})", None, None, None, *form, residual
    ours, stock = torch.ops.algosel.convolution(*arguments), F.leaky_relu(expected(*arrays), slope).float()
    ours, stock = ((y, *torch.autograd.grad(y.sin().sum(), arrays)) for y in (ours, stock))
    torch.testing.assert_close(ours, stock, rtol=1e-3, atol=1e-3)


def test_autocast_casts_the_residual_as_it_does_the_bias(layer):
    x, w, residual = layer
    with torch.autocast("cpu", torch.bfloat16):
        y = algosel.conv2d(x, w, padding=1, residual=residual)
    assert torch.equal(y, algosel.conv2d(x.bfloat16(), w.bfloat16(), padding=1, residual=residual.bfloat16()))


def test_a_prepared_function_and_explain(layer):
    x, w, residual = layer
    f, exact = algosel.prepare(w, padding=1, activation="leaky_relu"), F.leaky_relu(expected(*layer))
    calls.assert_near(f(x, residual=residual), exact, 1e-5)
    calls.assert_near(f(x), F.leaky_relu(expected(x, w, 0)), 1e-5)
    assert f(x, residual=residual, out=residual) is residual
    calls.assert_near(residual, exact, 1e-5)
    problem = algosel.explain(x, w, padding=1, residual=residual).problem
    assert problem.residual
    with pytest.raises(algosel.ArgumentError, match="residual cannot be given beside a Problem"):
        algosel.explain(problem, residual=residual)


@pytest.mark.parametrize("shift", [-7, -1, 1, 60])
def test_out_may_overlap_a_part_of_the_residual(shift, layer):
    x, w, values = layer
    memory = torch.zeros(3 * values.numel())
    residual, out = (memory[at : at + values.numel()].view(values.shape) for at in (100, 100 + shift))
    algosel.conv2d(x, w, padding=1, residual=residual.copy_(values), out=out)
    calls.assert_near(out, expected(*layer), 1e-5)


def test_the_input_as_the_residual_and_as_out(layer, monkeypatch):
    x, w, _ = layer
    exact = expected(x, w, x)
    calls.assert_near(algosel.conv2d(x, w, padding=1, residual=x), exact, 1e-5)
    monkeypatch.delattr(Dispatcher, "_run_checked")  # a repeated call is one lookup
    calls.assert_near(algosel.conv2d(x, w, padding=1, residual=x, out=x), exact, 1e-5)


def test_an_expanded_residual_a_negated_one_and_an_empty_batch(layer):
    x, w, residual = layer
    convolve = partial(algosel.conv2d, weight=w, padding=1)
    for each in (residual[:1, :, :1].expand_as(x), torch.complex(x, residual).conj().imag):
        calls.assert_near(convolve(x, residual=each), expected(x, w, each), 1e-5)
    assert convolve(x[:0], residual=residual[:0]).shape == (0, 3, 5, 4)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (
            lambda each: each[:1],
            r"residual has shape \(1, 3, 5, 4\), but the result has shape \(2, 3, 5, 4\)",
        ),
        (lambda each: each[0], "residual has shape"),
        (torch.Tensor.half, "but residual has dtype float16"),
        (torch.Tensor.numpy, "input is a torch tensor but residual is a NumPy array"),
        (lambda each: each.to("meta"), "residual must be on the CPU or an NVIDIA GPU"),
        (torch.Tensor.to_sparse, "residual must be a dense tensor"),
        (lambda each: True, "residual must be a NumPy array, a CuPy array or a torch tensor, got bool"),
        (freed, "residual, of shape .* has no data"),
    ],
)
def test_a_wrong_residual_is_named_even_after_a_right_one(spoil, words, dtype, layer):
    x, w, residual = (each.to(dtype) for each in layer)
    algosel.conv2d(x, w, padding=1, residual=residual)
    with pytest.raises(algosel.AlgoselError, match=words):
        algosel.conv2d(x, w, padding=1, residual=spoil(residual))


def test_no_other_candidate_runs_on_a_residual_that_is_half_overwritten(layer, monkeypatch):
    x, w, residual = layer
    failures = [MemoryError()]

    def activate(*arguments):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(epilogue, "_activate", activate)
    monkeypatch.setattr(dispatch, "_shared", Dispatcher(1))
    with pytest.raises(MemoryError), algosel.options(algorithm=["unroll_gemm", "direct"]):
        algosel.conv2d(x, w, padding=1, activation="relu", residual=residual, out=residual)
