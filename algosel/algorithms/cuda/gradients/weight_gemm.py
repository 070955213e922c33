"""The weight gradient as a matrix product on mma.sync, whose long sums over the pixels are cut into parts."""

from collections import namedtuple
from dataclasses import dataclass
from math import hypot
from operator import attrgetter
from typing import Any, NamedTuple

from algosel.algorithms.contract import WEIGHT_GRAD_2D, Algorithm, Candidate, Cost, ceil_div
from algosel.algorithms.cuda.common import (
    NEEDS_TENSOR_CORES,
    cache_rate,
    element_defines,
    resident_blocks,
    transfer_us,
)
from algosel.algorithms.cuda.gemm import packing
from algosel.algorithms.cuda.gemm.job import MOST_ROWS, even_chunk, packed_channels
from algosel.algorithms.cuda.gemm.packing import Packing
from algosel.algorithms.cuda.gemm.passes import Passes, with_passes
from algosel.algorithms.cuda.gradients.weight_parts import Parts
from algosel.backends.cuda.program import INPUT, OUTPUT, SCRATCH, Kernel, Launch, Program, Work, aligned
from algosel.backends.cuda.structs import Struct, divisors, sides
from algosel.device import Device
from algosel.problem import Problem

_STAGES = 3
_STEP_BYTES = 128  # the pixels of a step, times the bytes of an element
_MOST_PART_PIXELS = 32768  # tensor cores truncate as they add
_LEAST_PART_STEPS = 4
_NARROW = 16  # groups are merged until they have this many channels and filters
_SHORTLIST = 8

_Work = namedtuple(
    "_Work",
    "h w c k pitch_c pitch_k group_k pixels part_pixels terms columns has_bias "
    "stride_h stride_w pad_h pad_w dilation_h dilation_w groups filter_tiles column_tiles tap_vectors s q p",
)


class Fit:
    tensor_slowdown: float = 1.5  # beside the tensor cores' peak
    shared_cycles: float = 0.008  # a byte that a warp reads or a copy writes
    wait_cycles: float = 600  # of a step, in one block
    tile_cycles: float = 1500
    launch_us: float = 1.2


@dataclass(frozen=True, slots=True)
class WeightTile:
    filters: int
    bn: int  # of a filter's terms
    warps: int
    waves: int = 1  # of blocks, which sets the number of parts

    @property
    def id(self) -> str:
        return f"{self.filters}x{self.bn}-{self.warps}warps-{self.waves}waves"

    @property
    def warps_down(self) -> int:
        return 1 if self.filters < 64 else 2

    @property
    def shared_bytes(self) -> int:
        return _STAGES * _STEP_BYTES * (self.filters + self.bn + 2 * 8)  # each row is padded by 8 elements

    def registers(self, precision: str) -> int:
        sums = self.filters * self.bn // (32 * self.warps)
        return 2 * sums + 104 if precision == "fp32" else sums + 88


_SIZES = (
    *((16, 64, 4), (16, 192, 4), (32, 64, 4), (32, 128, 4), (32, 320, 4)),
    *((64, 64, 4), (64, 128, 4), (64, 192, 8), (128, 64, 4), (128, 128, 8), (128, 192, 8)),
)


class _Job(NamedTuple):
    """The problem as the kernel sees it, a chunk of images at a time."""

    merged: int  # neighbouring groups that count as one; only the blocks on its diagonal are kept
    images: int
    x: Packing
    dy: Packing
    terms: int  # in a filter, with its padding


def _merged(problem: Problem) -> int:
    """The fewest groups that fill a tile's side, and better still whole vectors, so that none is packed."""
    narrowest, vector = min(problem.group_c, problem.group_k), 16 // problem.element_bytes
    widest = max(problem.group_c, problem.group_k)
    counts = [
        each
        for each in range(1, _NARROW + 1)
        if problem.groups % each == 0 and (each == 1 or each * widest <= 64)
    ]
    return min(
        counts,
        key=lambda each: (
            bool(each * problem.group_c % vector or each * problem.group_k % vector),
            -min(each * narrowest, _NARROW),
            each,
        ),
    )


