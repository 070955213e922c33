"""Runs a PyTorch module and notes its convolutions. Imported only for that, since PyTorch is optional."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from algosel.backends.arrays.torch_internals import TorchDispatchMode
from algosel.errors import ArgumentError
from algosel.workloads import network
from algosel.workloads.reading import Place, Reading

_PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_MARK = "_algosel_follows_selection"  # an attribute of tensors


def trace(reading: Reading, model: torch.nn.Module, x: torch.Tensor) -> None:
    """Leaves hooks on the model. If that raises, `reading` has the convolutions that came before."""
    watcher = _Watcher(reading)
    for name, module in model.named_modules():
        module.register_forward_pre_hook(partial(watcher.enter, name or type(model).__name__))
        module.register_forward_hook(watcher.leave)
    with torch.inference_mode(False), torch.no_grad(), watcher:
        model(x)


class _Watcher(TorchDispatchMode):  # type: ignore[misc]
    """Every way to convolve, by module or by function, ends in one operator."""

    def __init__(self, reading: Reading) -> None:
        super().__init__()
        self._reading = reading
        self._running: list[str] = []

    def enter(self, name: str, *_: Any) -> None:
        self._running.append(name)

    def leave(self, *_: Any) -> None:
        self._running.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operands = _tensors([*args, *(kwargs or {}).values()])
        follows_selection = _selects(func, operands) or any(hasattr(each, _MARK) for each in operands)
        for each in _tensors([result]) if follows_selection else ():
            setattr(each, _MARK, True)
        if func is torch.ops.aten.convolution.default:
            with self._reading.attempt(place := Place(self._running[-1])):
                if hasattr(args[0], _MARK):
                    raise ArgumentError("its size depends on the data")
                self._note(place, *args)
        return result

    def _note(self, place: Place, x: torch.Tensor, w: torch.Tensor, bias: Any, *geometry: Any) -> None:
        stride, padding, dilation, transposed, extra, groups = geometry
        axes = w.ndim - 2
        if x.dtype not in _PRECISIONS:
            raise ArgumentError(f"algosel does not run the type {x.dtype}")
        stride, padding, dilation, extra = (
            (each * axes)[:axes] for each in (stride, padding, dilation, extra)
        )
        window = network.Window(stride, padding, padding, dilation)
        mode = {"precision": _PRECISIONS[x.dtype], "bias": bias is not None}
        x_shape, w_shape = tuple(x.shape), tuple(w.shape)
        if transposed:
            network.add_transposed(self._reading, place, x_shape, w_shape, window, extra, groups, **mode)
        else:
            network.add(self._reading, place, x_shape, w_shape, window, groups, **mode)


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else [value]))
    return [each for each in flat if isinstance(each, torch.Tensor)]


def _selects(func: Any, operands: list[torch.Tensor]) -> bool:
    """Whether values decide the size of the result, as in `nonzero`. On the meta device there are none."""
    if torch.Tag.dynamic_output_shape not in func.tags or any(each.is_meta for each in operands):
        return False
    return func is not torch.ops.aten.index.Tensor or any(each.dtype == torch.bool for each in operands[1:])
