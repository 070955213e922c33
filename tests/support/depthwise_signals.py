"""Depthwise 1-D problems, and input gradients under a channel multiplier: named ones and random ones."""

import random

from algosel.algorithms.cuda.depthwise.algorithm import DirectDepthwiseDgrad
from algosel.algorithms.cuda.depthwise.signals import DirectDepthwise1d, DirectDepthwise1dDgrad
from algosel.errors import ArgumentError
from algosel.problem import LAYOUTS, PRECISIONS, Problem
from tests.support.problems import random_problems

BY_DIRECTION = {"forward": DirectDepthwise1d(), "input_grad": DirectDepthwise1dDgrad()}
MULTIPLIED = DirectDepthwiseDgrad()


def signal(length, taps, stride=1, padding=0, dilation=1, n=2, c=5, **rest):
    window = {"stride": (1, stride), "dilation": (1, dilation)}
    window["padding"] = padding if padding == "same" else (0, padding)
    sizes = {"n": n, "c": c, "h": 1, "w": length, "k": c, "r": 1, "s": taps, "groups": c}
    return Problem(**sizes, **window, **{"bias": True, "precision": "bf16"} | rest)


SIGNALS = {
    "longer outputs than inputs": signal(1024, 4, padding=3),
    "rows of several blocks": signal(9001, 12, stride=2, n=1, c=3, precision="fp32"),
    "many rows to a block": signal(3, 31, padding=15, n=7, c=41, precision="fp16"),
    "a wide dilation": signal(701, 3, padding=128, dilation=128, precision="tf32"),
    "stride and dilation": signal(333, 5, stride=3, padding=1, dilation=2),
    "blocks that lie in the padding": signal(1500, 2, padding=1900, n=1, c=2, precision="fp32"),
}


def _drawn(draw, algorithm, seed, count, device):
    rng, problems = random.Random(seed), []
    while len(problems) < count:
        try:
            problem = draw(rng)
        except ArgumentError:  # the filter is longer than the input, or "same" has a stride
            continue
        if not algorithm.refusal(problem, device):
            problems.append(problem)
    return problems


def random_signals(seed, count, direction, device, residual=False):
    def draw(rng):
        taps, dilation = rng.choice([1, 2, 3, 4, 7, 12, 31, 65]), rng.choice([1, 1, 1, 2, 3, 9, 40])
        return signal(
            int(2 ** rng.uniform(0, 12)),
            taps,
            stride=rng.choice([1, 1, 1, 2, 2, 3, 4, 5, 8]),
            padding=rng.choice([0, taps // 2 * dilation, (taps - 1) * dilation, rng.randint(0, 99), "same"]),
            dilation=dilation,
            n=rng.randint(1, 3),
            c=rng.choice([1, 2, 5, 13]),
            precision=rng.choice(PRECISIONS),
            bias=rng.random() < 0.5,
            residual=residual,
            direction=direction,
        )

    return _drawn(draw, BY_DIRECTION[direction], seed, count, device)


def random_multiplied(seed, count, device):
    def draw(rng):
        c, side = rng.choice([1, 3, 8, 20, 70]), rng.choice([1, 3, 3, 5, 7, 13])
        sizes = {name: rng.choice([7, 8, 16, 19]) for name in "hw"} | {"r": side, "s": side}
        return Problem(
            **sizes,
            n=rng.randint(1, 3),
            c=c,
            k=c * rng.randint(2, 4),
            groups=c,
            stride=rng.choice([1, 2, 2, (1, 3)]),
            padding=rng.choice([0, side // 2, side]),
            dilation=rng.choice([1, 1, 1, 2]),
            precision=rng.choice(PRECISIONS),
            layout=rng.choice(LAYOUTS),
            bias=rng.random() < 0.5,
            residual=rng.random() < 0.3,
            direction="input_grad",
        )

    return _drawn(draw, MULTIPLIED, seed, count, device)


def and_a_signal(seed, count):
    """Random images, which hardly ever are depthwise signals, and last one that is."""
    return [*random_problems(seed, count)[:-1], signal(499, 4, padding=3, n=2, c=64)]
