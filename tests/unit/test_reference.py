import math

import numpy as np
import pytest

from algosel import reference
from algosel.errors import ArgumentError
from algosel.problem import ACTIVATIONS, Problem

GEOMETRIES = [
    {"r": 3, "s": 3, "padding": 1},
    {"r": 1, "s": 1, "stride": 2, "padding": (4, 0)},
    {"r": 2, "s": 4, "padding": "same", "dilation": (3, 1), "groups": 2},
    {"r": 5, "s": 2, "stride": (3, 2), "dilation": (1, 2), "padding": (1, 2), "groups": 6},
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_agrees_with_torch_in_float64(geometry, activation):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    problem = Problem(n=2, c=6, h=9, w=11, k=12, bias=True, activation=activation, **geometry)
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in (problem.input_shape, problem.weight_shape, problem.k)]
    options = problem.stride, problem.padding, problem.dilation, problem.groups
    expected = functional.conv2d(*map(torch.from_numpy, arrays), *options)
    if activation:
        expected = getattr(functional, activation)(expected)
    np.testing.assert_allclose(reference.convolve(problem, *arrays), expected.numpy(), rtol=0, atol=1e-13)


def test_a_wrong_shape_is_named():
    problem = Problem(n=1, c=2, h=3, w=3, k=4, r=1, s=1)
    with pytest.raises(ArgumentError, match=r"weight must have shape \(4, 2, 1, 1\)"):
        reference.convolve(problem, np.ones(problem.input_shape), np.ones((2, 4, 1, 1)))
    with pytest.raises(ArgumentError, match="result must have shape"):
        reference.errors(np.ones(1), np.ones(3))


@pytest.mark.parametrize(
    ("precision", "family", "c", "bound"),
    [
        ("fp32", "direct", 16_384, 5e-6),
        ("fp32", "fft", 1, 1e-5),
        ("tf32", "implicit_gemm", 1, 5e-4),
        ("fp16", "winograd", 1, 1e-3),
        ("bf16", "unroll_gemm", 4 * 16_384, 8e-3),
    ],
)
def test_bounds(precision, family, c, bound):
    problem = Problem(n=1, c=c, h=1, w=1, k=1, r=1, s=1, precision=precision)
    assert reference.error_bound(problem, family) == pytest.approx(bound)


def test_one_wrong_element_fails_although_the_norm_passes():
    result = np.ones(10_000)
    result[-1] += 5e-3
    errors = reference.errors(result, np.ones(10_000))
    assert (errors.l2, errors.peak) == pytest.approx((5e-5, 5e-3))
    assert not errors.within(1e-3)
    assert errors.within(2e-3)


@pytest.mark.parametrize("expected", [0.0, 1.0, math.nan, math.inf])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_never_passes(value, expected):
    assert not reference.errors([value], [expected]).within(1.0)


def test_only_zeros_match_zeros():
    assert reference.errors([0.0], [0.0]).within(1e-9)
    assert not reference.errors([1e-9], [0.0]).within(1.0)
