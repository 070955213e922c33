"""Whole training steps in stock PyTorch and with `algosel.torch.enable()`, as Markdown.

    python examples/training.py [NETWORK ...]

A step is the forward and the backward pass of a batch of 64, without an optimiser. Needs a GPU and timm. The
weights are random, and cuDNN autotunes. Exits with an error if the two sides' gradients disagree.
"""

import copy
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from statistics import geometric_mean

import torch
from measuring import (
    ROUNDING_BOUNDS,
    compile_routed,
    difference,
    exit_on,
    joined,
    modes,
    print_machine,
    problems_of,
    watching,
)
from torch import Tensor, nn

import algosel
from algosel.bench.turns import interleaved

NETWORKS = ("resnet50", "convnext_tiny", "efficientnet_b0", "regnety_040")
BATCH = 64
SECONDS = 1.0  # spent on each row of the table


@dataclass(frozen=True)
class Case:
    model: nn.Module
    images: Tensor
    mixed: bool  # bf16 autocast and channels-last, or else PyTorch's defaults

    @property
    def setting(self) -> str:
        return "bf16 channels-last" if self.mixed else "default"

    def loss(self) -> Tensor:
        with torch.autocast(self.images.device.type, torch.bfloat16, self.mixed, cache_enabled=False):
            scores = self.model(self.images)
        labels = torch.arange(len(scores), device=scores.device) % scores.shape[1]
        return nn.functional.cross_entropy(scores.float(), labels)

    def step(self) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.loss(), list(self.model.parameters()))


def make_cases(model: nn.Module, images: Tensor) -> list[Case]:
    last = {"memory_format": torch.channels_last}
    return [Case(model, images, False), Case(copy.deepcopy(model).to(**last), images.to(**last), True)]


def compile_ahead(cases: list[Case]) -> None:
    problems = set()
    for case in cases:
        probe = replace(case, model=copy.deepcopy(case.model))
        with torch.no_grad(), watching(probe.model, lambda *seen: problems.update(problems_of(*seen))):
            probe.loss()
    compile_routed(problems, cases[0].images.device)


def peak_memory(case: Case) -> str:
    """Of an eager step on each side, in MiB. Both have run before, so autotuning does not count."""
    if not case.images.is_cuda:
        return "- | -"
    peaks = []
    for context in (nullcontext, algosel.torch.enable):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with context():
            case.step()
        peaks.append(f"{(torch.cuda.max_memory_allocated() - before) / 2**20:,.0f}")
    return " | ".join(peaks)


def run(builders: Mapping[str, Callable[[], nn.Module]], images: Tensor) -> list[str]:
    """Prints the tables and returns the disagreements."""
    faults: list[str] = []
    speedups: dict[tuple[str, str], list[float]] = {}
    columns = "Stock, ms | algosel, ms | Speed-up | Stock peak, MiB | algosel peak, MiB | Gradients differ by"
    print(f"| Network | Setting | Mode | {columns} |\n|---|---|---|--:|--:|--:|--:|--:|--:|")
    for name, build in builders.items():
        cases = make_cases(build().to(images.device), images)
        compile_ahead(cases)
        expected = [joined(case.step()) for case in cases]
        tolerance = ROUNDING_BOUNDS * difference(*expected)
        for case, stock_gradients in zip(cases, expected, strict=True):
            for mode, sides, gradients in modes(case.step, images.device):
                label = f"{name} | {case.setting} | {mode}"
                found = difference(joined(gradients), stock_gradients)
                if not found <= tolerance:
                    faults.append(f"{label}: the gradients differ by {found:.1e}")
                stock, ours = interleaved(sides, 1, SECONDS)
                speedups.setdefault((case.setting, mode), []).append(stock / ours)
                times = f"{stock * 1e3:.2f} | {ours * 1e3:.2f} | {stock / ours:.2f}"
                memory = peak_memory(case) if mode == "eager" else "- | -"
                print(f"| {label} | {times} | {memory} | {found:.1e} |", flush=True)

    print("\n| Setting | Mode | Speed-up, geometric mean | Lowest |\n|---|---|--:|--:|")
    for (setting, mode), ratios in speedups.items():
        print(f"| {setting} | {mode} | {geometric_mean(ratios):.2f} | {min(ratios):.2f} |")
    return faults


def main() -> None:
    print_machine()
    from timm import create_model

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    builders = {name: partial(create_model, name) for name in sys.argv[1:] or NETWORKS}
    exit_on(run(builders, torch.randn(BATCH, 3, 224, 224, device="cuda")))
    print("\nThe gradients agree within their precision.")


if __name__ == "__main__":
    main()
