"""The 3-D functions on NumPy arrays, and the choice for them."""

from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import algosel
from algosel import Problem, dispatch, reference
from algosel.algorithms import registry
from algosel.backends import cpu
from algosel.backends.cpu import storage
from algosel.grad import conv3d_input, conv3d_weight
from algosel.problem import DIRECTIONS
from algosel.problem.fields import COLUMNS, problem_of, row_of
from algosel.tuning.status import survey
from tests.support import gpu
from tests.support.gpus import in_direction
from tests.support.problems import random_problems, with_depth
from tests.unit.test_grad import DTYPES, assert_exact, seeded


def draw(shape, dtype="float32", layout="nchw"):
    values = np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)
    return values if layout == "nchw" else np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1)


X, W, DY = map(draw, ((2, 4, 5, 6, 7), (6, 4, 2, 3, 3), (2, 6, 4, 4, 5)))
VOLUME = Problem(n=2, c=4, d=5, h=6, w=7, k=6, t=2, r=3, s=3)


@st.composite
def volumes(choose):
    def numbers(least, most):
        return [choose(st.integers(least, most)) for _ in range(3)]

    (n, groups, _), (c, k, _), is_same = numbers(1, 3), numbers(1, 3), choose(st.integers(0, 3)) == 3
    sizes = dict(zip("dhwtrs", numbers(1, 7) + numbers(1, 3), strict=True))
    window = {"padding": "same"} if is_same else {"padding": numbers(0, 3), "stride": numbers(1, 3)}
    window.update(dilation=numbers(1, 2), layout=choose(st.sampled_from(["nchw", "nhwc"])))
    try:
        return Problem(n=n, c=c * groups, k=k * groups, groups=groups, **sizes, **window)
    except algosel.ArgumentError:
        assume(False)


@seeded
@given(volumes(), DTYPES, st.booleans())
def test_every_direction_agrees_with_the_reference(problem, dtype, unbatched):
    problem = replace(problem, n=1 if unbatched else problem.n)
    shapes = problem.input_shape, problem.weight_shape, problem.output_shape
    x, w, dy = (draw(shape, dtype, problem.layout) for shape in shapes)
    bias = draw((problem.k,), dtype)
    (y,) = reference.compute(replace(problem, bias=True), x.real, w.real, bias.real)
    (dx,) = reference.compute(replace(problem, direction="input_grad"), dy.real, w.real)
    (dw,) = reference.compute(replace(problem, direction="weight_grad"), x.real, dy.real)
    x, y, dx, dy = (each[0 if unbatched else ...] for each in (x, y, dx, dy))
    window = stride, padding, dilation, groups = (
        problem.stride,
        problem.padding,
        problem.dilation,
        problem.groups,
    )
    assert_exact(algosel.conv3d(x, w, bias, *window), y, dtype)
    assert_exact(algosel.prepare(w, bias, *window)(x), y, dtype)
    assert_exact(conv3d_input(x.shape, w, dy, *window), dx, dtype)
    assert_exact(conv3d_weight(x, w.shape, dy, *window), dw, dtype)
    if padding != "same":
        extra = (np.add(x.shape[-3:], 2 * np.array(padding)) - problem.span) % stride
        assert_exact(
            algosel.conv_transpose3d(dy, w, None, stride, padding, extra, groups, dilation), dx, dtype
        )


SEVERAL_TILES = [
    Problem(n=2, c=130, d=4, h=9, w=24, k=131, t=2, r=2, s=1, stride=(1, 2, 1), padding=1, bias=True),
    Problem(n=1, c=140, d=3, h=2, w=900, k=140, t=2, r=1, s=3, stride=2, groups=140, precision="bf16"),
    Problem(n=3, c=1, d=60, h=70, w=80, k=2, t=2, r=1, s=1, bias=True),
]


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_cpus_algorithms_keep_the_bounds(direction):
    problems = with_depth(random_problems(5, 22, most_flops=2e6)) + SEVERAL_TILES
    for problem in in_direction(problems, direction):
        (candidate,), _ = registry.candidates(problem, replace(cpu.describe(), workspace_limit=0))
        for data in gpu.draws(problem):
            arrays = {
                each.role: storage.empty(each.shape, each.layout, each.precision) for each in problem.operands
            }
            for array, values in zip(arrays.values(), data.read, strict=False):
                array[...] = storage.to_storage(values, problem.precision)
            candidate.plan(problem, cpu.describe())(arrays)
            written = [storage.to_float32(each, problem.precision) for each in arrays.values()][
                len(data.read) :
            ]
            errors = reference.errors(*(np.concatenate(each, None) for each in (written, data.expected)))
            assert errors.within(reference.error_bound(problem, "direct")), f"{problem} on {data.kind} data"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_out_an_activation_and_an_empty_batch(dtype):
    x, w = X.astype(dtype), W[:4].astype(dtype)
    expected = reference.convolve(replace(VOLUME, k=4, padding="same", activation="relu"), x, w)
    for out in (np.empty_like(x), draw(x.shape, dtype, "nhwc"), x):
        assert algosel.conv3d(x, w, padding="same", activation="relu", out=out) is out
        assert np.array_equal(out, expected)
    assert algosel.conv3d(x[:0], w).shape == (0, 4, 4, 4, 5)
    assert conv3d_weight(x[:0], w.shape, x[:0], padding="same", out=w) is w and not w.any()


