"""The backward pass of a convolution, on PyTorch's own operator."""

from typing import Any

import torch

from algosel.backends.arrays.library import Array, Convolve
from algosel.problem import Problem

_aten = torch.ops.aten
_CLAMPS = {"relu": float("inf"), "relu6": 6.0}  # the output alone tells where these pass a gradient


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Array, w: Array, bias: Array | None, problem: Problem, fused: Convolve, linear: Convolve
    ) -> Array:
        y = fused(x, w, bias)
        ctx.problem, ctx.linear = problem, linear
        ctx.save_for_backward(x, w, bias, y if problem.activation in _CLAMPS else None)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Array) -> tuple[Array | None, ...]:
        x, w, bias, y = ctx.saved_tensors
        activation = ctx.problem.activation
        with torch.autocast(x.device.type, enabled=False):
            if activation in _CLAMPS:
                gradient = _aten.hardtanh_backward(gradient, y, 0.0, _CLAMPS[activation])
            elif activation:  # the fused kernel never stored the activation's argument
                gradient = _through_smooth_activation(activation, gradient, ctx.linear(x, w, bias))
            return *_gradients(ctx.problem, gradient, x, w, ctx.needs_input_grad[:3]), None, None, None


def _through_smooth_activation(activation: str, gradient: Array, argument: Array) -> Array:
    if activation == "gelu":
        return _aten.gelu_backward(gradient, argument)
    sigmoid = argument.float().sigmoid()  # written out, because silu_backward has no derivative itself
    return (gradient * sigmoid * (1 + argument * (1 - sigmoid))).to(gradient.dtype)


def _gradients(
    problem: Problem, gradient: Array, x: Array, w: Array, needed: tuple[bool, ...]
) -> tuple[Array | None, ...]:
    unbatched = x.ndim == 3
    if unbatched:
        x, gradient = x[None], gradient[None]
    if problem.pad != problem.pad_after:  # the operator pads evenly
        below, right = (after - before for before, after in zip(problem.pad, problem.pad_after, strict=True))
        x = torch.nn.functional.pad(x, (0, right, 0, below))
    geometry = problem.stride, problem.pad, problem.dilation, False, (0, 0), problem.groups
    gradients = _aten.convolution_backward(gradient, x, w, [problem.k], *geometry, needed)
    dx, dw, dbias = (each if wanted else None for each, wanted in zip(gradients, needed, strict=True))
    if dx is not None:
        dx = (dx[0] if unbatched else dx)[..., : problem.h, : problem.w]
    return dx, dw, dbias
