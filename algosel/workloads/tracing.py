"""Runs a PyTorch module and notes its convolutions. Imported only for that, since PyTorch is optional."""

from functools import partial
from typing import Any

import torch

from algosel.backends.arrays.torch_internals import TorchDispatchMode
from algosel.workloads.network import Network, Window

_PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def trace(source: str, model: torch.nn.Module, x: torch.Tensor) -> Network:
    """Leaves hooks on the model."""
    watcher = _Watcher(Network(source))
    for name, module in model.named_modules():
        module.register_forward_pre_hook(partial(watcher.enter, name or type(model).__name__))
        module.register_forward_hook(watcher.leave)
    with torch.inference_mode(False), torch.no_grad(), watcher:
        model(x)
    return watcher.network


class _Watcher(TorchDispatchMode):  # type: ignore[misc]
    """Every way to convolve, by module or by function, ends in one operator."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self._running: list[str] = []

    def enter(self, name: str, *_: Any) -> None:
        self._running.append(name)

    def leave(self, *_: Any) -> None:
        self._running.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.convolution.default and result.numel():
            self._note(*args)
        return result

    def _note(self, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, *geometry: Any) -> None:
        stride, padding, dilation, transposed, _, groups = geometry
        axes = w.ndim - 2
        if transposed or axes > 2 or x.dtype not in _PRECISIONS:
            kind = f"Conv{'Transpose' * transposed}{axes}d"
            self.network.leave_out(kind if x.dtype in _PRECISIONS else f"{kind} of type {x.dtype}")
            return
        stride, padding, dilation = ((each * axes)[:axes] for each in (stride, padding, dilation))
        window = Window(stride, padding, padding, dilation)
        mode = {"precision": _PRECISIONS[x.dtype], "bias": bias is not None}
        self.network.add(self._running[-1], tuple(x.shape), tuple(w.shape), window, groups, **mode)
