"""The shapes that the sampler draws, from real layers to those on which models have erred.

Kernels compile the filter's size, stride and dilation in, so those come from short lists, while batch, image
size and channels vary freely.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any, TypeVar

from algosel.problem import Problem, ranks
from algosel.workloads import transposed

T = TypeVar("T")

# Most of the networks' layers are pointwise, but the other kinds have more algorithms to tell apart.
_KINDS = {"pointwise": 26, "spatial": 29, "depthwise": 22, "grouped": 12, "stem": 11}
_BATCHES = {1: 36, 2: 4, 4: 4, 8: 10, 16: 6, 32: 8, 64: 24, 128: 5, 256: 3}
_AUDIO_BATCHES = {1: 45, 2: 5, 4: 10, 8: 20, 16: 12, 32: 8}
_VOLUME_BATCHES = {1: 45, 2: 30, 4: 10, 8: 10, 16: 5}


def weighted(random: Random, weights: Mapping[T, int]) -> T:
    return random.choices(list(weights), list(weights.values()))[0]


def _between(random: Random, least: float, most: float) -> int:
    """Uniform in the logarithm."""
    return max(1, round(math.exp(random.uniform(math.log(least), math.log(most)))))


def draw_shape(random: Random, origin: str, layers: Mapping[str, list[Problem]]) -> Problem:
    if origin == "audio":
        kinds = {
            _residual_1d: 5,
            _sequence_1d: 3,
            _strided_1d: 3,
            _depthwise_1d: 4,
            _grouped_1d: 2,
            _end_1d: 2,
        }
        return weighted(random, kinds)(random)
    if origin == "volume":
        return weighted(random, {_dense_3d: 6, _factored_3d: 2, _depthwise_3d: 3, _first_3d: 2})(random)
    if origin == "beyond":
        kinds = {_large_filter: 2, _long_filter: 1, _few_channels: 2, _narrow_groups: 3, _unusual: 3}
        return weighted(random, kinds)(random)
    if origin == "contested":  # where the estimates are weakest, and models have erred most
        kinds = {
            _huge_batch: 5,
            _stem: 5,
            _large_depthwise: 4,
            _expansion: 3,
            _odd_strided: 3,
            _one_channel: 1,
        }
        return weighted(random, kinds)(random)
    layer = replace(random.choice(layers[weighted(random, _KINDS)]), n=_batch(random))
    return _around(random, layer) if origin == "around" else layer


def draw_upsampling(random: Random, origin: str) -> Problem:
    return {"audio": _upsampling_1d, "volume": _upsampling_3d}.get(origin, _upsampling)(random)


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


def _batch(random: Random) -> int:
    return weighted(random, _BATCHES) if random.random() < 0.88 else _between(random, 2, 300)


def _channels(random: Random, near: int) -> int:
    multiple = weighted(random, {1: 15, 4: 10, 8: 30, 16: 15, 32: 20, 64: 10})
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
    n = weighted(random, _AUDIO_BATCHES)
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


def _volume(random: Random, c: int, k: int, taps: Sequence[int], **window: Any) -> dict[str, Any]:
    """A 3-D layer's arguments: on a scan's cube, or on a few frames of video."""
    voxels = max(_between(random, 200_000, 100_000_000) // max(c, k, 16), 128)
    d = round(voxels ** (1 / 3)) if random.random() < 0.5 else random.choice((3, 4, 6, 8, 16, 32))
    h = max(4, round((voxels / d) ** 0.5 / random.choice((1, 1, 1.3))))
    x = weighted(random, _VOLUME_BATCHES), c, d, h, max(4, voxels // (d * h))
    return ranks.sizes(x, (k, c, *taps)) | window


def _dense_3d(random: Random) -> Problem:
    """U-Nets, video networks, and decoders that pad in time themselves."""
    c = _channels(random, random.choice((32, 64, 128, 320)))
    k = random.choice((c, c, c, 2 * c, max(1, c // 2), _channels(random, c), 3))
    stride = random.choice((1, 1, 1, 1, 2, (1, 2, 2)))
    padding = random.choice((1, 1, 1, 0, (0, 1, 1)))
    return Problem(**_volume(random, c, k, (3, 3, 3), stride=stride, padding=padding))


def _factored_3d(random: Random) -> Problem:
    """Filters over time alone, over space alone, or over channels alone."""
    c, taps = _channels(random, 128), random.choice(((3, 1, 1), (1, 3, 3), (1, 1, 1)))
    return Problem(**_volume(random, c, _channels(random, c), taps, padding="same"))


def _depthwise_3d(random: Random) -> Problem:
    c = _channels(random, random.choice((48, 192)))
    taps = random.choice(((3, 3, 3), (3, 3, 3), (5, 5, 5), (7, 7, 7), (5, 1, 1)))
    stride, padding = random.choice((1, 1, 1, 2, (1, 2, 2))), [each // 2 for each in taps]
    return Problem(**_volume(random, c, c, taps, stride=stride, padding=padding, groups=c))


def _first_3d(random: Random) -> Problem:
    """Stems and patch embeddings."""
    c = random.choice((1, 1, 3, 3, 4))
    if random.random() < 0.3:
        patch = random.choice(((2, 16, 16), (2, 14, 14), (2, 4, 4), (2, 2, 2)))
        layer = Problem(**_volume(random, c, 16, patch, stride=patch))
        return replace(layer, k=_channels(random, 24 * patch[-1]))
    taps, stride = random.choice((((3, 3, 3), 1), ((3, 3, 3), (1, 2, 2)), ((3, 7, 7), (1, 2, 2))))
    padding = [each // 2 for each in taps]
    return Problem(**_volume(random, c, 8 * _between(random, 2, 16), taps, stride=stride, padding=padding))


def _upsampling_3d(random: Random) -> Problem:
    c = _channels(random, random.choice((64, 256)))
    taps, stride, padding = random.choice(((2, 2, 0), (2, 2, 0), (4, 2, 1), (3, 2, 1)))
    k, groups = (c, c) if taps == 3 else (max(1, c // 2), 1)
    layer = _volume(random, c, k, (taps,) * 3, stride=stride, padding=padding, groups=groups)
    return transposed.problem_of(rank=3, transposed=True, **layer)
