"""Whole networks' forward time in stock PyTorch and with `algosel.torch.enable()`, as Markdown.

Needs a GPU and torchvision. The weights are random. Exits with an error if the two sides disagree.
"""

import copy
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from operator import truediv
from os import cpu_count
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import Tensor, nn

import algosel
from algosel import reference, selection
from algosel.backends.cuda import compiler

NETWORKS = {
    "ResNet-50": "resnet50",
    "MobileNetV3": "mobilenet_v3_large",
    "ConvNeXt-T": "convnext_tiny",
    "RegNetX-3.2GF": "regnet_x_3_2gf",
}
SETTINGS = {
    "default": {},
    "fp16 channels-last": {"dtype": torch.float16, "memory_format": torch.channels_last},
}
BATCHES = (1, 64)
LAYER_BOUNDS = 4  # both sides round, and some layers have too few outputs for the errors to average out
LEAST_ROUNDS = 7
SECONDS = {"eager": 0.9, "graph": 0.2, "host": 0.3}  # spent on each row of a table
SAMPLE_SECONDS = 0.008
HOST_CALLS = 100  # few enough that the GPU's queue never fills and holds the host back
HOST_LAYERS = {  # the filter's side, the groups, and whether there is a bias
    "1x1": (1, 1, False),
    "3x3": (3, 1, False),
    "3x3 with bias": (3, 1, True),
    "3x3 depthwise": (3, 64, False),
}

Work = Callable[[], Any]
Side = tuple[Callable[[], Any], Work]  # a context to enter, and the work to do in it


@dataclass(frozen=True)
class Case:
    network: str
    setting: str
    model: nn.Module
    images: Tensor

    def forward(self) -> Tensor:
        return self.model(self.images)

    def visit_convolutions(self, visit: Callable[[tuple[Any, ...], Tensor], None]) -> Tensor:
        """A forward pass that shows `visit` the arguments and the result of each convolution."""

        def hook(layer: nn.Conv2d, inputs: tuple[Tensor], y: Tensor) -> None:
            geometry = layer.stride, layer.padding, layer.dilation, layer.groups
            visit((inputs[0], layer.weight, layer.bias, *geometry), y)

        with ExitStack() as hooks:
            for layer in self.model.modules():
                if isinstance(layer, nn.Conv2d):
                    hooks.enter_context(layer.register_forward_hook(hook))
            return self.forward()


def make_cases(name: str, model: nn.Module, images: Tensor, batches: Sequence[int]) -> Iterator[Case]:
    # Without real statistics, random weights let the activations die out or overflow in fp16.
    torch.optim.swa_utils.update_bn([images], model)
    for setting, conversion in SETTINGS.items():
        converted = copy.deepcopy(model).eval().to(**conversion)
        for batch in batches:
            yield Case(name, setting, converted, images[:batch].to(**conversion))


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


def warm_up(cases: Iterator[Case]) -> dict[Case, Tensor]:
    """Returns stock PyTorch's results. Meanwhile threads compile the kernels that algosel will choose."""
    with compiling_ahead() as compile_for:

        def visit(arguments: tuple[Any, ...], y: Tensor) -> None:
            compile_for(algosel.explain(*arguments))

        return {case: case.visit_convolutions(visit) for case in cases}


