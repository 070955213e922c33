"""`compare`: runs a model in stock PyTorch and with algosel, and leaves no trace of it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from algosel.bench import turns
from algosel.dispatch.settings import Settings, activate
from algosel.errors import ArgumentError, ArgumentTypeError
from algosel.torch import survey, switch
from algosel.torch.router import Router
from algosel.torch.snapshot import RandomState, Snapshot, reachable
from algosel.torch.verdict import Verdict

_TURN_S = 0.008  # a quick model is called this long in each turn
_TIMING_S = 1.0


def compare(model: torch.nn.Module, *inputs: Any) -> Verdict:
    """Times `model(*inputs)`, without gradients, in stock PyTorch and under `enable()`. Print the result.

    The model, the inputs, the random state and the switch are left as they were.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    _check_tensors("the model", [*model.parameters(), *model.buffers()])
    experiment = _Experiment(model, inputs)
    router = Router(*switch.STOCK, switch.current_policy())
    try:
        # A stand-in's time, or PyTorch's on both sides, is not what the model will come to.
        with torch.no_grad(), activate(Settings(compile="wait")):
            expected = experiment.outputs(None)
            differences = _differences(experiment.outputs(router), expected)
            experiment.restore()
            rows = survey.rows(model, experiment.forward, router.policy)
            return Verdict(rows, *experiment.times_us(router), *differences)
    finally:
        experiment.restore()


class _Experiment:
    def __init__(self, model: torch.nn.Module, inputs: Sequence[Any]) -> None:
        self._model, self._inputs = model, inputs
        given, held = reachable(inputs, any_object=True), reachable(model, any_object=False)
        _check_tensors("an input", given)
        tensors = (each for each in (*given, *held) if isinstance(each, torch.Tensor))
        self._gpus = sorted({each.get_device() for each in tensors if each.is_cuda})
        self._given, self._held, self._random = Snapshot(given), Snapshot(held), RandomState(self._gpus)

    def restore(self) -> None:
        for each in (self._given, self._held, self._random):
            each.restore()
        # Its casts of the weights were made without gradients, and the caller's next pass would use them.
        torch.clear_autocast_cache()

    def forward(self) -> Any:
        self._given.rewind()  # a model may use its inputs up, as a decoder that pops from a list does
        return self._model(*self._inputs)

    def outputs(self, router: Router | None) -> list[torch.Tensor]:
        """From the first state, so that dropout and running statistics act alike on both sides."""
        self.restore()
        with switch.replaced_by(router):
            found = reachable(self.forward(), any_object=True)
        return [copy for each in found if (copy := _numbers_of(each)) is not None]

    def times_us(self, router: Router) -> tuple[float, float]:
        with self._turn(None):
            self.forward()
            repeats = math.ceil(_TURN_S / turns.seconds_each(self.forward, 1, gpus=self._gpus))
        sides = [(partial(self._turn, each), self.forward) for each in (None, router)]
        stock_s, routed_s = turns.interleaved(sides, repeats, _TIMING_S, gpus=self._gpus)
        return stock_s * 1e6, routed_s * 1e6

    @contextmanager
    def _turn(self, router: Router | None) -> Iterator[None]:
        self._held.rewind()  # or a cache in the model would grow from turn to turn
        with switch.replaced_by(router):
            yield


def _check_tensors(owner: str, values: Sequence[Any]) -> None:
    for each in values:
        if torch.nn.parameter.is_lazy(each):
            raise ArgumentError(f"{owner} has lazy parameters; run it once before comparing")
        if isinstance(each, torch.Tensor) and each.device.type not in switch.DEVICES:
            raise ArgumentError(f"{owner} has a tensor on {each.device}; compare needs the CPU or CUDA")


def _numbers_of(value: Any) -> torch.Tensor | None:
    """A dense copy on the host: the next pass may write to an output's memory."""
    if isinstance(value, int | float | complex | np.ndarray | np.generic):
        array = np.array(value)
        return torch.from_numpy(array) if array.dtype.kind in "biufc" else None
    if not isinstance(value, torch.Tensor):
        return None
    if value.is_nested:
        value = torch.cat([each.flatten() for each in value.unbind()])
    dense: torch.Tensor = value.dequantize() if value.is_quantized else value.to_dense()
    return dense.detach().to("cpu", copy=True).as_subclass(torch.Tensor)


def _differences(
    actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]
) -> tuple[float | None, float | None]:
    """The largest, and the largest relative to its tensor's values."""
    if [each.shape for each in actual] != [each.shape for each in expected]:
        return math.inf, math.inf
    found = [_difference(*pair) for pair in zip(actual, expected, strict=True) if pair[0].numel()]
    return max((each[0] for each in found), default=None), max((each[1] for each in found), default=None)


def _difference(actual: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    """Infinities and NaN count as equal where both sides have them."""
    dtype = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = actual.to(dtype), expected.to(dtype)
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    gaps = (actual - expected).abs().masked_fill(is_same, 0).nan_to_num(math.inf, math.inf)
    largest, scale = float(gaps.max()), float(expected.abs().nan_to_num(0, 0).max())
    return largest, largest / scale if scale else math.inf if largest else 0.0
