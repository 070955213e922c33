"""Hopper's weight gradient: TMA loads, wgmma products, and sums that are cut into parts."""

from collections import namedtuple
from math import gcd, prod
from operator import attrgetter

from algosel.algorithms.contract import WEIGHT_GRAD_2D, WEIGHT_GRAD_3D, Candidate, ceil_div
from algosel.algorithms.cuda.common import element_defines
from algosel.algorithms.cuda.gemm.job import (
    MOST_TERMS,
    Gemm,
    Output,
    tile_refusal,
)
from algosel.algorithms.cuda.gradients import weight_job
from algosel.algorithms.cuda.gradients.weight_job import STEP_BYTES, Job, Source, WeightGemm
from algosel.algorithms.cuda.gradients.weight_parts import Parts
from algosel.algorithms.cuda.gradients.weight_wgmma import estimate, tiling
from algosel.algorithms.cuda.gradients.weight_wgmma.tiling import HALO_PIXELS, Schedule, Tile
from algosel.algorithms.cuda.wgmma.algorithm import unrolling_refusal
from algosel.backends.cuda.program import (
    BIAS,
    WEIGHT,
    Kernel,
    Launch,
    Pointer,
    TensorMap,
    Work,
)
from algosel.backends.cuda.structs import Struct, divisor, divisors, extended, sides
from algosel.device import Device
from algosel.problem import ELEMENT_BYTES, Problem

_SHORTLIST = 14

_Work = namedtuple(
    "_Work",
    "stages steps part_steps boxes x_box_bytes dy_box_bytes pointwise pitch_c pitch_k image_pixels "
    "bias_pitch stride_h stride_w pad_h pad_w dilation_h dilation_w row_tiles filter_tiles groups tap_boxes "
    "image_steps s q p",
)


def _plain_map(source: Source, at: Pointer, box: int, chunk: Gemm) -> TensorMap:
    """Of planes, or of a matrix with a row for each pixel."""
    size, pixels = ELEMENT_BYTES[source.precision], chunk.output_pixels
    step = STEP_BYTES // size
    if source.planar:
        pitch, channels = source.plane_pitch(pixels), source.channels
        dims, shape = (
            (pitch if source.is_copied else pixels, channels, chunk.n),
            (step, min(box, channels), 1),
        )
        return TensorMap(
            at, source.precision, dims, (pitch * size, channels * pitch * size), shape, STEP_BYTES
        )
    channels, rows = source.channels // source.width * source.pitch, chunk.n * pixels
    strides = channels * size, rows * channels * size
    return TensorMap(at, source.precision, (channels, rows, 1), strides, (box, step, 1), box * size)


