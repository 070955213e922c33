"""The kernels that add a residual or read ragged planes take their plans' arguments, and do not spill."""

from dataclasses import replace

import pytest

from algosel.algorithms.cuda.wgmma.algorithm import ImplicitGemmWgmma
from algosel.algorithms.cuda.wgmma.table import RaggedTile, Tile
from algosel.backends.cuda import compiler
from algosel.device import H100
from algosel.problem import Problem
from tests.nvrtc.test_compile import size_of
from tests.nvrtc.test_structs import check
from tests.support import cubin

pytestmark = pytest.mark.usefixtures("nvrtc")

LAYER = Problem(n=8, c=256, h=31, w=31, k=256, r=1, s=1, bias=True, residual=True, activation="hardswish")


def launch_of(precision, layout, tile):
    return ImplicitGemmWgmma().plan(replace(LAYER, precision=precision, layout=layout), tile, H100).steps[-1]


@pytest.mark.parametrize(
    ("precision", "layout", "tile"),
    [
        ("fp16", "nhwc", Tile(128, 256, 128, 1, 1, resident=1)),
        ("fp16", "nhwc", Tile(64, 64, 128, 4, 2)),
        ("bf16", "nchw", Tile(256, 128, 128, 1, 1, team=2)),
        ("tf32", "nchw", RaggedTile(256, 128, 128, 1, 1)),
    ],
    ids=lambda value: getattr(value, "id", value),
)
def test_products_stay_asynchronous_and_in_registers(precision, layout, tile):
    launch = launch_of(precision, layout, tile)
    binary, log = compiler.build(launch.kernel, H100.arch, "--ptxas-options=-v")
    assert " 0 bytes spill stores" in log and "Performance Loss" not in log
    found = cubin.signature(binary, launch.kernel.entry, H100.arch)
    assert found.parameter_bytes == [size_of(argument) for argument in launch.arguments]


def test_the_structs_of_ragged_planes():
    check(launch_of("tf32", "nchw", RaggedTile(64, 16, 64, 1, 1)))
