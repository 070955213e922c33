"""The gradients of a convolution, with the arguments of `torch.nn.grad`. See docs/api.md."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

from algosel import dispatch
from algosel.dispatch import ArrayT, Sizes
from algosel.dispatch.settings import Algorithms

__all__ = ["conv1d_input", "conv1d_weight", "conv2d_input", "conv2d_weight", "conv3d_input", "conv3d_weight"]


def conv2d_input(
    input_size: Sequence[SupportsIndex],
    weight: Any,
    grad_output: ArrayT,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: SupportsIndex = 1,
    *,
    precision: str | None = None,
    algorithm: Algorithms = None,
    workspace_limit: int | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """The gradient of `conv2d`'s input, which has the shape `input_size`. The keywords are `conv2d`'s."""
    form = "conv_input", 2, _plain(input_size)
    arguments = stride, padding, dilation, groups, None, precision, algorithm, workspace_limit, form
    return dispatch.run(grad_output, weight, None, arguments, out)  # type: ignore[no-any-return]


def conv2d_weight(
    input: ArrayT,
    weight_size: Sequence[SupportsIndex],
    grad_output: Any,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: SupportsIndex = 1,
    *,
    precision: str | None = None,
    algorithm: Algorithms = None,
    workspace_limit: int | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """The gradient of `conv2d`'s weight, which has the shape `weight_size`. The keywords are `conv2d`'s."""
    form = "conv_weight", 2, _plain(weight_size)
    arguments = stride, padding, dilation, groups, None, precision, algorithm, workspace_limit, form
    return dispatch.run(input, grad_output, None, arguments, out)  # type: ignore[no-any-return]


def conv1d_input(
    input_size: Sequence[SupportsIndex],
    weight: Any,
    grad_output: ArrayT,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: SupportsIndex = 1,
    *,
    precision: str | None = None,
    algorithm: Algorithms = None,
    workspace_limit: int | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """The gradient of `conv1d`'s input, which has the shape `input_size`. The keywords are `conv2d`'s."""
    form = "conv_input", 1, _plain(input_size)
    arguments = stride, padding, dilation, groups, None, precision, algorithm, workspace_limit, form
    return dispatch.run(grad_output, weight, None, arguments, out)  # type: ignore[no-any-return]


def conv1d_weight(
    input: ArrayT,
    weight_size: Sequence[SupportsIndex],
    grad_output: Any,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: SupportsIndex = 1,
    *,
    precision: str | None = None,
    algorithm: Algorithms = None,
    workspace_limit: int | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """The gradient of `conv1d`'s weight, which has the shape `weight_size`. The keywords are `conv2d`'s."""
    form = "conv_weight", 1, _plain(weight_size)
    arguments = stride, padding, dilation, groups, None, precision, algorithm, workspace_limit, form
    return dispatch.run(input, grad_output, None, arguments, out)  # type: ignore[no-any-return]


def conv3d_input(
    input_size: Sequence[SupportsIndex],
    weight: Any,
    grad_output: ArrayT,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: SupportsIndex = 1,
    *,
    precision: str | None = None,
    algorithm: Algorithms = None,
    workspace_limit: int | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """The gradient of `conv3d`'s input, which has the shape `input_size`. The keywords are `conv2d`'s."""
    form = "conv_input", 3, _plain(input_size)
    arguments = stride, padding, dilation, groups, None, precision, algorithm, workspace_limit, form
    return dispatch.run(grad_output, weight, None, arguments, out)  # type: ignore[no-any-return]


def conv3d_weight(
    input: ArrayT,
    weight_size: Sequence[SupportsIndex],
    grad_output: Any,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: SupportsIndex = 1,
    *,
    precision: str | None = None,
    algorithm: Algorithms = None,
    workspace_limit: int | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """The gradient of `conv3d`'s weight, which has the shape `weight_size`. The keywords are `conv2d`'s."""
    form = "conv_weight", 3, _plain(weight_size)
    arguments = stride, padding, dilation, groups, None, precision, algorithm, workspace_limit, form
    return dispatch.run(input, grad_output, None, arguments, out)  # type: ignore[no-any-return]


def _plain(size: Any) -> Any:
    """A `torch.Size` cannot be part of a call's key, and would take the slow way each time."""
    return tuple(size) if isinstance(size, tuple) else size