def _input_map(problem: Problem, job: Job, tile: Tile, chunk: Gemm, line: int, at: Pointer) -> TensorMap:
    if chunk.pointwise:
        return _plain_map(job.x, at, tile.box, chunk)
    lower, (right, *others) = chunk.corners
    return TensorMap.unrolling(
        at,
        problem.precision,
        (job.groups * job.x.pitch, *reversed(chunk.inputs), chunk.n),
        box=(tile.box, STEP_BYTES // problem.element_bytes + HALO_PIXELS * (tile.taps > 1)),
        corners=(lower, (right + line - chunk.q, *others)),
        stride=problem.stride,
    )


def _gradient_map(job: Job, tile: Tile, chunk: Gemm, line: int, at: Pointer) -> TensorMap:
    """Under a halo, dy's lines end in zeros."""
    dy, p, q = job.dy, chunk.p, chunk.q
    if tile.taps == 1:
        return _plain_map(dy, at, tile.dy_box, chunk)
    size, planes = ELEMENT_BYTES[dy.precision], chunk.n * dy.channels
    if tile.planar:
        dims, box = (q, chunk.o * p, planes), (STEP_BYTES // size, 1, min(tile.dy_box, planes))
        return TensorMap(at, dy.precision, dims, (q * size, dy.pixels * size), box, STEP_BYTES)
    images, corners = (job.groups * dy.pitch, q, p, chunk.n * chunk.o), ((0, 0), (line - q, 0))
    return TensorMap.unrolling(at, dy.precision, images, (tile.dy_box, STEP_BYTES // size), corners, (1, 1))


def _output(problem: Problem, job: Job, tile: Tile, schedule: Schedule, parts: Parts) -> Output:
    pitch, result_bytes = schedule.tap_boxes * tile.box, 4 if parts.number else problem.element_bytes
    return Output(
        rows=job.taps * pitch,
        k=problem.k,
        group_k=job.dy.width,
        vector=gcd(16 // result_bytes, job.x.width),
        pixels=parts.columns,
        first_row=0,
        q=job.x.width,
        **divisors(image_rows=parts.columns, line_rows=pitch),
    )


class ImplicitGemmWgmmaWgrad(WeightGemm[Tile]):
    name = "implicit_gemm_wgmma_wgrad"
    scope = WEIGHT_GRAD_2D
    detail_names = "passes_share", *estimate.DETAILS

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if reason := unrolling_refusal(problem, problem.rank, device):
            return reason
        if problem.precision == "fp32":
            return "strict float32 needs both operands split in registers, which only mma.sync allows"
        return tile_refusal(problem) or weight_job.size_refusal(problem)

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        costed = []
        for planar in tiling.planar_choices(problem):
            job = tiling.job_of(problem, planar, device)
            packs = weight_job.packing_passes(problem, job, device)
            for tile, schedule in tiling.plausible(problem, job, device):
                product = estimate.product_cost(problem, job, tile, schedule, device)
                parts = tiling.parts_of(problem, job, tile)
                costed.append(
                    Candidate(self, tile, weight_job.whole_cost(product, problem, job, parts, packs, device))
                )
        return sorted(costed, key=attrgetter("cost.time_us"))[:_SHORTLIST]

    def job(self, problem: Problem, tile: Tile, device: Device) -> Job:
        return tiling.job_of(problem, bool(tile.planar), device)

    def parts(self, problem: Problem, job: Job, tile: Tile, device: Device) -> Parts:
        return tiling.parts_of(problem, job, tile)

    def launch(
        self, problem: Problem, job: Job, tile: Tile, chunk: Gemm, at: list[Pointer], device: Device
    ) -> tuple[Launch, int]:
        schedule, parts = (
            tiling.schedule_of(problem, job, tile, chunk, device),
            tiling.parts_of(problem, job, tile),
        )
        size, most_blocks = problem.element_bytes, tile.most_blocks(tiling.through_registers(problem, job))
        step = STEP_BYTES // size
        kernel = Kernel.of(
            ImplicitGemmWgmmaWgrad.name,
            **element_defines(problem),
            **weight_job.rank_defines(problem),
            BM=tile.bm,
            BN=tile.bn,
            X_BOX=tile.box,
            DY_BOX=tile.dy_box,
            TAPS=tile.taps,
            CONSUMERS=tile.consumers,
            BLOCKS_PER_SM=max(1, min(2, most_blocks)),
            X_PLANAR=job.x.planar,
            DY_PLANAR=tile.planar,
            SPARE_REGISTERS=not most_blocks,
            NCHW_OUTPUT=1,
            PADDED_LINES=1,
            FLOAT_OUTPUT=size == 2 and parts.number > 0,
            LONG_SUMS=schedule.part_steps * step > MOST_TERMS // 2,
        )
        x = _input_map(problem, job, tile, chunk, schedule.line, at[0])
        dy = _gradient_map(job, tile, chunk, schedule.line, at[1])
        image_pixels = chunk.q if tile.by_lines else chunk.output_pixels
        work = _Work(
            stages=schedule.stages,
            steps=schedule.steps,
            part_steps=schedule.part_steps,
            boxes=schedule.boxes,
            x_box_bytes=x.box[0] * x.box[1] * size,
            dy_box_bytes=prod(dy.box) * size,
            pointwise=int(chunk.pointwise),
            pitch_c=job.x.pitch,
            pitch_k=job.dy.pitch,
            image_pixels=schedule.line if tile.by_lines else image_pixels,
            bias_pitch=problem.bias * (parts.columns if parts.number else 1),
            **sides(stride=problem.stride, pad=chunk.pad, dilation=problem.dilation),
            **divisors(row_tiles=schedule.row_tiles, filter_tiles=schedule.filter_tiles, groups=job.groups),
            **divisors(tap_boxes=schedule.tap_boxes, image_steps=ceil_div(image_pixels, step)),
            **divisors(s=problem.s // tile.taps, q=schedule.line, p=chunk.p),
        )
        first_bias = at[2] + 4 * job.taps * parts.pitch * problem.bias
        results = (at[2], first_bias) if parts.number else (WEIGHT, BIAS)
        tiles = job.groups * schedule.row_tiles * schedule.filter_tiles
        argument: Struct = work
        if problem.rank == 3:
            wave_parts = min(schedule.parts, max(1, tile.blocks * device.processors // tiles))
            argument = extended(work, depth=weight_job.depth_argument(chunk), wave_parts=divisor(wave_parts))
        written = schedule.parts * parts.part_bytes(problem) if parts.number else problem.weight_bytes
        moved = weight_job.moved_bytes(problem, job) + written
        return Launch(
            kernel,
            grid=(tiles * schedule.parts, 1, 1),
            threads=128 * tile.consumers + (32 if most_blocks else 128),
            arguments=(x, dy, *results, argument, _output(problem, job, tile, schedule, parts)),
            shared_bytes=schedule.shared_bytes(tile),
            work=Work(2 * tiles * tile.bm * tile.bn * schedule.steps * step, moved, tensor_cores=True),
        ), schedule.parts


class ImplicitGemmWgmma3dWgrad(ImplicitGemmWgmmaWgrad):
    name = "implicit_gemm_wgmma_3d_wgrad"
    scope = WEIGHT_GRAD_3D
