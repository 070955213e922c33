"""The contract of `torch.nn.functional.conv2d`, on NumPy arrays and on other libraries' through DLPack."""

import multiprocessing
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import algosel
from algosel import Problem, reference
from algosel.algorithms.contract import FAMILIES
from tests.support.dtypes import DTYPES_WITHOUT_KERNELS, exact_result, whole_numbers

RANDOM = np.random.default_rng(0)
X, W, BIAS = (RANDOM.standard_normal(shape) for shape in ((2, 4, 7, 6), (6, 4, 3, 3), (6,)))
SIZES = {"n": 2, "c": 4, "h": 7, "w": 6, "k": 6, "r": 3, "s": 3}


@st.composite
def problems(draw):
    def pairs(least, most):
        return st.tuples(st.integers(least, most), st.integers(least, most))

    groups, (group_c, group_k) = draw(st.integers(1, 3)), draw(pairs(1, 3))
    (h, w), (r, s) = draw(pairs(1, 12)), draw(pairs(1, 4))
    padding = draw(st.sampled_from(["same", "valid"]) | pairs(0, 6))
    try:
        return Problem(
            n=draw(st.integers(1, 3)),
            c=groups * group_c,
            h=h,
            w=w,
            k=groups * group_k,
            r=r,
            s=s,
            stride=1 if padding == "same" else draw(pairs(1, 3)),
            padding=padding,
            dilation=draw(pairs(1, 3)),
            groups=groups,
            bias=draw(st.booleans()),
            layout=draw(st.sampled_from(["nchw", "nhwc"])),
        )
    except algosel.ArgumentError:
        assume(False)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(problems(), st.sampled_from(["float32", "float16", *DTYPES_WITHOUT_KERNELS]), st.booleans())
def test_any_call_agrees_with_the_reference(problem, dtype, unbatched):
    x, w, bias = whole_numbers(problem, dtype)
    expected = exact_result(problem, x, w, bias)
    if problem.layout == "nhwc":
        x = np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    if unbatched:
        x, expected = x[0], expected[0]
    y = algosel.conv2d(x, w, bias, problem.stride, problem.padding, problem.dilation, problem.groups)
    assert y.dtype == dtype
    if dtype in DTYPES_WITHOUT_KERNELS:
        np.testing.assert_array_equal(y, expected, strict=True)
    else:
        np.testing.assert_allclose(y, expected, atol=1e-3, strict=True)


@pytest.mark.parametrize("activation", [None, "relu", "relu6", "silu", "gelu"])
def test_float64_keeps_its_accuracy(activation):
    expected = reference.convolve(Problem(**SIZES, activation=activation), X, W, BIAS)
    with algosel.options(precision="tf32"):
        for y in (
            algosel.conv2d(X, W, BIAS, activation=activation),
            algosel.prepare(W, BIAS, activation=activation)(X),
        ):
            assert reference.errors(y, expected).within(1e-14)


def test_integers_are_exact_beyond_float64_and_wrap_as_their_dtype_does():
    large = np.full((1, 2, 1, 1), 2**60 + 1)
    assert algosel.conv2d(large, np.ones_like(large)).item() == 2**61 + 2
    small = np.full((1, 2, 1, 1), 100, np.int8)
    assert algosel.conv2d(small, np.ones_like(small)).item() == 200 - 256


def test_float64_takes_an_empty_batch_an_overlapping_out_and_infinity():
    assert algosel.conv2d(X[:0], W, BIAS).shape == (0, 6, 5, 4)
    x = X.copy()
    x[0, 0, 0, :2] = np.inf
    expected = algosel.conv2d(X, W[:4], padding=1)
    assert algosel.conv2d(x, W[:4], padding=1, out=x) is x
    assert not np.isfinite(x[0]).all() and np.array_equal(x[1], expected[1])


