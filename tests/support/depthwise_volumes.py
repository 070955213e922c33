"""Depthwise 3-D problems: named ones for the edges of a walk through the depth, and random ones."""

import random

from algosel.algorithms.cuda.depthwise.volumes import DirectDepthwise3d, DirectDepthwise3dDgrad
from algosel.algorithms.cuda.depthwise.weight_gradient import DirectDepthwise3dWgrad
from algosel.errors import ArgumentError
from algosel.problem import ACTIVATIONS, LAYOUTS, PRECISIONS, Problem

BY_DIRECTION = {
    "forward": DirectDepthwise3d(),
    "input_grad": DirectDepthwise3dDgrad(),
    "weight_grad": DirectDepthwise3dWgrad(),
}


def layer(c, sides, taps, multiplier=1, **rest):
    """A problem's arguments. The padding keeps the size, unless it is given."""
    sizes = dict(zip("dhwtrs", sides + taps, strict=True), n=2, c=c, k=c * multiplier, groups=c)
    return sizes | {"padding": tuple(each // 2 for each in taps), "bias": True, "precision": "bf16"} | rest


# A thread can slide through these.
SLIDING = {
    "a shorter last run": layer(6, (35, 5, 8), (3, 3, 3)),
    "strided planes": layer(5, (9, 9, 12), (3, 3, 3), stride=(1, 2, 2), precision="fp32"),
    "padding past the filter": layer(4, (3, 4, 7), (2, 1, 3), padding=(4, 0, 1), precision="fp16"),
}
PLANE_BY_PLANE = {
    "strided, with a partial slab": layer(70, (6, 5, 7), (3, 3, 3), stride=2),
    "stride past the filter": layer(4, (11, 4, 8), (2, 2, 2), stride=(3, 1, 2), precision="fp32"),
    "dilated": layer(3, (7, 8, 9), (4, 3, 2), dilation=(3, 2, 1), padding="same", precision="fp16"),
}


def _random_problem(rng, direction):
    def sides(most):
        return tuple(rng.randint(1, most) for _ in range(3))

    c = rng.choice([1, 3, 8, 12, 54, 70, 132])
    sizes = rng.choice([2, 5, 16, 37]), rng.choice([1, 7, 14, 17]), rng.choice([7, 14, 16, 24, 31])
    taps = rng.choice([(3, 3, 3), (3, 3, 3), (5, 5, 5), (7, 7, 7), (5, 1, 1), (1, 3, 3), (5, 3, 3), sides(5)])
    arguments = layer(c, sizes, taps, rng.choice([1, 1, 1, 2, 3]), direction=direction)
    return Problem(
        **arguments
        | rng.choice([{}, {}, {}, {"padding": "same"}, {"padding": 0}, {"padding": sides(6)}])
        | {"precision": rng.choice(PRECISIONS), "bias": rng.random() < 0.5},
        stride=rng.choice([1, 1, 1, 2, (1, 2, 2), sides(4)]),
        dilation=rng.choice([1, 1, 1, sides(3)]),
        layout=rng.choice(LAYOUTS),
        weight_layout=rng.choice(LAYOUTS),
        activation=rng.choice(ACTIVATIONS) if direction != "weight_grad" and rng.random() < 0.3 else None,
    )


def random_volumes(seed, count, direction, device, most_flops):
    """Those that the direction's algorithm takes."""
    rng, problems = random.Random(seed), []
    while len(problems) < count:
        try:
            problem = _random_problem(rng, direction)
        except ArgumentError:  # the filter is larger than the volume, or "same" has a stride
            continue
        if problem.flops <= most_flops and not BY_DIRECTION[direction].refusal(problem, device):
            problems.append(problem)
    return problems
