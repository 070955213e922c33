"""What the model predicts for a layer, from the sizes of the call that is being compiled."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from algosel.backends.arrays.library import Array, View
from algosel.backends.arrays.torch_library import TorchLibrary
from algosel.backends.cuda.compiler import compile_all
from algosel.backends.cuda.program import Kernel
from algosel.decision import Decision
from algosel.dispatch.request import Request, read_request
from algosel.dispatch.settings import ACTIVE, compile_mode
from algosel.dispatch.warmup import kernels_of
from algosel.errors import AlgoselError, RefusedError
from algosel.problem import Problem, strides
from algosel.torch import losses
from algosel.torch.compiler.graphs import constant, hints, shape, value
from algosel.torch.compiler.layers import Layer

_LAUNCH_US = 1.5  # what even the shortest kernel adds to a CUDA graph


class _Views(TorchLibrary):
    """Takes views in place of tensors."""

    def view(self, name: str, array: Array) -> View:
        return array  # type: ignore[no-any-return]


class Costs:
    """For one graph, under the options in force."""

    def __init__(self) -> None:
        self._library, self._options = _Views(), ACTIVE.get()
        self._decisions: dict[tuple[Problem, int | None], Decision] = {}

    def request(self, layer: Layer) -> Request:
        def view(sizes: tuple[int, ...]) -> View:
            return View(sizes, strides(sizes, layer.recipe.layout), dtype, _gpu(layer))

        dtype = str(layer.dtype).removeprefix("torch.")
        first, second = view(shape(layer.first)), view(shape(layer.second))
        if is_parameter(layer):
            second = View(second.shape, hints(value(layer.second).stride()), dtype, second.gpu)
        bias = None if layer.bias is None else view(layer.result_shape[1:2])
        residual = None if layer.residual is None else view(layer.result_shape)
        arguments = layer.recipe.arguments(layer.result_shape if layer.like else (), self._options)
        return read_request(self._library, first, second, bias, arguments, self._options, residual)

    def decide(self, layer: Layer) -> Decision:
        request = self.request(layer)
        if (key := (request.problem, request.x.gpu)) not in self._decisions:
            self._decisions[key] = request.decide()
        return self._decisions[key]

    def time_us(self, layer: Layer) -> float:
        try:
            return self.decide(layer).candidates[0].predicted_us
        except RefusedError:
            return math.inf

    def pass_us(self, layer: Layer, elements: int) -> float:
        """Of a kernel of Inductor's on the layer's device, which reads and writes so many elements in all."""
        request = self.request(layer)
        return _LAUNCH_US + elements * request.problem.element_bytes / request.device.bytes_per_us

    def cache_share(self, layer: Layer) -> float:
        """How much of the last-level cache its result fills."""
        request = self.request(layer)
        return request.problem.operands[-1].size_bytes / request.device.cache_bytes

    def reason(self, layer: Layer) -> str | None:
        """Why it stays with PyTorch, if it does. Naming an algorithm asks for algosel, whatever its speed."""
        try:
            if not (request := self.request(layer)).has_kernels:
                return "no fast kernel for the dtype"
            if not self._options.algorithm and (reason := losses.reason(request, True)):
                return reason
            self.decide(layer)
        except AlgoselError as error:
            return " ".join(str(error).split())
        return None

    def compile_kernels(self, layers: Sequence[Layer]) -> None:
        """Side by side, where the first call would take them one by one. It is left to report a failure."""
        if compile_mode(self._options.compile) != "wait":
            return
        by_arch = defaultdict[int, set[Kernel]](set)
        for layer in layers:
            if _gpu(layer) is not None:
                decision, device = self.decide(layer), self.request(layer).device
                is_frozen = constant(layer.second) is not None
                by_arch[device.arch] |= kernels_of(
                    decision.best, decision.problem, device, prepared=is_frozen
                )
        for arch, kernels in by_arch.items():
            list(compile_all(kernels, arch))


def is_parameter(layer: Layer) -> bool:
    """Whether the weight is one of the graph's inputs. It is then read as it lies."""
    return layer.recipe.function != "conv_weight" and getattr(layer.second, "op", None) == "placeholder"


def _gpu(layer: Layer) -> Any:
    return value(layer.first).device.index if value(layer.first).is_cuda else None
