"""Whole networks' forward time in stock PyTorch and with `algosel.torch.enable()`, as Markdown.

Needs a GPU and torchvision. The weights are random. Exits with an error if the two sides disagree.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from measuring import (
    LAYER_BOUNDS,
    ROUNDING_BOUNDS,
    compiling_ahead,
    difference,
    exit_on,
    geometry,
    modes,
    print_machine,
    watching,
)
from torch import Tensor, nn

import algosel
from algosel import reference
from algosel.bench.turns import interleaved, seconds_each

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
SECONDS = {"eager": 0.9, "graph": 0.2, "host": 0.3}  # spent on each row of a table
SAMPLE_SECONDS = 0.008
HOST_CALLS = 100  # few enough that the GPU's queue never fills and holds the host back
HOST_LAYERS = {  # the filter's side, the groups, and whether there is a bias
    "1x1": (1, 1, False),
    "3x3": (3, 1, False),
    "3x3 with bias": (3, 1, True),
    "3x3 depthwise": (3, 64, False),
}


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

        def show(layer: nn.Module, x: Tensor, y: Tensor) -> None:
            visit((x, layer.weight, layer.bias, *geometry(layer)), y)

        with watching(self.model, show):
            return self.forward()


def make_cases(name: str, model: nn.Module, images: Tensor, batches: Sequence[int]) -> Iterator[Case]:
    # Without real statistics, random weights let the activations die out or overflow in fp16.
    torch.optim.swa_utils.update_bn([images], model)
    for setting, conversion in SETTINGS.items():
        converted = copy.deepcopy(model).eval().to(**conversion)
        for batch in batches:
            yield Case(name, setting, converted, images[:batch].to(**conversion))


def warm_up(cases: Iterator[Case]) -> dict[Case, Tensor]:
    """Returns stock PyTorch's results. Meanwhile threads compile the kernels that algosel will choose."""
    with compiling_ahead() as compile_for:

        def visit(arguments: tuple[Any, ...], y: Tensor) -> None:
            compile_for(algosel.explain(*arguments))

        return {case: case.visit_convolutions(visit) for case in cases}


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
    return ROUNDING_BOUNDS * difference(half, default)


def output_faults(label: str, case: Case, result: Tensor, expected: Mapping[Case, Tensor]) -> list[str]:
    found = difference(result, expected[case])
    return (
        [] if found <= output_tolerance(case, expected) else [f"{label}: the outputs differ by {found:.1e}"]
    )


def print_networks(expected: Mapping[Case, Tensor]) -> list[str]:
    """Returns the disagreements."""
    faults: list[str] = []
    speedups: dict[tuple[str, int], list[float]] = {}
    print("| Network | Setting | Batch | Mode | Stock, ms | algosel, ms | Speed-up | Outputs differ by |")
    print("|---|---|--:|---|--:|--:|--:|--:|")
    for case in expected:
        faults += layer_faults(case)
        batch = len(case.images)
        for mode, sides, result in modes(case.forward, case.images.device):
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


def main() -> None:
    print_machine()
    from torchvision.models import get_model

    torch.manual_seed(0)
    builders = {name: partial(get_model, key) for name, key in NETWORKS.items()}
    exit_on(run(builders, torch.randn(max(BATCHES), 3, 224, 224, device="cuda"), BATCHES))
    print("\nEvery convolution and every output agrees within its precision.")


if __name__ == "__main__":
    main()
