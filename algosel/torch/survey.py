"""One forward pass that notes which module makes each convolution, and times it in both libraries."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from algosel.backends.arrays.library import Array
from algosel.backends.arrays.torch_guards import PLAIN_TYPES
from algosel.bench import cpu_timer, turns
from algosel.bench.gpu_timer import GpuTimer, Graphs
from algosel.bench.timer import ALGOSEL, PEER, Call
from algosel.torch import switch
from algosel.torch.kinds import Kind, Policy, Route
from algosel.torch.router import Router

# In one sample. The CPU's follows a pause, and its first calls are slow.
_MOST_GPU_CALLS, _MOST_CPU_CALLS = 16, 256


@dataclass(frozen=True, slots=True)
class Row(Route):
    """One kind of call that one module makes. The times are those of a single call."""

    path: str  # as `get_submodule` takes it
    pytorch_us: float
    algosel_us: float | None  # None for a call left to PyTorch


def rows(model: torch.nn.Module, forward: Callable[[], Any], policy: Policy) -> tuple[Row, ...]:
    """`forward` calls the model. The rows are in the order of their first calls."""
    watcher = _Watcher(policy)
    with ExitStack() as stack:
        stack.callback(watcher.graphs.clear)  # frees their memory; `Override` keeps the watcher itself alive
        for path, module in model.named_modules():
            if path and not isinstance(module, torch.jit.ScriptModule):  # those take no hooks
                enter = partial(watcher.enter, path)
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(watcher.leave, always_call=True))
        # A compiled graph has no modules, and one compiled now would keep the hooks.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(switch.replaced_by(watcher, shortcuts=False))
        watcher.enter("")
        forward()
    return tuple(replace(row, calls=calls) for row, calls in watcher.calls.items())


class _Running(threading.local):
    def __init__(self) -> None:
        self.paths: list[str] = []


class _Watcher(Router):
    """Times a call where it happens, so under the model's own autocast, TF32 setting and options."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(*switch.STOCK, policy)
        self.calls: Counter[Row] = Counter()
        self.graphs: dict[torch.device, Graphs] = {}
        self._running = _Running()
        self._times_us: dict[Hashable, dict[str, float]] = {}

    def enter(self, path: str, *_: Any) -> None:
        self._running.paths.append(path)

    def leave(self, *_: Any) -> None:
        self._running.paths.pop()

    def convolution(self, x: Array, w: Array, bias: Array | None, *geometry: Any) -> Array:
        result = super().convolution(x, w, bias, *geometry)
        if not self._running.paths:  # another thread's work, outside the model
            return result
        is_plain = all(each is None or type(each) in PLAIN_TYPES for each in (x, w, bias))
        kind: Kind = self.kind(x, w, bias, geometry) if is_plain else self._unread["tensor subclass"]
        key = id(kind), x.shape, w.shape, repr(geometry)  # all subclasses share one kind
        if key not in self._times_us:
            calls: dict[str, Call] = {PEER: partial(self._stock, x, w, bias, *geometry)}
            if kind.call is not None:
                calls[ALGOSEL] = partial(kind.call.run, x, w, bias)
            self._times_us[key] = self._time(calls, x.device)
        route, times_us = kind.route(), self._times_us[key]
        where = self._running.paths[-1], times_us[PEER], times_us.get(ALGOSEL)
        self.calls[Row(route.call, 1, route.problem, route.chosen, route.reason, *where)] += 1
        return result

    def _time(self, calls: Mapping[str, Call], device: torch.device) -> dict[str, float]:
        if device.type == "cpu":
            return cpu_timer.times_us(_samples(calls, cpu_timer.CpuTimer.sample_us, gpus=()))
        if device not in self.graphs:
            self.graphs[device] = _graphs_on(device)
        graphs = self.graphs[device]
        graphs.stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(graphs.stream):
            samples = _samples(calls, GpuTimer.sample_us, gpus=[device.index])
            replay_us = graphs.replay_us({name: graphs.capture(each) for name, each in samples.items()})
        return {name: replay_us[name] / len(each) for name, each in samples.items()}


def _graphs_on(device: torch.device) -> Graphs:
    cuda: Any = torch.cuda
    stream = cuda.Stream(device)  # the default stream cannot be captured
    with cuda.stream(stream):
        return Graphs(stream)


def _samples(calls: Mapping[str, Call], sample_us: float, gpus: Sequence[int]) -> dict[str, list[Call]]:
    """Repeats each call to fill about `sample_us`. Their planning and autotuning are over afterwards."""
    for call in calls.values():
        call()
    slowest_us = 1e6 * max(turns.seconds_each(call, 1, gpus=gpus) for call in calls.values())
    count = min(_MOST_GPU_CALLS if gpus else _MOST_CPU_CALLS, math.ceil(sample_us / max(1.0, slowest_us)))
    return {name: [call] * count for name, call in calls.items()}
