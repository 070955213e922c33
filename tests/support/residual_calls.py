"""Random calls of the six forward functions with a residual, and what PyTorch makes of them in float64."""

from dataclasses import dataclass
from random import Random

import torch

import algosel
from algosel.problem import ACTIVATIONS

F = torch.nn.functional


def channels_last(array, rank):
    return array.movedim(-rank - 1, -1).contiguous().movedim(-1, -rank - 1)


def shifted(array, elements=1):
    """A contiguous copy that starts so many elements into its memory."""
    return array.new_empty(array.numel() + elements)[elements:].view(array.shape).copy_(array)


def spaced(array):
    return torch.stack([array, array], -1)[..., 0]


@dataclass
class Case:
    name: str
    window: dict
    activation: str | None
    arrays: list  # input, weight, bias or None, and residual

    def ours(self, x, w, bias, residual, **keywords):
        function = getattr(algosel, self.name)
        return function(x, w, bias, **self.window, residual=residual, activation=self.activation, **keywords)

    def stock(self, x, w, bias, residual):
        y = getattr(F, self.name)(x, w, bias, **self.window) + residual
        return getattr(F, self.activation)(y) if self.activation else y

    def exact(self):
        return self.stock(*self.converted(lambda each: each.detach().cpu().double()))

    def converted(self, convert):
        return [None if each is None else convert(each) for each in self.arrays]


def drawn(seed, dtype=torch.float32, device="cpu", widths=(1, 2, 5)):
    """Consecutive seeds go through the functions, and through the activations. `widths` are of a group."""
    random, generator = Random(seed), torch.Generator().manual_seed(seed)
    rank, transposed = seed % 3 + 1, seed % 6 > 2
    groups, c, k = random.choice([1, 1, 3]), random.choice(widths), random.choice(widths)
    taps, stride = [random.choice([1, 2, 3]) for _ in range(rank)], random.choice([1, 1, 2])
    window = {"stride": stride, "padding": random.choice([0, 1]), "groups": groups}
    if transposed:
        window["output_padding"] = random.randrange(stride)

    def normal(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator) * scale).to(device, dtype)

    batch = random.choice([(), (1,), (2,), (3,)])
    x = normal(*batch, groups * c, *(random.randint(4, 9) for _ in range(rank)))
    w = normal(*((groups * c, k) if transposed else (groups * k, c)), *taps, scale=c**-0.5)
    name = f"conv{'_transpose' * transposed}{rank}d"
    shape = getattr(F, name)(x.to("meta"), w.to("meta"), **window).shape
    bias, residual = normal(groups * k) if random.random() < 0.6 else None, normal(*shape, scale=2.0)
    if random.random() < 0.5:
        x, w, residual = (channels_last(each, rank) for each in (x, w, residual))
    if random.random() < 0.4:
        residual = random.choice([shifted, spaced, lambda each: channels_last(each, rank)])(residual)
    return Case(name, window, ACTIVATIONS[seed % len(ACTIVATIONS)], [x, w, bias, residual])


def assert_near(actual, exact, bound):
    assert actual.shape == exact.shape
    assert (actual.cpu().double() - exact).abs().max() <= bound * exact.abs().max()
