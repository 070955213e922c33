"""Every private name of PyTorch's that algosel uses. The public forms are absent, or slow for each call.

A name that this PyTorch lacks becomes its fallback or, without one, raises a clear error when it is used.
"""

import sys
from functools import partial
from importlib import import_module
from operator import attrgetter, methodcaller
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint

from algosel.errors import BackendError


class _Missing:
    def __init__(self, path: str) -> None:
        self._path = path

    def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise BackendError(
            f"algosel needs torch.{self._path}, which PyTorch {torch.__version__} does not have; "
            "it is tested with PyTorch 2.11 and 2.13"
        )

    def __getattr__(self, name: str) -> NoReturn:
        self()


def _find(path: str, fallback: Any = ...) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return _Missing(path) if fallback is ... else fallback


def _variable(path: str, fallback: Any) -> Any:
    """A function that reads a module's variable."""
    module, _, name = path.rpartition(".")
    return (
        (lambda: fallback) if _find(path, None) is None else partial(getattr, _find(module), sys.intern(name))
    )


def require(*found: Any) -> None:
    """Raises now what the use of any of these would raise later."""
    for each in found:
        if type(each) is _Missing:
            each()


def _perhaps() -> bool:
    """Sends each call the slow way, which is right whatever is active."""
    return True


def _old_fp32_precision(backend: str, operator: str) -> str:
    return "tf32" if torch.backends.cudnn.allow_tf32 else "ieee"


# What is active in this thread.
any_autocast = _find("_C._is_any_autocast_enabled", _perhaps)
any_transform = _find("_C._are_functorch_transforms_active", _perhaps)
any_dispatch_mode = _find("_C._len_torch_dispatch_stack", _perhaps)
profiling = _variable("autograd.profiler._is_profiler_enabled", True)
dual_level = _variable("autograd.forward_ad._current_level", 0)  # -1 outside forward-mode differentiation
jit_tracing = _find("_C._is_tracing", _find("jit.is_tracing"))
dispatch_mode = _find("_C._get_dispatch_mode")
ModeKey = _find("_C._TorchDispatchModeKey")
is_excluded = _find("_C._dispatch_tls_is_dispatch_key_excluded")
is_inside_transform = _find("_C._functorch.is_functorch_wrapped_tensor")
TorchDispatchMode = _find("utils._python_dispatch.TorchDispatchMode")

# Settings. Where the newer one exists, `allow_tf32` writes to it, and raises if read after a mix of both.
fp32_precision = partial(_find("_C._get_fp32_precision_getter", _old_fp32_precision), "cuda", "conv")
cudnn_enabled = _find("_C._get_cudnn_enabled", lambda: torch.backends.cudnn.enabled)
empty_cache_after_autotuning = _find("_C._cudnn_set_conv_benchmark_empty_cache", lambda wanted: None)

# Streams and memory.
current_stream = _find("_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)
current_gpu = _find("_C._cuda_getDevice", torch.cuda.current_device)
empty_on_cpu = _find("_C._dynamo.guards._empty_strided_cpu", None)
empty_on_gpu = _find("_C._dynamo.guards._empty_strided_cuda", None)

# For torch_guards.py, which tries them all first and does without guards if one fails.
TensorGuards = _find("_C._dynamo.guards.TensorGuards")
DispatchKey = _find("_C.DispatchKey")
DispatchKeySet = _find("_C.DispatchKeySet")
keys_of = _find("_C._dispatch_keys")
included_keys = _find("_C._dispatch_tls_local_include_set")
excluded_keys = _find("_C._dispatch_tls_local_exclude_set")
including_key = _find("_C._IncludeDispatchKeyGuard")

# For `options`, which follow a forward pass into its backward pass.
PythonNode = _find("autograd.function.BackwardCFunction")  # the base of every `autograd.Function`'s `ctx`
CheckpointFrame = _find("utils.checkpoint._CheckpointFrame")  # of `checkpoint(use_reentrant=False)`

next_node_number = _find("_C._autograd._get_sequence_nr", lambda: 0)  # in this thread's autograd graph
running_node = _find("_C._current_autograd_node", lambda: None)
number_of = methodcaller("_sequence_nr")

# For `enable`.
CONV_FORWARD = "_conv_forward"  # the layers' method; without it, every call goes through the dispatcher
select_backend = _find("_C._select_conv_backend")
result_layout = _find("_C._conv_determine_backend_memory_format")
destroy_library = _find("library.Library._destroy")
_FrameAction = _find("_C._dynamo.eval_frame._FrameAction")
_FrameStrategy = _find("_C._dynamo.eval_frame._FrameExecStrategy")
_set_frame_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy")
_is_stashed = _find("_C._is_key_in_tls", lambda key: False)
_stashed = _find("_C._get_obj_in_tls", lambda key: None)
_stash = _find("_C._stash_obj_in_tls", lambda key, value: None)


def context_of_backward() -> Any:
    """The `contextvars.Context` in which the running backward pass was started, if PyTorch tells."""
    return _stashed("context") if _is_stashed("context") else None


def set_context_of_backward(context: Any) -> None:
    """For this thread. A compiled graph's backward pass runs in that context."""
    _stash("context", context)


def hide_from_dynamo(function: Any) -> None:
    """Dynamo would trace a kernel reached from code that it left uncompiled, raw addresses and all.

    `torch.compiler.disable` does the same, but with a wrapper that costs time on every call.
    """
    _set_frame_strategy(function.__code__, _FrameStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


class _BackendOffer:
    """An import finder that finds nothing. It waits for Dynamo, which takes seconds to import."""

    def __init__(self, name: str, target: str) -> None:
        self._waiting = {name: target}

    def find_spec(self, *arguments: Any) -> None:
        registry = self._waiting and sys.modules.get("torch._dynamo.backends.registry")
        if (known := getattr(registry, "_BACKENDS", None)) is not None:
            name, target = self._waiting.popitem()
            entry_point = import_module("importlib.metadata").EntryPoint
            known.setdefault(name, entry_point(name, target, "torch_dynamo_backends"))


# Does for a checkout what the entry point does for an installed package, and gives way to that.
_offer = _BackendOffer("algosel", "algosel.torch.compiler:backend")
_offer.find_spec()
sys.meta_path.insert(0, _offer)
