"""Layers with a residual that reach each way in which a kernel reads one."""

from dataclasses import replace

from algosel.algorithms.cuda.gradients.input_gemm import ImplicitGemmWgmmaDgrad
from algosel.algorithms.cuda.wgmma.algorithm import ImplicitGemmWgmma
from algosel.algorithms.cuda.wgmma.table import Tile
from algosel.algorithms.registry import ALGORITHMS
from algosel.problem import Problem

FINISHING = [each for each in ALGORITHMS["cuda"] if "weight_grad" not in each.scope.directions]

_POINTWISE = Problem(n=2, c=24, h=13, w=11, k=200, r=1, s=1, precision="fp16", layout="nhwc", bias=True)
_SPATIAL = replace(_POINTWISE, c=16, w=14, k=72, r=3, s=3, padding=1)
_TRANSPOSED = replace(_SPATIAL, c=40, k=16, stride=2, direction="input_grad")
_NCHW = {"layout": "nchw", "weight_layout": "nchw"}

_WGMMA = {
    "ring": (_POINTWISE, Tile(128, 128, 128, 1, 1)),
    "ring-resident": (replace(_POINTWISE, precision="bf16"), Tile(256, 128, 128, 1, 1, resident=1)),
    "ring-narrow-boxes": (replace(_POINTWISE, groups=3, k=120, bias=False), Tile(64, 16, 64, 1, 2)),
    "ring-tf32": (replace(_POINTWISE, precision="tf32"), Tile(128, 96, 64, 1, 1)),
    "ring-halo": (_SPATIAL, Tile(128, 96, 128, 1, 1, taps=3)),
    "ragged-filters": (replace(_POINTWISE, k=37), Tile(256, 32, 64, 1, 1)),
    "planes": (replace(_POINTWISE, w=8, k=40, **_NCHW), Tile(128, 64, 64, 1, 1)),
    "nchw-halo": (replace(_SPATIAL, precision="tf32", **_NCHW), Tile(128, 64, 64, 1, 1, taps=3)),
    "phases": (_TRANSPOSED, Tile(64, 32, 64, 1, 1)),
    "empty-phases": (replace(_TRANSPOSED, r=1, s=1, padding=0, **_NCHW), Tile(64, 32, 64, 1, 1)),
}
# For each name an algorithm, a problem and a tile.
WGMMA_CASES = {
    name: (
        ImplicitGemmWgmma() if problem.direction == "forward" else ImplicitGemmWgmmaDgrad(),
        replace(problem, residual=True, activation="relu"),
        tile,
    )
    for name, (problem, tile) in _WGMMA.items()
}
