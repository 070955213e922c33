"""Takes a plain `nn.Conv2d` call straight to its plan, past PyTorch's dispatcher.

The trip through the dispatcher and back into Python costs as much as the launch. It can be left out when
nothing on the way would act: no gradient, autocast, mode, transform, tracer, profiler or compiler. Any other
call goes PyTorch's way and meets the router in the operator's kernel, as all do if a private name is missing.
"""

from contextlib import suppress
from functools import update_wrapper
from types import FunctionType
from typing import Any

import torch

from algosel.backends.arrays.library import Array
from algosel.backends.arrays.torch_guards import Guard, guard_of, guards_work
from algosel.backends.arrays.torch_library import fp32_precision
from algosel.bounded import Bounded
from algosel.dispatch.settings import ACTIVE
from algosel.torch.override import hide_from_dynamo
from algosel.torch.router import Kind, Router

_LAYERS = 16384  # pairs of a layer and an input shape that are remembered

_internals: Any = torch._C
_layer_class: Any = torch.nn.Conv2d


class Shortcut:
    """Replaces `nn.Conv2d._conv_forward`. The layers themselves are left alone, so they copy and pickle."""

    def __init__(self) -> None:
        self.router: Router | None = None
        self.known: Bounded[tuple[Guard, Kind]] = Bounded(_LAYERS)
        self._stock: Any = None
        self._method: Any = None  # made once, so that compiled graphs outlast a `disable`

    def install(self, router: Router) -> None:
        found = vars(_layer_class).get("_conv_forward")
        with suppress(AttributeError, RuntimeError, TypeError):  # a private name has gone or changed
            if self._method is None and _is_pytorchs(found) and guards_work():
                self._stock, self._method = found, _method(self, found)
        self.known.clear()
        self.router = router
        if self._method is not None and found is self._stock:
            _layer_class._conv_forward = self._method

    def remove(self) -> None:
        """Whoever has wrapped the method meanwhile keeps their wrapper, and reaches PyTorch through it."""
        self.router = None
        self.known.clear()
        if self._method is not None and vars(_layer_class).get("_conv_forward") is self._method:
            _layer_class._conv_forward = self._stock

    def learn(self, key: Any, layer: Any, x: Array, w: Array, bias: Array | None) -> Kind | None:
        """The kind of this call, if it may skip the dispatcher."""
        router, tensors = self.router, (x, w) if bias is None else (x, w, bias)
        geometry = layer.stride, layer.padding, layer.dilation
        if (
            router is None
            or _internals._is_any_autocast_enabled()  # the usual obstacle, and quick to find
            or layer.padding_mode != "zeros"
            or not all(type(pair) is tuple and list(map(type, pair)) == [int, int] for pair in geometry)
            or type(layer.groups) is not int
            or (guard := guard_of(*tensors)) is None
            or x.ndim != 4
        ):
            return None
        kind = router.kind(x, w, bias, *geometry, False, (0, 0), layer.groups)
        self.known.put(key, (guard, kind))
        if self.router is not router:  # switched meanwhile, in another thread
            self.known.pop(key, None)
        return kind


def _method(shortcut: Shortcut, stock: Any) -> Any:
    """TorchScript compiles the source that `__wrapped__` leads to, but among the wrapper's globals.

    So the wrapper gets PyTorch's globals, and all that it needs itself is in its closure.
    """
    known, learn, options, tf32_setting = shortcut.known, shortcut.learn, ACTIVE.get, fp32_precision
    compiling, tracing = torch.compiler.is_dynamo_compiling, _internals._is_tracing
    overridden, dispatch_modes = _internals._has_torch_function_variadic, _internals._len_torch_dispatch_stack
    grad_enabled, cudnn_enabled = torch.is_grad_enabled, _internals._get_cudnn_enabled
    profiler: Any = torch.autograd.profiler
    forward_ad: Any = torch.autograd.forward_ad
    functional, conv2d, float32 = torch.nn.functional, torch.conv2d, torch.float32

    def _conv_forward(self: Any, input: Array, weight: Array, bias: Array | None) -> Array:
        if (
            compiling()
            or overridden(input, weight, bias)
            or tracing()
            or dispatch_modes()
            or profiler._is_profiler_enabled
            or forward_ad._current_level >= 0
            or functional.conv2d is not conv2d
        ):
            return stock(self, input, weight, bias)
        kind = key = None
        try:
            if not grad_enabled() or not (
                weight.requires_grad or input.requires_grad or (bias is not None and bias.requires_grad)
            ):
                # The key and the guard hold all that matters. The layer's id only spares the guard a miss.
                key = (
                    id(self), input.shape, bias is None, self.stride, self.padding, self.dilation,
                    self.groups, self.padding_mode, input.dtype is float32 and tf32_setting(),
                    cudnn_enabled(), options(),
                )  # fmt: skip
                if entry := known.get(key):
                    guard, remembered = entry
                    if guard(input, weight) if bias is None else guard(input, weight, bias):
                        kind = remembered
        except (AttributeError, RuntimeError, TypeError):  # for PyTorch to accept, or to put into words
            key = None
        if kind is None and key is not None:
            kind = learn(key, self, input, weight, bias)
        if kind is None or kind.call is None:
            return stock(self, input, weight, bias)
        kind.calls += 1
        return kind.call.run((input, weight) if bias is None else (input, weight, bias))

    method = FunctionType(_conv_forward.__code__, stock.__globals__, closure=_conv_forward.__closure__)
    hide_from_dynamo(method)
    return update_wrapper(method, stock)


def _is_pytorchs(method: Any) -> bool:
    """Another library's replacement may do anything, and must not be skipped."""
    return (
        isinstance(method, FunctionType)
        and method.__code__.co_filename == torch.nn.modules.conv.__file__
        and not hasattr(method, "__wrapped__")
    )
