"""The implicit GEMM on the CUDA cores, for GPUs whose tensor cores are no help."""

from collections import namedtuple
from dataclasses import dataclass, replace
from math import hypot

from algosel.algorithms.contract import FORWARD_2D, Algorithm, Candidate, Cost, ceil_div
from algosel.algorithms.cuda.common import and_residual, crowding, cuda_core_defines, overlapped, transfer_us
from algosel.algorithms.cuda.gemm.job import Gemm, even_chunk, gemm_of, most_images, tile_refusal
from algosel.backends.cuda.program import BIAS, INPUT, OUTPUT, WEIGHT, Kernel, Launch, Program, Work
from algosel.backends.cuda.structs import divisors
from algosel.device import Device
from algosel.problem import Problem

_THREADS = 256
_PART_TERMS = 8192  # as in common/long_sums.cuh
_DETAILS = "steps", "resident_blocks", "fetch_share", "wait_share", "ends_share"

_Work = namedtuple(
    "_Work",
    "h w c group_c stride_h stride_w pad_h pad_w dilation_h dilation_w terms groups_first "
    "inner_channels filter_tiles middle_tiles r s q p",
)


class Fit:
    product_slowdown: float = 0.77  # beside the CUDA cores' peak
    read_cycles: float = 0.39  # for each float that a thread reads from shared memory
    fetch_cycles: float = 70  # for each element that a thread fetches
    scattered_cycles: float = 16  # more, where its neighbours' elements lie in other lines
    wait_cycles: float = 690  # of a step: a trip to L2, and the barrier
    serial_share: float = 0.41  # of a block's own cycles, that it waits for besides
    store_cycles: float = 0.11  # a result
    tile_cycles: float = 1520  # starting and ending one
    launch_us: float = 0.1
    crowding_us: float = 3.4


@dataclass(frozen=True, slots=True)
class Tile:
    bm: int
    bn: int
    bk: int  # terms in a step
    tm: int  # a thread's rows
    tn: int
    blocks: int  # whose registers fit a multiprocessor

    @property
    def id(self) -> str:
        return f"{self.bm}x{self.bn}x{self.bk}"


_TILES = (
    Tile(128, 32, 16, 4, 4, 3),
    Tile(64, 64, 16, 4, 4, 3),
    Tile(128, 64, 16, 8, 4, 2),
    Tile(128, 128, 16, 8, 8, 1),
)


def tensor_cores_lose(device: Device) -> bool:
    """In float32, where they take three TF32 products, each at half of the fp16 rate."""
    return device.arch < 80 or device.tensor_flops_per_us / 6 < device.flops_per_us


def _chunk(problem: Problem) -> Gemm:
    return gemm_of(problem, even_chunk(problem.n, most_images(problem)), problem.group_c)


def _tile_flops(problem: Problem, tile: Tile) -> int:
    return 2 * tile.bm * tile.bn * tile.bk * ceil_div(problem.terms, tile.bk)


def _cost(problem: Problem, gemm: Gemm, tile: Tile, device: Device) -> Cost:
    chunks, tiles = ceil_div(problem.n, gemm.n), gemm.tiles(tile.bm, tile.bn)
    steps, turns = ceil_div(problem.terms, tile.bk), ceil_div(tiles, device.processors)
    resident = min(turns, tile.blocks)
    flops_per_cycle = device.flops_per_us / (device.processors * device.clock_mhz)
    products = Fit.product_slowdown * 2 * tile.bm * tile.bn * tile.bk / flops_per_cycle
    reads = Fit.read_cycles * tile.bk * (tile.tm + tile.tn)
    fetches = Fit.fetch_cycles * (tile.bm + tile.bn) * tile.bk / _THREADS
    is_scattered = problem.layout == "nhwc" != problem.weight_layout and problem.r * problem.s > 1
    fetches += Fit.scattered_cycles * is_scattered * tile.bm * tile.bk / _THREADS
    busy = products + reads + fetches
    wait = (Fit.wait_cycles + Fit.serial_share * busy) / resident
    step = overlapped(busy, wait)
    ends = Fit.store_cycles * tile.bm * min(tile.bn, gemm.group_k) + Fit.tile_cycles / resident
    compute_us = chunks * turns * (steps * step + ends) / device.clock_mhz
    memory_us = transfer_us(problem.least_bytes, device)
    latency_us = chunks * (Fit.launch_us + Fit.crowding_us * crowding(tiles, tile.blocks, device))
    flops = chunks * tiles * _tile_flops(problem, tile)
    return Cost(
        flops=flops,
        bytes=problem.least_bytes,
        launches=chunks,
        tiles=tiles,
        waves=tiles / (device.processors * tile.blocks),
        fill=problem.flops / flops,
        compute_us=compute_us,
        memory_us=memory_us,
        latency_us=latency_us,
        time_us=latency_us + hypot(compute_us, memory_us),
        details=(steps, resident, fetches / step, wait / step, ends / (steps * step + ends)),
    )


class ImplicitGemmFma(Algorithm[Tile, Program]):
    name = "implicit_gemm_fma"
    family = "implicit_gemm"
    scope = FORWARD_2D
    detail_names = _DETAILS

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if device.arch >= 80 and problem.precision != "fp32":
            return f"leaves {problem.precision} to the tensor cores"
        return tile_refusal(problem)

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        gemm = _chunk(problem)
        tiles = (tile for tile in _TILES if tile.bn < max(33, 2 * problem.group_k))
        costed = [Candidate(self, tile, _cost(problem, gemm, tile, device)) for tile in tiles]
        return costed if tensor_cores_lose(device) else [min(costed, key=lambda each: each.cost.time_us)]

    def plan(self, problem: Problem, config: Tile, device: Device) -> Program:
        whole, steps = _chunk(problem), []
        defines = whole.defines() | cuda_core_defines(problem) | {"LONG_SUMS": problem.terms > _PART_TERMS}
        sizes = {"BM": config.bm, "BN": config.bn, "BK": config.bk, "TM": config.tm, "TN": config.tn}
        kernel = Kernel.of(
            self.name, **sizes, BLOCKS_PER_SM=config.blocks, NCHW_INPUT=problem.layout == "nchw", **defines
        )
        inner_channels = problem.group_c if problem.weight_layout == "nhwc" else 1
        for first in range(0, problem.n, whole.n):
            gemm = replace(whole, n=min(whole.n, problem.n - first))
            work = _Work(
                h=problem.h,
                w=problem.w,
                c=problem.c,
                terms=problem.terms,
                **divisors(inner_channels=inner_channels, r=problem.r),
                **gemm.work_fields(config.bm, config.bn, device),
            )
            x = INPUT + first * (problem.input_bytes // problem.n)
            y = OUTPUT + first * (problem.output_bytes // problem.n)
            tiles, residual = gemm.tiles(config.bm, config.bn), and_residual(problem, y)
            arguments = x, WEIGHT, BIAS, y, work, gemm.output_argument(0)
            done = Work(tiles * _tile_flops(problem, config), problem.least_bytes * gemm.n / problem.n)
            steps.append(Launch(kernel, (tiles, 1, 1), _THREADS, (*arguments, *residual), work=done))
        return Program(steps=tuple(steps))
