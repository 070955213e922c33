"""Audio, medical and video models in stock PyTorch and with `algosel.torch.enable()`, as Markdown.

    python examples/audio_and_3d.py [hifigan] [unet3d] [video_vae]

Needs a GPU. The weights are random, and cuDNN autotunes. Exits with an error if the two sides disagree.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from audio_and_3d_models import UNet, VideoDecoder, hifigan, segmentation_loss
from measuring import (
    LAYER_BOUNDS,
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
from algosel import Problem, reference
from algosel.bench.turns import interleaved

SECONDS = 1.0  # spent on each row of the table, unless its least rounds take longer

Loss = Callable[[Tensor, Tensor], Tensor]  # of a model's output and its input
Layers = dict[tuple[Problem, ...], tuple[nn.Module, Tensor]]  # a layer and its input, by their problems


@dataclass(frozen=True)
class Task:
    build: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    settings: tuple[str, ...]  # of "default", "bf16" and "bf16 autocast", with the least precise last
    loss: Loss | None = None  # makes it a training step


TASKS = {
    "hifigan": Task(hifigan, (1, 80, 800), ("default", "bf16")),
    "unet3d": Task(UNet, (2, 1, 128, 128, 128), ("bf16 autocast",), segmentation_loss),
    "video_vae": Task(VideoDecoder, (1, 16, 2, 60, 104), ("bf16",)),
}


@dataclass(frozen=True)
class Case:
    model: nn.Module
    x: Tensor
    setting: str
    loss: Loss | None

    def forward(self, module: nn.Module, x: Tensor, with_gradients: bool) -> Tensor:
        mixed = torch.autocast(x.device.type, torch.bfloat16, "autocast" in self.setting, cache_enabled=False)
        with torch.set_grad_enabled(with_gradients), mixed:
            return module(x)

    def work(self) -> tuple[Tensor, ...]:
        """The output, or for a training step the gradients."""
        y = self.forward(self.model, self.x, self.loss is not None)
        if self.loss is None:
            return (y,)
        return torch.autograd.grad(self.loss(y, self.x), list(self.model.parameters()))

    def layers(self) -> Layers:
        found: Layers = {}

        def note(layer: nn.Module, x: Tensor, y: Tensor) -> None:
            problems = problems_of(layer, x, y)
            found.setdefault(problems if self.loss else problems[:1], (layer, x))

        with watching(self.model, note):
            self.forward(self.model, self.x, False)
        return found

    def layer_results(self, layer: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
        """One for each of the layer's problems. The bias's gradient is joined to the weight's."""
        if self.loss is None:
            return (self.forward(layer, x, False),)
        x = x.detach().requires_grad_()
        y = self.forward(layer, x, True)
        incoming = torch.empty_like(y).normal_(generator=torch.Generator(y.device).manual_seed(0))
        of_input, *of_parameters = torch.autograd.grad(y, [x, *layer.parameters()], incoming)
        return y.detach(), of_input, joined(of_parameters)


def make_case(model: nn.Module, x: Tensor, setting: str, loss: Loss | None) -> Case:
    if setting == "bf16":
        model, x = copy.deepcopy(model).bfloat16(), x.bfloat16()
    return Case(model, x, setting, loss)


def check_layers(cases: Sequence[Case]) -> list[str]:
    """Compiles ahead, then runs each kind of layer on the same data on both sides. Returns the disagreements.

    A whole model amplifies rounding so much that one layer's small error could hide in it.
    """
    found = [(case, problems, *seen) for case in cases for problems, seen in case.layers().items()]
    compile_routed({each for _, problems, _, _ in found for each in problems}, cases[0].x.device)
    faults = []
    for case, problems, layer, x in found:
        expected = case.layer_results(layer, x)
        with algosel.torch.enable():
            actual = case.layer_results(layer, x)
        # The output's bound serves all three: a weight gradient's own is too loose over millions of voxels.
        tolerance = LAYER_BOUNDS * reference.error_bound(problems[0], "implicit_gemm")
        for problem, apart in zip(problems, map(difference, actual, expected), strict=True):
            if not apart <= tolerance:
                faults.append(f"{problem}: the layer differs by {apart:.1e}")
    return faults


@contextmanager
def autotuning(enabled: bool) -> Iterator[None]:
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def print_rows(name: str, task: Task, device: torch.device) -> list[str]:
    """Returns the disagreements."""
    torch.manual_seed(0)
    model, x = task.build().to(device), torch.randn(task.input_shape, device=device)
    cases = [make_case(model, x, setting, task.loss) for setting in task.settings]
    faults = check_layers(cases)
    expected = [joined(case.work()) for case in cases]
    # Untimed, so not worth tuning. It comes last because PyTorch keeps the first choice for a layer.
    with autotuning(False):
        in_float32 = joined(make_case(model, x, "default", task.loss).work())
    tolerance = ROUNDING_BOUNDS * difference(expected[-1], in_float32)
    work = "training step" if task.loss else "inference"
    for case, stock_results in zip(cases, expected, strict=True):
        for mode, sides, results in modes(case.work, device):
            label, found = (
                f"{name} | {work} | {case.setting} | {mode}",
                difference(joined(results), stock_results),
            )
            if not found <= tolerance:
                faults.append(f"{label}: the results differ by {found:.1e}")
            stock, ours = interleaved(sides, 1, SECONDS)
            times = f"{stock * 1e3:.2f} | {ours * 1e3:.2f} | {stock / ours:.2f}"
            print(f"| {label} | {times} | {found:.1e} | {tolerance:.1e} |", flush=True)
    return faults


def run(tasks: Mapping[str, Task], device: torch.device) -> list[str]:
    """Prints the table and returns the disagreements."""
    columns = "Stock, ms | algosel, ms | Speed-up | Results differ by | Allowed"
    print(f"| Model | Work | Setting | Mode | {columns} |\n|---|---|---|---|--:|--:|--:|--:|--:|")
    with autotuning(True):
        return [fault for name, task in tasks.items() for fault in print_rows(name, task, device)]


def main(names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in TASKS]:
        sys.exit(f"unknown model {unknown[0]!r}; choose from {', '.join(TASKS)}")
    print_machine()
    exit_on(run({name: TASKS[name] for name in names or TASKS}, torch.device("cuda")))
    print("\nEvery kind of layer, and every model's results, agree within their precision.")


if __name__ == "__main__":
    main(sys.argv[1:])
