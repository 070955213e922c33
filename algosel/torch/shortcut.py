"""Takes a plain `nn.Conv1d` or `nn.Conv2d` call straight to its plan, past PyTorch's dispatcher.

The trip through the dispatcher and back into Python costs as much as the launch. It can be left out when
nothing on the way would act: no gradient, autocast, mode, transform, tracer, profiler or compiler. Any other
call goes PyTorch's way and meets the router in the operator's kernel, as all do if a private name is missing.
"""

from contextlib import suppress
from functools import update_wrapper
from operator import attrgetter
from sys import intern
from types import FunctionType
from typing import Any

import torch

from algosel.backends.arrays import torch_internals as internals
from algosel.backends.arrays.library import Array
from algosel.backends.arrays.torch_guards import PLAIN_TYPES, Guard, guard_of, guards_work
from algosel.backends.arrays.torch_library import LIBRARY
from algosel.bounded import Bounded
from algosel.dispatch.settings import ACTIVE
from algosel.torch.kinds import Kind
from algosel.torch.router import Router

_LAYERS = 65536  # pairs of a layer and an input shape that are remembered


class Shortcut:
    """Replaces the method that one rank's layers call. The layers are left alone, so they copy and pickle."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self._layer_class = getattr(torch.nn, f"Conv{rank}d")
        self.router: Router | None = None
        self.known: Bounded[tuple[Guard, tuple[Any, ...], Kind]] = Bounded(_LAYERS)
        self._stock: Any = None
        self._method: Any = None  # made once, so that compiled graphs outlast a `disable`

    def install(self, router: Router) -> None:
        found = vars(self._layer_class).get(internals.CONV_FORWARD)
        with suppress(AttributeError, RuntimeError, TypeError):  # a private name has gone or changed
            if self._method is None and _is_pytorchs(found) and guards_work():
                self._stock, self._method = found, _method(self, found)
        self.known.clear()
        self.router = router
        if not any(each is self.known for each in router.kinds.fronts):
            router.kinds.fronts.append(self.known)
        if self._method is not None and found is self._stock:
            setattr(self._layer_class, internals.CONV_FORWARD, self._method)

    def remove(self) -> None:
        """Whoever has wrapped the method meanwhile keeps their wrapper, and reaches PyTorch through it."""
        self.router = None
        self.known.clear()
        if self._method is not None and vars(self._layer_class).get(internals.CONV_FORWARD) is self._method:
            setattr(self._layer_class, internals.CONV_FORWARD, self._stock)

    def learn(self, key: Any, window: tuple[Any, ...], x: Array, w: Array, bias: Array | None) -> Kind | None:
        """The kind of this call, if it may skip the dispatcher."""
        router, tensors = self.router, (x, w) if bias is None else (x, w, bias)
        *geometry, groups, padding_mode = window
        if (
            router is None
            or internals.any_autocast()  # the usual obstacle, and quick to find
            or any(type(each) not in PLAIN_TYPES for each in tensors)
            or LIBRARY.wants_gradient(x, w, bias)
            or padding_mode != "zeros"
            or not all(
                type(each) is tuple and list(map(type, each)) == [int] * self.rank for each in geometry
            )
            or type(groups) is not int
            or (guard := guard_of(*tensors)) is None
            or x.ndim != self.rank + 2
        ):
            return None
        policy, kind = router.policy, router.kind(x, w, bias, (*geometry, False, (0,) * self.rank, groups))
        self.known.put(key, (guard, window, kind))
        if self.router is not router or router.policy is not policy:  # switched meanwhile, in another thread
            self.known.pop(key, None)
        return kind


def _method(shortcut: Shortcut, stock: Any) -> Any:
    """TorchScript compiles the source that `__wrapped__` leads to, but among the wrapper's globals.

    So the wrapper gets PyTorch's globals, and all that it needs itself is in its closure.
    """
    known, learn, options, tf32_setting = shortcut.known, shortcut.learn, ACTIVE.get, internals.fp32_precision
    compiling, tracing = torch.compiler.is_dynamo_compiling, internals.jit_tracing
    overridden, dispatch_modes = torch.overrides.has_torch_function_variadic, internals.any_dispatch_mode
    grad_enabled, cudnn_enabled = torch.is_grad_enabled, internals.cudnn_enabled
    window_of = attrgetter("stride", "padding", "dilation", "groups", "padding_mode")
    unseen: Any = None, None, None
    profiling, dual_level = internals.profiling, internals.dual_level
    name, float32 = intern(f"conv{shortcut.rank}d"), torch.float32
    functional, convolve = vars(torch.nn.functional), getattr(torch, name)

    def forward(self: Any, input: Array, weight: Array, bias: Array | None) -> Array:
        if (
            compiling()
            or overridden(input, weight, bias)
            or tracing()
            or dispatch_modes()
            or profiling()
            or dual_level() >= 0
            or functional[name] is not convolve
            or ((recording := grad_enabled()) and getattr(weight, "requires_grad", True))
        ):
            return stock(self, input, weight, bias)
        try:
            # The key, the window and the guard hold all that matters. The id only spares the guard a miss.
            tf32 = input.dtype is float32 and tf32_setting()
            key = id(self), input.shape, bias is None, tf32, recording, cudnn_enabled(), options()
            window = window_of(self)
            guard, seen, kind = known.get(key, unseen)
            hit = seen == window and (guard(input, weight) if bias is None else guard(input, weight, bias))
        except (AttributeError, RuntimeError, TypeError, ValueError):  # for PyTorch to accept or to refuse
            return stock(self, input, weight, bias)
        if not hit:
            kind = learn(key, window, input, weight, bias)
        if kind is None or (run := kind.run) is None:
            return stock(self, input, weight, bias)
        kind.calls += 1
        return run(input, weight, bias)

    method = FunctionType(forward.__code__, stock.__globals__, closure=forward.__closure__)
    internals.hide_from_dynamo(method)
    return update_wrapper(method, stock)


def _is_pytorchs(method: Any) -> bool:
    """Another library's replacement may do anything, and must not be skipped."""
    return (
        isinstance(method, FunctionType)
        and method.__code__.co_filename == torch.nn.modules.conv.__file__
        and not hasattr(method, "__wrapped__")
    )
