"""Torch tensors, on the CPU and on CUDA devices.

Several names below are private to PyTorch. Their public forms are missing or cost microseconds a call.
"""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch

from algosel.backends.arrays.library import Allocator, Array, Convolve, Library, Operands, Shape, View
from algosel.backends.arrays.torch_gradient import Convolution
from algosel.backends.arrays.torch_guards import Guard, guard_of
from algosel.bounded import Bounded
from algosel.errors import ArgumentError, ArgumentTypeError
from algosel.problem import Problem

_internals: Any = torch._C
_forward_ad: Any = torch.autograd.forward_ad
_any_autocast = _internals._is_any_autocast_enabled
_any_transform = _internals._are_functorch_transforms_active
_dispatch_modes = _internals._len_torch_dispatch_stack
_grad_enabled = torch.is_grad_enabled
_FLOAT32 = torch.float32
_OPERANDS = ("input", "weight", "bias")
_MOST_REMEMBERED = 4096
_UNSEEN = None, None


def _public_stream(gpu: int) -> int:
    return int(torch.cuda.current_stream(gpu).cuda_stream)


def _old_fp32_precision() -> str:
    return "tf32" if torch.backends.cudnn.allow_tf32 else "ieee"


# Where the newer setting exists, `allow_tf32` writes to it, and raises on being read after a mix of both.
fp32_precision = (
    partial(_internals._get_fp32_precision_getter, "cuda", "conv")
    if hasattr(_internals, "_get_fp32_precision_getter")
    else _old_fp32_precision
)


class TorchLibrary(Library):
    noun = "a torch tensor"
    special_functions = "torch.special"
    out_of_memory = (MemoryError, torch.cuda.OutOfMemoryError)

    # Bound straight to PyTorch's C functions: a Python frame around each would cost as much as they do.
    empty = staticmethod(torch.Tensor.new_empty_strided)  # type: ignore[assignment]
    address = staticmethod(torch.Tensor.data_ptr)  # type: ignore[assignment]
    stream = staticmethod(getattr(_internals, "_cuda_getCurrentRawStream", _public_stream))

    def __init__(self) -> None:
        self._signatures: Bounded[Hashable] = Bounded(_MOST_REMEMBERED)
        self._guarded: Bounded[tuple[Guard | None, Hashable]] = Bounded(_MOST_REMEMBERED)

    def signature(self, x: Array, w: Array, bias: Array | None) -> Hashable:
        """A set keeps its hash, and the same object needs no comparing."""
        dtype = x.dtype
        fields: tuple[Any, ...] = (
            type(x), x.shape, x.stride(), dtype, x.device,
            type(w), w.shape, w.stride(), w.dtype, w.device,
            None if bias is None else (type(bias), bias.shape, bias.stride(), bias.dtype, bias.device),
            dtype is _FLOAT32 and fp32_precision(),
        )  # fmt: skip
        signature = self._signatures.get(fields)
        if signature is None:
            signature = frozenset([fields])
            self._signatures.put(fields, signature)
        return signature

    def plain_signature(self, x: Array, w: Array, bias: Array | None) -> Hashable:
        """The first tensors of some shapes get a guard, which knows their like in half the time."""
        if (
            _forward_ad._current_level >= 0
            or _dispatch_modes()
            or (
                _grad_enabled()
                and (x.requires_grad or w.requires_grad or (bias is not None and bias.requires_grad))
            )
        ):
            return None
        dtype = x.dtype
        outline = x.shape, w.shape, dtype, bias is None, dtype is _FLOAT32 and fp32_precision()
        guard, signature = self._guarded.get(outline, _UNSEEN)
        if guard and (guard(x, w) if bias is None else guard(x, w, bias)):
            return signature
        if (
            _any_autocast()
            or _any_transform()
            or x.is_neg()
            or w.is_neg()
            or (bias is not None and bias.is_neg())
        ):
            return None
        found = self.signature(x, w, bias)
        if signature is None:
            self._guarded.put(outline, (guard_of(x, w) if bias is None else guard_of(x, w, bias), found))
        return found

    def view(self, name: str, array: Array) -> View:
        _check_plain(name, array)
        dtype = str(array.dtype).removeprefix("torch.")
        return View(tuple(array.shape), array.stride(), dtype, array.get_device() if array.is_cuda else None)

    def allocator(self, view: View, shape: Shape, strides: tuple[int, ...]) -> Allocator:
        """Allocates as compiled code does, without the dispatcher, but only for the current GPU."""
        general, gpu = super().allocator(view, shape, strides), view.gpu
        helpers = getattr(_internals._dynamo, "guards", None)
        quick = getattr(helpers, "_empty_strided_cpu" if gpu is None else "_empty_strided_cuda", None)
        if quick is None:
            return general
        dtype, plain = getattr(torch, view.dtype), torch.Tensor
        current = _internals._cuda_getDevice if gpu is not None and torch.cuda.device_count() > 1 else None

        def allocate(like: Array) -> Array:
            if type(like) is plain and (current is None or current() == gpu):
                return quick(shape, strides, dtype)
            return general(like)

        return allocate

    def copy(self, target: Array, source: Array) -> None:
        target.copy_(source)

    def allows_tf32(self) -> bool:
        return bool(fp32_precision() == "tf32")

    def claim(self, out: Array) -> None:
        if out.requires_grad and _grad_enabled():
            raise ArgumentError("out requires a gradient, and writing to it is not differentiable")
        torch.autograd.graph.increment_version(out)  # so that a graph that saved it notices the change

    def admit(self, x: Array, w: Array, bias: Array | None) -> Operands:
        if _internals._get_tracing_state():
            raise ArgumentTypeError("torch.jit.trace cannot record algosel's kernels")
        if _internals._get_dispatch_mode(_internals._TorchDispatchModeKey.PROXY) is not None:
            raise ArgumentTypeError("make_fx cannot record algosel's kernels")
        for name, tensor in zip(_OPERANDS, (x, w, bias), strict=True):
            if tensor is not None:
                _check_plain(name, tensor)
        return _as_read(x), _as_read(w), None if bias is None else _as_read(bias)

    def wants_gradient(self, x: Array, w: Array, bias: Array | None) -> bool:
        return _grad_enabled() and (
            x.requires_grad or w.requires_grad or (bias is not None and bias.requires_grad)
        )

    def record_gradient(self, problem: Problem, fused: Convolve, linear: Convolve, *operands: Array) -> Array:
        return Convolution.apply(*operands, problem, fused, linear)  # type: ignore[no-untyped-call]


def _check_plain(name: str, tensor: Array) -> None:
    """Kernels read memory, so whatever else a tensor carries would be lost without a word."""
    if _internals._functorch.is_functorch_wrapped_tensor(tensor):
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
        _forward_ad._current_level >= 0
        and not _internals._dispatch_tls_is_dispatch_key_excluded(
            _internals.DispatchKey.AutogradFunctionality
        )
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
