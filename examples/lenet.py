"""Trains a small LeNet on Fashion-MNIST, then classifies the test images with each family of algorithms.

    python examples/lenet.py [FOLDER]
    python examples/lenet.py --train-images 6000 --test-images 1000   # about a minute on a CPU

Training runs under `algosel.torch.enable()`, and prints which convolutions that took over.
The peer is cuDNN on a GPU, and PyTorch's own convolution on the CPU. The script fails unless every way to
convolve gives the peer's accuracy. It needs PyTorch, and the data: `apt install dataset-fashion-mnist`.
"""

import argparse
import gzip
import math
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch import Tensor, nn

import algosel

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
SIDE = 86
CLASSES = 10
TRAINING_BATCH = 96  # not one of the timed ones: PyTorch would keep cuDNN's untuned plan for it
REPLAYS = 5
FAMILIES = ("direct", "unroll_gemm", "implicit_gemm", "winograd", "fft")
DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# The share of images that may change class: rounding decides those that lie between two.
MAY_DIFFER = {"fp32": 0.0005, "tf32": 0.002, "fp16": 0.002, "bf16": 0.01}

Convolve = Callable[[Tensor, Tensor], Tensor]


class LeNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # 1x86x86 -> 4x80x80, pooled to 4x40x40 -> 16x34x34, pooled to 16x8x8
        self.convolutions = nn.ModuleList([nn.Conv2d(1, 4, 7, bias=False), nn.Conv2d(4, 16, 7, bias=False)])
        self.poolings = nn.ModuleList(nn.Sequential(nn.MaxPool2d(side), nn.ReLU()) for side in (2, 4))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(16 * 8 * 8, 64), nn.ReLU(), nn.Linear(64, CLASSES))

    def forward(self, x: Tensor) -> Tensor:
        for convolution, pooling in zip(self.convolutions, self.poolings, strict=True):
            x = pooling(convolution(x))
        return self.head(x)


def read_idx(folder: Path, stem: str, dimensions: int) -> Tensor:
    """An array of bytes in MNIST's format, gzipped or not."""
    name = f"{stem}-idx{dimensions}-ubyte"
    path = next((each for each in (folder / f"{name}.gz", folder / name) if each.is_file()), None)
    if path is None:
        sys.exit(f"{folder} has no {name}.gz: `apt install dataset-fashion-mnist`, or name a folder that has")
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if data[:4] != bytes([0, 0, 8, dimensions]):
            raise ValueError("it does not start as an IDX file of bytes")
        shape = np.frombuffer(data, ">u4", dimensions, 4)
        return torch.tensor(np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        sys.exit(f"{path} cannot be read: {error}")


def read_set(folder: Path, name: str, most: int | None, device: str) -> tuple[Tensor, Tensor]:
    images, labels = read_idx(folder, f"{name}-images", 3), read_idx(folder, f"{name}-labels", 1)
    if not images.numel() or len(images) != len(labels) or labels.max() >= CLASSES:
        sys.exit(f"{folder}: the {name} set needs images, and for each a label below {CLASSES}")
    return images[:most].to(device), labels[:most].long().to(device)


def scaled(images: Tensor) -> Tensor:
    return nn.functional.interpolate(images[:, None] / 127.5 - 1, (SIDE, SIDE), mode="bilinear")


def train(images: Tensor, labels: Tensor, epochs: int) -> LeNet:
    network = LeNet().to(images.device)
    optimizer = torch.optim.Adam(network.parameters())
    orders = [torch.randperm(len(images)).to(images.device) for _ in range(epochs)]
    steps = [chosen for order in orders for chosen in order.split(TRAINING_BATCH)]
    for step, chosen in enumerate(steps):
        optimizer.param_groups[0]["lr"] = 4e-3 * (1 - step / len(steps))
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(scaled(images[chosen])), labels[chosen]).backward()
        optimizer.step()
    return network


def timed(convolve: Convolve, batches: Sequence[Tensor], weight: Tensor) -> tuple[list[Tensor], float]:
    """Each batch's result, and the milliseconds for all. A CUDA graph keeps the host out of a GPU's time."""
    for batch in {len(each): each for each in batches}.values():
        convolve(batch, weight)  # compiles, plans or tunes
    if not weight.is_cuda:
        start = time.perf_counter()
        return [convolve(batch, weight) for batch in batches], (time.perf_counter() - start) * 1e3
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [convolve(batch, weight) for batch in batches]
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return results, median(start.elapsed_time(end) for start, end in pairwise(marks))