def difference(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def layer_faults(case: Case) -> list[str]:
    """Each convolution on the same input in both libraries."""
    faults = []

    def compare(arguments: tuple[Any, ...], y: Tensor) -> None:
        found = difference(algosel.conv2d(*arguments), y)
        decision = algosel.explain(*arguments)
        if not found <= LAYER_BOUNDS * reference.error_bound(decision.problem, decision.candidates[0].family):
            faults.append(f"{decision.problem}: {decision.chosen} differs by {found:.1e}")

    case.visit_convolutions(compare)
    return faults


def output_tolerance(case: Case, expected: Mapping[Case, Tensor]) -> float:
    """A network amplifies rounding by a factor of its own, which stock PyTorch's two settings reveal."""
    default, half = (
        y for each, y in expected.items() if each.network == case.network and len(y) == len(case.images)
    )
    return 4 * difference(half, default)


def output_faults(label: str, case: Case, result: Tensor, expected: Mapping[Case, Tensor]) -> list[str]:
    found = difference(result, expected[case])
    return (
        [] if found <= output_tolerance(case, expected) else [f"{label}: the outputs differ by {found:.1e}"]
    )


def seconds_each(work: Work, repeats: int, wait: bool = True) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    if wait:
        synchronize()
    return (time.perf_counter() - start) / repeats


def interleaved(sides: Sequence[Side], repeats: int, seconds: float, wait: bool = True) -> list[float]:
    """The first side's median time, and each other's from the median of its ratios to that side.

    A shared host changes speed from moment to moment. So the sides take short turns, in alternating order,
    and only times of the same round are compared.
    """
    samples: list[list[float]] = [[] for _ in sides]
    first, end = samples[0], time.perf_counter() + seconds
    while len(first) < LEAST_ROUNDS or time.perf_counter() < end:
        for (context, work), times in list(zip(sides, samples, strict=True))[:: (-1) ** len(first)]:
            with context():
                work()
                times.append(seconds_each(work, repeats, wait))
    return [median(first) * median(map(truediv, times, first)) for times in samples]


def captured(work: Work) -> tuple[Work, Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    graph.replay()
    return graph.replay, result


def print_what_stayed(routing: Any) -> None:
    for route in routing.routes:
        if not route.chosen:
            print(f"left to PyTorch: {route.call}: {route.reason}", file=sys.stderr)


def modes(case: Case) -> Iterator[tuple[str, list[Side], Tensor]]:
    """Each way to run: its name, the stock and the algosel side, and algosel's result."""
    with algosel.torch.enable() as routing:
        result = case.forward()
    print_what_stayed(routing)
    yield "eager", [(nullcontext, case.forward), (algosel.torch.enable, case.forward)], result
    if case.images.is_cuda:
        stock, _ = captured(case.forward)
        with algosel.torch.enable():
            routed, result = captured(case.forward)
        yield "graph", [(nullcontext, stock), (nullcontext, routed)], result


def print_networks(expected: Mapping[Case, Tensor]) -> list[str]:
    """Returns the disagreements."""
    faults: list[str] = []
    speedups: dict[tuple[str, int], list[float]] = {}
    print("| Network | Setting | Batch | Mode | Stock, ms | algosel, ms | Speed-up | Outputs differ by |")
    print("|---|---|--:|---|--:|--:|--:|--:|")
    for case in expected:
        faults += layer_faults(case)
        batch = len(case.images)
        for mode, sides, result in modes(case):
            label = f"{case.network} | {case.setting} | {batch} | {mode}"
            found = difference(result, expected[case])
            faults += output_faults(label, case, result, expected)
            repeats = math.ceil(SAMPLE_SECONDS / seconds_each(sides[0][1], 1))
            stock, ours = interleaved(sides, repeats, SECONDS[mode])
            speedups.setdefault((mode, batch), []).append(stock / ours)
            times = f"{stock * 1e3:.3f} | {ours * 1e3:.3f} | {stock / ours:.2f}"
            print(f"| {label} | {times} | {found:.1e} |", flush=True)

    print("\n| Mode | Batch | Speed-up, geometric mean | Lowest |\n|---|--:|--:|--:|")
    for (mode, batch), ratios in sorted(speedups.items()):
        print(f"| {mode} | {batch} | {geometric_mean(ratios):.2f} | {min(ratios):.2f} |")
    return faults


def print_host_times(device: torch.device) -> None:
    columns = (
        "Stock `F.conv2d` | Routed `F.conv2d` | `algosel.conv2d` | Stock `nn.Conv2d` | Routed `nn.Conv2d`"
    )
    print(f"\n| Host time of a repeated call, us | {columns} |\n|---|--:|--:|--:|--:|--:|")
    for setting, conversion in SETTINGS.items():
        for name, (side, groups, bias) in HOST_LAYERS.items():
            x = torch.randn(1, 64, 14, 14, device=device).to(**conversion)
            layer = nn.Conv2d(64, 64, side, 1, side // 2, 1, groups, bias, device=device).to(**conversion)
            arguments = x, layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation, groups
            functional, module = partial(nn.functional.conv2d, *arguments), partial(layer, x)
            sides = [
                (nullcontext, functional),
                (algosel.torch.enable, functional),
                (nullcontext, partial(algosel.conv2d, *arguments)),
                (nullcontext, module),
                (algosel.torch.enable, module),
            ]
            times = interleaved(sides, HOST_CALLS, SECONDS["host"], wait=False)
            print(f"| {name}, {setting} | {' | '.join(f'{each * 1e6:.1f}' for each in times)} |", flush=True)


@torch.no_grad()
def run(builders: Mapping[str, Callable[[], nn.Module]], images: Tensor, batches: Sequence[int]) -> list[str]:
    """Prints the tables and returns the disagreements."""
    cases = (
        case
        for name, build in builders.items()
        for case in make_cases(name, build().to(images.device), images, batches)
    )
    faults = print_networks(warm_up(cases))
    print_host_times(images.device)
    return faults


def print_machine() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU and a CUDA build of PyTorch")
    versions = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    print(f"{torch.cuda.get_device_name()}, {versions}\n")


def main() -> None:
    print_machine()
    from torchvision.models import get_model

    torch.manual_seed(0)
    builders = {name: partial(get_model, key) for name, key in NETWORKS.items()}
    if faults := run(builders, torch.randn(max(BATCHES), 3, 224, 224, device="cuda"), BATCHES):
        sys.exit("\n".join(["algosel and PyTorch disagree:", *faults]))
    print("\nEvery convolution and every output agrees within its precision.")


if __name__ == "__main__":
    main()
