"""An endless, seeded stream of problems to train on: networks' layers, and shapes around and beyond them.

Draws are independent, so any prefix is a fair sample. Kernels compile the filter's size, stride and dilation
in, so those come from short lists, while batch, image size and channels vary freely.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, TypeVar

from algosel.device import Device
from algosel.errors import ArgumentError
from algosel.problem import Problem, ranks
from algosel.workloads import transposed
from algosel.workloads.files import load
from algosel.workloads.layer import LayerKey, layer_key

T = TypeVar("T")

# Most of the networks' layers are pointwise, but the other kinds have more algorithms to tell apart.
_KINDS = {"pointwise": 26, "spatial": 29, "depthwise": 22, "grouped": 12, "stem": 11}
_BATCHES = {1: 36, 2: 4, 4: 4, 8: 10, 16: 6, 32: 8, 64: 24, 128: 5, 256: 3}
_AUDIO_BATCHES = {1: 45, 2: 5, 4: 10, 8: 20, 16: 12, 32: 8}
_NARROW_TERMS = 64  # shorter sums make poor use of tensor cores
_ORIGINS = {"network": 23, "around": 38, "beyond": 11, "contested": 18, "audio": 10}
_LARGE_SHARES = {"contested": 0.25}  # of the draws that may take `large_us`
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
_TRANSPOSED_SHARE = 0.12  # of the input gradients
_AUDIO_TRANSPOSED_SHARE = 0.4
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
        origin = _weighted(random, _ORIGINS)
        try:
            shape = _draw_shape(random, origin, layers)
        except ArgumentError:  # a filter larger than its image
            continue
        is_large = random.random() < _LARGE_SHARES.get(origin, _USUAL_LARGE_SHARE)
        if (direction := directions[len(seen) % len(directions)]) == "forward":
            drawn = _draw_mode(random, shape, limits)
        else:
            drawn = _draw_gradient(random, shape, direction, training, origin == "audio")
        if origin == "audio" and random.random() < _AUDIO_CHANNELS_FIRST_SHARE:
            drawn = replace(drawn, layout="nchw", weight_layout="nchw")
        problem = _fit(drawn, device, limits, is_large)
        if problem and problem not in seen and layer_key(problem) not in excluded:
            seen.add(problem)
            vain_draws = 0
            yield problem


def _weighted(random: Random, weights: Mapping[T, int]) -> T:
    return random.choices(list(weights), list(weights.values()))[0]


def _between(random: Random, least: float, most: float) -> int:
    """Uniform in the logarithm."""
    return max(1, round(math.exp(random.uniform(math.log(least), math.log(most)))))


def _draw_shape(random: Random, origin: str, layers: Mapping[str, list[Problem]]) -> Problem:
    if origin == "audio":
        kinds = {
            _residual_1d: 5,
            _sequence_1d: 3,
            _strided_1d: 3,
            _depthwise_1d: 4,
            _grouped_1d: 2,
            _end_1d: 2,
        }
        return _weighted(random, kinds)(random)
    if origin == "beyond":
        kinds = {_large_filter: 2, _long_filter: 1, _few_channels: 2, _narrow_groups: 3, _unusual: 3}
        return _weighted(random, kinds)(random)
    if origin == "contested":  # where the estimates are weakest, and models have erred most
        kinds = {
            _huge_batch: 5,
            _stem: 5,
            _large_depthwise: 4,
            _expansion: 3,
            _odd_strided: 3,
            _one_channel: 1,
        }
        return _weighted(random, kinds)(random)
    layer = replace(random.choice(layers[_weighted(random, _KINDS)]), n=_batch(random))
    return _around(random, layer) if origin == "around" else layer


def _draw_mode(random: Random, shape: Problem, limits: _Limits) -> Problem:
    precision, layout = _weighted(random, limits.modes)
    weight_layout = layout if random.random() < 0.96 else "nhwc" if layout == "nchw" else "nchw"
    bias = random.random() < 0.2
    return replace(shape, precision=precision, layout=layout, weight_layout=weight_layout, bias=bias)


def _draw_gradient(
    random: Random, shape: Problem, direction: str, limits: _Limits, is_audio: bool
) -> Problem:
    share, upsampling = (
        (_AUDIO_TRANSPOSED_SHARE, _upsampling_1d) if is_audio else (_TRANSPOSED_SHARE, _upsampling)
    )
    if direction == "input_grad" and random.random() < share:
        return replace(_draw_mode(random, upsampling(random), limits), bias=random.random() < 0.5)
    n = _weighted(random, _TRAINING_BATCHES) if shape.n == 1 else shape.n
    problem = _draw_mode(random, shape, limits)
    return replace(problem, n=n, direction=direction, bias=problem.bias and direction == "weight_grad")


def _upsampling(random: Random) -> Problem:
    """The transposed layers of decoders and generators."""
    r, stride, padding, extra = random.choice(
        ((2, 2, 0, 0), (4, 2, 1, 0), (3, 2, 1, 1), (5, 2, 2, 1), (4, 4, 0, 0))
    )
    c, side = _channels(random, random.choice((64, 256))), _between(random, 4, 128)
    k, groups = random.choice(((c, 1), (max(1, c // 2), 1), (max(1, c // 2), 1), (3, 1), (c, c)))
    window = {"r": r, "s": r, "stride": stride, "padding": padding, "groups": groups}
    return transposed.problem_of(
        transposed=True, output_padding=extra, n=_batch(random), c=c, h=side, w=side, k=k, **window
    )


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


def _batch(random: Random) -> int:
    return _weighted(random, _BATCHES) if random.random() < 0.88 else _between(random, 2, 300)


def _channels(random: Random, near: int) -> int:
    multiple = _weighted(random, {1: 15, 4: 10, 8: 30, 16: 15, 32: 20, 64: 10})
    return multiple * max(1, round(_between(random, near / 2.5, near * 2.5) / multiple))


def _around(random: Random, layer: Problem) -> Problem:
    """The layer's filter with other channels and on another image."""
    scale = 2 ** random.uniform(-1, 1) if random.random() < 0.7 else 1
    aspect = 2 ** random.uniform(-0.7, 0.7) if random.random() < 0.2 else 1
    sized = replace(layer, h=max(1, round(layer.h * scale)), w=max(1, round(layer.w * scale * aspect)))
    if layer.groups == 1:
        c = layer.c if layer.c <= 4 else _channels(random, layer.c)
        return replace(sized, c=c, k=_channels(random, layer.k))
    is_depthwise = layer.group_c == 1
    groups = _channels(random, layer.groups) if is_depthwise else _between(random, 2, 3 * layer.groups)
    return replace(sized, c=groups * layer.group_c, k=groups * layer.group_k, groups=groups)


