"""The portable implicit GEMM, for sm_80 and later."""

from collections import namedtuple
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import hypot
from operator import itemgetter
from typing import NamedTuple

from algosel.algorithms.contract import FORWARD_2D, Cost, ceil_div
from algosel.algorithms.cuda.common import crowding, resident_blocks, transfer_us
from algosel.algorithms.cuda.gemm.implicit import ImplicitGemm
from algosel.algorithms.cuda.gemm.job import Gemm, Operands, tensor_core_refusal, weight_parts
from algosel.backends.cuda.program import Kernel, Launch, Work
from algosel.backends.cuda.structs import divisor
from algosel.device import Device
from algosel.problem import Problem

_ROW_BYTES = 128
_SHORTLIST = 4
_HOPPER_SHORTLIST = 2  # beside wgmma it wins one layer in 200
_OPERAND_CYCLES = {"fp32": 1.05, "tf32": 0.82, "fp16": 0.79, "bf16": 0.79}  # a row in shared memory

_Work = namedtuple(
    "_Work",
    "h w c group_c stride_h stride_w pad_h pad_w dilation_h dilation_w vectors groups_first "
    "filter_tiles middle_tiles tap_vectors s q p",
)


@dataclass(frozen=True, slots=True)
class Tile:
    bm: int
    bn: int
    teams: int  # of four warps
    stages: int

    @property
    def id(self) -> str:
        return f"{self.bm}x{self.bn}-{4 * self.teams}warps-{self.stages}stages"

    def shared_bytes(self, precision: str) -> int:
        return self.stages * (self.bm + weight_parts(precision) * self.bn) * _ROW_BYTES + 4 * self.bn

    def registers(self, precision: str) -> int:
        sums = self.bm * self.bn // (128 * self.teams)
        return 2 * sums + 80 if precision == "fp32" else sums + 64


_TILES = (
    Tile(64, 16, 1, 6), Tile(64, 32, 2, 6), Tile(64, 64, 2, 4), Tile(128, 16, 1, 3), Tile(128, 32, 1, 3),
    Tile(128, 64, 1, 3), Tile(128, 96, 2, 3), Tile(128, 128, 2, 3), Tile(256, 128, 2, 3),
)  # fmt: skip


def _vectors(gemm: Gemm) -> int:
    return gemm.r * gemm.s * gemm.group_c * gemm.element_bytes // 16


def _tile_flops(gemm: Gemm, tile: Tile) -> int:
    return 2 * ceil_div(_vectors(gemm), 8) * tile.bm * tile.bn * _ROW_BYTES // gemm.element_bytes


def _resident(tile: Tile, precision: str, device: Device) -> int:
    return resident_blocks(device, 128 * tile.teams, tile.shared_bytes(precision), tile.registers(precision))


class _Pace(NamedTuple):
    """What a tile's step takes in any problem, in cycles."""

    tile: Tile
    most_resident: int
    busy: float  # in the tensor cores and shared memory
    weights: float  # from L2
    serial: float  # in one block, from barrier to barrier


def _pace(tile: Tile, precision: str, device: Device) -> _Pace:
    parts, products = weight_parts(precision), 3 if precision == "fp32" else 1
    tensor_us = tile.bm * tile.bn * _ROW_BYTES * products * device.processors / device.tensor_flops_per_us
    tensor = 1.1 * tensor_us * device.clock_mhz
    # Every warp reads its rows and its team's columns; the copies write both once.
    shared = (tile.bm * (tile.teams + 1) + 5 * tile.bn * parts) * _OPERAND_CYCLES[precision]
    serial = 312 + 1.47 * tensor / tile.teams
    return _Pace(
        tile, _resident(tile, precision, device), hypot(tensor, shared), 0.61 * tile.bn * parts, serial
    )


@lru_cache(maxsize=32)
def _fitting(precision: str, device: Device) -> list[_Pace]:
    return [
        _pace(tile, precision, device)
        for tile in _TILES
        if tile.shared_bytes(precision) <= device.shared_bytes and tile.registers(precision) < 256
    ]


