"""The backward pass of a direct call, whether it ran eagerly or as the operator in a compiled graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from algosel.backends.arrays.library import Array
from algosel.dispatch.request import Arguments

Convolve = Callable[..., Array]

_aten = torch.ops.aten
_CLAMPS = {"relu": float("inf"), "relu6": 6.0}  # the output alone tells where these pass a gradient


def save(ctx: Any, operands: Sequence[Array], y: Array, arguments: Arguments, convolve: Convolve) -> None:
    """`arguments` have a number for each side, or "same". `convolve(x, w, bias, arguments)` gave `y`."""
    ctx.arguments, ctx.convolve = arguments, convolve
    ctx.save_for_backward(*operands, y if arguments.activation in _CLAMPS else None)


def backward(ctx: Any, gradient: Array) -> tuple[Array | None, ...]:
    """For a function whose first three arguments are the input, the weight and the bias."""
    (x, w, bias, y), arguments, needed = ctx.saved_tensors, ctx.arguments, ctx.needs_input_grad
    with torch.autocast(x.device.type, enabled=False):
        if arguments.activation in _CLAMPS:
            gradient = _aten.hardtanh_backward(gradient, y, 0.0, _CLAMPS[arguments.activation])
        elif arguments.activation:  # the fused kernel never stored the activation's argument
            sums = ctx.convolve(x, w, bias, tuple(arguments._replace(activation=None)))
            gradient = _through_smooth_activation(arguments.activation, gradient, sums)
        gradients = _linear_gradients(gradient, x, w, arguments, needed[:3])
    return *gradients, *[None] * len(needed[3:])


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Array, w: Array, bias: Array | None, run: Convolve, *rest: Any) -> Array:
        """`run` takes the three arrays. The rest are the last two arguments of `save`."""
        y = run(x, w, bias)
        save(ctx, (x, w, bias), y, *rest)
        return y

    backward = staticmethod(backward)


def _through_smooth_activation(activation: str, gradient: Array, sums: Array) -> Array:
    if activation == "gelu":
        return _aten.gelu_backward(gradient, sums)
    sigmoid = sums.float().sigmoid()  # written out, because silu_backward has no derivative itself
    return (gradient * sigmoid * (1 + sums * (1 - sigmoid))).to(gradient.dtype)


def _linear_gradients(
    gradient: Array, x: Array, w: Array, arguments: Arguments, needed: Sequence[bool]
) -> list[Array | None]:
    """The gradients of input, weight and bias. This is the one place that computes any of them."""
    unbatched, (height, width), padding = x.ndim == 3, x.shape[-2:], arguments.padding
    if unbatched:
        x, gradient = x[None], gradient[None]
    if padding == "same":  # PyTorch's operator pads evenly
        rows, columns = (arguments.dilation[axis] * (w.shape[2 + axis] - 1) for axis in (0, 1))
        padding = rows // 2, columns // 2
        if rows % 2 or columns % 2:
            x = torch.nn.functional.pad(x, (0, columns % 2, 0, rows % 2))
    window = arguments.stride, padding, arguments.dilation, False, (0, 0), arguments.groups
    dx, dw, dbias = _aten.convolution_backward(gradient, x, w, [w.shape[0]], *window, needed)
    if needed[0]:
        dx = (dx[0] if unbatched else dx)[..., :height, :width]
    return [each if wanted else None for each, wanted in zip((dx, dw, dbias), needed, strict=True)]
