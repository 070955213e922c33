"""A depth costs the matrix products neither registers that they lack nor their overlap."""

import pytest

from algosel.algorithms.cuda import implicit_gemm_mma as mma
from algosel.algorithms.cuda.wgmma.table import Tile
from algosel.backends.cuda import compiler
from algosel.device import H100
from tests.support.dense_volumes import BY_NAME, layer, problem_for

pytestmark = pytest.mark.usefixtures("nvrtc")


@pytest.mark.parametrize(
    ("name", "precision", "stride", "tile"),
    [
        ("implicit_gemm_wgmma_3d", "bf16", 1, Tile(256, 128, 64, 1, 1, taps=3, team=2)),
        ("implicit_gemm_wgmma_3d", "bf16", 1, Tile(128, 128, 128, 4, 1)),
        ("implicit_gemm_wgmma_3d_dgrad", "fp32", 2, Tile(128, 128, 128, 1, 1)),
        ("implicit_gemm_mma_3d", "bf16", 1, mma.Tile(256, 128, 2, 3)),
    ],
    ids=lambda value: getattr(value, "id", value),
)
def test_the_largest_tiles_stay_asynchronous_and_in_registers(name, precision, stride, tile):
    sizes = layer(2, 256, (16, 32, 32), 256, (3, 3, 3), padding=1, stride=stride)
    kernel = BY_NAME[name].plan(problem_for(name, sizes, precision, "nchw"), tile, H100).steps[-1].kernel
    _, log = compiler.build(kernel, H100.arch, "--ptxas-options=-v")
    assert " 0 bytes spill stores" in log
    assert "Performance Loss" not in log
