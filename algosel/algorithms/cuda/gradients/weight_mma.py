"""The weight gradient as a matrix product on mma.sync, whose long sums over the pixels are cut into parts."""

from collections import namedtuple
from dataclasses import dataclass
from math import hypot
from operator import attrgetter

from algosel.algorithms.contract import WEIGHT_GRAD_2D, WEIGHT_GRAD_3D, Candidate, Cost, ceil_div
from algosel.algorithms.cuda.common import (
    NEEDS_TENSOR_CORES,
    element_defines,
    is_pointwise,
    overlapped,
    resident_blocks,
    transfer_us,
)
from algosel.algorithms.cuda.gemm.job import (
    Gemm,
    input_pixels,
    packed_channels,
)
from algosel.algorithms.cuda.gradients import pixel_steps, weight_job
from algosel.algorithms.cuda.gradients.pixel_steps import MOST_PART_PIXELS, STAGES, stage_bytes
from algosel.algorithms.cuda.gradients.weight_job import STEP_BYTES, Job, WeightGemm
from algosel.algorithms.cuda.gradients.weight_parts import Parts
from algosel.backends.cuda.program import Kernel, Launch, Pointer, Work
from algosel.backends.cuda.structs import divisors, extended, sides
from algosel.device import Device
from algosel.problem import Problem

_SHORTLIST = 8

_Work = namedtuple(
    "_Work",
    "h w c k pitch_c pitch_k group_k pixels part_pixels terms columns has_bias stride_h stride_w "
    "pad_h pad_w dilation_h dilation_w groups filter_tiles column_tiles tap_vectors s q p plane",
)


class Fit:
    tensor_slowdown: float = 2.32  # beside the tensor cores' peak
    # Cycles of a step, for each filter or term of a tile.
    read_cycles: float = 0.39  # that a warp reads from shared memory
    turned_read_cycles: float = 0.0624  # more, where it does so value by value
    copy_cycles: float = 1.05
    piece_cycles: float = 1.07  # for each four-byte piece in 16 bytes of a plane
    cache_cycles: float = 3.88
    narrow_cache_cycles: float = 4.16
    wait_cycles: float = 1290  # of a step, in one block
    tile_cycles: float = 136
    store_cycles: float = 0.193  # a sum
    memory_slowdown: float = 1.21
    launch_us: float = 0.176


@dataclass(frozen=True, slots=True)
class WeightTile:
    filters: int
    bn: int  # of a filter's terms
    warps: int
    blocks: int = 1  # to a multiprocessor, which sets the number of parts

    @property
    def id(self) -> str:
        return f"{self.filters}x{self.bn}-{self.warps}warps-{self.blocks}up"

    @property
    def warps_down(self) -> int:
        return 1 if self.filters < 64 else 2

    def shared_bytes(self, job: Job) -> int:
        return STAGES * (stage_bytes(job.dy, self.filters) + stage_bytes(job.x, self.bn))

    def registers(self, precision: str) -> int:
        sums = self.filters * self.bn // (32 * self.warps)
        return 2 * sums + 104 if precision == "fp32" else sums + 88


_SIZES = (
    *((16, 64, 4), (16, 192, 4), (32, 64, 4), (32, 128, 4), (32, 320, 4)),
    *((64, 64, 4), (64, 128, 4), (64, 192, 8), (64, 256, 8), (128, 64, 4), (128, 128, 8), (128, 192, 8)),
)


def _job(problem: Problem, device: Device) -> Job:
    merged = weight_job.merged_groups(problem, 16, 64)
    x = weight_job.rows(problem, input_pixels(problem), problem.c, merged)
    if is_pointwise(problem):
        x = pixel_steps.source(problem, problem.c, merged)
    sources, pitch = (x, pixel_steps.source(problem, problem.k, merged)), packed_channels(x.width, problem)
    return weight_job.job_of(problem, sources, pitch, device, most_part_pixels=MOST_PART_PIXELS)


def _terms(job: Job) -> int:
    """In a filter, with its padding."""
    return job.taps * job.layout.pitch


