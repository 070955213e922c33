"""Direct calls as `torch.compile` sees them: custom operators, whose cost is too high for eager calls.

Dynamo traces `call` here, and none of the operators' own functions.
"""

from typing import Any

import torch

from algosel import dispatch
from algosel.backends.arrays import torch_internals as internals
from algosel.backends.arrays.library import Array, View
from algosel.backends.arrays.torch_library import autocast
from algosel.dispatch.arguments import Arguments
from algosel.dispatch.shapes import result_layout
from algosel.problem import ACTIVATIONS
from algosel.problem.geometry import transposed_sides
from algosel.torch import autograd, steps


def call(x: Array, w: Array, bias: Array | None, arguments: tuple[Any, ...]) -> Array | None:
    """`x` and `w` are the two arrays that the function reads, and `arguments` is `Arguments.bare()`.

    None for a call that no operator can express. That one runs, or is refused, at a graph break.
    """
    stride, padding, dilation, groups, activation, precision, algorithm, workspace_limit = arguments[:8]
    function, size = arguments[8] if len(arguments) > 8 else ("conv2d", None)
    tensors = (x, w) if bias is None else (x, w, bias)
    # A custom operator has no forward-mode derivative, and would give zeros for one without a word.
    if internals.any_transform() or internals.dual_level() >= 0:
        return None
    if not all(isinstance(each, torch.Tensor) for each in tensors) or x.ndim not in (3, 4):
        return None
    if w.ndim != (x.ndim if function == "conv2d_weight" else 4):
        return None
    if function == "conv_transpose2d":
        size = None if isinstance(padding, str) else _pair(size)
    elif function != "conv2d":
        size = _shape(size, x.ndim if function == "conv2d_input" else 4)
    if function != "conv2d" and size is None:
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
    if function == "conv2d":
        y = _conv2d(_batch(x), w, bias, *rest)
    else:
        y = _convolution(_batch(x), _batch(w), bias, *rest, function, size, None)
    if apart and activation is not None:
        y = getattr(torch.nn.functional, activation)(y)
    return y if x.ndim == 4 or function == "conv2d_weight" else y.squeeze(0)


def _batch(images: Array) -> Array:
    return images if images.ndim == 4 else images.unsqueeze(0)


def _is_integer(value: Any) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)


def _pair(value: Any) -> list[int] | None:
    items = value if isinstance(value, (list, tuple)) else [value]
    return [items[0], items[-1]] if len(items) in (1, 2) and all(map(_is_integer, items)) else None


def _shape(value: Any, length: int) -> list[int] | None:
    if not isinstance(value, (list, tuple)) or len(value) != length or not all(map(_is_integer, value)):
        return None
    return [1, *value][-4:]


# A schema has no union and no list of strings: an empty padding is "same", and spaces separate algorithms.
_ARGUMENTS = (
    "Tensor x, Tensor w, Tensor? bias, SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups, "
    "str? activation, str? precision, str? algorithms, SymInt? workspace_limit"
)
_FORM = "str function, SymInt[]? size, str? layout"


def _decoded(*rest: Any) -> Arguments:
    given = Arguments(*rest[:8])
    names = None if given.algorithm is None else given.algorithm.split()
    return given._replace(padding=given.padding or "same", algorithm=names, form_fields=rest[8:])


def _encoded(x: Array, w: Array, bias: Array | None, arguments: Arguments) -> Array:
    """The call of an operator for what `_decoded` gave."""
    padding = [] if arguments.padding == "same" else arguments.padding
    names = arguments.algorithm and " ".join(arguments.algorithm)
    rest = arguments._replace(padding=padding, algorithm=names)[:8]
    return _convolution(x, w, bias, *rest, *arguments.form[:3])


def _run(x: Array, w: Array, bias: Array | None, *rest: Any) -> Array:
    with torch.autocast(x.device.type, enabled=False):  # the graph holds the casts
        return dispatch.run(x, w, bias, _decoded(*rest).bare())


def _layout(x: Array, w: Array, arguments: Arguments) -> str:
    views = [View(each.shape, each.stride(), "", None) for each in (x, w)]
    return result_layout(views, arguments.form)


def _result(x: Array, w: Array, bias: Array | None, *rest: Any) -> Array:
    arguments, (stride, padding, dilation, groups) = _decoded(*rest), rest[:4]
    function, shape = arguments.form[:2]
    if function == "conv_transpose2d":
        sides = transposed_sides(x.shape, w.shape, stride, padding, dilation, shape)
        shape = x.shape[0], w.shape[1] * groups, *sides
    elif function == "conv2d":
        sides = list(x.shape[2:])
        for axis, pad in enumerate(padding):
            span = dilation[axis] * (w.shape[2 + axis] - 1) + 1
            sides[axis] = (sides[axis] + 2 * pad - span) // stride[axis] + 1
        shape = x.shape[0], w.shape[0], *sides
    layout = steps.MEMORY_FORMATS[_layout(x, w, arguments)]
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
    """A bias's gradient is a sum of its own here, which the compiler can fuse with what precedes it."""
    arguments = _decoded(*inputs[3:])
    record = autograd.Record(arguments, _layout(inputs[0], inputs[1], arguments), _encoded, fuses_bias=False)
    autograd.save(ctx, inputs[:3], output, record)


def _define(name: str, arguments: str) -> Any:
    tags, schema = (torch.Tag.needs_exact_strides,), f"({arguments}) -> Tensor"
    operator = torch.library.custom_op(f"algosel::{name}", _run, mutates_args=(), schema=schema, tags=tags)
    operator.register_fake(_result)
    operator.register_autograd(autograd.backward, setup_context=_save)
    return operator


_conv2d = _define("conv2d", _ARGUMENTS)
_convolution = _define("convolution", f"{_ARGUMENTS}, {_FORM}")  # any function
