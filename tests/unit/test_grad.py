"""`algosel.grad` and `conv_transpose2d` on NumPy arrays."""

from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import algosel
from algosel import Problem, dispatch, reference
from algosel.grad import conv2d_input, conv2d_weight
from tests.unit.test_contract import Lender, problems

DTYPES = st.sampled_from(["float32", "float16", "float64", "complex64", "int8", "int64"])
X, W, DY = (np.ones(shape, np.float32) for shape in ((2, 4, 7, 6), (6, 4, 3, 3), (2, 6, 5, 4)))
seeded = settings(max_examples=200, deadline=None, derandomize=True, database=None)


def draw(shape, dtype, layout="nchw"):
    values = np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)
    if layout == "nchw":
        return values
    return np.ascontiguousarray(values.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def assert_exact(result, expected, dtype):
    np.testing.assert_array_equal(result, expected.astype(np.int64).astype(dtype), strict=True)


@seeded
@given(problems(), DTYPES, st.booleans())
def test_both_gradients_agree_with_the_reference(problem, dtype, unbatched):
    problem = replace(problem, bias=False, n=1 if unbatched else problem.n)
    shapes = problem.input_shape, problem.weight_shape, problem.output_shape
    x, w, dy = (draw(shape, dtype, problem.layout) for shape in shapes)
    (dx,) = reference.compute(replace(problem, direction="input_grad"), dy.real, w.real)
    (dw,) = reference.compute(replace(problem, direction="weight_grad"), x.real, dy.real)
    if unbatched:
        x, dy, dx = x[0], dy[0], dx[0]
    window = problem.stride, problem.padding, problem.dilation, problem.groups
    assert_exact(conv2d_input(x.shape, w, dy, *window), dx, dtype)
    assert_exact(conv2d_weight(x, w.shape, dy, *window), dw, dtype)


@seeded
@given(problems(), DTYPES, st.integers(0, 2), st.integers(0, 2))
def test_a_transposed_layer_scatters_each_pixel_times_the_filter(problem, dtype, rows, columns):
    stride, dilation, groups = problem.stride, problem.dilation, problem.groups
    extra = rows % max(stride[0], dilation[0]), columns % max(stride[1], dilation[1])
    x, w = draw(problem.output_shape, dtype, problem.layout), draw(problem.weight_shape, dtype)
    bias = draw((problem.c,), dtype)
    sides = [(x.shape[2 + i] - 1) * stride[i] + problem.span[i] for i in (0, 1)]
    whole = replace(problem, h=sides[0], w=sides[1], padding=0, bias=False, direction="input_grad")
    scattered = np.pad(
        reference.compute(whole, x.real, w.real)[0], [(0, 0), (0, 0), *((0, e) for e in extra)]
    )
    top, left = problem.pad
    expected = scattered[:, :, top : -top or None, left : -left or None] + bias.real[:, None, None]
    arguments = x, w, bias, stride, problem.pad, extra, groups, dilation
    if expected.size:
        assert_exact(algosel.conv_transpose2d(*arguments), expected, dtype)
    else:
        with pytest.raises(algosel.ArgumentError, match="leaves a result of"):
            algosel.conv_transpose2d(*arguments)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", ["relu", "relu6", "silu", "gelu"])
def test_a_transposed_layer_applies_its_activation_after_the_bias(activation, dtype):
    sizes = {"n": 2, "c": 4, "h": 7, "w": 6, "k": 6, "r": 3, "s": 3}
    problem = Problem(**sizes, bias=True, activation=activation, direction="input_grad")
    arrays = [draw(shape, dtype) for shape in (DY.shape, W.shape, (4,))]
    y = algosel.conv_transpose2d(*arrays, activation=activation)
    np.testing.assert_allclose(y, reference.compute(problem, *arrays)[0], atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_empty_batch_has_a_weight_gradient_of_zeros(dtype):
    x, w, dy = (each.astype(dtype) for each in (X[:0], W, DY[:0]))
    assert conv2d_input(x.shape, w, dy).shape == algosel.conv_transpose2d(dy, w).shape == x.shape
    assert conv2d_weight(x, w.shape, dy, out=w) is w and not w.any()


def test_out_may_be_strided_or_overlap_an_operand():
    x, w = draw((2, 4, 5, 5), "float32"), draw((4, 4, 3, 3), "float32")
    expected = conv2d_weight(x, w.shape, x, padding=1)
    strided = np.empty((4, 4, 3, 6), np.float32)[..., ::2]
    assert np.array_equal(conv2d_weight(x, w.shape, x, padding=1, out=strided), expected)
    expected = conv2d_input(x.shape, w, x, padding=1)
    assert conv2d_input(x.shape, w, x, padding=1, out=x) is x and np.array_equal(x, expected)


def test_a_repeated_call_is_one_lookup_and_sizes_tell_calls_apart(monkeypatch):
    def shapes():
        return [conv2d_input((2, 4, h, 9), W, DY, 2).shape[2] for h in (11, 12)]

    assert shapes() == [11, 12]
    monkeypatch.setattr(dispatch._shared, "_run_checked", None)
    assert shapes() == [11, 12]


def test_dlpack_arrays_and_numpy_sizes():
    expected = conv2d_weight(X, W.shape, DY)
    assert np.array_equal(conv2d_weight(Lender(X), np.array(W.shape), Lender(DY)), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: conv2d_input((2, 4, 8, 6), W, DY), ValueError, r"grad_output has shape \(2, 6, 5, 4\)"),
        (lambda: conv2d_input((3, 4, 7, 6), W, DY), ValueError, "grad_output has shape"),
        (lambda: conv2d_input((7, 6), W, DY), ValueError, "input_size must have shape"),
        (lambda: conv2d_input(X, W, DY), TypeError, "input_size must be a sequence"),
        (lambda: conv2d_input((2, 4, 7.0, 6), W, DY), TypeError, "each of input_size"),
        (lambda: conv2d_input(X.shape, W, DY.astype("float16")), TypeError, "grad_output has dtype"),
        (lambda: conv2d_input(X.shape, W, None), TypeError, "grad_output must be a NumPy array"),
        (lambda: conv2d_input(X.shape, W, DY, out=DY), ValueError, "out has shape"),
        (lambda: conv2d_input(X.shape, W, DY, algorithm="fft"), algosel.RefusedError, "fft"),
        (lambda: conv2d_weight(X, (6, 4, 3), DY), ValueError, "weight_size must have shape"),
        (lambda: conv2d_weight(X, (6, 2, 3, 3), DY), ValueError, "has 4 channels"),
        (lambda: conv2d_weight(X, W.shape, DY[0]), ValueError, "grad_output has shape"),
        (lambda: algosel.conv_transpose2d(X, W), ValueError, "has 4 channels.*needs 6"),
        (lambda: algosel.conv_transpose2d(DY, W, W[:, 0, 0, 0]), ValueError, r"bias must have shape \(4,\)"),
        (lambda: algosel.conv_transpose2d(DY, W, output_padding=1), ValueError, "output_padding"),
        (lambda: algosel.conv_transpose2d(DY, W, padding="same"), TypeError, "padding must be an integer"),
        (lambda: algosel.conv_transpose2d(DY, W, groups=4), ValueError, "groups=4 does not divide"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert isinstance(caught.value, algosel.AlgoselError)


def test_onnx_node_cases():
    pytest.importorskip("onnx")
    from onnx import helper
    from onnx.backend.test.case import node

    import_module(f"{node.__name__}.convtranspose")  # `collect_testcases` would build every operator's cases
    cases = [case for case in node._NodeTestCases if case.model.graph.node[0].op_type == "ConvTranspose"]
    cases = [case for case in cases if case.data_sets[0][0][0].ndim == 4]
    assert len(cases) >= 8
    for case in cases:
        given = {each.name: helper.get_attribute_value(each) for each in case.model.graph.node[0].attribute}
        (x, w), (expected,) = case.data_sets[0]
        window = {"stride": given.get("strides", 1), "dilation": given.get("dilations", 1)}
        window.update(padding=given.get("pads", [0] * 4)[:2], groups=given.get("group", 1))
        # ONNX may state the result's size instead, and then adds or drops at the bottom and the right.
        least = algosel.conv_transpose2d(x, w, **window).shape[2:]
        extra = np.maximum(np.subtract(expected.shape[2:], least), 0)
        y = algosel.conv_transpose2d(x, w, output_padding=given.get("output_padding", extra), **window)
        y = y[:, :, :-1, :-1] if given.get("auto_pad") == b"SAME_UPPER" else y
        np.testing.assert_allclose(y, expected, case.rtol, case.atol, err_msg=case.name, strict=True)
