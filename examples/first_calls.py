"""How long the first call on a new shape takes until its result is ready, beside stock PyTorch.

Needs a GPU and PyTorch. The shapes are a seeded sample of the scoreboard's network rows in fp16 NHWC.
"""

import os
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from statistics import median

import torch

import algosel
from algosel import selection, workloads
from algosel.dispatch.warmup import fill_cache, kernels_of

COLD_SHAPES, WARM_SHAPES = 10, 40


def first_call_ms(convolve: Callable[..., torch.Tensor], problem: algosel.Problem) -> float:
    x, w = (
        torch.randn(shape, device="cuda", dtype=torch.float16).contiguous(memory_format=torch.channels_last)
        for shape in (problem.input_shape, problem.weight_shape)
    )
    torch.cuda.synchronize()
    began = time.perf_counter()
    convolve(x, w, None, problem.stride, problem.padding, problem.dilation, problem.groups)
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - began)


def report(name: str, convolve: Callable[..., torch.Tensor], problems: Sequence[algosel.Problem]) -> None:
    times_ms = [first_call_ms(convolve, problem) for problem in problems]
    print(f"| {name} | {len(times_ms)} | {median(times_ms):.1f} | {max(times_ms):.1f} |", flush=True)


def main() -> None:
    problems = [
        layer.problem
        for layer in workloads.load("scoreboard")
        if (layer.problem.precision, layer.problem.layout) == ("fp16", "nhwc")
        and layer.kind not in ("lenet", "cliff")
    ]
    first, *rest = random.Random(0).sample(problems, 1 + COLD_SHAPES + WARM_SHAPES)
    cold, warm = rest[:COLD_SHAPES], rest[COLD_SHAPES:]
    device = selection.resolve_device("cuda")
    print(f"{device.name}\n\n| First call | Shapes | Median, ms | Longest, ms |\n|---|--:|--:|--:|")
    report("PyTorch, the first of the process", torch.nn.functional.conv2d, [first])
    report("PyTorch, a new shape", torch.nn.functional.conv2d, warm)
    report("algosel, the first of the process, empty cache", algosel.conv2d, [first])
    report("algosel, a new shape, empty cache", algosel.conv2d, cold)
    chosen = [kernels_of(selection.decide(each, device).best, each, device, prepared=False) for each in warm]
    list(fill_cache(set().union(*chosen), device))
    report("algosel, a new shape, kernels cached", algosel.conv2d, warm)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(ALGOSEL_CACHE=folder, CUDA_CACHE_DISABLE="1")  # NVRTC has a cache of its own
        main()
