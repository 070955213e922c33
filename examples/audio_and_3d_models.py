"""A vocoder, a medical segmentation network and a video decoder, in plain PyTorch with random weights."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

Past = dict[nn.Module, Tensor]  # the last frames that each causal layer has read


class DilatedBlock(nn.Module):
    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.LeakyReLU(0.1),
                nn.Conv1d(channels, channels, taps, padding=taps // 2 * dilation, dilation=dilation),
                nn.LeakyReLU(0.1),
                nn.Conv1d(channels, channels, taps, padding=taps // 2),
            )
            for dilation in (1, 3, 5)
        )

    def forward(self, x: Tensor) -> Tensor:
        for branch in self.branches:
            x = x + branch(x)
        return x


class VocoderStage(nn.Module):
    """Makes the signal `rate` times as long, with half the channels."""

    def __init__(self, channels: int, rate: int) -> None:
        super().__init__()
        self.up = nn.ConvTranspose1d(channels, channels // 2, 2 * rate, rate, rate // 2)
        # PyTorch's own initial weights let the signal fade, until the output shows only the biases.
        nn.init.normal_(self.up.weight, std=1 / math.sqrt(channels))
        self.blocks = nn.ModuleList(DilatedBlock(channels // 2, taps) for taps in (3, 7, 11))

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(functional.leaky_relu(x, 0.1))
        first, second, third = (block(x) for block in self.blocks)
        return (first + second + third) / 3


def hifigan(channels: int = 512, rates: Sequence[int] = (8, 8, 2, 2)) -> nn.Module:
    """HiFi-GAN's V1 generator, from 80 mel bands to sound, with its weight normalisation folded away."""
    return nn.Sequential(
        nn.Conv1d(80, channels, 7, padding=3),
        *(VocoderStage(channels >> index, rate) for index, rate in enumerate(rates)),
        nn.LeakyReLU(),
        nn.Conv1d(channels >> len(rates), 1, 7, padding=3),
        nn.Tanh(),
    )


def unet_stage(before: int, after: int, stride: int = 1) -> nn.Module:
    layers = []
    for convolution in (nn.Conv3d(before, after, 3, stride, 1), nn.Conv3d(after, after, 3, 1, 1)):
        layers += convolution, nn.InstanceNorm3d(after, affine=True), nn.LeakyReLU(inplace=True)
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """Like nnU-Net's 3-D network without deep supervision: from a scan to each voxel's class scores."""

    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256, 320, 320), classes: int = 3) -> None:
        super().__init__()
        steps = list(pairwise(widths))
        self.stem = unet_stage(1, widths[0])
        self.downs = nn.ModuleList(unet_stage(fine, coarse, 2) for fine, coarse in steps)
        self.ups = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2) for fine, coarse in steps[::-1])
        self.merges = nn.ModuleList(unet_stage(2 * fine, fine) for fine, _ in steps[::-1])
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, scans: Tensor) -> Tensor:
        x, skipped = self.stem(scans), []
        for down in self.downs:
            skipped.append(x)
            x = down(x)
        for up, merge in zip(self.ups, self.merges, strict=True):
            x = merge(torch.cat([up(x), skipped.pop()], 1))
        return self.head(x)


def segmentation_loss(scores: Tensor, scans: Tensor) -> Tensor:
    """A voxel's made-up class follows from its brightness, so that there is something to learn."""
    labels = scans[:, 0].abs().long().clamp(max=scores.shape[1] - 1)
    return functional.cross_entropy(scores.float(), labels)


class ChannelNorm(nn.Module):
    """Scales each pixel's channels to a root mean square of 1, then each channel by its own gain."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(channels, 1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return functional.normalize(x, dim=1) * (self.gain * math.sqrt(len(self.gain)))


class Causal(nn.Module):
    """A convolution that reads each frame and the two before it, which may be an earlier call's."""

    def __init__(self, before: int, after: int, side: int = 3) -> None:
        super().__init__()
        self.convolution = nn.Conv3d(before, after, (3, side, side))
        self.border = (side // 2,) * 4

    def forward(self, x: Tensor, past: Past) -> Tensor:
        x = torch.cat([past[self], x], 2) if self in past else functional.pad(x, (0, 0, 0, 0, 2, 0))
        past[self] = x[:, :, -2:].clone()
        return self.convolution(functional.pad(x, self.border) if any(self.border) else x)


class NormalisedCausal(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.norm, self.causal = ChannelNorm(before), Causal(before, after)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        return self.causal(functional.silu(self.norm(x)), past)


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.first, self.second = NormalisedCausal(before, after), NormalisedCausal(after, after)
        self.shortcut = nn.Identity() if before == after else nn.Conv3d(before, after, 1)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        return self.second(self.first(x, past), past) + self.shortcut(x)


class FrameAttention(nn.Module):
    """One head, among the pixels of each frame."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = ChannelNorm(channels)
        self.project, self.merge = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        pixels = self.norm(x).flatten(3).movedim(1, -1)
        attended = functional.scaled_dot_product_attention(*self.project(pixels).chunk(3, -1))
        return x + self.merge(attended).movedim(-1, 1).reshape(x.shape)


class Upsample(nn.Module):
    """Doubles the height and the width, and with `in_time` the number of frames. Halves the channels."""

    def __init__(self, channels: int, in_time: bool) -> None:
        super().__init__()
        self.in_time = Causal(channels, 2 * channels, side=1) if in_time else None
        self.in_space = nn.Conv2d(channels, channels // 2, 3, padding=1)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        if self.in_time is not None:
            x = torch.stack(self.in_time(x, past).chunk(2, 1), 3).flatten(2, 3)
        frames = functional.interpolate(x.transpose(1, 2).flatten(0, 1), scale_factor=2)
        return self.in_space(frames).unflatten(0, (len(x), -1)).transpose(1, 2)


class VideoDecoder(nn.Module):
    """Like Wan 2.1's VAE decoder: a latent frame becomes four frames, 8 times as wide and as high.

    Wan makes a single frame of a video's first latent frame. Here that one is like the others.
    """

    def __init__(self, widths: Sequence[int] = (384, 384, 192, 96), blocks: int = 3) -> None:
        super().__init__()
        width = widths[0]
        layers = [Causal(16, width), Residual(width, width), FrameAttention(width), Residual(width, width)]
        for level, after in enumerate(widths):
            if level:
                layers.append(Upsample(width, in_time=level <= 2))
                width //= 2
            for _ in range(blocks):
                layers.append(Residual(width, after))
                width = after
        self.layers = nn.ModuleList([*layers, NormalisedCausal(width, 3)])

    def forward(self, latents: Tensor) -> Tensor:
        """Takes one latent frame at a time, so that a long video needs no more working memory."""
        past: Past = {}
        clips = []
        for x in latents.split(1, 2):
            for layer in self.layers:
                x = layer(x, past)
            clips.append(x)
        return torch.cat(clips, 2)
