"""Every private name of Inductor's that algosel uses. Importing them is slow, so only the compiler does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from algosel.errors import BackendError

try:
    from torch import _TorchCompileInductorWrapper
    from torch._higher_order_ops.auto_functionalize import auto_functionalized
    from torch._inductor import compile_fx as _compiler
    from torch._inductor import config, custom_graph_pass, ir, lowering
    from torch._inductor.custom_graph_pass import CustomGraphPass
    from torch._inductor.freezing_utils import enter_freezing, has_frozen_params, maybe_set_is_frozen_param
    from torch._inductor.fx_passes.post_grad import view_to_reshape
    from torch.utils._python_dispatch import _disable_current_modes as with_real_tensors
except ImportError as error:
    raise BackendError(
        f"algosel's compiler back end does not fit PyTorch {torch.__version__}; "
        f"it is tested with PyTorch 2.11 and 2.13: {error}"
    ) from error

__all__ = [
    "CustomGraphPass",
    "auto_functionalized",
    "config",
    "has_frozen_params",
    "with_real_tensors",
]

compile_fx: Any = _compiler.compile_fx
compile_graph: Any = _compiler.compile_fx_inner  # one forward or backward graph; looks in the cache first
_Backend: Any = _TorchCompileInductorWrapper


def settings_of(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """What these arguments of `torch.compile` change in `config`. Wrong ones raise Inductor's own errors."""
    return dict(_Backend(mode, options, None).config)


def forget_cuda_graphs() -> None:
    _Backend("reduce-overhead", None, None).reset()


def run_pass(users_pass: Any, graph: torch.fx.Graph, is_inference: bool) -> None:
    """As Inductor would after autograd."""
    is_told = isinstance(users_pass, getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", ()))
    if is_told:
        users_pass(graph, is_inference=is_inference)
    else:
        users_pass(graph)


def propagate(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Brings each node's fake value up to date. A view that other strides forbid becomes a copy."""
    view_to_reshape(module)  # type: ignore[no-untyped-call]
    with torch.no_grad():
        _compiler.fake_tensor_prop(module, inputs, has_frozen_params(module))


def mark_frozen(constant: torch.Tensor) -> None:
    """The cache then holds only its shape, and takes its values from the graph that is being compiled."""
    with enter_freezing():
        maybe_set_is_frozen_param(constant)


def lower_to_strides(operator: Any, strides_of: Callable[[Sequence[Any], Any], Sequence[Any]]) -> None:
    """Has Inductor store the operand of `operator(x, argument)` with `strides_of(x.shape, argument)`."""

    def stored(x: Any, argument: Any) -> Any:
        return ir.ExternKernel.require_exact_strides(x, strides_of(x.get_size(), argument))

    lowering.register_lowering(operator, type_promotion_kind=None)(stored)
