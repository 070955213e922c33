"""Torch tensors, on the CPU and on CUDA devices."""

import os
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch

from algosel.backends.arrays import torch_internals as internals
from algosel.backends.arrays.library import Allocator, Array, Library, Shape, View
from algosel.backends.arrays.torch_guards import Guard, guard_of
from algosel.backends.arrays.torch_internals import (
    any_dispatch_mode,
    cudnn_enabled,
    dual_level,
    fp32_precision,
)
from algosel.bounded import Bounded
from algosel.errors import ArgumentError, ArgumentTypeError

_forward_ad: Any = torch.autograd.forward_ad
_grad_enabled = torch.is_grad_enabled
_FLOAT32, _TENSOR = torch.float32, torch.Tensor
_MOST_REMEMBERED = 4096
_MOST_GUARDS = 8  # for tensors of the same counts; each miss costs time


class TorchLibrary(Library):
    noun = "a torch tensor"
    special_functions = "torch.special"
    out_of_memory = (MemoryError, torch.cuda.OutOfMemoryError)

    # Bound straight to PyTorch's C functions: a Python frame around each would cost as much as they do.
    empty = staticmethod(torch.Tensor.new_empty_strided)  # type: ignore[assignment]
    address = staticmethod(torch.Tensor.data_ptr)  # type: ignore[assignment]
    stream = staticmethod(internals.current_stream)
    # A freed storage starts at 0, so its tensors' addresses are mere offsets. Most real ones are far higher.
    doubtful_below = 1 << 40

    def __init__(self) -> None:
        self._signatures: Bounded[Hashable] = Bounded(_MOST_REMEMBERED)
        self._guarded: Bounded[tuple[tuple[Guard, Hashable], ...]] = Bounded(_MOST_REMEMBERED)

    def signature(self, x: Array, w: Array, bias: Array | None) -> Hashable:
        """A set keeps its hash, and the same object needs no comparing."""
        arrays = (x, w) if bias is None else (x, w, bias)
        tensors = tuple([(type(each), each.shape, each.stride(), each.dtype, each.device) for each in arrays])
        fields: Any = tensors, x.dtype is _FLOAT32 and cudnn_enabled() and fp32_precision()
        signature = self._signatures.get(fields)
        if signature is None:
            signature = frozenset([fields])
            self._signatures.put(fields, signature)
        return signature

    def plain_signature(self, x: Array, w: Array, bias: Array | None) -> Hashable:
        """The first tensors of some sizes get a guard, which knows their like in half the time."""
        if dual_level() >= 0 or any_dispatch_mode():
            return None
        # A guard also compares `requires_grad`. Counts are quicker to read and to hash than shapes.
        outline = (
            x.numel(),
            w.numel(),
            bias is None,
            _grad_enabled(),
            x.dtype is _FLOAT32 and cudnn_enabled() and fp32_precision(),
        )
        guarded = self._guarded.get(outline, ())
        for guard, signature in guarded:
            if guard(x, w) if bias is None else guard(x, w, bias):
                return signature
        arrays = (x, w) if bias is None else (x, w, bias)
        if self.wants_gradient(x, w, bias) or internals.any_autocast() or internals.any_transform():
            return None
        if any(each.is_neg() for each in arrays):
            return None
        signature = self.signature(x, w, bias)
        if len(guarded) < _MOST_GUARDS and (new := guard_of(*arrays)):
            self._guarded.put(outline, (*guarded, (new, signature)))
        return signature

    def view(self, name: str, array: Array) -> View:
        _check_plain(name, array)
        dtype = str(array.dtype).removeprefix("torch.")
        return View(tuple(array.shape), array.stride(), dtype, array.get_device() if array.is_cuda else None)

    def check_memory(self, name: str, array: Array) -> None:
        if not array.untyped_storage().nbytes() and array.numel():
            raise ArgumentError(
                f"{name}, of shape {tuple(array.shape)}, has no data: its storage was freed, as in offloading"
            )

    def share_with_stream(self, array: Array) -> None:
        array.record_stream(torch.cuda.current_stream(array.device))

    def allocator(self, view: View, shape: Shape, strides: tuple[int, ...]) -> Allocator:
        """Allocates as compiled code does, without the dispatcher, but only for the current GPU."""
        quick = internals.empty_on_cpu if view.gpu is None else internals.empty_on_gpu
        if quick is None:
            return super().allocator(view, shape, strides)
        gpu = view.gpu if view.gpu is not None and torch.cuda.device_count() > 1 else None
        # A closure would be ten more objects for the garbage collector, in each of many thousand calls.
        return partial(_allocate, quick, shape, strides, getattr(torch, view.dtype), gpu)

    def copy(self, target: Array, source: Array) -> None:
        target.copy_(source)

    def allows_tf32(self) -> bool:
        """PyTorch's setting is cuDNN's alone, and NVIDIA's variable overrules it."""
        overruled = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
        return bool(cudnn_enabled() and fp32_precision() == "tf32" and not overruled)

    def wants_same_bits(self) -> bool:
        return bool(torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic)

    def claim(self, out: Array) -> None:
        if out.requires_grad and _grad_enabled():
            raise ArgumentError("out requires a gradient, and writing to it is not differentiable")
        self.check_memory("out", out)
        torch.autograd.graph.increment_version(out)  # so that a graph that saved it notices the change

    def admit(self, names: Sequence[str], arrays: Sequence[Array | None]) -> Sequence[Array]:
        if internals.jit_tracing():
            raise ArgumentTypeError("torch.jit.trace cannot record algosel's kernels")
        if internals.dispatch_mode(internals.ModeKey.PROXY) is not None:
            raise ArgumentTypeError("make_fx cannot record algosel's kernels")
        for name, tensor in zip(names, arrays, strict=True):
            if tensor is not None:
                _check_plain(name, tensor)
                if tensor.is_neg() or internals.any_autocast():  # it is read here already
                    self.check_memory(name, tensor)
        return [None if each is None else _as_read(each) for each in arrays]

    def wants_gradient(self, x: Array, w: Array, bias: Array | None, residual: Array | None = None) -> bool:
        return _grad_enabled() and (
            x.requires_grad
            or w.requires_grad
            or (bias is not None and bias.requires_grad)
            or (residual is not None and residual.requires_grad)
        )


