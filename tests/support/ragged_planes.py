"""NCHW layers under 1x1 filters whose channels or planes fill no multiple of 16 bytes."""

from dataclasses import replace

from algosel.algorithms.cuda.gradients.input_gemm import ImplicitGemmWgmmaDgrad
from algosel.algorithms.cuda.wgmma.algorithm import ImplicitGemmWgmma
from algosel.algorithms.cuda.wgmma.table import RaggedTile
from algosel.problem import Problem

_CHANNELS = Problem(n=3, c=75, h=9, w=8, k=21, r=1, s=1, precision="fp16", bias=True)
_PLANES = replace(_CHANNELS, c=44, h=9, w=9, k=36, precision="tf32")
_BACK = {"direction": "input_grad"}

_CASES = {
    "channels": (_CHANNELS, RaggedTile(128, 32, 128, 1, 1)),
    "channels-of-groups": (replace(_CHANNELS, groups=3, precision="tf32"), RaggedTile(64, 16, 64, 1, 2)),
    "channels-back": (replace(_CHANNELS, precision="bf16", **_BACK), RaggedTile(64, 64, 64, 1, 2)),
    "channels-back-tf32": (replace(_CHANNELS, precision="tf32", **_BACK), RaggedTile(128, 96, 128, 1, 1)),
    "planes-1-over": (_PLANES, RaggedTile(256, 32, 128, 1, 1, resident=1)),
    "planes-2-over": (replace(_PLANES, w=10, precision="fp32", residual=True), RaggedTile(128, 64, 64, 1, 1)),
    "planes-3-over": (replace(_PLANES, c=36, w=15, groups=3, **_BACK), RaggedTile(64, 16, 64, 1, 2)),
    "planes-in-phases": (
        replace(_PLANES, h=14, w=14, r=2, s=2, stride=2, **_BACK),
        RaggedTile(64, 32, 128, 1, 1),
    ),
}
# For each name an algorithm, a problem and a tile.
CASES = {
    name: (ImplicitGemmWgmma() if problem.direction == "forward" else ImplicitGemmWgmmaDgrad(), problem, tile)
    for name, (problem, tile) in _CASES.items()
}
