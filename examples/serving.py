"""Requests of random sizes to a model, in stock PyTorch and in algosel's compile modes.

Needs a GPU and torchvision. The weights are random. Each row is measured in a process of its own, from an
empty kernel cache. Only "cached" is different: it is "wait", with the cache that the row before it left.
"""

import argparse
import gc
import multiprocessing
import os
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from measuring import print_machine
from torch import nn

import algosel.torch

MODES = ("stock", "wait", "background", "cached")
REPEATED, PASSES = 15, 10  # requests that are made again, and how often, for the speed afterwards
COLUMNS = (
    *("Model", "Mode", "`enable`, ms", "First, ms", "Median, ms", "99th percentile, ms", "Slowest, ms"),
    *("Afterwards, ms", "Kernels compiled", "Calls left to PyTorch"),
)

Shape = tuple[int, int, int, int]


class Service(NamedTuple):
    build: Callable[[Any], nn.Module]  # from `torchvision.models`
    batches: tuple[int, int]  # the least and the most
    sides: tuple[int, int]

    def shapes(self, count: int) -> list[Shape]:
        draw = random.Random(0).randint
        return [(draw(*self.batches), 3, draw(*self.sides), draw(*self.sides)) for _ in range(count)]


SERVICES = {
    "resnet50": Service(lambda models: models.resnet50(), (1, 16), (160, 512)),
    "fasterrcnn": Service(
        lambda models: models.detection.fasterrcnn_resnet50_fpn(weights_backbone=None), (1, 2), (400, 1200)
    ),
}


def request_ms(model: nn.Module, shape: Shape, device: torch.device) -> float:
    images = torch.rand(shape, device=device)  # a detector takes a batch as its list of images
    finish = getattr(torch, device.type).synchronize
    finish()
    start = time.perf_counter()
    model(images)
    finish()
    return 1e3 * (time.perf_counter() - start)


@torch.inference_mode()
def measure(model: nn.Module, shapes: Sequence[Shape], mode: str, device: torch.device) -> list[str]:
    """The cells of one row."""
    start = time.perf_counter()
    routing = None if mode == "stock" else algosel.torch.enable(compile=mode.replace("cached", "wait"))
    enable_ms = 1e3 * (time.perf_counter() - start)
    times_ms = [request_ms(model, shape, device) for shape in shapes]
    left = sum(route.calls for route in routing.routes if route.reason) if routing else None

    for thread in threading.enumerate():
        if thread.name == "algosel-compiler":
            thread.join()
    # The first pass loads what has been compiled, and fills the allocator.
    _, *passes = (
        [request_ms(model, shape, device) for shape in shapes[:REPEATED]] for _ in range(1 + PASSES)
    )
    afterwards_ms = min(map(statistics.mean, passes))
    algosel.torch.disable()

    percentile_ms = statistics.quantiles(times_ms, n=100, method="inclusive")[-1]
    figures = enable_ms, times_ms[0], statistics.median(times_ms), percentile_ms, max(times_ms), afterwards_ms
    counts = (f"{routing.compilations:,}", f"{left:,}") if routing else ("", "all")
    return [*(f"{each:,.1f}" for each in figures), *counts]


def serve(name: str, mode: str, requests: int, freeze: bool, folder: str) -> list[str]:
    from torchvision import models

    # NVRTC and the driver keep a cache too.
    os.environ.update(ALGOSEL_CACHE=f"{folder}/algosel", CUDA_CACHE_PATH=f"{folder}/cuda")
    torch.manual_seed(0)
    service, device = SERVICES[name], torch.device("cuda")
    model = service.build(models).eval().to(device)
    if freeze:
        gc.freeze()
    return measure(model, service.shapes(requests), mode, device)


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Not a fork: an import may have started CUDA, and copying inherited pages would slow the requests."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SERVICES, default=list(SERVICES))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--requests", type=int, default=100)
    parser.add_argument("--freeze", action="store_true", help="call gc.freeze() before the first request")
    given = parser.parse_args()
    if given.requests < 2:
        parser.error("--requests must be at least 2")
    if given.modes[0] == "cached":
        parser.error('--modes: "cached" must follow a mode that fills the cache')
    print_machine()
    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    for name in given.models:
        with tempfile.TemporaryDirectory() as folder:
            for mode in given.modes:
                if mode != "cached":
                    cache = tempfile.mkdtemp(dir=folder)
                cells = in_a_new_process(serve, name, mode, given.requests, given.freeze, cache)
                print_row(name, mode, *cells)


if __name__ == "__main__":
    main()
