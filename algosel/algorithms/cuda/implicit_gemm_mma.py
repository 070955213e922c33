"""The portable implicit GEMM, for sm_80 and later."""

from collections import namedtuple
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import hypot
from operator import itemgetter
from typing import NamedTuple

from algosel.algorithms.contract import FORWARD_2D, FORWARD_3D, Cost, ceil_div
from algosel.algorithms.cuda.common import and_residual, cache_rate, crowding, resident_blocks, transfer_us
from algosel.algorithms.cuda.gemm import parts
from algosel.algorithms.cuda.gemm.implicit import ImplicitGemm
from algosel.algorithms.cuda.gemm.job import Gemm, Operands, tensor_core_refusal, weight_parts
from algosel.algorithms.cuda.gemm.passes import PASS_DETAILS
from algosel.algorithms.cuda.gemm.views import flattened
from algosel.backends.cuda.program import Kernel, Launch, Work
from algosel.backends.cuda.structs import Struct, divisor, extended
from algosel.device import Device
from algosel.problem import Problem

_ROW_BYTES = 128
_SHORTLIST = 7
_HOPPER_SHORTLIST = 2  # beside wgmma it wins one layer in 200
_SPLITS = 2, 3, 4, 6, 8, 12, 16, 32, 64
_DETAILS = "steps", "turns", "resident_blocks", "busy_share", "wait_share", "ends_share"

