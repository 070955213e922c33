"""A plain matrix product as a convolution: M pixels of K channels under N filters of 1x1.

Channels last makes the operands row-major M x K and N x K, and the result M x N.
"""

from collections.abc import Mapping
from typing import Any

from algosel.errors import ArgumentError
from algosel.problem import Problem, as_integer
from algosel.workloads import fields, grid

_LARGEST_SIDE = 64
_MODES = ("precision", "bias", "residual", "activation")


def as_problem(gemm_m: int, gemm_n: int, gemm_k: int, mode: Mapping[str, Any]) -> Problem:
    for name, value in zip("MNK", (gemm_m, gemm_n, gemm_k), strict=True):
        as_integer(f"--gemm's {name}", fields.integer(f"--gemm's {name}", value), 1)
    # Any split of the rows into images is the same memory; square images are what a model has seen.
    side = max(side for side in range(1, _LARGEST_SIDE + 1) if gemm_m % side**2 == 0)
    options: dict[str, Any] = {"layout": "nhwc", **mode}
    return Problem(n=gemm_m // side**2, c=gemm_k, h=side, w=side, k=gemm_n, r=1, s=1, **options)


def sizes(problem: Problem) -> dict[str, int]:
    return {"m": problem.n * problem.h * problem.w, "n": problem.k, "k": problem.c}


def changed(problem: Problem, changes: Mapping[str, Any]) -> Problem:
    values = sizes(problem) | {name: getattr(problem, name) for name in ("layout", *_MODES)} | dict(changes)
    return as_problem(values.pop("m"), values.pop("n"), values.pop("k"), values)


def parse_axis(text: str) -> grid.Axis:
    """As `grid.parse_axis`, with m, n and k for the product's sizes."""
    left, _, right = text.partition("=")
    names = [name.strip().lower() for name in left.split(",")]
    if len(names) == 1 and names[0] in _MODES:
        return grid.parse_axis(text)
    if not set(names) <= set("mnk"):
        raise ArgumentError(f"--vary {text}: with --gemm the names are m, n, k, {', '.join(_MODES)}")
    try:
        return grid.Axis(names, grid.parse_axis(f"n={right}").runs)
    except ArgumentError as error:
        raise ArgumentError(
            f"--vary {text:.40}: the values must be sizes, such as 1..512 or 64,96"
        ) from error