def classify(network: LeNet, x: Tensor, batch: int, convolve: Convolve) -> tuple[Tensor, list[float]]:
    """Each image's class, and each convolution's milliseconds."""
    batches, times_ms = x.split(batch), []
    for convolution, pooling in zip(network.convolutions, network.poolings, strict=True):
        batches, time_ms = timed(convolve, batches, convolution.weight)
        batches = [pooling(each) for each in batches]
        times_ms.append(time_ms)
    return network.head(torch.cat(batches)).argmax(1), times_ms


@torch.no_grad()
def compare(network: LeNet, x: Tensor, labels: Tensor, batches: Sequence[int], precision: str) -> list[str]:
    """Prints the table, and returns the disagreements."""
    peer = "cuDNN" if x.is_cuda else "PyTorch"
    ours = partial(algosel.conv2d, precision=precision)
    ways = {peer: nn.functional.conv2d, "automatic": ours}
    ways |= {family: partial(ours, algorithm=family) for family in FAMILIES}
    faults, refusals = [], {}
    print("| Batch | Convolution | Accuracy | Layer 1, ms | Layer 2, ms | Both, ms | Speed-up |")
    print("|--:|---|--:|--:|--:|--:|--:|")
    for batch in batches:
        for name, convolve in ways.items():
            try:
                classes, (first_ms, second_ms) = classify(network, x, batch, convolve)
            except algosel.RefusedError as refusal:
                refusals[name] = str(refusal).splitlines()[-1].split(": ", 1)[-1]
                continue
            both_ms = first_ms + second_ms
            if name == peer:
                expected, peer_ms = classes, both_ms
            if (changed := int((classes != expected).sum())) > math.ceil(MAY_DIFFER[precision] * len(x)):
                faults.append(
                    f"{name} at batch {batch:,} puts {changed:,} images in another class than {peer}"
                )
            accuracy = float((classes == labels).float().mean())
            times = f"{first_ms:,.2f} | {second_ms:,.2f} | {both_ms:,.2f} | {peer_ms / both_ms:.2f}"
            print(f"| {batch:,} | {name} | {accuracy:.2%} | {times} |", flush=True)
    print("", *(f"{name} does not apply: {reason}" for name, reason in refusals.items()), sep="\n")
    return faults


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("folder", nargs="?", type=Path, default=DEBIAN_FOLDER, help="default: %(default)s")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--precision", choices=DTYPES, default="fp32", help="of the classification; default: fp32")
    add("--batches", type=positive, nargs="+", default=(100, 1000, 10_000), metavar="N")
    add("--epochs", type=positive, default=2, metavar="N", help="default: 2")
    add("--train-with", choices=("algosel", "pytorch"), default="algosel", help="default: algosel")
    add("--train-images", type=positive, metavar="N", help="train on the first N only")
    add("--test-images", type=positive, metavar="N", help="classify the first N only")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of PyTorch")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)
    training = read_set(options.folder, "train", options.train_images, options.device)
    images, labels = read_set(options.folder, "t10k", options.test_images, options.device)

    torch.manual_seed(0)
    print(f"training on {len(training[0]):,} images", file=sys.stderr)
    start = time.perf_counter()
    with algosel.torch.enable() if options.train_with == "algosel" else nullcontext() as routing:
        network = train(*training, options.epochs).to(DTYPES[options.precision])
    print(f"trained in {time.perf_counter() - start:.1f} s", file=sys.stderr)
    if routing is not None:
        print(routing, file=sys.stderr)

    where = torch.cuda.get_device_name() if images.is_cuda else "the CPU"
    print(f"Times for all {len(images):,} test images in {options.precision} on {where}\n")
    x = scaled(images).to(DTYPES[options.precision])
    batches = sorted({min(batch, len(x)) for batch in options.batches})
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=options.precision == "tf32"):
        faults = compare(network, x, labels, batches, options.precision)
    if faults:
        sys.exit("\n".join(["The accuracies disagree:", *faults]))
    print("The accuracies agree.")


if __name__ == "__main__":
    main()
