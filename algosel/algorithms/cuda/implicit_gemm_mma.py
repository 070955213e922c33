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
from algosel.algorithms.cuda.gemm.passes import PASS_DETAILS
from algosel.backends.cuda.program import Kernel, Launch, Work
from algosel.backends.cuda.structs import divisor
from algosel.device import Device
from algosel.problem import Problem

_ROW_BYTES = 128
_SHORTLIST = 4
_HOPPER_SHORTLIST = 2  # beside wgmma it wins one layer in 200
_DETAILS = "steps", "turns", "resident_blocks", "busy_share", "wait_share", "ends_share"

_Work = namedtuple(
    "_Work",
    "h w c group_c stride_h stride_w pad_h pad_w dilation_h dilation_w vectors groups_first "
    "filter_tiles middle_tiles tap_vectors s q p",
)


class Fit:
    tensor_slowdown: float = 1.1  # beside the tensor cores' peak
    fp32_row_cycles: float = 1.05  # a row in shared memory
    tf32_row_cycles: float = 0.82
    half_row_cycles: float = 0.79
    barrier_cycles: float = 312  # of a step
    serial_tensor: float = 1.47  # a team's own tensor cycles count so many times
    weight_row_cycles: float = 0.61  # a row from L2
    ragged_row_cycles: float = 2.95
    whole_row_cycles: float = 0.5
    hit_cycles: float = 120
    miss_cycles: float = 1060
    kept_divisor: float = 12  # L2 over the size of a layer that misses it half of the time
    narrow_store_cycles: float = 0.128  # a byte
    wide_store_cycles: float = 0.058
    tile_cycles: float = 1100  # starting and ending one
    launch_us: float = 0.61
    crowding_us: float = 1.39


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
    *(Tile(64, 16, 1, 6), Tile(64, 32, 2, 6), Tile(64, 64, 2, 4)),
    *(Tile(128, bn, 1, 3) for bn in (16, 32, 64)),
    *(Tile(128, 96, 2, 3), Tile(128, 128, 2, 3), Tile(256, 128, 2, 3)),
)


def _vectors(gemm: Gemm) -> int:
    return gemm.r * gemm.s * gemm.group_c * gemm.element_bytes // 16


def _tile_flops(gemm: Gemm, tile: Tile) -> int:
    return 2 * ceil_div(_vectors(gemm), 8) * tile.bm * tile.bn * _ROW_BYTES // gemm.element_bytes


def _resident(tile: Tile, precision: str, device: Device) -> int:
    return resident_blocks(device, 128 * tile.teams, tile.shared_bytes(precision), tile.registers(precision))


class _StepCycles(NamedTuple):
    """What a tile's step takes in any problem."""

    tile: Tile
    most_resident: int
    busy: float  # in the tensor cores and shared memory
    weights: float  # from L2
    serial: float  # in one block, from barrier to barrier


def _step_cycles(tile: Tile, precision: str, device: Device) -> _StepCycles:
    parts, products = weight_parts(precision), 3 if precision == "fp32" else 1
    tensor_us = tile.bm * tile.bn * _ROW_BYTES * products * device.processors / device.tensor_flops_per_us
    tensor = Fit.tensor_slowdown * tensor_us * device.clock_mhz
    # Every warp reads its rows and its team's columns; the copies write both once.
    row = {"fp32": Fit.fp32_row_cycles, "tf32": Fit.tf32_row_cycles}.get(precision, Fit.half_row_cycles)
    shared = (tile.bm * (tile.teams + 1) + 5 * tile.bn * parts) * row
    serial = Fit.barrier_cycles + Fit.serial_tensor * tensor / tile.teams
    return _StepCycles(
        tile,
        _resident(tile, precision, device),
        hypot(tensor, shared),
        Fit.weight_row_cycles * tile.bn * parts,
        serial,
    )


@lru_cache(maxsize=32)
def _fitting(precision: str, device: Device) -> list[_StepCycles]:
    return [
        _step_cycles(tile, precision, device)
        for tile in _TILES
        if tile.shared_bytes(precision) <= device.shared_bytes and tile.registers(precision) < 256
    ]


def _fastest(
    gemm: Gemm, fitting: Sequence[_StepCycles], count: int, device: Device
) -> list[tuple[Tile, Cost]]:
    size, rows, group_k, moved = gemm.element_bytes, gemm.rows, gemm.group_k, gemm.bytes
    steps, memory_us = ceil_div(_vectors(gemm), 8), transfer_us(moved, device)
    row_cycles = (
        Fit.ragged_row_cycles if gemm.group_c * size % _ROW_BYTES else Fit.whole_row_cycles
    )  # a row in pieces takes several lines
    load_cycles = Fit.hit_cycles + Fit.miss_cycles * moved / (
        moved + device.cache_bytes / Fit.kept_divisor
    )  # the more of them miss L2
    store_cycles = gemm.result_bytes * (
        Fit.narrow_store_cycles if gemm.store_vector * gemm.result_bytes < 8 else Fit.wide_store_cycles
    )
    timed = []
    for tile, most_resident, busy, weights, serial in fitting:
        tiles = -(-rows // tile.bm) * gemm.groups * -(-group_k // tile.bn)
        turns = -(-tiles // device.processors)
        resident = min(turns, most_resident)
        wait = (serial + load_cycles / (tile.stages - 1)) / resident
        step = hypot(busy, tile.bm * row_cycles + weights, wait)
        ends = tile.bm * min(tile.bn, group_k) * store_cycles / resident**0.5 + Fit.tile_cycles / resident
        compute_us = turns * (steps * step + ends) / device.clock_mhz
        latency_us = Fit.launch_us + Fit.crowding_us * crowding(tiles, most_resident, device)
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
    detail_names = *PASS_DETAILS, *_DETAILS

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return tensor_core_refusal(problem, device)

    def best_tiles(self, gemm: Gemm, device: Device) -> Sequence[tuple[Tile, Cost]]:
        too_wide = max(17, 2 * gemm.group_k)
        fitting = [each for each in _fitting(gemm.precision, device) if each.tile.bn < too_wide]
        return _fastest(gemm, fitting, _HOPPER_SHORTLIST if device.uses_wgmma else _SHORTLIST, device)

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
