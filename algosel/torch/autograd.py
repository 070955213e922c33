"""The backward pass of a direct call, whether it ran eagerly or as an operator in a compiled graph."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import floordiv, sub
from typing import Any, NamedTuple

import torch

from algosel import dispatch
from algosel.backends.arrays.library import Array
from algosel.dispatch.arguments import Arguments
from algosel.dispatch.call import Call
from algosel.problem import ranks
from algosel.problem.activations import kind_and_slope
from algosel.problem.geometry import transposed_sides
from algosel.torch import losses, steps

_aten = torch.ops.aten
_CLAMPS = {"relu": float("inf"), "relu6": 6.0}


class Record(NamedTuple):
    """What a backward pass needs to know of a call."""

    arguments: Arguments  # with a number for each side, or "same"
    layout: str
    run: Callable[..., Array]  # any function, differentiably: of two arrays, a bias, Arguments and a residual
    fuses_bias: bool  # whether `run` takes `Form.sums_bias`


def save(ctx: Any, operands: Sequence[Array], residual: Array | None, result: Array, record: Record) -> None:
    """Keeps the result if that tells the activation's derivative, and else what computes its argument."""
    kind, slope = kind_and_slope(record.arguments.activation)
    result_tells = kind in _CLAMPS or (kind == "leaky_relu" and slope >= 0)
    ctx.record, ctx.has_residual = record, residual is not None
    ctx.save_for_backward(
        *operands, *((None, result) if result_tells else (residual if kind else None, None))
    )


def backward(ctx: Any, gradient: Array, of_bias_sums: Array | None = None) -> tuple[Array | None, ...]:
    """For a function whose first three arguments are the two arrays that it reads and the bias.

    A residual is its last argument.
    """
    first, second, bias, residual, result = ctx.saved_tensors
    record, needed = ctx.record, ctx.needs_input_grad
    arguments, form = record.arguments, record.arguments.form
    with torch.autocast(first.device.type, enabled=False):
        if result is not None:
            gradient = _through_activation(arguments.activation, gradient, result)
        elif arguments.activation:  # the fused kernel never stored the activation's argument
            linear = arguments._replace(activation=None, form_fields=(*form[:3], record.layout))
            sums = record.run(first, second, bias, linear, residual)
            gradient = _through_activation(arguments.activation, gradient, sums)
        if form.function == "conv" and losses.keeps_backward(first):
            gradients = _pytorchs_gradients(gradient, first, second, arguments, needed[:3])
        else:
            gradients = _gradients(record, (first, second, gradient), of_bias_sums, needed[:3])
    return *gradients, *[None] * len(needed[4:]), gradient if ctx.has_residual and needed[-1] else None


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, first: Array, second: Array, bias: Array | None, call: Call, residual: Array | None
    ) -> Array:
        request, problem = call.request, call.request.problem
        window, rank = ranks.window(problem, request.rank), request.rank
        # Only a transposed layer is computed again, and it needs its own `output_padding` for that.
        extra = None
        if request.function == "conv_transpose":
            geometry = window["stride"], window["padding"], window["dilation"], (0,) * rank
            least = transposed_sides(first.shape, second.shape, *geometry)
            extra = tuple(map(sub, request.result_shape[-rank:], least))
        form = request.function, rank, extra
        arguments = Arguments(**window, activation=problem.activation, form_fields=form)
        run = partial(dispatch.run_under, request.settings._replace(precision=problem.precision))
        result = call.run(first, second, bias, None, residual)
        save(
            ctx,
            (first, second, bias),
            residual,
            result,
            Record(arguments, problem.layout, run, fuses_bias=True),
        )
        return result

    backward = staticmethod(backward)


def _through_activation(activation: str, gradient: Array, sums: Array) -> Array:
    """`sums` is the activation's argument, or the result where `save` kept that."""
    kind, slope = kind_and_slope(activation)
    if kind in _CLAMPS:
        return _aten.hardtanh_backward(gradient, sums, 0.0, _CLAMPS[kind])
    if kind == "leaky_relu":
        return _aten.leaky_relu_backward(gradient, sums, slope, False)
    if kind == "hardswish":
        return _aten.hardswish_backward(gradient, sums)
    if kind == "gelu":
        return _aten.gelu_backward(gradient, sums)
    sigmoid = sums.float().sigmoid()  # written out, because silu_backward has no derivative itself
    return (gradient * sigmoid * (1 + sums * (1 - sigmoid))).to(gradient.dtype)


def _gradients(
    record: Record, given: Sequence[Array], of_bias_sums: Array | None, needed: Sequence[bool]
) -> list[Array | None]:
    """`given` are the two arrays that the call read, then the gradient of its result."""
    arguments, (function, rank, extra, *_) = record.arguments, record.arguments.form
    roles, sides = steps.ROLES[function], given[0].shape[-rank:]
    arrays = dict(zip(roles, given, strict=True))
    if given[2].ndim == rank + 2 and roles[2] != "weight":  # one copy, if any, serves both gradients
        arrays[roles[2]] = steps.dense(given[2], record.layout)
    # With an `output_padding` of a stride or more, the convolution has outputs that the layer never read.
    unread = list(map(floordiv, extra, arguments.stride)) if function == "conv_transpose" else []
    if any(unread):
        arrays["output"] = _padded_after(given[0], unread)

    fused = record.fuses_bias and function == "conv" and needed[1] and needed[2]
    gradients: list[Array] = [None, None, None]
    for index, role in enumerate(roles[:2]):
        if needed[index]:
            step = steps.step(role, arrays[role].shape, arguments, record.layout, fused and role == "weight")
            bias = of_bias_sums if role == "output" else None
            gradients[index] = record.run(arrays[step.first], arrays[step.second], bias, step.arguments)
    if fused:
        gradients[1:] = gradients[1]
    elif needed[2]:
        gradients[2] = steps.channel_sums(given[2], rank)
    if needed[0] and any(unread):
        gradients[0] = gradients[0][..., *map(slice, sides)]
    return gradients


def _pytorchs_gradients(
    gradient: Array, x: Array, w: Array, arguments: Arguments, needed: Sequence[bool]
) -> list[Array | None]:
    rank = arguments.form.rank
    unbatched, sides, padding = x.ndim == rank + 1, x.shape[-rank:], arguments.padding
    if unbatched:
        x, gradient = x[None], gradient[None]
    if padding == "same":  # PyTorch's operator pads evenly
        reaches = [arguments.dilation[axis] * (w.shape[2 + axis] - 1) for axis in range(rank)]
        padding, odd = [each // 2 for each in reaches], [each % 2 for each in reaches]
        if any(odd):
            x = _padded_after(x, odd)
    window = arguments.stride, padding, arguments.dilation, False, (0,) * rank, arguments.groups
    dx, dw, dbias = _aten.convolution_backward(gradient, x, w, [w.shape[0]], *window, needed)
    if needed[0]:
        dx = (dx[0] if unbatched else dx)[..., *map(slice, sides)]
    return [each if wanted else None for each, wanted in zip((dx, dw, dbias), needed, strict=True)]


def _padded_after(array: Array, counts: Sequence[int]) -> Array:
    """With so many zeros at the end of each side."""
    return torch.nn.functional.pad(array, [each for count in reversed(counts) for each in (0, count)])
