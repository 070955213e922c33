"""Small whole numbers, whose convolution every dtype holds exactly or wraps around."""

import numpy as np

from algosel import reference

DTYPES_WITHOUT_KERNELS = ("float64", "complex64", "complex128", "int8", "uint8", "int16", "int32", "int64")


def whole_numbers(problem, dtype):
    """Input, weight and bias."""
    random = np.random.default_rng(0)

    def draw(shape):
        real, imaginary = random.integers(-3, 4, (2, *shape))
        return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)

    return draw(problem.input_shape), draw(problem.weight_shape), draw((problem.k,)) if problem.bias else None


def exact_result(problem, x, w, bias):
    def convolve(x, w):
        return reference.convolve(problem, x, w).astype(np.int64)

    y = convolve(x.real, w.real)
    if x.dtype.kind == "c":
        y = y - convolve(x.imag, w.imag) + 1j * (convolve(x.real, w.imag) + convolve(x.imag, w.real))
    y = y.astype(x.dtype)
    return y if bias is None else y + bias[:, None, None]
