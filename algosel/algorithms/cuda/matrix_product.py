"""The matrix product inside `unroll_gemm` and `winograd`: the device's best GEMM kernel and tile."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from algosel.algorithms.contract import Config, Cost
from algosel.algorithms.cuda.gemm import Gemm, Operands
from algosel.algorithms.cuda.implicit_gemm import ImplicitGemm
from algosel.algorithms.cuda.implicit_gemm_mma import ImplicitGemmMma
from algosel.algorithms.cuda.implicit_gemm_wgmma import ImplicitGemmWgmma
from algosel.backends.cuda.program import Launch
from algosel.device import Device


@dataclass(frozen=True, slots=True)
class MatrixProduct:
    kernel: ImplicitGemm[Any]
    tile: Config
    cost: Cost

    def launch(self, gemm: Gemm, operands: Operands, device: Device) -> Launch:
        """`gemm` may have fewer rows than the one that the tile was chosen for."""
        return self.kernel.launch(gemm, self.tile, operands, device)


@lru_cache(maxsize=16)
def matrix_product(gemm: Gemm, device: Device) -> MatrixProduct:
    kernel: ImplicitGemm[Any] = ImplicitGemmWgmma() if device.uses_wgmma else ImplicitGemmMma()
    tile = kernel.tiles(gemm, device)[0]
    return MatrixProduct(kernel, tile, kernel.gemm_cost(gemm, tile, device))