def _square(
    random: Random, n: int, c: int, side: int, k: int, r: int, groups: int = 1, stride: int = 1
) -> Problem:
    padding = r // 2 if random.random() < 0.6 else 0
    return Problem(n=n, c=c, h=side, w=side, k=k, r=r, s=r, stride=stride, padding=padding, groups=groups)


def _large_filter(random: Random) -> Problem:
    """Image processing, where FFTs compete."""
    c, k = (random.choice((1, 1, 1, 3, 4, 16, 32)) for _ in range(2))
    r = random.choice((11, 15, 25, 41, 63))
    return _square(random, _between(random, 1, 128), c, _between(random, 64, 1024), k, r)


def _long_filter(random: Random) -> Problem:
    """Signal processing: one row, under tens to thousands of taps."""
    groups, c, k = _between(random, 1, 512), *random.choice(((1, 1), (1, 1), (1, 2), (2, 2), (1, 16), (8, 4)))
    s, stride = random.choice((15, 31, 63, 127, 251, 1024, 4001, 12_000)), random.choice((1, 1, 1, 2, 4))
    n, w = _between(random, 1, 32), _between(random, max(100, s), 400_000)
    row = Problem(n=n, c=groups * c, h=1, w=w, k=groups * k, r=1, s=s, groups=groups)
    return replace(row, stride=(1, stride), padding=(0, s // 2))


def _large_depthwise(random: Random) -> Problem:
    c, side = _channels(random, 256), _between(random, 7, 96)
    r, s = random.choice((*((size, size) for size in (7, 9, 11, 13, 13, 21, 27, 31, 35)), (1, 11), (11, 1)))
    return Problem(n=_batch(random), c=c, h=side, w=side, k=c, r=r, s=s, padding="same", groups=c)


def _few_channels(random: Random) -> Problem:
    """Small networks on huge batches, and networks' last layers."""
    r = random.choice((3, 5, 7))
    if random.random() < 0.3:
        k = random.choice((1, 2, 3, 4))
        return _square(random, _batch(random), _channels(random, 64), _between(random, 32, 512), k, min(r, 3))
    c, k = random.choice((1, 1, 2, 3, 4, 6, 8)), random.choice((2, 4, 6, 8, 16, 32))
    return _square(random, _between(random, 16, 16_000), c, _between(random, 14, 200), k, r)


def _one_channel(random: Random) -> Problem:
    """Banks of filters over grey images, where three algorithms come close."""
    k, r = random.choice((2, 3, 4, 6, 8, 16, 32)), random.choice((5, 7, 9, 11))
    return _square(random, _batch(random), 1, _between(random, 24, 320), k, r)


def _huge_batch(random: Random) -> Problem:
    """Few channels and few filters on thousands of small images."""
    c, k = random.choice((1, 1, 1, 2, 3, 4, 4, 6, 8)), random.choice((2, 3, 4, 4, 6, 8, 12, 16, 16, 24, 32))
    n, side = _between(random, 500, 30_000), _between(random, 12, 128)
    return _square(random, n, c, side, k, random.choice((3, 5, 7, 7)))


def _stem(random: Random) -> Problem:
    """First layers, on pictures and on spectrograms."""
    r, stride = random.choice(((3, 1), (3, 2), (3, 2), (5, 1), (5, 2), (7, 2), (7, 2), (4, 4)))
    c, k = random.choice((1, 1, 3, 3, 3, 3, 4)), 8 * _between(random, 1.5, 32)
    stem = _square(random, _batch(random), c, _between(random, 64, 800), k, r, stride=stride)
    return replace(stem, h=_between(random, 40, 800)) if random.random() < 0.3 else stem


def _expansion(random: Random) -> Problem:
    """Pointwise layers that write far more than they read."""
    c = _channels(random, 32)
    k = c * random.choice((2, 3, 4, 6, 8)) if random.random() < 0.6 else _channels(random, 5 * c)
    return _square(random, _batch(random), c, _between(random, 14, 192), k, 1)


def _odd_strided(random: Random) -> Problem:
    """Downsampling with rows of channels that no wide load fits."""
    c = random.choice((1, 2, 2, 4, 4)) * (_between(random, 5, 80) | 1)
    k = c * random.choice((1, 1, 2, 4)) if random.random() < 0.7 else _channels(random, c)
    return _square(random, _batch(random), c, _between(random, 10, 128), k, 3, stride=2)


def _narrow_groups(random: Random) -> Problem:
    groups, width = _between(random, 2, 64), random.choice((1, 2, 4, 8, 16, 24, 32, 48, 64, 128))
    k = groups * width * (2 if width == 1 or random.random() < 0.15 else 1)
    r, stride = random.choice(((1, 1), (3, 1), (3, 1), (3, 2)))
    return _square(random, _batch(random), groups * width, _between(random, 6, 112), k, r, groups, stride)


def _unusual(random: Random) -> Problem:
    """Odd channel counts, on rows, strips and very large images."""
    c, k = _between(random, 5, 512), _between(random, 5, 512)
    h, w = random.choice((1, _between(random, 2, 1024), _between(random, 2, 1024))), _between(random, 8, 1024)
    r, s, dilation = random.choice(
        ((1, 1, 1), (3, 3, 1), (3, 3, 1), (3, 3, 2), (1, 3, 1), (5, 5, 1), (7, 7, 1))
    )
    if random.random() < 0.5:
        c, k = (-(-channels // 16) * 16 for channels in (c, k))
    return Problem(n=_batch(random), c=c, h=h, w=w, k=k, r=r, s=s, dilation=dilation, padding="same")


def _signal(random: Random, c: int, k: int, s: int, **window: int) -> dict[str, Any]:
    """A 1-D layer's arguments. Audio networks shorten a signal as they widen it, so its size varies less."""
    length = max(_between(random, 100_000, 20_000_000) // max(c, k, 16), 64)
    n = _weighted(random, _AUDIO_BATCHES)
    return ranks.sizes((n, c, length), (k, c, s)) | ranks.widened(window, 1)


def _residual_1d(random: Random) -> Problem:
    """The dilated blocks of vocoders and codecs."""
    c = _channels(random, random.choice((32, 64, 128, 384)))
    s, dilation = random.choice(
        ((3, 1), (3, 3), (3, 5), (7, 1), (7, 3), (7, 9), (11, 1), (11, 5), (3, 32), (3, 256))
    )
    k = c * random.choice((1, 1, 1, 2))
    return Problem(**_signal(random, c, k, s, dilation=dilation, padding=s // 2 * dilation))


def _sequence_1d(random: Random) -> Problem:
    """Wide layers over spectrograms and tokens."""
    c, k, s = (
        _channels(random, random.choice((96, 512))),
        _channels(random, 640),
        random.choice((1, 1, 3, 5, 7)),
    )
    return Problem(**_signal(random, c, k, s, padding=s // 2))


def _strided_1d(random: Random) -> Problem:
    """Encoders' downsampling."""
    c = _channels(random, random.choice((64, 256, 512)))
    s, stride = random.choice(((2, 2), (3, 2), (4, 2), (8, 4), (10, 5), (16, 8)))
    padding = random.choice((0, (s - stride + 1) // 2))
    return Problem(**_signal(random, c, c * random.choice((1, 2)), s, stride=stride, padding=padding))


def _depthwise_1d(random: Random) -> Problem:
    """Sequence mixers, some of them causal, and low-pass filters."""
    c = _channels(random, random.choice((256, 768, 2048)))
    s, stride = random.choice(((3, 1), (4, 1), (4, 1), (7, 1), (15, 1), (31, 1), (31, 1), (12, 2), (7, 2)))
    padding = random.choice((0, s // 2, s // 2, s - 1))
    return Problem(**_signal(random, c, c, s, stride=stride, padding=padding, groups=c))


def _grouped_1d(random: Random) -> Problem:
    """Discriminators and position embeddings."""
    groups, width = random.choice((4, 8, 16, 16, 64)), random.choice((4, 8, 16, 32, 48, 64))
    s, stride = random.choice(((41, 1), (41, 2), (41, 4), (31, 1), (128, 1)))
    c, k = groups * width, groups * width * random.choice((1, 1, 2))
    return Problem(**_signal(random, c, k, s, stride=stride, padding=s // 2, groups=groups))


def _end_1d(random: Random) -> Problem:
    """First and last layers, which read or write the waveform."""
    wide, thin = _channels(random, random.choice((32, 64, 384))), random.choice((1, 1, 1, 2))
    if random.random() < 0.4:
        return Problem(**_signal(random, wide, thin, 7, padding=3))
    s, stride = random.choice(((7, 1), (15, 1), (10, 5), (16, 8)))
    return Problem(**_signal(random, thin, wide, s, stride=stride, padding=s // 2))


def _upsampling_1d(random: Random) -> Problem:
    """The transposed layers of vocoders and codecs."""
    c = _channels(random, random.choice((64, 256, 768)))
    s, stride = random.choice(((4, 2), (4, 2), (8, 4), (10, 5), (16, 8), (16, 8), (12, 2)))
    k, groups = (c, c) if s == 12 else (max(1, c // 2), 1)
    layer = _signal(random, c, k, s, stride=stride, padding=(s - stride) // 2, groups=groups)
    return transposed.problem_of(transposed=True, **layer)
