"""Random depthwise input gradients under a channel multiplier."""

import random

from algosel.algorithms.cuda.depthwise.algorithm import DirectDepthwiseDgrad
from algosel.errors import ArgumentError
from algosel.problem import LAYOUTS, PRECISIONS, Problem

MULTIPLIED = DirectDepthwiseDgrad()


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