def test_a_single_plane_is_an_image_unless_it_is_padded_in_depth():
    x, w, image = X[:, :, :1], W[:, :, :1], Problem(n=2, c=4, h=6, w=7, k=6, r=3, s=3, padding=1)
    assert algosel.explain(X, W).problem == VOLUME
    assert algosel.explain(x, w, stride=(3, 1, 1), padding=(0, 1, 1)).problem == image
    deep = algosel.explain(x, w, padding=1).problem
    assert deep.output_shape == (2, 6, 3, 6, 7) and deep != image
    assert Problem(**deep.to_dict()) == problem_of(dict(zip(COLUMNS, row_of(deep), strict=True))) == deep


def test_a_repeated_call_is_one_lookup(monkeypatch):
    algosel.conv3d(X, W)
    monkeypatch.setattr(dispatch._shared, "_run_checked", None)
    assert algosel.conv3d(X, W).shape == DY.shape


@pytest.mark.parametrize("device", ["h100", "h200"])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_gpus_models_choose_for_volumes(device, direction):
    volume = Problem(n=2, c=32, d=16, h=32, w=32, k=32, t=3, r=3, s=3, precision="bf16", direction=direction)
    decision = algosel.explain(volume, device=device)
    assert (decision.source, decision.cautions) == ("model", ()) and "_3d" in decision.chosen


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_model_of_images_neither_chooses_for_volumes_nor_misses_their_algorithms(direction):
    device = "cpu"
    decision = algosel.explain(replace(VOLUME, direction=direction), device=device, workspace_limit=0)
    assert (decision.source, decision.cautions) == ("estimate", ()) and "_3d" in decision.chosen
    image = algosel.explain(
        Problem(n=8, c=64, h=56, w=56, k=64, r=3, s=3, direction=direction), device=device
    )
    assert "3d" not in str(image) + str(survey(image.costed_on).model.changed_algorithms)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: algosel.conv3d(X[0, 0], W), r"input must have shape \(N, C, D, H, W\) or \(C, D, H, W\)"),
        (lambda: algosel.conv3d(X, W[0]), r"weight must have shape \(K, C / groups, T, R, S\)"),
        (lambda: algosel.conv3d(X, W, stride=(1, 2)), r"stride must be one integer or three"),
        (lambda: algosel.conv3d(X[:, :, :1], W[:, :, :1], stride=(1, 2)), "one integer or three"),
        (lambda: algosel.conv3d(X[:, :, :1], W[:, :, :1], None, (2, 1, 1), "same"), "needs stride 1"),
        (lambda: algosel.conv2d(X[:, :, 0], W[:, :, 0], padding=(1, 1, 1)), "one integer or two"),
        (lambda: algosel.conv3d(X, W, dilation=(5, 1, 1)), "more than the padded input of 5x6x7"),
        (lambda: algosel.conv_transpose3d(DY, W, output_padding=(1, 0, 0)), "output_padding"),
        (lambda: conv3d_input((2, 4, 6, 6, 7), W, DY), r"give an output of shape \(2, 6, 5, 4, 5\)"),
        (lambda: algosel.prepare(W, dilation=(1, 1)), "dilation must be one integer or three"),
        (lambda: algosel.conv3d(X, W, algorithm="fft"), "fft: does not take 3-D problems"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(algosel.AlgoselError, match=message):
        call()


def test_onnx_node_cases():
    pytest.importorskip("onnx")
    from onnx.backend.test.case import node

    import_module(f"{node.__name__}.convtranspose")
    (case,) = (each for each in node._NodeTestCases if each.name == "test_convtranspose_3d")
    (x, w), (expected,) = case.data_sets[0]
    np.testing.assert_allclose(algosel.conv_transpose3d(x, w), expected, case.rtol, case.atol, strict=True)


@pytest.mark.parametrize(
    ("attributes", "arguments"),
    [
        ({"pads": [2, 0, 1] * 2, "strides": [3, 1, 2]}, {"padding": (2, 0, 1), "stride": (3, 1, 2)}),
        ({"dilations": [2, 1, 2], "group": 2}, {"dilation": (2, 1, 2), "groups": 2}),
        ({"auto_pad": "SAME_UPPER"}, {"padding": "same"}),
    ],
)
def test_onnxs_reference_agrees(attributes, arguments):
    """ONNX has no node case of a 3-D `Conv`."""
    node = pytest.importorskip("onnx").helper.make_node("Conv", ["x", "w"], ["y"], **attributes)
    w = W[:, : 4 // attributes.get("group", 1)]
    (expected,) = import_module("onnx.reference").ReferenceEvaluator(node).run(None, {"x": X, "w": w})
    assert_exact(algosel.conv3d(X, w, **arguments), expected, "float32")