_Work = namedtuple(
    "_Work",
    "h w c group_c stride_h stride_w pad_h pad_w dilation_h dilation_w vectors part_vectors "
    "part_results groups_first filter_tiles middle_tiles tap_vectors s q p",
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
    adding_us: float = 0.99  # the launch that adds a split reduction's parts
    part_us: float = 0.015
    adding_slowdown: float = 0.6  # beside L2's rate


@dataclass(frozen=True, slots=True)
class Tile:
    bm: int
    bn: int
    teams: int  # of four warps
    stages: int
    split: int = 1  # blocks that share a tile's reduction

    @property
    def id(self) -> str:
        split = f"-split{self.split}" if self.split > 1 else ""
        return f"{self.bm}x{self.bn}-{4 * self.teams}warps-{self.stages}stages{split}"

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
    return gemm.terms * gemm.element_bytes // 16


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
    copies, products = weight_parts(precision), 3 if precision == "fp32" else 1
    tensor_us = tile.bm * tile.bn * _ROW_BYTES * products * device.processors / device.tensor_flops_per_us
    tensor = Fit.tensor_slowdown * tensor_us * device.clock_mhz
    # Every warp reads its rows and its team's columns; the copies write both once.
    row = {"fp32": Fit.fp32_row_cycles, "tf32": Fit.tf32_row_cycles}.get(precision, Fit.half_row_cycles)
    shared = (tile.bm * (tile.teams + 1) + 5 * tile.bn * copies) * row
    serial = Fit.barrier_cycles + Fit.serial_tensor * tensor / tile.teams
    return _StepCycles(
        tile,
        _resident(tile, precision, device),
        hypot(tensor, shared),
        Fit.weight_row_cycles * tile.bn * copies,
        serial,
    )


@lru_cache(maxsize=32)
def _fitting(precision: str, device: Device) -> list[_StepCycles]:
    return [
        _step_cycles(tile, precision, device)
        for tile in _TILES
        if tile.shared_bytes(precision) <= device.shared_bytes and tile.registers(precision) < 256
    ]


def _splits(gemm: Gemm, tiles: int, steps: int, places: int) -> list[int]:
    """Those whose blocks all run at once, in parts of two steps or more, none of them empty."""
    most = min(places // tiles, steps // 2, gemm.spare_bytes // (4 * gemm.results))
    return [1, *(each for each in _SPLITS if each <= most and (each - 1) * ceil_div(steps, each) < steps)]


def _fastest(
    gemm: Gemm, fitting: Sequence[_StepCycles], count: int, device: Device
) -> list[tuple[Tile, Cost]]:
    size, rows, group_k, moved = gemm.element_bytes, gemm.rows, gemm.group_k, gemm.bytes
    all_steps, memory_us = ceil_div(_vectors(gemm), 8), transfer_us(moved, device)
    # A row in pieces takes several lines, and the more of them miss L2 the larger the layer is.
    row_cycles = Fit.ragged_row_cycles if gemm.group_c * size % _ROW_BYTES else Fit.whole_row_cycles
    load_cycles = Fit.hit_cycles + Fit.miss_cycles * moved / (moved + device.cache_bytes / Fit.kept_divisor)
    is_narrow = gemm.store_vector * gemm.result_bytes < 8
    store_cycles = Fit.narrow_store_cycles if is_narrow else Fit.wide_store_cycles
    part_us = Fit.part_us + Fit.adding_slowdown * 4 * gemm.results / cache_rate(device)
    timed, may_split = [], not device.uses_wgmma  # which splits without a workspace
    for tile, most_resident, busy, weights, serial in fitting:
        tiles = -(-rows // tile.bm) * gemm.groups * -(-group_k // tile.bn)
        for split in (
            _splits(gemm, tiles, all_steps, most_resident * device.processors) if may_split else (1,)
        ):
            blocks, steps = tiles * split, -(-all_steps // split)
            turns = -(-blocks // device.processors)
            resident = min(turns, most_resident)
            wait = (serial + load_cycles / (tile.stages - 1)) / resident
            step = hypot(busy, tile.bm * row_cycles + weights, wait)
            stored = tile.bm * min(tile.bn, group_k) * (4 if split > 1 else gemm.result_bytes)
            ends = stored * store_cycles / resident**0.5 + Fit.tile_cycles / resident
            compute_us = turns * (steps * step + ends) / device.clock_mhz
            latency_us = Fit.launch_us + Fit.crowding_us * crowding(blocks, most_resident, device)
            latency_us += (split > 1) * (Fit.adding_us + split * part_us)
            details = steps, turns, resident, busy / step, wait / step, ends / (steps * step + ends)
            time_us = latency_us + hypot(compute_us, memory_us)
            timed.append((time_us, tile, split, tiles, most_resident, compute_us, latency_us, details))

    timed.sort(key=itemgetter(0))
    fastest = []
    for time_us, tile, split, tiles, most_resident, compute_us, latency_us, details in timed[:count]:
        flops, parts_bytes = tiles * _tile_flops(gemm, tile), parts.stored_bytes(gemm, split)
        cost = Cost(
            flops=flops * gemm.products,
            bytes=moved + 2 * parts_bytes,
            workspace_bytes=parts_bytes,
            launches=1 + (split > 1),
            tiles=tiles * split,
            waves=tiles * split / (device.processors * most_resident),
            fill=gemm.useful_flops / flops,
            compute_us=compute_us,
            memory_us=memory_us,
            latency_us=latency_us,
            time_us=time_us,
            details=details,
        )
        fastest.append((replace(tile, split=split) if split > 1 else tile, cost))
    return fastest


class ImplicitGemmMma(ImplicitGemm[Tile]):
    name = "implicit_gemm_mma"
    scope = FORWARD_2D
    detail_names = *PASS_DETAILS, *_DETAILS

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return tensor_core_refusal(flattened(problem), device)

    def best_tiles(self, gemm: Gemm, device: Device) -> Sequence[tuple[Tile, Cost]]:
        return self.shortlist(gemm, device, _HOPPER_SHORTLIST if device.uses_wgmma else _SHORTLIST)

    def shortlist(self, gemm: Gemm, device: Device, count: int = _SHORTLIST) -> list[tuple[Tile, Cost]]:
        too_wide = max(17, 2 * gemm.group_k)
        fitting = [each for each in _fitting(gemm.precision, device) if each.tile.bn < too_wide]
        return _fastest(gemm.mean_phase(1), fitting, count, device)

    def parts_of(self, tile: Tile) -> int:
        return tile.split

    def launch(self, gemm: Gemm, tile: Tile, operands: Operands, device: Device) -> Launch:
        sizes = {"BM": tile.bm, "BN": tile.bn, "TEAMS": tile.teams, "STAGES": tile.stages}
        resident = _resident(tile, gemm.precision, device)
        kernel = Kernel.of("implicit_gemm_mma", **sizes, BLOCKS_PER_SM=resident, **gemm.defines())
        work: Struct = _Work(
            h=gemm.h,
            w=gemm.w,
            c=gemm.groups * gemm.group_c,
            vectors=_vectors(gemm),
            part_vectors=8 * ceil_div(_vectors(gemm), 8 * tile.split),
            part_results=gemm.results * (tile.split > 1),
            tap_vectors=divisor(gemm.group_c * gemm.element_bytes // 16),
            **gemm.work_fields(tile.bm, tile.bn, device),
        )
        if gemm.is_volume:
            work = extended(work, d=gemm.d, **gemm.depth_fields())
        tiles, mean = gemm.tiles(tile.bm, tile.bn) * gemm.phase_count, gemm.mean_phase(1)
        structs = [work, gemm.output_argument(operands.first_row)]
        if gemm.phases:
            structs.append(gemm.phases.argument)
        moved = mean.bytes + (tile.split - 1) * gemm.results * gemm.result_bytes
        return Launch(
            kernel,
            grid=(tiles, tile.split, 1),
            threads=128 * tile.teams,
            arguments=(
                operands.x,
                operands.w,
                operands.bias,
                operands.y,
                *structs,
                *and_residual(gemm, operands.y),
            ),
            shared_bytes=tile.shared_bytes(gemm.precision),
            work=Work(tiles * _tile_flops(mean, tile) * gemm.products, moved, tensor_cores=True),
        )


class ImplicitGemmMma3d(ImplicitGemmMma):
    name = "implicit_gemm_mma_3d"
    scope = FORWARD_3D