def _is_narrow(problem: Problem, job: Job) -> bool:
    return job.taps > 1 and job.x.pitch * problem.element_bytes < 128


def _tiles(job: Job, tile: WeightTile) -> int:
    return job.groups * ceil_div(job.dy.width, tile.filters) * ceil_div(_terms(job), tile.bn)


def _resident(problem: Problem, job: Job, tile: WeightTile, device: Device) -> int:
    return resident_blocks(device, 32 * tile.warps, tile.shared_bytes(job), tile.registers(problem.precision))


def _part_pixels(problem: Problem, job: Job, tile: WeightTile, device: Device) -> int:
    wanted_parts = tile.blocks * device.processors // _tiles(job, tile)
    return pixel_steps.part_pixels(problem, job, wanted_parts)


def _step_cycles(problem: Problem, job: Job, tile: WeightTile, device: Device) -> float:
    """Of a multiprocessor."""
    size, products = problem.element_bytes, 3 if problem.precision == "fp32" else 1
    tensor_us = (
        tile.filters * tile.bn * STEP_BYTES * products * device.processors / device.tensor_flops_per_us
    )
    x_cache = Fit.narrow_cache_cycles if _is_narrow(problem, job) else Fit.cache_cycles
    shared = cache = 0.0
    for source, width, whole, readers, cache_cycles in (
        (job.dy, tile.filters, job.dy.width, tile.warps // tile.warps_down, Fit.cache_cycles),
        (job.x, tile.bn, _terms(job), tile.warps_down, x_cache),
    ):
        used = whole / ceil_div(whole, width)
        read = Fit.read_cycles + Fit.turned_read_cycles * (size == 4 and not source.planar)
        copy = (
            Fit.piece_cycles * 16 / (pixel_steps.piece(problem) * size) * used
            if source.planar
            else Fit.copy_cycles * width
        )
        shared += readers * width * read + copy
        cache += used * cache_cycles
    return hypot(Fit.tensor_slowdown * tensor_us * device.clock_mhz, shared, cache)


def _product_cost(problem: Problem, job: Job, tile: WeightTile, part_pixels: int, device: Device) -> Cost:
    pixels, most_resident = job.pixels, _resident(problem, job, tile, device)
    parts, tiles = ceil_div(pixels, part_pixels), _tiles(job, tile)
    turns = ceil_div(tiles * parts, device.processors)
    resident = min(turns, most_resident)
    steps = ceil_div(min(part_pixels, pixels) * problem.element_bytes, STEP_BYTES)
    busy = _step_cycles(problem, job, tile, device)
    step = hypot(busy, Fit.wait_cycles / resident)
    ends = Fit.tile_cycles / resident + Fit.store_cycles * job.groups * job.dy.width * _terms(job) / tiles
    compute_us = turns * (steps * step + ends) / device.clock_mhz
    moved = weight_job.moved_bytes(problem, job)
    memory_us = Fit.memory_slowdown * transfer_us(moved, device)
    flops = 2 * tiles * tile.filters * tile.bn * pixels
    pieces = job.dy.planar * pixel_steps.piece(problem) * problem.element_bytes
    ends_share = ends / (steps * step + ends)
    return Cost(
        flops=flops * (3 if problem.precision == "fp32" else 1),
        bytes=moved,
        tiles=tiles * parts,
        waves=tiles * parts / (most_resident * device.processors),
        fill=problem.flops * job.share(problem) / flops,
        compute_us=compute_us,
        memory_us=memory_us,
        latency_us=Fit.launch_us,
        time_us=Fit.launch_us + overlapped(compute_us, memory_us),
        details=(steps, resident, turns, parts, pieces, busy / step, ends_share, job.layout.merged),
    )


class ImplicitGemmMmaWgrad(WeightGemm[WeightTile]):
    name = "implicit_gemm_mma_wgrad"
    scope = WEIGHT_GRAD_2D
    detail_names = (
        *("passes_share", "steps", "resident_blocks", "turns", "parts", "piece_bytes"),
        *("busy_share", "ends_share", "merged_groups"),
    )

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return NEEDS_TENSOR_CORES if device.arch < 80 else weight_job.size_refusal(problem)

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        job, costed = _job(problem, device), {}
        packs = weight_job.packing_passes(problem, job, device)
        for filters, bn, warps in _SIZES:
            tile = WeightTile(filters, bn, warps)
            if filters >= max(17, 2 * job.dy.width) or bn >= max(65, 2 * _terms(job)):
                continue
            if tile.shared_bytes(job) > device.shared_bytes or tile.registers(problem.precision) >= 256:
                continue
            for blocks in range(1, max(2, _resident(problem, job, tile, device)) + 1):
                tile = WeightTile(filters, bn, warps, blocks)
                part_pixels = _part_pixels(problem, job, tile, device)
                if (filters, bn, part_pixels) not in costed:
                    product = _product_cost(problem, job, tile, part_pixels, device)
                    parts = job.stored_parts(ceil_div(job.pixels, part_pixels))
                    cost = weight_job.whole_cost(product, problem, job, parts, packs, device)
                    costed[filters, bn, part_pixels] = Candidate(self, tile, cost)
        return sorted(costed.values(), key=attrgetter("cost.time_us"))[:_SHORTLIST]

    def job(self, problem: Problem, tile: WeightTile, device: Device) -> Job:
        return _job(problem, device)

    def parts(self, problem: Problem, job: Job, tile: WeightTile, device: Device) -> Parts:
        return job.stored_parts(ceil_div(job.pixels, _part_pixels(problem, job, tile, device)))

    def launch(
        self, problem: Problem, job: Job, tile: WeightTile, chunk: Gemm, at: list[Pointer], device: Device
    ) -> tuple[Launch, int]:
        kernel = Kernel.of(
            ImplicitGemmMmaWgrad.name,
            **element_defines(problem),
            **weight_job.rank_defines(problem),
            BM=tile.filters,
            BN=tile.bn,
            WARPS_DOWN=tile.warps_down,
            THREADS=32 * tile.warps,
            STAGES=STAGES,
            BLOCKS_PER_SM=_resident(problem, job, tile, device),
            DY_PIECE=job.dy.planar * pixel_steps.piece(problem),
            X_PIECE=job.x.planar * pixel_steps.piece(problem),
            NARROW=_is_narrow(problem, job),
        )
        pixels, part_pixels = chunk.n * chunk.output_pixels, _part_pixels(problem, job, tile, device)
        layout, terms = job.layout, _terms(job)
        work = _Work(
            h=chunk.h,
            w=chunk.w,
            c=job.groups * job.x.pitch,
            k=job.groups * job.dy.pitch,
            pitch_c=job.x.pitch,
            pitch_k=job.dy.pitch,
            group_k=job.dy.width,
            pixels=pixels,
            part_pixels=part_pixels,
            terms=terms,
            columns=layout.columns,
            has_bias=int(problem.bias),
            **sides(stride=problem.stride, pad=chunk.pad, dilation=problem.dilation),
            **divisors(groups=job.groups, filter_tiles=ceil_div(job.dy.width, tile.filters)),
            **divisors(
                column_tiles=ceil_div(terms, tile.bn), tap_vectors=layout.pitch * problem.element_bytes // 16
            ),
            **divisors(s=problem.s, q=chunk.q, p=chunk.p, plane=job.dy.pixels),
        )
        tiles, parts = _tiles(job, tile), ceil_div(pixels, part_pixels)
        flops = 2 * tiles * tile.filters * tile.bn * pixels * (3 if problem.precision == "fp32" else 1)
        moved = weight_job.moved_bytes(problem, job)
        return Launch(
            kernel,
            grid=(tiles * parts, 1, 1),
            threads=32 * tile.warps,
            arguments=(
                *at,
                work if problem.rank == 2 else extended(work, depth=weight_job.depth_argument(chunk)),
            ),
            shared_bytes=tile.shared_bytes(job),
            work=Work(flops, moved + parts * layout.part_bytes(problem), tensor_cores=True),
        ), parts


class ImplicitGemmMma3dWgrad(ImplicitGemmMmaWgrad):
    name = "implicit_gemm_mma_3d_wgrad"
    scope = WEIGHT_GRAD_3D
