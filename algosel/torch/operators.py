"""`conv2d` as `torch.compile` sees it: a custom operator, whose cost is too high for eager calls.

Dynamo traces `conv2d` here, and none of the operator's own functions.
"""

from typing import Any

import torch

from algosel import dispatch
from algosel.backends.arrays import torch_internals as internals
from algosel.backends.arrays.library import Array, View
from algosel.backends.arrays.torch_library import autocast
from algosel.dispatch.layouts import suggested_layout
from algosel.dispatch.request import Arguments
from algosel.problem import ACTIVATIONS
from algosel.torch import autograd


def conv2d(x: Array, w: Array, bias: Array | None, arguments: tuple[Any, ...]) -> Array | None:
    """None for a call that the operator cannot express. That one runs, or is refused, at a graph break."""
    stride, padding, dilation, groups, activation, precision, algorithm, workspace_limit = arguments
    tensors = (x, w) if bias is None else (x, w, bias)
    # A custom operator has no forward-mode derivative, and would give zeros for one without a word.
    if internals.any_transform() or internals.dual_level() >= 0:
        return None
    if not all(isinstance(each, torch.Tensor) for each in tensors) or x.ndim not in (3, 4) or w.ndim != 4:
        return None
    stride, dilation = _pair(stride), _pair(dilation)
    padding = [] if padding == "same" and stride == [1, 1] else _pair(0 if padding == "valid" else padding)
    if None in (stride, padding, dilation) or not _is_integer(groups) or activation not in ACTIVATIONS:
        return None

    x, w, bias = autocast(x), autocast(w), None if bias is None else autocast(bias)
    # For a gradient the activation stays in the graph, where the compiler differentiates and fuses it.
    apart = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    names = algorithm if algorithm is None or isinstance(algorithm, str) else " ".join(algorithm)
    rest = stride, padding, dilation, groups, None if apart else activation, precision, names, workspace_limit
    y = _operator(x if x.ndim == 4 else x.unsqueeze(0), w, bias, *rest)
    if apart and activation is not None:
        y = getattr(torch.nn.functional, activation)(y)
    return y if x.ndim == 4 else y.squeeze(0)


def _is_integer(value: Any) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)


def _pair(value: Any) -> list[int] | None:
    items = value if isinstance(value, (list, tuple)) else [value]
    return [items[0], items[-1]] if len(items) in (1, 2) and all(map(_is_integer, items)) else None


# A schema has no union and no list of strings: an empty padding is "same", and spaces separate algorithms.
_SCHEMA = (
    "(Tensor x, Tensor w, Tensor? bias, SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups, "
    "str? activation, str? precision, str? algorithms, SymInt? workspace_limit) -> Tensor"
)


def _decoded(*rest: Any) -> Arguments:
    given = Arguments(*rest)
    names = None if given.algorithm is None else given.algorithm.split()
    return given._replace(padding=given.padding or "same", algorithm=names)


@torch.library.custom_op(
    "algosel::conv2d", mutates_args=(), schema=_SCHEMA, tags=(torch.Tag.needs_exact_strides,)
)
def _operator(x: Array, w: Array, bias: Array | None, *rest: Any) -> Array:
    with torch.autocast(x.device.type, enabled=False):  # the graph holds the casts
        return dispatch.conv2d(x, w, bias, **_decoded(*rest)._asdict())


@_operator.register_fake
def _result(x: Array, w: Array, bias: Array | None, *rest: Any) -> Array:
    stride, padding, dilation = rest[:3]
    sides = list(x.shape[2:])
    for axis, pad in enumerate(padding):
        span = dilation[axis] * (w.shape[2 + axis] - 1) + 1
        sides[axis] = (sides[axis] + 2 * pad - span) // stride[axis] + 1
    layouts = [suggested_layout(View(each.shape, each.stride(), "", None)) for each in (x, w)]
    layout = torch.channels_last if "nhwc" in layouts else torch.contiguous_format
    return torch.empty((x.shape[0], w.shape[0], *sides), dtype=x.dtype, device=x.device, memory_format=layout)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
    autograd.save(ctx, inputs[:3], output, _decoded(*inputs[3:]), conv2d)


_operator.register_autograd(autograd.backward, setup_context=_save)
