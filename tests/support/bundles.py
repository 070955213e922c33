"""Layers whose narrow groups the thin kernel takes several at a time."""

from algosel import selection
from algosel.problem import Problem


def layer(groups, group_c, group_k, precision, **rest):
    usual = {"n": 3, "h": 13, "w": 18, "r": 3, "s": 3, "padding": 1, "layout": "nhwc", "bias": True}
    return Problem(c=groups * group_c, k=groups * group_k, groups=groups, precision=precision, **usual | rest)


NARROW_GROUPS = [
    layer(32, 4, 4, "fp16", padding=2, dilation=2),
    layer(20, 4, 4, "tf32", stride=2, weight_layout="nchw"),
    layer(6, 8, 8, "bf16", activation="relu", residual=True),
    layer(24, 2, 2, "fp32", r=5, s=2),
    layer(16, 2, 1, "fp16"),
    layer(6, 3, 4, "bf16", weight_layout="nchw"),
    layer(4, 7, 2, "tf32", r=1, s=1, padding=0),
    layer(8, 4, 2, "fp16", direction="input_grad"),
    layer(8, 4, 4, "bf16", d=5, t=3, n=1),
    layer(4, 2, 8, "tf32", d=4, t=2, n=2, padding=(0, 1, 1), direction="input_grad"),
]


def bundles_of(problem, device):
    found = [each for each in selection.ranking(problem, device) if each.id.endswith("-bundled")]
    assert found
    return found
