"""How Hopper's weight gradient reads its operands, and cuts filters into tiles and pixels into parts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from algosel.algorithms.contract import ceil_div, round_up
from algosel.algorithms.cuda.common import SHARED_RESERVED_BYTES, is_pointwise
from algosel.algorithms.cuda.gemm.job import (
    SLAB_ROWS,
    STAGING_BYTES,
    Gemm,
    input_pixels,
    output_pixels,
)
from algosel.algorithms.cuda.gradients import weight_job
from algosel.algorithms.cuda.gradients.weight_job import LEAST_PART_STEPS, STEP_BYTES, Job
from algosel.algorithms.cuda.gradients.weight_parts import Parts
from algosel.device import Device
from algosel.problem import Problem

HALO_PIXELS = 8
_HEAD_BYTES = 1024
_MOST_STAGES = 12
_WIDTHS = {  # bn, by bm
    64: (16, 32, 64, 128),
    128: (16, 32, 64, 96, 128, 192, 256),
    192: (16, 32, 48, 64, 96, 128, 160, 192),
    256: (16, 32, 64, 96, 128),
    384: (64, 96),
    576: (16, 32, 48, 64),
}
_PAIRED_WIDTHS = _WIDTHS | {960: (16, 32)}  # where two boxes with halos make a slab


@dataclass(frozen=True, slots=True)
class Tile:
    bm: int  # of a filter's terms
    bn: int  # filters
    box: int  # channels of x in one load
    taps: int  # that one load serves: one, or a whole filter row
    planar: int  # 1 if dy is read by planes
    blocks: int = 1  # that share a multiprocessor
    parts: int = 1  # of a chunk's pixels

    @property
    def id(self) -> str:
        marks = "-halo" * (self.taps > 1) + "-planar" * self.planar
        return f"{self.bm}x{self.bn}-box{self.box}-{self.blocks}up-{self.parts}parts{marks}"

    @property
    def consumers(self) -> int:
        """Warpgroups that multiply."""
        return 3 if self.bm % 3 == 0 else min(2, self.bm // SLAB_ROWS)

    @property
    def dy_box(self) -> int:
        return self.bn if self.planar or self.bn <= 32 else 64

    @property
    def by_lines(self) -> bool:
        """Whether each line of dy's planes is padded to whole steps, as a halo needs."""
        return self.taps > 1 and self.planar > 0

    @property
    def x_boxes(self) -> int:
        return self.bm // self.taps // self.box

    @property
    def stage_bytes(self) -> int:
        x_box_bytes = STEP_BYTES * (self.box + HALO_PIXELS * (self.taps > 1))
        return self.x_boxes * x_box_bytes + STEP_BYTES * round_up(self.bn, self.dy_box)

    def registers(self, through_registers: bool) -> int:
        slabs, strips = self.bm // SLAB_ROWS // self.consumers, ceil_div(self.bn, 64 * self.consumers)
        return slabs * (self.bn // 2 + 16 * through_registers) + 2 * strips + 28

    def most_blocks(self, through_registers: bool) -> int:
        """Whose registers fit a multiprocessor, each quarter of which has its own."""
        return 4 * (512 // round_up(self.registers(through_registers), 8)) // (4 * self.consumers + 1)

    def stages(self, device: Device) -> int:
        room = (device.shared_bytes + SHARED_RESERVED_BYTES) // self.blocks - SHARED_RESERVED_BYTES
        return min(_MOST_STAGES, (room - _HEAD_BYTES) // self.stage_bytes)


class Schedule(NamedTuple):
    """Of one chunk."""

    line: int  # the pixels that stand for an output line
    steps: int
    part_steps: int
    parts: int
    tap_boxes: int
    boxes: int  # in a filter
    row_tiles: int
    filter_tiles: int
    stages: int

    def shared_bytes(self, tile: Tile) -> int:
        return _HEAD_BYTES + max(self.stages * tile.stage_bytes, tile.consumers * STAGING_BYTES)


def through_registers(problem: Problem, job: Job) -> bool:
    return problem.element_bytes == 4 and not job.x.planar


def job_of(problem: Problem, planar: bool, device: Device) -> Job:
    merged, pixels = weight_job.merged_groups(problem, 64, 64), output_pixels(problem)
    x = weight_job.rows(problem, input_pixels(problem), problem.c, merged, whole_lines=True)
    dy = weight_job.rows(problem, pixels, problem.k, merged, whole_lines=True)
    if planar:
        dy = weight_job.planes(problem, pixels, problem.k, merged, not _has_planes(problem))
        if problem.layout == "nchw" and is_pointwise(problem):
            x = weight_job.planes(problem, pixels, problem.c, merged, dy.is_copied)
    return weight_job.job_of(problem, (x, dy), x.width, device)


def _has_planes(problem: Problem) -> bool:
    """Whether TMA can read dy's as they lie."""
    return problem.layout == "nchw" and output_pixels(problem) * problem.element_bytes % 16 == 0


def planar_choices(problem: Problem) -> tuple[bool, ...]:
    if problem.element_bytes == 4:
        return (True,)
    return (False, True) if _has_planes(problem) else (False,)


def _halo_line(problem: Problem, chunk: Gemm) -> int:
    """An output line, padded to the input under it. Neighbouring lines share their zeros."""
    return chunk.q + max(0, problem.span[-1] - 1 - min(chunk.pad[-1], chunk.pad_after[-1]))


def _halo_pays(problem: Problem, job: Job) -> bool:
    if problem.stride[-1] > 1 or not 0 < problem.span[-1] - 1 <= HALO_PIXELS or problem.pad_after[-1] >= 120:
        return False
    q, size = job.chunk.q, problem.element_bytes
    if not job.dy.planar:
        return _halo_line(problem, job.chunk) <= 1.3 * q
    has_lines = problem.rank == 3 and size == 2 and q * size % 16 == 0
    return has_lines and round_up(q, STEP_BYTES // size) <= 1.35 * q


def _halo_box(problem: Problem, job: Job) -> int:
    """A 3-D filter has enough rows to fill slabs with pairs of narrow boxes."""
    return 32 if problem.rank == 3 and 0 < job.x.width % 64 <= 32 else 64


def _box(problem: Problem, job: Job) -> int:
    """The widest that pads a tap's channels little."""
    if job.x.planar or problem.element_bytes == 4:
        return 64 if job.x.planar else 32
    width = job.x.width
    least = round_up(width, 16) if job.taps > 1 or width <= 32 else round_up(width, 64)
    return next(each for each in (64, 32, 16) if round_up(width, each) <= 1.4 * least)


def _steps(problem: Problem, chunk: Gemm, tile: Tile) -> tuple[int, int]:
    """With the pixels that stand for an output line."""
    step, q, pixels = STEP_BYTES // problem.element_bytes, chunk.q, chunk.output_pixels
    if tile.taps == 1:
        return chunk.n * ceil_div(pixels, step) if tile.planar else ceil_div(chunk.n * pixels, step), q
    lines, line = chunk.n * pixels // q, _halo_line(problem, chunk)
    return lines * ceil_div(q, step) if tile.planar else ceil_div(lines * line, step), line


def schedule_of(problem: Problem, job: Job, tile: Tile, chunk: Gemm, device: Device) -> Schedule:
    steps, line = _steps(problem, chunk, tile)
    part_steps = ceil_div(max(steps, _steps(problem, job.chunk, tile)[0]), tile.parts)
    tap_boxes = ceil_div(job.x.width, tile.box)
    boxes = tap_boxes * job.taps // tile.taps
    tiles = ceil_div(boxes, tile.x_boxes), ceil_div(job.dy.width, tile.bn)
    stages = min(tile.stages(device), max(2, part_steps))
    return Schedule(line, steps, part_steps, ceil_div(steps, part_steps), tap_boxes, boxes, *tiles, stages)


def parts_of(problem: Problem, job: Job, tile: Tile) -> Parts:
    parts, taps = job.stored_parts(tile.parts), job.taps
    if parts.number == parts.merged == 1 and (taps == 1 or problem.weight_layout == "nhwc"):
        return Parts(0, taps * parts.pitch, parts.pitch)
    return parts


def _shapes(problem: Problem, job: Job) -> Iterator[Tile]:
    """Those that the filters fill fairly well."""
    loads, filters = [(_box(problem, job), 1)], job.dy.width
    if _halo_pays(problem, job):
        loads.append((_halo_box(problem, job), problem.s))
    for box, taps in loads:
        rows = round_up(round_up(job.x.width, box) * job.taps, SLAB_ROWS)
        for bm, widths in (_PAIRED_WIDTHS if taps > 1 and box < SLAB_ROWS else _WIDTHS).items():
            if bm // SLAB_ROWS % taps or round_up(rows, bm) > 1.35 * rows:
                continue
            least = min(round_up(filters, bn) for bn in (32, 64, *widths))
            for bn in widths:
                if round_up(filters, bn) <= 1.35 * least and 4 * bn >= min(filters, 256):
                    yield Tile(bm, bn, box, taps, job.dy.planar)


def _fills(
    shape: Tile, tiles: int, steps: int, most_blocks: int, device: Device
) -> Iterator[tuple[int, float]]:
    """Blocks that share a multiprocessor, and how often to fill the GPU with them."""
    yield 1, 1.0
    if steps * tiles < 16 * device.processors:
        yield 1, 0.5
    elif device.processors // tiles * tiles < 0.9 * device.processors:
        yield from ((1, 2.0), (1, 3.0), (1, 4.0))
    if most_blocks > 1 and 6 * shape.stage_bytes < device.shared_bytes - 4 * _HEAD_BYTES:
        yield from ((2, 1.0), (2, 2.0))


def plausible(problem: Problem, job: Job, device: Device) -> Iterator[tuple[Tile, Schedule]]:
    for shape in _shapes(problem, job):
        most_blocks = shape.most_blocks(through_registers(problem, job))
        if shape.stages(device) < 3 or not (most_blocks or shape.consumers == 2):
            continue
        whole = schedule_of(problem, job, shape, job.chunk, device)
        tiles, seen = job.groups * whole.row_tiles * whole.filter_tiles, set()
        most = min(ceil_div(whole.steps, LEAST_PART_STEPS), job.most_parts)
        for blocks, fill in _fills(shape, tiles, whole.steps, most_blocks, device):
            part_steps = ceil_div(whole.steps, max(1, min(most, int(fill * device.processors / tiles))))
            parts = ceil_div(whole.steps, part_steps)
            if (blocks, parts) not in seen:
                seen.add((blocks, parts))
                tile = Tile(shape.bm, shape.bn, shape.box, shape.taps, int(shape.planar), blocks, parts)
                yield tile, schedule_of(problem, job, tile, job.chunk, device)
