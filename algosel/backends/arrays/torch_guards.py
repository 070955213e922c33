"""Recognises tensors that were seen before in one call, with the guards of PyTorch's compiler."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from algosel.backends.arrays.library import Array

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

Guard = Callable[..., bool]  # whether tensors are like those that it was made from

_internals: Any = torch._C


def guard_of(*tensors: Array) -> Guard | None:
    """Compares types, dtypes, devices, sizes, strides, and the dispatch keys in this thread.

    None if anything would act on these tensors before a kernel does, or if this PyTorch has no such guards.
    """
    return _guard(*tensors) if guards_work() and all(map(_goes_straight_to_a_kernel, tensors)) else None


@cache
def guards_work() -> bool:
    """Whether this PyTorch's guards notice what they are relied on to notice."""
    try:
        with _internals.DisableTorchFunction(), _internals._DisableTorchDispatch():
            x = torch.empty((2, 2), dtype=torch.float32, device="cpu")
            guard = _guard(x)
            with _internals._IncludeDispatchKeyGuard(_internals.DispatchKey.FuncTorchDynamicLayerFrontMode):
                missed = _goes_straight_to_a_kernel(x) or guard(x)
            return guard(x) and not (missed or guard(x.t()) or guard(x[:1]) or guard(x.int()))
    except (AttributeError, RuntimeError, TypeError):  # a private name has gone or changed
        return False


def _guard(*tensors: Array) -> Guard:
    guards = _internals._dynamo.guards.TensorGuards
    check: Guard = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check


def _goes_straight_to_a_kernel(tensor: Array) -> bool:
    if type(tensor) not in PLAIN_TYPES:
        return False
    keys = _internals._dispatch_keys(tensor) | _internals._dispatch_tls_local_include_set()
    return not (keys - _internals._dispatch_tls_local_exclude_set()).raw_repr() & ~_idle_keys()


@cache
def _idle_keys() -> int:
    """The kernels' own keys, and those that do nothing to a convolution that needs no gradient."""
    bits = 0
    for name in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "ADInplaceOrView", "BackendSelect"):
        bits |= _internals.DispatchKeySet(getattr(_internals.DispatchKey, name)).raw_repr()
    return bits
