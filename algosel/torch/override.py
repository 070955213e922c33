"""Replaces the CPU and CUDA kernels of `aten::convolution` or of its backward operator.

The kernel lies below autograd, autocast, `torch.func`, tensor subclasses and the compiler's tracing, so all
of those remain PyTorch's own. Replacing `F.conv2d` would be quicker, but it misses names imported
earlier, scripted and compiled code, and breaks whatever recognises that function by its identity.
"""

import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from algosel.backends.arrays import torch_internals as internals
from algosel.errors import BackendError

_registry: Any = torch.library
_KEYS = ("CPU", "CUDA")


class Override:
    def __init__(self, operator: str) -> None:
        self._operator = operator
        self._library: Any = None
        self._stock: dict[str, tuple[Any, Any]] = {}
        # PyTorch frees a kernel on its removal, even while another thread is inside it.
        self._recent: deque[Any] = deque(maxlen=64)

    def install(self, kernel: Callable[..., Any]) -> None:
        """`kernel` is a Python function or method that takes the operator's arguments."""
        if not hasattr(_registry, "get_kernel"):
            raise BackendError(f"algosel.torch needs PyTorch 2.9 or later, not {torch.__version__}")
        internals.require(internals.destroy_library, internals.select_backend, internals.result_layout)
        internals.hide_from_dynamo(kernel)
        for key in _KEYS:
            keys = internals.DispatchKeySet(getattr(internals.DispatchKey, key))
            self._stock[key] = _registry.get_kernel(self._operator, key), keys
        library = _registry.Library("aten", "IMPL")
        for key in _KEYS:
            with warnings.catch_warnings():  # `convolution_backward` has a CUDA kernel of its own
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                library.impl(self._operator, kernel, key)
            self._recent.append(_registry.get_kernel(self._operator, key))
        self._library = library

    def remove(self) -> None:
        if self._library is not None:
            internals.destroy_library(self._library)
            self._library = None

    def stock(self, x: torch.Tensor, *arguments: Any) -> Any:
        """Runs the kernel that was there before."""
        kernel, keys = self._stock["CUDA" if x.is_cuda else "CPU"]
        return kernel.call_boxed(keys, x, *arguments)
