"""The dtypes that have no kernels, and other libraries' arrays, on a GPU."""

import numpy as np
import pytest

import algosel
from algosel import reference
from tests.support.dtypes import exact_result, whole_numbers

cupy = pytest.importorskip("cupy")

WINDOW = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
SIZES = {"n": 2, "c": 6, "h": 7, "w": 6, "k": 4, "r": 3, "s": 2}
PROBLEM = algosel.Problem(**SIZES, **WINDOW, bias=True)


@pytest.fixture(params=["cupy", "torch"])
def transfers(request):
    if request.param == "cupy":
        return cupy.asarray, cupy.asnumpy
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return lambda array: torch.from_numpy(array).cuda(), lambda tensor: tensor.cpu().numpy()


@pytest.mark.parametrize("dtype", ["float64", "complex64", "int32"])
def test_results_are_exact(transfers, dtype):
    put, get = transfers
    operands = whole_numbers(PROBLEM, dtype)
    y = algosel.conv2d(*map(put, operands), **WINDOW)
    np.testing.assert_array_equal(get(y), exact_result(PROBLEM, *operands), strict=True)


@pytest.mark.parametrize("activation", ["relu", "silu", "gelu"])
def test_float64_activations(transfers, activation):
    put, get = transfers
    operands = whole_numbers(PROBLEM, "float64")
    y = algosel.conv2d(*map(put, operands), **WINDOW, activation=activation)
    expected = reference.convolve(algosel.Problem(**SIZES, **WINDOW, activation=activation), *operands)
    assert reference.errors(get(y), expected).within(1e-14)


class Lender:
    def __init__(self, array):
        self.array = cupy.asarray(array)

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array_namespace__(self):
        return cupy


def test_dlpack_arrays():
    operands = whole_numbers(PROBLEM, "float32")
    x, w, bias = map(Lender, operands)
    for y in (algosel.conv2d(x, w, bias, **WINDOW), algosel.prepare(w, bias, **WINDOW)(x)):
        np.testing.assert_allclose(y.get(), exact_result(PROBLEM, *operands), atol=1e-3)


def test_jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA build of JAX")
    operands = whole_numbers(PROBLEM, "float32")
    x, w, bias = map(jax.device_put, operands)
    y = algosel.conv2d(x, w, bias, **WINDOW)
    assert isinstance(y, jax.Array) and y.device == x.device
    np.testing.assert_allclose(np.asarray(y), exact_result(PROBLEM, *operands), atol=1e-3)