def _fastest(gemm: Gemm, paces: Sequence[_Pace], count: int, device: Device) -> list[tuple[Tile, Cost]]:
    size, rows, group_k, moved = gemm.element_bytes, gemm.rows, gemm.group_k, gemm.bytes
    steps, memory_us = ceil_div(_vectors(gemm), 8), transfer_us(moved, device)
    row_cycles = 2.95 if gemm.group_c * size % _ROW_BYTES else 0.5  # a row in pieces takes several lines
    load_cycles = 120 + 1060 * moved / (moved + device.cache_bytes / 12)  # the more of them miss L2
    store_cycles = gemm.result_bytes * (0.128 if gemm.store_vector * gemm.result_bytes < 8 else 0.058)
    timed = []
    for tile, most_resident, busy, weights, serial in paces:
        tiles = -(-rows // tile.bm) * gemm.groups * -(-group_k // tile.bn)
        turns = -(-tiles // device.processors)
        resident = min(turns, most_resident)
        wait = (serial + load_cycles / (tile.stages - 1)) / resident
        step = hypot(busy, tile.bm * row_cycles + weights, wait)
        ends = tile.bm * min(tile.bn, group_k) * store_cycles / resident**0.5 + 1100 / resident
        compute_us = turns * (steps * step + ends) / device.clock_mhz
        latency_us = 0.61 + 1.39 * crowding(tiles, most_resident, device)
        details = steps, turns, resident, busy / step, wait / step, ends / (steps * step + ends)
        time_us = latency_us + hypot(compute_us, memory_us)
        timed.append((time_us, tile, tiles, most_resident, compute_us, latency_us, details))

    timed.sort(key=itemgetter(0))
    fastest = []
    for time_us, tile, tiles, most_resident, compute_us, latency_us, details in timed[:count]:
        flops = tiles * _tile_flops(gemm, tile)
        cost = Cost(
            flops=flops * gemm.products,
            bytes=moved,
            workspace_bytes=0,
            launches=1,
            tiles=tiles,
            waves=tiles / (device.processors * most_resident),
            fill=gemm.useful_flops / flops,
            compute_us=compute_us,
            memory_us=memory_us,
            latency_us=latency_us,
            time_us=time_us,
            details=details,
        )
        fastest.append((tile, cost))
    return fastest


class ImplicitGemmMma(ImplicitGemm[Tile]):
    name = "implicit_gemm_mma"
    scope = FORWARD_2D
    detail_names = (
        *ImplicitGemm.detail_names, "steps", "turns", "resident_blocks", "busy_share", "wait_share",
        "ends_share",
    )  # fmt: skip

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return tensor_core_refusal(problem, device)

    def best_tiles(self, gemm: Gemm, device: Device) -> Sequence[tuple[Tile, Cost]]:
        too_wide = max(17, 2 * gemm.group_k)
        paces = [pace for pace in _fitting(gemm.precision, device) if pace.tile.bn < too_wide]
        return _fastest(gemm, paces, _HOPPER_SHORTLIST if device.uses_wgmma else _SHORTLIST, device)

    def launch(self, gemm: Gemm, tile: Tile, operands: Operands, device: Device) -> Launch:
        sizes = {"BM": tile.bm, "BN": tile.bn, "TEAMS": tile.teams, "STAGES": tile.stages}
        resident = _resident(tile, gemm.precision, device)
        kernel = Kernel.of(self.name, **sizes, BLOCKS_PER_SM=resident, **gemm.defines())
        work = _Work(
            h=gemm.h,
            w=gemm.w,
            c=gemm.groups * gemm.group_c,
            vectors=_vectors(gemm),
            tap_vectors=divisor(gemm.group_c * gemm.element_bytes // 16),
            **gemm.work_fields(tile.bm, tile.bn, device),
        )
        tiles = gemm.tiles(tile.bm, tile.bn)
        out = gemm.output_argument(operands.first_row)
        return Launch(
            kernel,
            grid=(tiles, 1, 1),
            threads=128 * tile.teams,
            arguments=(operands.x, operands.w, operands.bias, operands.y, work, out),
            shared_bytes=tile.shared_bytes(gemm.precision),
            work=Work(tiles * _tile_flops(gemm, tile) * gemm.products, gemm.bytes, tensor_cores=True),
        )