def _job(problem: Problem, device: Device) -> _Job:
    merged = _merged(problem)

    def packed(images: int, pixels: int, channels: int) -> Packing:
        width, plane = merged * channels, pixels if problem.layout == "nchw" else 1
        pitch = packed_channels(width, problem)
        return Packing(problem.precision, images * pixels, problem.groups // merged, width, pitch, plane)

    operands = (problem.h * problem.w, problem.group_c), (problem.p * problem.q, problem.group_k)
    image_bytes = sum(packed(1, *each).packed_bytes for each in operands)
    most = MOST_ROWS // 2 // max(pixels * ceil_div(max(problem.c, problem.k), 512) for pixels, _ in operands)
    if image_bytes:  # the other half is for the parts
        most = min(most, device.workspace_limit // 2 // image_bytes)
    images = even_chunk(problem.n, most)
    x, dy = (packed(images, *each) for each in operands)
    return _Job(merged, images, x, dy, problem.r * problem.s * x.pitch)


def _tiles(job: _Job, tile: WeightTile) -> int:
    return job.x.groups * ceil_div(job.dy.group_c, tile.filters) * ceil_div(job.terms, tile.bn)


def _resident(problem: Problem, tile: WeightTile, device: Device) -> int:
    return resident_blocks(device, 32 * tile.warps, tile.shared_bytes, tile.registers(problem.precision))


def _part_pixels(problem: Problem, job: _Job, tile: WeightTile, device: Device) -> int:
    step = _STEP_BYTES // problem.element_bytes
    places = tile.waves * _resident(problem, tile, device) * device.processors
    steps = ceil_div(job.dy.rows, step * max(1, places // _tiles(job, tile)))
    return min(_MOST_PART_PIXELS, step * max(_LEAST_PART_STEPS, steps))


def _parts(problem: Problem, job: _Job, part_pixels: int) -> Parts:
    whole, left = divmod(problem.n, job.images)
    number = whole * ceil_div(job.dy.rows, part_pixels) + ceil_div(left * problem.p * problem.q, part_pixels)
    return Parts(number, job.terms + 4 * problem.bias, job.x.pitch, job.merged)


def _flops(job: _Job, tile: WeightTile, pixels: int) -> int:
    return 2 * _tiles(job, tile) * tile.filters * tile.bn * pixels


def _cost(problem: Problem, job: _Job, tile: WeightTile, device: Device) -> Cost:
    size, products = problem.element_bytes, 3 if problem.precision == "fp32" else 1
    part_pixels, most_resident = _part_pixels(problem, job, tile, device), _resident(problem, tile, device)
    blocks = _tiles(job, tile) * ceil_div(job.dy.rows, part_pixels)
    turns, steps = (
        ceil_div(blocks, device.processors),
        ceil_div(min(part_pixels, job.dy.rows) * size, _STEP_BYTES),
    )

    tensor_us = (
        tile.filters * tile.bn * _STEP_BYTES * products * device.processors / device.tensor_flops_per_us
    )
    read = tile.filters * (tile.warps // tile.warps_down + 1) + tile.bn * (tile.warps_down + 1)
    loaded = min(tile.filters, job.dy.pitch) + min(tile.bn, job.terms)
    step = hypot(
        Fit.tensor_slowdown * tensor_us * device.clock_mhz,
        Fit.shared_cycles * read * _STEP_BYTES,
        loaded * _STEP_BYTES * device.processors * device.clock_mhz / cache_rate(device) / 2,
        Fit.wait_cycles / min(turns, most_resident),
    )
    compute_us = turns * (steps * step + Fit.tile_cycles) / device.clock_mhz
    moved = (problem.input_bytes + problem.output_bytes) * job.images // problem.n
    memory_us, flops = transfer_us(moved, device), _flops(job, tile, job.dy.rows)
    parts = _parts(problem, job, part_pixels)
    product = Cost(
        flops=flops * products,
        bytes=moved,
        tiles=blocks,
        waves=blocks / (most_resident * device.processors),
        fill=problem.flops * job.images / problem.n / flops,
        compute_us=compute_us,
        memory_us=memory_us,
        latency_us=Fit.launch_us,
        time_us=Fit.launch_us + hypot(compute_us, memory_us),
        details=(steps, min(turns, most_resident), parts.number),
    )
    chunks = ceil_div(problem.n, job.images)
    return with_passes(product, chunks, _passes(problem, job, chunks, parts.passes(problem, device), device))


def _passes(problem: Problem, job: _Job, chunks: int, adding: Passes, device: Device) -> Passes:
    copied = [each for each in (job.x, job.dy) if each.needed]
    if not copied:
        return adding
    blocks, moved = (chunks * sum(map(attrgetter(name), copied)) for name in ("blocks", "moved_bytes"))
    busy_us, latency_us = packing.times_us(blocks, moved, problem, device)
    scratch_bytes = sum(aligned(each.packed_bytes) for each in copied)
    packs = Passes(chunks, moved, busy_us, chunks * latency_us, scratch_bytes, blocks)
    return packs.and_then(adding)


class ImplicitGemmMmaWgrad(Algorithm[WeightTile, Program]):
    name = "implicit_gemm_mma_wgrad"
    family = "implicit_gemm"
    scope = WEIGHT_GRAD_2D
    detail_names = "passes_share", "steps", "resident_blocks", "parts"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if device.arch < 80:
            return NEEDS_TENSOR_CORES
        planes = problem.h * problem.w, problem.p * problem.q
        width = ceil_div(max(problem.c, problem.k), 512)
        packed_weights = problem.k * (problem.r * problem.s * max(64, problem.group_c + 8) + 4)
        if max(max(planes) * width, packed_weights, 16 * problem.c) > MOST_ROWS // 2:
            return "one image or the weights are too large for 32-bit tile indices"
        return None

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        job, costed = _job(problem, device), {}
        for filters, bn, warps in _SIZES:
            if filters >= max(17, 2 * job.dy.group_c) or bn >= max(65, 2 * job.terms):
                continue
            for tile in WeightTile(filters, bn, warps, 1), WeightTile(filters, bn, warps, 2):
                fits = tile.shared_bytes <= device.shared_bytes
                launch = filters, bn, _part_pixels(problem, job, tile, device)
                if fits and tile.registers(problem.precision) < 256 and launch not in costed:
                    costed[launch] = Candidate(self, tile, _cost(problem, job, tile, device))
        return sorted(costed.values(), key=attrgetter("cost.time_us"))[:_SHORTLIST]

    def plan(self, problem: Problem, config: WeightTile, device: Device) -> Program:
        job = _job(problem, device)
        part_pixels = _part_pixels(problem, job, config, device)
        parts = _parts(problem, job, part_pixels)
        x_at = parts.stored_bytes(problem)
        dy_at = x_at + aligned(job.x.packed_bytes)
        operands = (
            (job.x, INPUT, problem.input_bytes // problem.n, SCRATCH + x_at),
            (job.dy, OUTPUT, problem.output_bytes // problem.n, SCRATCH + dy_at),
        )
        steps, written = [], 0
        for first in range(0, problem.n, job.images):
            images = min(job.images, problem.n - first)
            copies = [
                (each._replace(rows=each.rows // job.images * images), start + first * image_bytes, to)
                for each, start, image_bytes, to in operands
            ]
            if needed := [each for each in copies if each[0].needed]:
                steps.append(packing.launch(*needed))
            pointers = [to if each.needed else source for each, source, to in copies]
            pointers.append(SCRATCH + written * parts.part_bytes(problem))
            pixels = images * problem.p * problem.q
            work = _work(problem, job, config, pixels, part_pixels, parts.columns)
            steps.append(self._launch(problem, job, config, (*pointers, work), device))
            written += ceil_div(pixels, part_pixels)
        return Program(
            steps=(*steps, parts.launch(problem)), scratch_bytes=dy_at + aligned(job.dy.packed_bytes)
        )

    def _launch(
        self, problem: Problem, job: _Job, tile: WeightTile, arguments: tuple[Any, ...], device: Device
    ) -> Launch:
        work = arguments[-1]
        kernel = Kernel.of(
            self.name,
            **element_defines(problem),
            BM=tile.filters,
            BN=tile.bn,
            WARPS_DOWN=tile.warps_down,
            WARPS_ACROSS=tile.warps // tile.warps_down,
            STAGES=_STAGES,
            BLOCKS_PER_SM=_resident(problem, tile, device),
        )
        flops = _flops(job, tile, work.pixels) * (3 if problem.precision == "fp32" else 1)
        moved = (problem.input_bytes + problem.output_bytes) * work.pixels / problem.terms
        return Launch(
            kernel,
            grid=(_tiles(job, tile) * ceil_div(work.pixels, work.part_pixels), 1, 1),
            threads=32 * tile.warps,
            arguments=arguments,
            shared_bytes=tile.shared_bytes,
            work=Work(flops, moved, tensor_cores=True),
        )


def _work(
    problem: Problem, job: _Job, tile: WeightTile, pixels: int, part_pixels: int, columns: int
) -> Struct:
    return _Work(
        h=problem.h,
        w=problem.w,
        c=job.x.groups * job.x.pitch,
        k=job.dy.groups * job.dy.pitch,
        pitch_c=job.x.pitch,
        pitch_k=job.dy.pitch,
        group_k=job.dy.group_c,
        pixels=pixels,
        part_pixels=part_pixels,
        terms=job.terms,
        columns=columns,
        has_bias=int(problem.bias),
        **sides(stride=problem.stride, pad=problem.pad, dilation=problem.dilation),
        **divisors(groups=job.x.groups, filter_tiles=ceil_div(job.dy.group_c, tile.filters)),
        **divisors(column_tiles=ceil_div(job.terms, tile.bn), tap_vectors=job.x.group_vectors),
        **divisors(s=problem.s, q=problem.q, p=problem.p),
    )
