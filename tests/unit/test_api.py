"""The public functions on NumPy arrays."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import algosel
from algosel import reference

RANDOM = np.random.default_rng(0)
X, W, BIAS = (RANDOM.standard_normal(shape, np.float32) for shape in ((2, 4, 7, 6), (4, 4, 3, 3), (4,)))


def assert_right(y, x, w, bias=None, **arguments):
    problem = algosel.explain(x, w, bias, **arguments).problem
    expected = reference.convolve(problem, x, w, bias)
    assert y.shape == expected.shape and y.dtype == x.dtype
    assert reference.errors(y, expected).within(reference.error_bound(problem, "fft"))


def misaligned(array):
    moved = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
    moved[...] = array
    return moved


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def in_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("flag", np.uint8)])
    records["value"] = array
    return records["value"]


VIEWS = {
    "sliced": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "transposed": np.asfortranarray,
    "flipped": np.flip,
    "broadcast": lambda array: np.broadcast_to(array[:1], array.shape),
    "misaligned": misaligned,
    "read-only": read_only,
    "records": in_records,
}


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("kind", VIEWS)
def test_views(kind, which):
    arrays = [X, W, BIAS]
    arrays[which] = VIEWS[kind](arrays[which])
    assert_right(algosel.conv2d(*arrays), *arrays)


@pytest.mark.parametrize("stride", [2, (2,), [2, 2], np.int8(2), np.array([2, 2]), (np.int64(2), 2)])
def test_forms_of_a_size(stride):
    for _ in range(2):
        assert_right(algosel.conv2d(X, W, stride=stride), X, W, stride=2)


@pytest.mark.parametrize("wrong", [1.0, True, (1, 1.0), [True, 1], np.True_, np.float32(1), "1", None])
def test_a_cached_call_does_not_excuse_an_equal_value_of_the_wrong_type(wrong):
    for right in (1, (1, 1), [1, 1], np.int8(1)):
        algosel.conv2d(X, W, stride=right)
    with pytest.raises(algosel.ArgumentTypeError, match="stride"):
        algosel.conv2d(X, W, stride=wrong)


def test_unbatched_input_and_an_empty_batch():
    assert_right(algosel.conv2d(X[1], W)[None], X[1:], W)
    assert algosel.conv2d(X[:0], W, BIAS, padding="same").shape == (0, 4, 7, 6)


@pytest.mark.parametrize("kind", ["sliced", "transposed", "flipped", "misaligned", "records"])
def test_out_of_any_strides(kind):
    out = VIEWS[kind](np.full((2, 4, 5, 4), np.nan, np.float32))
    assert algosel.conv2d(X, W, out=out) is out
    assert_right(out, X, W)


@pytest.mark.parametrize("shift", [0, 5, X.size - 1])
def test_out_may_overlap_the_input(shift):
    memory = np.concatenate([X.ravel(), X.ravel()])
    x, out = memory[: X.size].reshape(X.shape), memory[shift : shift + X.size].reshape(X.shape)
    assert_right(algosel.conv2d(x, W, padding=1, algorithm="direct", out=out), X, W, padding=1)


def test_conv2d_sees_changed_weights_and_prepare_does_not():
    w, bias, padding = W.copy(), BIAS.copy(), [1, 1]
    layer = algosel.prepare(w, bias, padding=padding, activation="relu")
    algosel.conv2d(X, w, bias)
    w *= 2
    bias += 1
    padding[0] = 0
    assert_right(algosel.conv2d(X, w, bias), X, w, bias)
    assert_right(layer(X), X, W, BIAS, padding=1, activation="relu")


def test_precision_follows_the_data_and_then_the_caller():
    half = X.astype(np.float16), W.astype(np.float16)
    assert algosel.explain(X, W).problem.precision == "fp32"
    with algosel.options(precision="tf32"):
        assert algosel.explain(X, W).problem.precision == "tf32"
        assert algosel.explain(X, W, precision="fp32").problem.precision == "fp32"
        assert algosel.explain(*half).problem.precision == "fp16"
    with algosel.options(precision="fp16"), pytest.raises(algosel.ArgumentError, match="float32 data"):
        algosel.conv2d(X, W)


def test_threads_share_plans_but_not_options():
    def work(scale):
        with algosel.options(algorithm=["fft", "direct"][scale % 2]):
            return algosel.conv2d(X * scale, W), algosel.explain(X, W).candidates[0].family

    with ThreadPoolExecutor(8) as pool:
        for scale, (y, family) in enumerate(pool.map(work, range(1, 33)), 1):
            assert_right(y, X * scale, W)
            assert family == ["fft", "direct"][scale % 2]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"input": X.tolist()}, TypeError, "input must be a NumPy array.*list"),
        ({"weight": None}, TypeError, "weight must be"),
        ({"input": X[0, 0]}, ValueError, r"input must have shape .*\(7, 6\)"),
        ({"input": X[:, :3]}, ValueError, r"\(2, 3, 7, 6\) has 3 channels.*\(4, 4, 3, 3\)"),
        ({"input": X[:, :, :2]}, ValueError, r"more than the padded input.*\(2, 4, 2, 6\)"),
        ({"input": np.ma.masked_less(X, 0)}, TypeError, "input is a masked array"),
        ({"input": X.astype(np.float16)}, TypeError, "input has dtype float16 but weight has dtype float32"),
        ({"input": X > 0, "weight": W > 0}, TypeError, "weight has dtype bool"),
        ({"weight": W[0]}, ValueError, r"weight must have shape .*\(4, 3, 3\)"),
        ({"bias": BIAS[:3]}, ValueError, r"bias must have shape \(4,\).*got \(3,\)"),
        ({"groups": 3}, ValueError, "groups=3"),
        ({"padding": "same", "stride": 2}, ValueError, "needs stride 1"),
        ({"activation": "tanh"}, ValueError, "activation must be one of"),
        ({"precision": "fp16"}, ValueError, "precision='fp16' does not apply to float32"),
        ({"workspace_limit": -1}, ValueError, "workspace_limit"),
        ({"out": X}, ValueError, r"out has shape \(2, 4, 7, 6\).*\(2, 4, 5, 4\)"),
        ({"out": []}, TypeError, "out must be"),
        ({"out": np.empty((2, 4, 5, 4))}, TypeError, "out has dtype float64"),
        ({"out": read_only(X[:, :, :5, :4])}, ValueError, "read-only"),
        ({"out": np.broadcast_to(np.float32(0), (2, 4, 5, 4))}, ValueError, "broadcast"),
    ],
)
def test_mistakes_are_named(arguments, error, message):
    algosel.conv2d(X, W)
    with pytest.raises(error, match=message) as caught:
        algosel.conv2d(**{"input": X, "weight": W, **arguments})
    assert isinstance(caught.value, algosel.AlgoselError)


@pytest.mark.parametrize("name", ["stride", "groups", "activation", "precision", "algorithm", "bias"])
def test_prepare_names_a_mistake_before_any_input(name):
    with pytest.raises(algosel.AlgoselError, match=name):
        algosel.prepare(W, **{name: 0})


def test_importing_and_dispatching_start_nothing():
    script = """
import sys, threading, numpy, algosel
algosel.conv2d(numpy.ones((1, 1, 3, 3), "float32"), numpy.ones((1, 1, 3, 3), "float32"))
heavy = {"torch", "cupy", "cuda.bindings", "lightgbm", "sklearn", "pandas", "typer"}
print(sorted(heavy & set(sys.modules)), threading.active_count())
"""
    root = Path(algosel.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True).strip() == "[] 1"
