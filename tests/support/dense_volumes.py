"""3-D layers in the cases that the matrix products must tell apart, and the algorithms that take them."""

from dataclasses import replace

from algosel.algorithms.registry import ALGORITHMS
from algosel.problem import Problem

BY_NAME = {each.name: each for each in ALGORITHMS["cuda"]}


def layer(n, c, sides, k, taps, **rest):
    return dict(zip("dhwtrs", sides + taps, strict=True), n=n, c=c, k=k, bias=True) | rest


LAYERS = {
    "3x3x3": layer(2, 24, (4, 5, 14), 16, (3, 3, 3), padding=1),
    "no padding in depth": layer(1, 16, (5, 3, 16), 12, (3, 2, 3), padding=(0, 1, 1)),
    "stride 2": layer(2, 16, (7, 6, 8), 16, (3, 3, 3), stride=2, padding=1),
    "all sides differ": layer(
        2, 6, (9, 8, 10), 10, (3, 2, 4), stride=(2, 3, 1), padding=(2, 0, 1), dilation=(2, 3, 1), groups=2
    ),
    "phases without taps": layer(1, 8, (8, 7, 6), 8, (1, 2, 1), stride=(3, 4, 2), weight_layout="nchw"),
    "padding past the filter": layer(3, 3, (1, 3, 2), 5, (2, 1, 1), stride=(2, 1, 1), padding=(4, 2, 0)),
    "uneven padding": layer(2, 4, (3, 4, 5), 9, (4, 2, 2), padding="same"),
    "the furthest corners": layer(1, 8, (3, 2, 2), 8, (3, 1, 2), padding=(15, 1, 8), dilation=(15, 1, 16)),
}
STEMS = {
    "one channel": layer(2, 1, (9, 10, 24), 16, (3, 3, 3), padding=1),
    "video": layer(1, 3, (5, 18, 22), 16, (3, 7, 7), stride=(1, 2, 2), padding=(1, 3, 3)),
}
PATCHES = {
    "2x2x2": layer(2, 16, (4, 8, 12), 16, (2, 2, 2), stride=2),
    "tubelets": layer(2, 3, (5, 21, 30), 24, (2, 10, 10), stride=(2, 10, 10)),
    "one window": layer(70, 3, (2, 10, 12), 24, (2, 10, 12), stride=(2, 10, 12), bias=False),
}
# Their planes are odd and their channels ragged, so that both layouts are packed and stores are narrow.
BANDED = {
    "padded": layer(1, 12, (7, 41, 13), 11, (3, 3, 3), padding=1),
    "strided": layer(2, 12, (9, 83, 9), 11, (3, 3, 2), stride=2, padding=(3, 1, 0)),
}


def limited(algorithm, problem, device, planes):
    """With a workspace for the weights, and for about so many packed planes of a 16-bit layer of BANDED."""
    n, _, depth, height, width = problem.operands[0].shape
    plane_bytes = 32 * height * width
    others_bytes = algorithm.candidates(problem, device)[0].cost.workspace_bytes - n * depth * plane_bytes
    return replace(device, workspace_limit=others_bytes + 1024 + int(planes * plane_bytes))


def problem_for(name, sizes, precision, layout):
    (direction,) = BY_NAME[name].scope.directions
    return Problem(**sizes, precision=precision, layout=layout, direction=direction)
