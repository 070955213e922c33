"""Recognises tensors that were seen before in one call, with the guards of PyTorch's compiler."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

from algosel.backends.arrays import torch_internals as internals
from algosel.backends.arrays.library import Array

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

Guard = Callable[..., bool]  # whether tensors are like those that it was made from


def guard_of(*tensors: Array) -> Guard | None:
    """Compares types, dtypes, devices, sizes, strides, `requires_grad`, and this thread's dispatch keys.

    None if anything would act on these tensors before a kernel does, or if this PyTorch has no such guards.
    """
    return _guard(*tensors) if guards_work() and all(map(_goes_straight_to_a_kernel, tensors)) else None


@cache
def guards_work() -> bool:
    """Whether this PyTorch's guards notice what they are relied on to notice."""
    try:
        with ThreadPoolExecutor(1) as fresh:  # no mode, transform or compiled graph is active there
            return fresh.submit(_notice_every_change).result()
    except (AttributeError, RuntimeError, TypeError):  # a private name has gone or changed
        return False


def _notice_every_change() -> bool:
    x = torch.empty((2, 2), dtype=torch.float32, device="cpu")
    guard = _guard(x)
    with internals.including_key(internals.DispatchKey.FuncTorchDynamicLayerFrontMode):
        missed = _goes_straight_to_a_kernel(x) or guard(x)
    others = x.t(), x[:1], x.int(), x.clone().requires_grad_()
    return guard(x) and not missed and not any(map(guard, others))


def _guard(*tensors: Array) -> Guard:
    check: Guard = internals.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check


def _goes_straight_to_a_kernel(tensor: Array) -> bool:
    if type(tensor) not in PLAIN_TYPES:
        return False
    keys = (internals.keys_of(tensor) | internals.included_keys()) - internals.excluded_keys()
    return not keys.raw_repr() & ~_idle_keys()


@cache
def _idle_keys() -> int:
    """The kernels' own keys, and those that do nothing to a convolution that needs no gradient."""
    bits = 0
    for name in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "ADInplaceOrView", "BackendSelect"):
        bits |= internals.DispatchKeySet(getattr(internals.DispatchKey, name)).raw_repr()
    return bits