def _allocate(quick: Any, shape: Shape, strides: Shape, dtype: Any, gpu: int | None, like: Array) -> Array:
    if type(like) is _TENSOR and (gpu is None or internals.current_gpu() == gpu):
        return quick(shape, strides, dtype)
    return TorchLibrary.empty(like, shape, strides)


def _check_plain(name: str, tensor: Array) -> None:
    """Kernels read memory, so whatever else a tensor carries would be lost without a word."""
    if internals.is_inside_transform(tensor):
        fault = "is inside a torch.func transform (vmap, grad, jvp), which algosel does not support"
    elif _is_dual(tensor):
        fault = "is a dual tensor, and algosel has no forward-mode derivative"
    elif tensor.layout is not torch.strided or tensor.is_nested:
        fault = "must be a dense tensor, not a sparse, nested or MKL-DNN one"
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        fault = f"is a {type(tensor).__name__}, which need not hold its own data"
    elif not (tensor.is_cpu or (tensor.is_cuda and torch.version.hip is None)):
        fault = f"must be on the CPU or an NVIDIA GPU, but is on {tensor.device}"
    else:
        return
    raise ArgumentTypeError(f"{name} {fault}")


def _is_dual(tensor: Array) -> bool:
    """Below autograd, as in an operator's kernel, the tangent is PyTorch's business and cannot be read."""
    return (
        dual_level() >= 0
        and not internals.is_excluded(internals.DispatchKey.AutogradFunctionality)
        and _forward_ad.unpack_dual(tensor).tangent is not None
    )


def _as_read(tensor: Array) -> Array:
    """The memory of a view such as `z.conj().imag` holds the negatives of its values."""
    return autocast(tensor.resolve_neg())


def autocast(tensor: Array) -> Array:
    kind = "cuda" if tensor.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and tensor.is_floating_point() and tensor.dtype is not torch.float64:
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


LIBRARY = TorchLibrary()
