"""What the scripts that time whole models share: compiling ahead, capturing, and comparing results."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from os import cpu_count
from typing import Any

import torch
from torch import Tensor, nn

import algosel
from algosel import Problem, selection
from algosel.backends.cuda import compiler
from algosel.bench.turns import Side, Work

CONVOLUTIONS = (
    nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
)
ROUNDING_BOUNDS = 4  # how much further apart than stock PyTorch's two settings the two sides may be
LAYER_BOUNDS = 4  # both sides round, and some layers have too few outputs for the errors to average out


@contextmanager
def watching(model: nn.Module, visit: Callable[[nn.Module, Tensor, Tensor], None]) -> Iterator[None]:
    """Shows `visit` each convolution layer that runs, with its input and its output."""
    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, CONVOLUTIONS):
                hooks.enter_context(layer.register_forward_hook(lambda each, xs, y: visit(each, xs[0], y)))
        yield


def geometry(layer: nn.Module) -> tuple[Any, ...]:
    return layer.stride, layer.padding, layer.dilation, layer.groups


def problems_of(layer: nn.Module, x: Tensor, y: Tensor) -> tuple[Problem, Problem, Problem]:
    """Those that compute the layer's output, its input's gradient, and its weight's gradient."""
    if layer.transposed:  # the input gradient of the convolution that leads from y back to x
        forward = algosel.explain(y, layer.weight, None, *geometry(layer)).problem
        first_two = replace(forward, direction="input_grad", bias=layer.bias is not None), forward
    else:
        forward = algosel.explain(x, layer.weight, layer.bias, *geometry(layer)).problem
        first_two = forward, replace(forward, direction="input_grad", bias=False)
    return *first_two, replace(forward, direction="weight_grad", weight_layout=None)


@contextmanager
def compiling_ahead() -> Iterator[Callable[[algosel.Decision], None]]:
    """Yields a function that has threads compile a decision's kernels, and ends by waiting for them."""
    compiling = {}

    def compile_for(decision: algosel.Decision) -> None:
        if decision.device != "cpu":
            device = selection.resolve_device("cuda")
            for kernel in decision.candidates[0].candidate.plan(decision.problem, device).kernels:
                if kernel not in compiling:
                    compiling[kernel] = pool.submit(compiler.cubin, kernel, device.arch)

    with ThreadPoolExecutor(cpu_count()) as pool:
        yield compile_for


def compile_routed(problems: Iterable[Problem], device: torch.device) -> None:
    """Threads compile the kernels that `enable()` is likely to choose; first calls would do so one by one."""
    with compiling_ahead() as compile_for:
        for problem in problems:
            compile_for(algosel.explain(problem, algorithm=selection.WITHOUT_TRANSFORMS, device=device.type))


def difference(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.flatten() for each in tensors])


def captured(work: Work) -> tuple[Work, Any]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    graph.replay()
    return graph.replay, result


def print_what_stayed(routing: Any) -> None:
    for route in routing.routes:
        if not route.chosen:
            print(f"left to PyTorch: {route.call}: {route.reason}", file=sys.stderr)


def modes(work: Work, device: torch.device) -> Iterator[tuple[str, list[Side], Any]]:
    """Each way to run: its name, the stock and the algosel side, and algosel's result."""
    with algosel.torch.enable() as routing:
        result = work()
    print_what_stayed(routing)
    yield "eager", [(nullcontext, work), (algosel.torch.enable, work)], result
    if device.type == "cuda":
        stock, _ = captured(work)
        with algosel.torch.enable():
            routed, result = captured(work)
        yield "graph", [(nullcontext, stock), (nullcontext, routed)], result


def print_machine() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU and a CUDA build of PyTorch")
    versions = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    print(f"{torch.cuda.get_device_name()}, {versions}\n")


def exit_on(faults: Sequence[str]) -> None:
    if faults:
        sys.exit("\n".join(["algosel and PyTorch disagree:", *faults]))
