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
from algosel.problem import ACTIVATIONS, strides
from algosel.problem.geometry import transposed_sides
from algosel.torch import autograd


def call(
    x: Array, w: Array, bias: Array | None, arguments: tuple[Any, ...], residual: Array | None
) -> Array | None:
    """`x` and `w` are the two arrays that the function reads, and `arguments` is `Arguments.bare()`.

    None for a call that no operator can express. That one runs, or is refused, at a graph break.
    """
    stride, padding, dilation, groups, activation, precision, algorithm, workspace_limit = arguments[:8]
    function, rank, *given = arguments[8] if len(arguments) > 8 else ("conv", 2)
    size = given[0] if given else None
    tensors = [x, w, *(each for each in (bias, residual) if each is not None)]
    # A custom operator has no forward-mode derivative, and would give zeros for one without a word.
    if internals.any_transform() or internals.dual_level() >= 0:
        return None
    if not all(isinstance(each, torch.Tensor) for each in tensors) or x.ndim - rank not in (1, 2):
        return None
    if w.ndim != (x.ndim if function == "conv_weight" else rank + 2):
        return None
    if residual is not None and residual.ndim != x.ndim:
        return None
    if function == "conv_transpose":
        size = None if isinstance(padding, str) else _sides(size, rank)
    elif function != "conv":
        size = _shape(size, x.ndim if function == "conv_input" else rank + 2, rank)
    if function != "conv" and size is None:
        return None
    stride, dilation = _sides(stride, rank), _sides(dilation, rank)
    is_same = padding == "same" and stride == [1] * rank
    padding = [] if is_same else _sides(0 if padding == "valid" else padding, rank)
    if None in (stride, padding, dilation) or not _is_integer(groups) or activation not in ACTIVATIONS:
        return None

    x, w, bias = autocast(x), autocast(w), None if bias is None else autocast(bias)
    residual = None if residual is None else _batch(autocast(residual), rank)
    # For a gradient the activation stays in the graph, where the compiler differentiates and fuses it.
    apart = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    names = algorithm if algorithm is None or isinstance(algorithm, str) else " ".join(algorithm)
    rest = stride, padding, dilation, groups, None if apart else activation, precision, names, workspace_limit
    if function == "conv" and rank == 2 and residual is None:
        y = _conv2d(_batch(x, rank), w, bias, *rest)
    else:
        y = _convolution(_batch(x, rank), _batch(w, rank), bias, *rest, function, rank, size, None, residual)
    if apart and activation is not None:
        y = getattr(torch.nn.functional, activation)(y)
    return y if x.ndim == rank + 2 or function == "conv_weight" else y.squeeze(0)


def _batch(images: Array, rank: int) -> Array:
    return images if images.ndim == rank + 2 else images.unsqueeze(0)


def _is_integer(value: Any) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)


def _sides(value: Any, rank: int) -> list[int] | None:
    items = value if isinstance(value, (list, tuple)) else [value]
    if len(items) not in (1, rank) or not all(map(_is_integer, items)):
        return None
    return list(items) * (rank // len(items))


def _shape(value: Any, length: int, rank: int) -> list[int] | None:
    if not isinstance(value, (list, tuple)) or len(value) != length or not all(map(_is_integer, value)):
        return None
    return [1, *value][-rank - 2 :]


# A schema has no union and no list of strings: an empty padding is "same", and spaces separate algorithms.
_ARGUMENTS = (
    "Tensor x, Tensor w, Tensor? bias, SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups, "
    "str? activation, str? precision, str? algorithms, SymInt? workspace_limit"
)
_FORM = "str function, int rank, SymInt[]? size, str? layout"


def _decoded(*rest: Any) -> Arguments:
    given = Arguments(*rest[:8])
    names = None if given.algorithm is None else given.algorithm.split()
    return given._replace(padding=given.padding or "same", algorithm=names, form_fields=rest[8:12])


def _residual(*rest: Any) -> Array | None:
    return rest[12] if len(rest) > 12 else None


def _encoded(
    x: Array, w: Array, bias: Array | None, arguments: Arguments, residual: Array | None = None
) -> Array:
    """The call of an operator for what `_decoded` gave."""
    padding = [] if arguments.padding == "same" else arguments.padding
    names = arguments.algorithm and " ".join(arguments.algorithm)
    rest = arguments._replace(padding=padding, algorithm=names)[:8]
    return _convolution(x, w, bias, *rest, *arguments.form[:4], residual)


def _run(x: Array, w: Array, bias: Array | None, *rest: Any) -> Array:
    with torch.autocast(x.device.type, enabled=False):  # the graph holds the casts
        return dispatch.run(x, w, bias, _decoded(*rest).bare(), None, _residual(*rest))


def _layout(x: Array, w: Array, arguments: Arguments) -> str:
    views = [View(each.shape, each.stride(), "", None) for each in (x, w)]
    return result_layout(views, arguments.form)


def empty_result(x: Array, w: Array, arguments: Arguments) -> Array:
    """For a fake kernel, whose sizes may be symbols. `arguments` has a number for each side, or "same"."""
    stride, padding, dilation, groups = arguments[:4]
    function, _, shape = arguments.form[:3]
    if function == "conv_transpose":
        sides = transposed_sides(x.shape, w.shape, stride, padding, dilation, shape)
        shape = x.shape[0], w.shape[1] * groups, *sides
    elif function == "conv":
        sides = list(x.shape[2:])
        for axis, pad in enumerate(() if padding == "same" else padding):
            span = dilation[axis] * (w.shape[2 + axis] - 1) + 1
            sides[axis] = (sides[axis] + 2 * pad - span) // stride[axis] + 1
        shape = x.shape[0], w.shape[0], *sides
    steps = strides(shape, _layout(x, w, arguments))
    return torch.empty_strided(shape, steps, dtype=x.dtype, device=x.device)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
    """A bias's gradient is a sum of its own here, which the compiler can fuse with what precedes it."""
    arguments = _decoded(*inputs[3:])
    record = autograd.Record(arguments, _layout(inputs[0], inputs[1], arguments), _encoded, fuses_bias=False)
    autograd.save(ctx, inputs[:3], _residual(*inputs[3:]), output, record)


def _define(name: str, arguments: str) -> Any:
    tags, schema = (torch.Tag.needs_exact_strides,), f"({arguments}) -> Tensor"
    operator = torch.library.custom_op(f"algosel::{name}", _run, mutates_args=(), schema=schema, tags=tags)
    operator.register_fake(lambda x, w, bias, *rest: empty_result(x, w, _decoded(*rest)))
    operator.register_autograd(autograd.backward, setup_context=_save)
    return operator


_conv2d = _define("conv2d", _ARGUMENTS)
_convolution = _define("convolution", f"{_ARGUMENTS}, {_FORM}, Tensor? residual")  # any function
