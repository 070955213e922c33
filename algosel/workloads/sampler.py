"""An endless, seeded stream of problems to train on: networks' layers, and shapes around and beyond them.

Draws are independent, so any prefix is a fair sample.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random

from algosel.device import Device
from algosel.errors import ArgumentError
from algosel.problem import Problem
from algosel.workloads.files import load
from algosel.workloads.layer import LayerKey, layer_key
from algosel.workloads.sampled_shapes import draw_shape, draw_upsampling, weighted

_NARROW_TERMS = 64  # shorter sums make poor use of tensor cores
_ORIGINS = {"network": 23, "around": 38, "beyond": 11, "contested": 18, "audio": 10}
_GPU_ORIGINS = _ORIGINS | {"volume": 11}  # the CPU has one way to convolve a volume, so nothing to choose
_LARGE_SHARES = {"contested": 0.25, "volume": 0.4}  # of the draws that may take `large_us`
_USUAL_LARGE_SHARE = 0.1
_MOST_VAIN_DRAWS = 10_000
# Gradients are for training, which seldom runs one image and on a GPU favours bf16 and tf32.
_TRAINING_BATCHES = {1: 15, 8: 20, 16: 10, 32: 15, 64: 30, 128: 10}
_GPU_TRAINING_MODES = {
    ("bf16", "nhwc"): 22,
    ("bf16", "nchw"): 18,
    ("tf32", "nchw"): 20,
    ("tf32", "nhwc"): 10,
    ("fp16", "nhwc"): 8,
    ("fp16", "nchw"): 6,
    ("fp32", "nchw"): 11,
    ("fp32", "nhwc"): 5,
}
_TRANSPOSED_SHARES = {"audio": 0.4, "volume": 0.25}  # of the input gradients
_USUAL_TRANSPOSED_SHARE = 0.12
_AUDIO_CHANNELS_FIRST_SHARE = 0.9


@dataclass(frozen=True)
class _Limits:
    modes: Mapping[tuple[str, str], int]
    usual_us: float  # at the device's peak rates
    large_us: float
    size_bytes: int


_LIMITS = {
    "cuda": _Limits(
        {
            ("fp16", "nhwc"): 17, ("fp16", "nchw"): 17, ("tf32", "nhwc"): 17, ("tf32", "nchw"): 17,
            ("fp32", "nchw"): 17, ("fp32", "nhwc"): 7, ("bf16", "nhwc"): 4, ("bf16", "nchw"): 4,
        },
        usual_us=150, large_us=1200, size_bytes=2 << 30,
    ),
    "cpu": _Limits(
        {
            ("fp32", "nchw"): 45, ("fp32", "nhwc"): 35, ("fp16", "nchw"): 5, ("fp16", "nhwc"): 5,
            ("bf16", "nchw"): 4, ("bf16", "nhwc"): 4, ("tf32", "nchw"): 1, ("tf32", "nhwc"): 1,
        },
        usual_us=1500, large_us=10_000, size_bytes=64 << 20,
    ),
}  # fmt: skip


def sample(
    device: Device, *, seed: int = 0, excluded: Collection[LayerKey] = (), directions: Sequence[str] = ()
) -> Iterator[Problem]:
    """Distinct problems that the device runs in a short time, none of them an `excluded` layer.

    The `directions` take turns. Without any, all problems are forward.
    """
    random, limits = Random(seed), _LIMITS[device.kind]
    directions = tuple(dict.fromkeys(directions)) or ("forward",)
    training = replace(limits, modes=_GPU_TRAINING_MODES) if device.kind == "cuda" else limits
    by_kind: defaultdict[str, dict[LayerKey, Problem]] = defaultdict(dict)
    for layer in load("networks"):
        by_kind[layer.kind][layer_key(layer.problem)] = layer.problem
    layers = {kind: list(distinct.values()) for kind, distinct in by_kind.items()}
    seen: set[Problem] = set()
    vain_draws = 0
    while (vain_draws := vain_draws + 1) < _MOST_VAIN_DRAWS:
        origin = weighted(random, _GPU_ORIGINS if device.kind == "cuda" else _ORIGINS)
        try:
            shape = draw_shape(random, origin, layers)
        except ArgumentError:  # a filter larger than its image
            continue
        is_large = random.random() < _LARGE_SHARES.get(origin, _USUAL_LARGE_SHARE)
        if (direction := directions[len(seen) % len(directions)]) == "forward":
            drawn = _draw_mode(random, shape, limits)
        else:
            drawn = _draw_gradient(random, shape, direction, training, origin)
        if origin == "audio" and random.random() < _AUDIO_CHANNELS_FIRST_SHARE:
            drawn = replace(drawn, layout="nchw", weight_layout="nchw")
        problem = _fit(drawn, device, limits, is_large)
        if problem and problem not in seen and layer_key(problem) not in excluded:
            seen.add(problem)
            vain_draws = 0
            yield problem


def _draw_mode(random: Random, shape: Problem, limits: _Limits) -> Problem:
    precision, layout = weighted(random, limits.modes)
    weight_layout = layout if random.random() < 0.96 else "nhwc" if layout == "nchw" else "nchw"
    bias = random.random() < 0.2
    return replace(shape, precision=precision, layout=layout, weight_layout=weight_layout, bias=bias)


def _draw_gradient(random: Random, shape: Problem, direction: str, limits: _Limits, origin: str) -> Problem:
    transposed_share = _TRANSPOSED_SHARES.get(origin, _USUAL_TRANSPOSED_SHARE)
    if direction == "input_grad" and random.random() < transposed_share:
        return replace(
            _draw_mode(random, draw_upsampling(random, origin), limits), bias=random.random() < 0.5
        )
    n = weighted(random, _TRAINING_BATCHES) if shape.n == 1 else shape.n
    problem = _draw_mode(random, shape, limits)
    return replace(problem, n=n, direction=direction, bias=problem.bias and direction == "weight_grad")


def _fit(problem: Problem, device: Device, limits: _Limits, is_large: bool) -> Problem | None:
    """Halves the batch until the problem is within the limits."""
    rate = device.flops_per_us
    if problem.terms >= _NARROW_TERMS and problem.group_k >= 8:
        rate = max(rate, device.tensor_flops_per_us / {"fp32": 6, "tf32": 2}.get(problem.precision, 1))
    while True:
        size_bytes = problem.least_bytes
        time_us = max(problem.flops / rate, size_bytes / device.bytes_per_us)
        if size_bytes <= limits.size_bytes and time_us <= (limits.large_us if is_large else limits.usual_us):
            return problem
        if problem.n == 1:
            return None
        problem = replace(problem, n=problem.n // 2)
