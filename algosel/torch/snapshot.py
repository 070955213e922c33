"""Finds the tensors in nested values, and undoes what a forward pass does to them and to random states."""

import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from itertools import chain
from operator import is_
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from algosel.backends.arrays.torch_guards import PLAIN_TYPES


def reachable(root: Any, *, any_object: bool) -> list[Any]:
    """`root` and all that it holds. Without `any_object`, only containers, modules and records are opened.

    A model needs that limit: its attributes may lead to a logger or a trainer, which are not its state.
    """
    found, opened, waiting = [], set(), [root]
    while waiting:
        found.append(value := waiting.pop())
        if id(value) not in opened:
            opened.add(id(value))
            waiting += reversed(list(_parts(value, any_object)))
    return found


def _parts(value: Any, any_object: bool) -> Iterator[Any]:
    if isinstance(value, Mapping):
        yield from value.values()
    elif isinstance(value, list | tuple | deque):
        yield from value
    elif isinstance(value, torch.jit.ScriptModule):  # its tensors are not in its attributes
        yield from chain(value.parameters(), value.buffers())
    elif isinstance(value, torch.nn.Module):
        yield vars(value)
    elif isinstance(value, torch.Tensor | ModuleType) or callable(value):
        return
    elif any_object or is_dataclass(value) or isinstance(value, SimpleNamespace):
        if hasattr(value, "__dict__"):
            yield vars(value)
        else:
            yield from (getattr(value, name, None) for name in getattr(value, "__slots__", ()))


class Snapshot:
    """Of the containers, arrays and dense tensors among `values`. The copies take none of a GPU's memory."""

    def __init__(self, values: Sequence[Any]) -> None:
        distinct = {id(each): each for each in values}.values()
        self._containers = [
            (each, _contents(each)) for each in distinct if isinstance(each, dict | list | deque)
        ]
        self._arrays = [
            (each, each.copy()) for each in distinct if isinstance(each, np.ndarray) and each.flags.writeable
        ]
        # A model may turn gradients on and call `backward` itself, as for guidance.
        self._gradients = [
            (each, each.grad) for each in distinct if type(each) in PLAIN_TYPES and each.is_leaf
        ]
        self._tensors = [
            (each, each.data, _unexpanded(each.data).to("cpu", copy=True))
            for each in (*distinct, *(gradient for _, gradient in self._gradients))
            if type(each) in PLAIN_TYPES and each.layout == torch.strided and not each.is_nested
        ]

    def rewind(self) -> None:
        """Puts every object and shape back in its place, which is quick. Tensors keep their new values."""
        for container, contents in self._containers:
            if len(now := _contents(container)) != len(contents) or not all(map(is_, now, contents)):
                _refill(container, contents)
        for tensor, data, _ in self._tensors:
            if _place(tensor) != _place(data):
                tensor.data = data

    def restore(self) -> None:
        """Writes only what has changed, as not every tensor can be written to."""
        self.rewind()
        for array, values in self._arrays:
            if array.tobytes() != values.tobytes():
                array[...] = values
        with torch.inference_mode():  # the one mode in which inference tensors can
            for _, data, saved in self._tensors:
                if not torch.equal(_unexpanded(data).cpu(), saved):
                    _unexpanded(data).copy_(saved)
        for tensor, gradient in self._gradients:
            if tensor.grad is not gradient:
                tensor.grad = gradient


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """An expanded tensor cannot be written to."""
    for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if size > 1 and not stride:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def _contents(container: Any) -> list[Any]:
    return [*chain.from_iterable(container.items())] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    else:
        container.extend(contents)


class RandomState:
    """Of the global generators of Python, NumPy and PyTorch."""

    def __init__(self, gpus: Sequence[int]) -> None:
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._gpus = {gpu: torch.cuda.get_rng_state(gpu) for gpu in gpus}

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        for gpu, state in self._gpus.items():
            torch.cuda.set_rng_state(state, gpu)
