"""The 1-D functions on NumPy arrays, and on a fake GPU."""

from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import algosel
from algosel import Problem, dispatch, reference
from algosel.grad import conv1d_input, conv1d_weight
from tests.support.fake_dispatch import Gpu
from tests.unit.test_contract import Lender
from tests.unit.test_grad import DTYPES, assert_exact, draw, seeded

X, W, DY = (draw(shape, "float32") for shape in ((2, 4, 9), (6, 4, 3), (2, 6, 7)))


@st.composite
def lines(choose):
    def number(least, most):
        return choose(st.integers(least, most))

    groups, padding = number(1, 3), choose(st.sampled_from(["same", "valid", (0, 0), (0, 1), (0, 7)]))
    sizes = {"n": number(1, 3), "c": groups * number(1, 3), "k": groups * number(1, 3), "groups": groups}
    window = {"stride": (1, 1 if padding == "same" else number(1, 4)), "dilation": (1, number(1, 4))}
    layout = choose(st.sampled_from(["nchw", "nhwc"]))
    try:
        return Problem(
            h=1, w=number(1, 30), r=1, s=number(1, 6), padding=padding, layout=layout, **sizes, **window
        )
    except algosel.ArgumentError:
        assume(False)


@seeded
@given(lines(), DTYPES, st.booleans())
def test_every_direction_agrees_with_the_reference(problem, dtype, unbatched):
    problem = replace(problem, n=1 if unbatched else problem.n)
    shapes = problem.input_shape, problem.weight_shape, problem.output_shape
    x, w, dy = (draw(shape, dtype, problem.layout) for shape in shapes)
    bias = draw((problem.k,), dtype)
    (y,) = reference.compute(replace(problem, bias=True), x.real, w.real, bias.real)
    (dx,) = reference.compute(replace(problem, direction="input_grad"), dy.real, w.real)
    (dw,) = reference.compute(replace(problem, direction="weight_grad"), x.real, dy.real)
    x, y, dx, dy = (each[0 if unbatched else ..., :, 0, :] for each in (x, y, dx, dy))
    w, dw = w[:, :, 0], dw[:, :, 0]
    stride, padding, dilation = problem.stride[1], problem.pad[1], problem.dilation[1]
    window = stride, "same" if problem.padding == "same" else padding, dilation, problem.groups
    assert_exact(algosel.conv1d(x, w, bias, *window), y, dtype)
    assert_exact(algosel.prepare(w, bias, *window)(x), y, dtype)
    assert_exact(conv1d_input(x.shape, w, dy, *window), dx, dtype)
    assert_exact(conv1d_weight(x, w.shape, dy, *window), dw, dtype)
    if problem.padding != "same":
        extra = (problem.w + 2 * padding - problem.span[1]) % stride
        undone = algosel.conv_transpose1d(dy, w, None, stride, padding, extra, problem.groups, dilation)
        assert_exact(undone, dx, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_out_an_activation_and_an_empty_batch(dtype):
    x, w = X.astype(dtype), W[:4].astype(dtype)
    expected = algosel.conv2d(x[:, :, None], w[:, :, None], padding=(0, 1), activation="relu")[:, :, 0]
    for out in (np.empty_like(x), np.empty((2, 9, 4), dtype).swapaxes(1, 2), x):
        assert algosel.conv1d(x, w, padding=1, activation="relu", out=out) is out
        assert np.array_equal(out, expected)
    assert algosel.conv1d(x[:0], w).shape == (0, 4, 7)
    assert conv1d_weight(x[:0], w.shape, x[:0], padding=1, out=w) is w and not w.any()


def test_explain_takes_the_rank_from_the_weight():
    line = Problem(n=2, c=4, h=1, w=9, k=6, r=1, s=3, stride=(1, 2), padding=(0, 1))
    assert algosel.explain(X, W, None, 2, 1).problem == line
    assert algosel.explain(Lender(X[0]), Lender(W), None, [2], (1,)).problem == replace(line, n=1)
    assert algosel.explain(X, np.ones((5, 2, 3, 3), "float32")).problem.input_shape == (1, 2, 4, 9)


def test_a_repeated_call_is_one_lookup_and_is_not_taken_for_another_rank(monkeypatch):
    assert algosel.conv1d(X, W).shape == DY.shape
    with pytest.raises(algosel.ArgumentError, match="weight must have shape"):
        algosel.conv2d(X, W)
    monkeypatch.setattr(dispatch._shared, "_run_checked", None)
    assert algosel.conv1d(X, W).shape == DY.shape


@pytest.mark.parametrize("batch", [(2,), ()])
def test_a_gpu_reads_and_writes_the_arrays_where_they_lie(monkeypatch, batch):
    gpu = Gpu(monkeypatch)
    x = gpu.array(*batch, 2, 8, strides=(16, 8, 1)[-len(batch) - 2 :])
    w = gpu.array(4, 2, 3, strides=(6, 3, 1))
    y = algosel.conv1d(x, w)
    (launch,) = gpu.launches
    assert (launch.x, launch.w, launch.y) == (x.address, w.address, y.address) and not gpu.copies
    assert (y.view.shape, y.view.strides[-2:]) == ((*batch, 4, 6), (6, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: algosel.conv1d(X[None], W), r"input must have shape \(N, C, L\) or \(C, L\)"),
        (lambda: algosel.conv1d(X, W[None]), r"weight must have shape \(K, C / groups, S\)"),
        (lambda: algosel.conv1d(X, W, stride=(1, 2)), r"stride must be one integer, got \(1, 2\)"),
        (lambda: algosel.conv1d(X, W, padding=-1), "padding must be at least 0"),
        (lambda: algosel.conv1d(X, W, stride=2, padding="same"), "needs stride 1"),
        (lambda: algosel.conv1d(X, W, dilation=5), r"more than the padded input.*\(2, 4, 9\)"),
        (lambda: algosel.conv1d(DY, W), "has 6 channels"),
        (lambda: algosel.conv1d(X, W, out=DY[:, :, None]), r"the result has shape \(2, 6, 7\)"),
        (lambda: algosel.conv_transpose1d(X, W), "has 4 channels.*needs 6"),
        (lambda: algosel.conv_transpose1d(DY, W, output_padding=1), "output_padding"),
        (lambda: algosel.conv_transpose1d(DY, W, padding=5), "leaves a result of -1 "),
        (lambda: conv1d_input((2, 4, 8), W, DY), r"give an output of shape \(2, 6, 6\)"),
        (lambda: conv1d_weight(X, (6, 4, 1, 3), DY), "weight_size must have shape"),
        (lambda: algosel.prepare(W, dilation=(1, 1)), "dilation must be one integer"),
        (lambda: algosel.prepare(W)(X[None]), r"\(N, C, L\)"),
        (lambda: algosel.prepare(W[None, None, None]), "weight must have shape"),
        (lambda: algosel.explain(X[None, None, None], W[None, None, None]), "must have shape"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(algosel.ArgumentError, match=message):
        call()


def test_onnx_node_cases():
    pytest.importorskip("onnx")
    from onnx.backend.test.case import node

    import_module(f"{node.__name__}.convtranspose")
    (case,) = (each for each in node._NodeTestCases if each.name == "test_convtranspose_1d")
    (x, w), (expected,) = case.data_sets[0]
    np.testing.assert_allclose(algosel.conv_transpose1d(x, w), expected, case.rtol, case.atol, strict=True)


@pytest.mark.parametrize(
    ("attributes", "arguments"),
    [
        ({"pads": [2, 2], "strides": [3]}, {"padding": 2, "stride": 3}),
        ({"dilations": [2], "group": 2}, {"dilation": 2, "groups": 2}),
        ({"auto_pad": "SAME_UPPER"}, {"padding": "same"}),
    ],
)
def test_onnxs_reference_agrees(attributes, arguments):
    """ONNX has no node case of a 1-D `Conv`."""
    node = pytest.importorskip("onnx").helper.make_node("Conv", ["x", "w"], ["y"], **attributes)
    w = draw((6, 4 // attributes.get("group", 1), 4), "float32")
    (expected,) = import_module("onnx.reference").ReferenceEvaluator(node).run(None, {"x": X, "w": w})
    assert_exact(algosel.conv1d(X, w, **arguments), expected, "float32")
