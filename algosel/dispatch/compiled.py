"""`conv2d` as `torch.compile` sees it: a custom operator, whose cost is too high for eager calls.

Imported only while Dynamo traces. It traces `conv2d` here, and none of the operator's own functions.
"""

from typing import Any

import torch

from algosel import dispatch
from algosel.backends.arrays.library import Array, View
from algosel.backends.arrays.torch_library import autocast
from algosel.dispatch.layouts import suggested_layout
from algosel.problem import ACTIVATIONS

_internals: Any = torch._C
_forward_ad: Any = torch.autograd.forward_ad
_functional = torch.nn.functional


def conv2d(x: Array, w: Array, bias: Array | None, arguments: tuple[Any, ...]) -> Array | None:
    """None for a call that the operator cannot express. That one runs, or is refused, at a graph break."""
    stride, padding, dilation, groups, activation, precision, algorithm, workspace_limit = arguments
    tensors = (x, w) if bias is None else (x, w, bias)
    # A custom operator has no forward-mode derivative, and would give zeros for one without a word.
    if _internals._are_functorch_transforms_active() or _forward_ad._current_level >= 0:
        return None
    if not all(isinstance(each, torch.Tensor) for each in tensors) or x.ndim not in (3, 4) or w.ndim != 4:
        return None
    stride, dilation = _pair(stride), _pair(dilation)
    if stride is None or dilation is None or not _is_integer(groups) or activation not in ACTIVATIONS:
        return None

    x, w, bias = autocast(x), autocast(w), None if bias is None else autocast(bias)
    images = x if x.ndim == 4 else x.unsqueeze(0)
    if padding == "same" and stride == [1, 1]:
        rows, columns = dilation[0] * (w.shape[2] - 1), dilation[1] * (w.shape[3] - 1)
        padding = rows // 2, columns // 2
        if rows % 2 or columns % 2:  # the backward operator pads evenly
            images = _functional.pad(images, (0, columns % 2, 0, rows % 2))
    padding = _pair(0 if padding == "valid" else padding)
    if padding is None:
        return None

    # For a gradient the activation stays in the graph, where the compiler differentiates and fuses it.
    apart = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    names = algorithm if algorithm is None or isinstance(algorithm, str) else " ".join(algorithm)
    fused = None if apart else activation
    y = _operator(
        images, w, bias, stride, padding, dilation, groups, fused, precision, names, workspace_limit
    )
    if apart and activation is not None:
        y = getattr(_functional, activation)(y)
    return y if x.ndim == 4 else y.squeeze(0)


def _is_integer(value: Any) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)


def _pair(value: Any) -> list[int] | None:
    items = value if isinstance(value, (list, tuple)) else [value]
    return (
        [items[0], items[-1]] if len(items) in (1, 2) and all(_is_integer(each) for each in items) else None
    )


@torch.library.custom_op("algosel::conv2d", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def _operator(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, stride: list[int], padding: list[int],
    dilation: list[int], groups: int, activation: str | None, precision: str | None, algorithms: str | None,
    workspace_limit: int | None,
) -> torch.Tensor:  # fmt: skip
    """A schema has no list of strings, so `algorithms` separates them by spaces."""
    with torch.autocast(x.device.type, enabled=False):  # the graph holds the casts
        return dispatch.conv2d(
            x, w, bias, stride, padding, dilation, groups, activation=activation, precision=precision,
            algorithm=None if algorithms is None else algorithms.split(), workspace_limit=workspace_limit,
        )  # fmt: skip


@_operator.register_fake
def _result(
    x: Array,
    w: Array,
    bias: Array | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    *_: Any,
) -> Array:
    sides = [
        (x.shape[2 + axis] + 2 * padding[axis] - dilation[axis] * (w.shape[2 + axis] - 1) - 1) // stride[axis]
        + 1
        for axis in (0, 1)
    ]
    channels_last = any(
        suggested_layout(View(each.shape, each.stride(), "", None)) == "nhwc" for each in (x, w)
    )
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty((x.shape[0], w.shape[0], *sides), dtype=x.dtype, device=x.device, memory_format=layout)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
    x, w, _, stride, padding, dilation, groups = inputs[:7]
    ctx.save_for_backward(x, w)
    ctx.geometry = stride, padding, dilation, False, [0, 0], groups


def _backward(ctx: Any, gradient: Array) -> tuple[Array | None, ...]:
    x, w = ctx.saved_tensors
    needed = ctx.needs_input_grad[:3]
    gradients = torch.ops.aten.convolution_backward(gradient, x, w, [w.shape[0]], *ctx.geometry, needed)
    return *(each if wanted else None for each, wanted in zip(gradients, needed, strict=True)), *[None] * 8


_operator.register_autograd(_backward, setup_context=_save)