@pytest.mark.parametrize(
    ("dtype", "arguments", "error", "message"),
    [
        (float, {"precision": "fp32"}, algosel.ArgumentError, "does not apply to float64"),
        (float, {"algorithm": "fft"}, algosel.RefusedError, "fft cannot run float64"),
        (complex, {"activation": "relu"}, algosel.ArgumentError, "activation, for complex128"),
        (np.int32, {"activation": "gelu"}, algosel.ArgumentError, "activation, for int32"),
        (">f4", {}, algosel.ArgumentTypeError, "byte order"),
    ],
)
def test_what_a_dtype_cannot_do_is_named(dtype, arguments, error, message):
    with pytest.raises(error, match=message):
        algosel.conv2d(X.astype(dtype), W.astype(dtype), **arguments)
    with pytest.raises(error, match=message):
        algosel.prepare(W.astype(dtype), **arguments)


def test_explain_says_that_float64_has_no_choice():
    with pytest.raises(algosel.ArgumentTypeError, match="float64 data has no candidates"):
        algosel.explain(X, W)


class Lender:
    """An array that offers DLPack and nothing else."""

    def __init__(self, array, device=(1, 0)):
        self.array, self.device = array, device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device


class LenderWithNamespace(Lender):
    def __array_namespace__(self):
        return SimpleNamespace(asarray=LenderWithNamespace)


def test_dlpack_arrays_work_and_come_back_in_their_library():
    x, w, bias = (each.astype(np.float32) for each in (X, W, BIAS))
    expected = algosel.conv2d(x, w, bias)
    assert np.array_equal(algosel.conv2d(Lender(x), Lender(w), bias), expected)
    assert np.array_equal(algosel.prepare(Lender(w), Lender(bias))(LenderWithNamespace(x)).array, expected)
    assert algosel.explain(Lender(x), Lender(w)) == algosel.explain(x, w)
    with pytest.raises(algosel.ArgumentTypeError, match="input must be on the CPU or an NVIDIA GPU"):
        algosel.conv2d(Lender(x, (10, 0)), w)
    with pytest.raises(algosel.ArgumentTypeError, match="out must be a NumPy array"):
        algosel.conv2d(Lender(x), w, out=Lender(expected))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "complex64"])
def test_jax(dtype):
    jax = pytest.importorskip("jax")
    problem = Problem(**SIZES, bias=True)
    x, w, bias = (jax.numpy.asarray(each, dtype) for each in whole_numbers(problem, "int32"))
    expected = exact_result(problem, *whole_numbers(problem, "int32"))
    for y in (algosel.conv2d(x, w, bias), algosel.prepare(w, bias)(x)):
        assert isinstance(y, jax.Array) and y.dtype == dtype
        np.testing.assert_allclose(np.asarray(y).astype(complex), expected, atol=1e-3)
    with pytest.raises(algosel.ArgumentTypeError, match="input"):
        jax.jit(lambda x: algosel.conv2d(x, w))(x)


def test_onnx_node_cases():
    pytest.importorskip("onnx")
    from onnx import helper
    from onnx.backend.test.case import node

    import_module(f"{node.__name__}.conv")  # `collect_testcases` would build every operator's cases
    cases = [case for case in node._NodeTestCases if case.model.graph.node[0].op_type == "Conv"]
    assert len(cases) >= 6
    for case in cases:
        given = {each.name: helper.get_attribute_value(each) for each in case.model.graph.node[0].attribute}
        (x, w, *bias), (expected,) = case.data_sets[0]
        padding = given.get("pads", [0] * 4)[:2]
        if given.get("auto_pad", b"").startswith(b"SAME"):  # algosel's "same", as PyTorch's, needs stride 1
            padding = [size // 2 for size in w.shape[2:]]
        window = given.get("strides", 1), padding, given.get("dilations", 1), given.get("group", 1)
        for family in (None, "direct", "unroll_gemm", "implicit_gemm"):
            y = algosel.conv2d(x, w, bias[0] if bias else None, *window, algorithm=family)
            np.testing.assert_allclose(y, expected, case.rtol, case.atol, err_msg=case.name, strict=True)


def every_family(size):
    x, w = np.ones((2, 32, size, size), np.float32), np.ones((32, 32, 3, 3), np.float32)
    return [round(float(algosel.conv2d(x, w, algorithm=family).mean())) for family in FAMILIES]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_runs_old_calls_and_new_ones():
    expected = every_family(32)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map_async(every_family, [32, 33]).get(timeout=120) == [expected] * 2 == [[288] * 5] * 2
