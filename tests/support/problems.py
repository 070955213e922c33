"""Seeded random problems that reach every algorithm's territory and its edges."""

import itertools
import random
from dataclasses import replace

from algosel.errors import ArgumentError
from algosel.problem import ACTIVATIONS, LAYOUTS, PRECISIONS, Problem


def _channels(rng):
    return rng.choice([8, 16, 24, 32, 40, 64, 72, 96, 128, 160, 256])


def _square(rng, *sizes):
    size = rng.choice(sizes)
    return {"r": size, "s": size, "padding": rng.choice([0, size // 2, size // 2])}


def _pair(rng, *values):
    return rng.choice(values), rng.choice(values)


def _dense(rng):
    steps = {"stride": rng.choice([1, 1, 2]), "dilation": rng.choice([1, 1, 1, 2])}
    return {"c": _channels(rng), "k": _channels(rng), **_square(rng, 2, 3, 3, 5), **steps}


def _pointwise(rng):
    c, k = (_channels(rng) * rng.choice([1, 1, 4]) for _ in "ck")
    return {"c": c, "k": k, "r": 1, "s": 1, "stride": rng.choice([1, 1, 1, 2])}


def _three_by_three(rng):
    return {"c": _channels(rng), "k": _channels(rng), **_square(rng, 3)}


def _depthwise(rng):
    c = rng.choice([_channels(rng), _channels(rng), rng.randint(2, 70)])
    window = _square(rng, 3, 3, 3, 5, 7)
    if rng.random() < 0.2:
        r, s = rng.choice([(1, 11), (11, 1), (2, 4), (1, 1)])
        window = {"r": r, "s": s, "padding": (r // 2, s // 2)}
    steps = {"stride": rng.choice([1, 1, 2]), "dilation": rng.choice([1, 1, 1, 1, 2])}
    return {"c": c, "k": c * rng.choice([1, 1, 1, 1, 2, 3]), "groups": c, **window, **steps}


def _grouped(rng):
    groups, width = rng.choice([2, 3, 4, 8, 17, 32]), rng.choice([2, 4, 4, 8, 8, 16, 24, 32, 64])
    c, k = groups * width, groups * rng.choice([width, width, width, 1, 6, 16])
    return {"c": c, "k": k, "groups": groups, "stride": rng.choice([1, 1, 2]), **_square(rng, 1, 3, 3, 3)}


def _few_channels(rng):
    window = _square(rng, 3, 5, 7) | {"stride": rng.choice([1, 2])}
    if (draw := rng.random()) < 0.2:
        size = rng.choice([4, 14, 16, 32])
        window = {"r": size, "s": size, "stride": size}
    elif draw < 0.35:
        window = {"r": rng.choice([5, 21]), "s": rng.choice([11, 20]), "stride": _pair(rng, 1, 2)}
    return {"c": rng.choice([1, 2, 3, 3, 3, 4, 8]), "k": rng.choice([4, 6, 16, _channels(rng)]), **window}


def _few_filters(rng):
    return {"c": _channels(rng), "k": rng.randint(1, 4), **_square(rng, 1, 3, 3, 7)}


def _large_filter(rng):
    groups = rng.choice([1, 1, 3, 16])
    c, k = (groups * (rng.randint(1, 5) if rng.random() < 0.4 else 1) for _ in "ck")
    return {"c": c, "k": k, "groups": groups, **_square(rng, 9, 13, 20, 31, 51)}


def _odd_channels(rng):
    c, k = rng.randint(5, 90), rng.randint(5, 90)
    return {"c": c, "k": k, "stride": rng.choice([1, 1, 2]), **_square(rng, 1, 3, 3)}


def _uneven_same(rng):
    shape = rng.choice([_dense, _depthwise, _grouped, _few_channels])(rng)
    return shape | {"r": rng.choice([2, 4]), "s": rng.randint(1, 4), "stride": 1, "padding": "same"}


def _irregular(rng):
    groups = rng.choice([1, 1, 2, 5])
    sizes = {
        "c": groups * rng.choice([1, 3, 8, 16]),
        "k": groups * rng.choice([1, 2, 7, 8]),
        "groups": groups,
    }
    steps = {"stride": _pair(rng, 1, 2, 3, 9), "dilation": _pair(rng, 1, 1, 2, 5)}
    return sizes | steps | {"r": rng.randint(1, 6), "s": rng.randint(1, 6), "padding": _pair(rng, 0, 1, 2, 8)}


_KINDS = (
    _dense,
    _pointwise,
    _three_by_three,
    _depthwise,
    _grouped,
    _few_channels,
    _large_filter,
    _odd_channels,
    _uneven_same,
    _few_filters,
    _irregular,
)


def _small_images(rng, shape):
    sides = [
        rng.choice([rng.randint(1, 12), rng.randint(7, 40), rng.choice([7, 8, 14, 16, 28, 32, 56])])
        for _ in "hw"
    ]
    h, w = (
        side + size * (size > 7) * rng.randint(0, 2)
        for side, size in zip(sides, (shape["r"], shape["s"]), strict=True)
    )
    return {"n": rng.choice([1, 1, 2, 3, 5, 9]), "h": h, "w": w}


def _any_images(rng, shape):
    """From a single pixel to tens of gigabytes, with one size or another past the limits of a grid."""
    sizes = {
        "n": int(2 ** rng.uniform(0, 9)),
        "h": int(2 ** rng.uniform(0, 10)),
        "w": int(2 ** rng.uniform(0, 10)),
    }
    stretched = rng.choice([None, None, "n", "h", "w", "image", "channels"])
    if stretched == "image":
        return {"n": 1, "h": rng.randint(4000, 50_000), "w": 8 * rng.randint(500, 6000)}
    if stretched is None:
        return sizes
    sizes = {"n": rng.randint(1, 3), "h": rng.randint(1, 64), "w": rng.randint(1, 64)}
    if stretched != "channels":
        return sizes | {stretched: int(2 ** rng.uniform(16, 26))}
    names = ("c", "k", "groups") if shape.get("groups", 1) > 1 else rng.choice(["c", "k"])
    factor = rng.choice([1024, 8192, 70_000])
    return sizes | {name: shape[name] * factor for name in names}


def _draw(seed, count, images, accept):
    rng, problems = random.Random(seed), []
    for kind in itertools.islice(itertools.cycle(_KINDS), count):
        while True:
            shape, layout = kind(rng), rng.choice(LAYOUTS)
            try:
                problem = Problem(
                    **shape | images(rng, shape),
                    precision=rng.choice(PRECISIONS),
                    layout=layout,
                    weight_layout=rng.choice([layout, layout, *LAYOUTS]),
                    bias=rng.random() < 0.4,
                    activation=rng.choice(ACTIVATIONS) if rng.random() < 0.4 else None,
                )
            except ArgumentError:  # the filter is larger than the image
                continue
            if accept(problem):
                problems.append(problem)
                break
    return problems


def random_problems(seed, count, *, most_flops=400e6):
    """Problems small enough for the float64 reference, with at least 1,024 outputs so that the bounds hold.

    The kinds take turns, so any eleven in a row hold one of each.
    """

    def accept(problem):
        return problem.flops <= most_flops and problem.output_bytes >= 1024 * problem.element_bytes

    return _draw(seed, count, _small_images, accept)


def problems_of_any_size(seed, count):
    """For checks that run nothing: up to what an 80 GB card holds, with many past 2^31 elements."""
    return _draw(seed, count, _any_images, lambda p: p.input_bytes + p.weight_bytes + p.output_bytes < 70e9)


def with_depth(problems, seed=0):
    """Each as a 3-D problem of a few planes. Some have a single one, and only their padding is deep."""
    rng, volumes = random.Random(seed), []
    for problem in problems:
        d, t, stride, pad, dilation = rng.choice(_DEPTHS)
        stride, padding = (1, "same") if problem.padding == "same" else (stride, (pad, *problem.pad))
        window = {"stride": (stride, *problem.stride), "dilation": (dilation, *problem.dilation)}
        volumes.append(replace(problem, d=d + (padding == "same"), t=t, padding=padding, **window))
    return volumes


_DEPTHS = (  # of the input and the filter; stride, padding and dilation
    (3, 3, 1, 1, 1),
    (4, 2, 1, 0, 2),
    (5, 3, 2, 1, 1),
    (6, 2, 3, 2, 2),
    (2, 1, 1, 0, 1),
    (1, 3, 1, 1, 1),
    (1, 1, 1, 1, 1),
    (1, 1, 2, 1, 1),
    (2, 2, 2, 0, 1),
)


def _banded(h, w, r, s, n=1, c=12, k=11, **rest):
    return {"n": n, "c": c, "h": h, "w": w, "k": k, "r": r, "s": s, **rest}


# Under this workspace limit no 16-bit image of these shapes can be packed whole, in either layout.
BANDED_LIMIT = 20_000
BANDED = {
    "odd rows": _banded(61, 19, 3, 3, n=2, padding=1),
    "wide": _banded(40, 48, 3, 3, padding=1),
    "strided": _banded(90, 16, 3, 5, stride=(2, 1), dilation=(2, 1), padding=(4, 2)),
    "uneven same": _banded(50, 24, 4, 2, padding="same"),
    "skipped rows": _banded(100, 23, 1, 1, stride=3),
    "pointwise": _banded(75, 18, 1, 1),
    "groups": _banded(70, 20, 3, 3, c=10, k=6, groups=2),
    "one row": _banded(1, 3001, 3, 5, stride=(1, 2), padding=(1, 2)),
}


def _long(h, w, r, s, n=2, c=2, k=2, **rest):
    return {"n": n, "c": c, "h": h, "w": w, "k": k, "r": r, "s": s, "bias": True, **rest}


LONG_FILTERS = {
    "several stages and pieces": _long(1, 5000, 1, 2300, n=1, groups=2),
    "tall": _long(150, 5, 70, 2, k=3, padding=(9, 1)),
    "strided": _long(3, 900, 2, 41, stride=(1, 4), padding=(0, 20), activation="relu"),
    "dilated": _long(1, 1500, 1, 33, dilation=(1, 7), padding="same"),
    "stride shares a factor with dilation": _long(2, 2000, 1, 19, stride=(1, 6), dilation=(1, 4)),
    "stride over the filter's length": _long(1, 9000, 1, 12, k=4, stride=(1, 30)),
    "fewer outputs than phases": _long(70, 1105, 1, 12, dilation=(1, 100)),
    "thousands of stages": _long(3, 30, 3, 12, n=1, c=700, k=2),
}
