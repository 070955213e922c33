"""The two convolutional parts of a latent diffusion model, in plain PyTorch with random weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


def normalised_convolution(before: int, after: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, before), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1))


def upsampling(channels: int) -> nn.Module:
    return nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(channels, channels, 3, padding=1))


class Residual(nn.Module):
    """With `embedded`, it adds a projection of the time step's embedding between its two convolutions."""

    def __init__(self, before: int, after: int, embedded: int = 0) -> None:
        super().__init__()
        self.first, self.second = normalised_convolution(before, after), normalised_convolution(after, after)
        self.time = nn.Linear(embedded, after) if embedded else None
        self.shortcut = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x: Tensor, embedding: Tensor | None = None) -> Tensor:
        y = self.first(x)
        if self.time is not None:
            y = y + self.time(embedding)[:, :, None, None]
        return self.shortcut(x) + self.second(y)


class Attention(nn.Module):
    """Among the pixels of each image."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.GroupNorm(32, channels)
        self.project, self.merge = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.project(self.norm(x).flatten(2).mT).unflatten(2, (3, self.heads, -1))
        attended = functional.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4))
        return x + self.merge(attended.transpose(1, 2).flatten(2)).mT.reshape(x.shape)


def vae_decoder(widths: Sequence[int] = (512, 512, 256, 128), blocks: int = 3) -> nn.Module:
    """Like Stable Diffusion's: from 4 latent channels to an image 8 times as wide and as high."""
    width = widths[0]
    layers = [nn.Conv2d(4, width, 3, padding=1), Residual(width, width), Attention(width, 1)]
    layers.append(Residual(width, width))
    for level, after in enumerate(widths):
        if level:
            layers.append(upsampling(width))
        for _ in range(blocks):
            layers.append(Residual(width, after))
            width = after
    return nn.Sequential(*layers, normalised_convolution(width, 3))


class UNet(nn.Module):
    """A denoiser with Stable Diffusion's residual blocks, but attention only in its middle, and no text."""

    def __init__(self, widths: Sequence[int] = (320, 640, 1280, 1280), blocks: int = 2) -> None:
        super().__init__()
        width, embedded = widths[0], 4 * widths[0]
        self.time = nn.Sequential(nn.Linear(1, embedded), nn.SiLU(), nn.Linear(embedded, embedded), nn.SiLU())
        self.downs, self.ups = nn.ModuleList([nn.Conv2d(4, width, 3, padding=1)]), nn.ModuleList()
        skipped = [width]
        for level, after in enumerate(widths):
            if level:
                self.downs.append(nn.Conv2d(width, width, 3, 2, 1))
            self.downs.extend(Residual(after if index else width, after, embedded) for index in range(blocks))
            skipped += [width] * bool(level) + [after] * blocks
            width = after
        self.middle = nn.ModuleList(
            [Residual(width, width, embedded), Attention(width, 8), Residual(width, width, embedded)]
        )
        for level, after in enumerate(reversed(widths)):
            if level:
                self.ups.append(upsampling(width))
            for _ in range(blocks + 1):
                self.ups.append(Residual(width + skipped.pop(), after, embedded))
                width = after
        self.head = normalised_convolution(width, 4)

    def forward(self, x: Tensor) -> Tensor:
        embedding, skipped = self.time(x[:, 0, 0, :1]), []  # any number will do as the time step
        for layer in (*self.downs, *self.middle):
            x = layer(x, embedding) if isinstance(layer, Residual) else layer(x)
            skipped.append(x)
        del skipped[len(self.downs) :]
        for layer in self.ups:
            x = (
                layer(torch.cat([x, skipped.pop()], 1), embedding)
                if isinstance(layer, Residual)
                else layer(x)
            )
        return self.head(x)
