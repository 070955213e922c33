"""The portable implicit GEMM, for sm_80 and later."""

from collections.abc import Sequence
from dataclasses import dataclass

from algosel.algorithms.contract import Cost, ceil_div
from algosel.algorithms.cuda.common import LAUNCH_US, divisor, overlapped, resident_blocks
from algosel.algorithms.cuda.gemm import Gemm, Operands, tensor_core_refusal
from algosel.algorithms.cuda.implicit_gemm import ImplicitGemm
from algosel.backends.cuda.program import Kernel, Launch
from algosel.device import Device
from algosel.problem import Problem

_ROW_BYTES = 128
_SHORTLIST = 4


@dataclass(frozen=True, slots=True)
class Tile:
    bm: int
    bn: int
    teams: int  # of four warps
    stages: int

    @property
    def id(self) -> str:
        return f"{self.bm}x{self.bn}-{4 * self.teams}warps-{self.stages}stages"

    def shared_bytes(self, gemm: Gemm) -> int:
        return self.stages * (self.bm + gemm.weight_parts * self.bn) * _ROW_BYTES + 4 * self.bn

    def registers(self, gemm: Gemm) -> int:
        sums = self.bm * self.bn // (128 * self.teams)
        return 2 * sums + 80 if gemm.precision == "fp32" else sums + 64


_TILES = (
    Tile(64, 16, 1, 6), Tile(64, 32, 2, 6), Tile(64, 64, 2, 4), Tile(128, 16, 1, 3), Tile(128, 32, 1, 3),
    Tile(128, 64, 1, 3), Tile(128, 96, 2, 3), Tile(128, 128, 2, 3), Tile(256, 128, 2, 3),
)  # fmt: skip


def _vectors(gemm: Gemm) -> int:
    return gemm.r * gemm.s * gemm.group_c * gemm.element_bytes // 16


def _resident(gemm: Gemm, tile: Tile, device: Device) -> int:
    return resident_blocks(device, 128 * tile.teams, tile.shared_bytes(gemm), tile.registers(gemm))


class ImplicitGemmMma(ImplicitGemm[Tile]):
    name = "implicit_gemm_mma"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return tensor_core_refusal(problem, device)

    def tiles(self, gemm: Gemm, device: Device) -> Sequence[Tile]:
        fitting = [
            tile
            for tile in _TILES
            if tile.shared_bytes(gemm) <= device.shared_bytes
            and tile.registers(gemm) < 256
            and tile.bn < max(17, 2 * gemm.group_k)
        ]
        return sorted(fitting, key=lambda tile: self.gemm_cost(gemm, tile, device).time_us)[:_SHORTLIST]

    def gemm_cost(self, gemm: Gemm, tile: Tile, device: Device) -> Cost:
        tiles, steps = gemm.tiles(tile.bm, tile.bn), ceil_div(_vectors(gemm), 8)
        turns = ceil_div(tiles, device.processors)
        most_resident = _resident(gemm, tile, device)
        resident = min(turns, most_resident)
        step_flops = 2 * tile.bm * tile.bn * _ROW_BYTES // gemm.element_bytes * gemm.products
        peak = device.tensor_flops_per_us * (0.7 if device.arch == 90 else 1.0) * 2 / gemm.element_bytes
        # Every warp reads its rows and its team's columns; the copies write both once.
        shared_bytes = _ROW_BYTES * (tile.bm * (tile.teams + 1) + 5 * tile.bn * gemm.weight_parts)
        step_us = overlapped(
            step_flops * device.processors / peak,
            shared_bytes / 128 / device.clock_mhz,
            220 / resident / device.clock_mhz,
        )
        ends_us = (tile.bm * tile.bn * gemm.result_bytes / 40 + 1200) / resident / device.clock_mhz
        compute_us, memory_us = turns * (steps * step_us + ends_us), gemm.bytes / device.bytes_per_us
        flops = tiles * steps * step_flops
        return Cost(
            flops=flops,
            bytes=gemm.bytes,
            workspace_bytes=0,
            launches=1,
            tiles=tiles,
            waves=tiles / (device.processors * most_resident),
            fill=gemm.useful_flops * gemm.products / flops,
            compute_us=compute_us,
            memory_us=memory_us,
            latency_us=LAUNCH_US,
            time_us=LAUNCH_US + overlapped(compute_us, memory_us),
        )

    def launch(self, gemm: Gemm, tile: Tile, operands: Operands, device: Device) -> Launch:
        kernel = Kernel.of(
            self.name, self.name, BM=tile.bm, BN=tile.bn, TEAMS=tile.teams, STAGES=tile.stages,
            BLOCKS_PER_SM=_resident(gemm, tile, device), **gemm.defines(),
        )  # fmt: skip
        groups_first, middle_tiles = gemm.tile_order(tile.bm, device)
        work = (
            gemm.h, gemm.w, gemm.groups * gemm.group_c, gemm.group_c, *gemm.stride, *gemm.pad, *gemm.dilation,
            _vectors(gemm), groups_first, *divisor(ceil_div(gemm.group_k, tile.bn)), *middle_tiles,
            *divisor(gemm.group_c * gemm.element_bytes // 16), *divisor(gemm.s), *divisor(gemm.q),
            *divisor(gemm.p),
        )  # fmt: skip
        out = gemm.output_argument(operands.first_row)
        return Launch(
            kernel,
            grid=(gemm.tiles(tile.bm, tile.bn), 1, 1),
            threads=128 * tile.teams,
            arguments=(operands.x, operands.w, operands.bias, operands.y, work, out),
            shared_bytes=tile.shared_bytes(gemm),
        )
