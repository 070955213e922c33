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
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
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
        self._as_routed = reading.as_routed = Reading(reading.source)
        self._running: list[str] = []

    def enter(self, name: str, *_: Any) -> None:
        self._running.append(name)

    def leave(self, *_: Any) -> None:
        self._running.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_convolution = func is torch.ops.aten.convolution.default
        if is_convolution and _is_channels_last(args[0]):  # as a GPU keeps it, and the meta device does not
            result = result.contiguous(memory_format=_CHANNELS_LAST[result.ndim])
        operands = _tensors([*args, *(kwargs or {}).values()])
        follows_selection = _selects(func, operands) or any(hasattr(each, _MARK) for each in operands)
        for each in _tensors([result]) if follows_selection else ():
            setattr(each, _MARK, True)
        if is_convolution:
            with self._reading.attempt(place := Place(self._running[-1])):
                if hasattr(args[0], _MARK):
                    raise ArgumentError("its size depends on the data")
                _note(self._reading, place, {}, *args)
                _note(self._as_routed, place, _routed_mode(*args[:2]), *args)
        return result


def _note(
    reading: Reading,
    place: Place,
    changes: dict[str, str],
    x: torch.Tensor,
    w: torch.Tensor,
    bias: Any,
    *geometry: Any,
) -> None:
    stride, padding, dilation, transposed, extra, groups = geometry
    axes = w.ndim - 2
    if x.dtype not in _PRECISIONS:
        raise ArgumentError(f"algosel does not run the type {x.dtype}")
    stride, padding, dilation, extra = ((each * axes)[:axes] for each in (stride, padding, dilation, extra))
    window = network.Window(stride, padding, padding, dilation)
    mode = {"precision": _PRECISIONS[x.dtype], "bias": bias is not None, **changes}
    x_shape, w_shape = tuple(x.shape), tuple(w.shape)
    if transposed:
        network.add_transposed(reading, place, x_shape, w_shape, window, extra, groups, **mode)
    else:
        network.add(reading, place, x_shape, w_shape, window, groups, **mode)


def _routed_mode(x: torch.Tensor, w: torch.Tensor) -> dict[str, str]:
    """A `permute` makes the layers behind it channels-last, and their weights stay as they are."""
    mode = {"precision": "tf32"} if x.dtype is torch.float32 else {}
    if _is_channels_last(x):
        is_either = w.movedim(1, -1).is_contiguous()
        mode.update(layout="nhwc", weight_layout="nhwc" if is_either else "nchw")
    return mode


def _is_channels_last(x: torch.Tensor) -> bool:
    return x.ndim in _CHANNELS_LAST and x.stride(1) == 1 < x.stride(-1)


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else [value]))
    return [each for each in flat if isinstance(each, torch.Tensor)]


def _selects(func: Any, operands: list[torch.Tensor]) -> bool:
    """Whether values decide the size of the result, as in `nonzero`. On the meta device there are none."""
    if torch.Tag.dynamic_output_shape not in func.tags or any(each.is_meta for each in operands):
        return False
    return func is not torch.ops.aten.index.Tensor or any(each.dtype == torch.bool for each in operands[1:])
