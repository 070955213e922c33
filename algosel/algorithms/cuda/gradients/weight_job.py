"""What the weight gradient's matrix products share: merged groups, packed operands, chunks and parts."""

from abc import abstractmethod
from typing import NamedTuple

from algosel.algorithms.contract import Algorithm, ConfigT, Cost, ceil_div
from algosel.algorithms.cuda.gemm import packing
from algosel.algorithms.cuda.gemm.job import MOST_ROWS, even_chunk, packed_channels
from algosel.algorithms.cuda.gemm.packing import Packing
from algosel.algorithms.cuda.gemm.passes import Passes, with_passes
from algosel.algorithms.cuda.gradients.weight_parts import Parts
from algosel.backends.cuda.program import INPUT, OUTPUT, SCRATCH, Launch, Pointer, Program, aligned
from algosel.device import Device
from algosel.problem import Problem

STEP_BYTES = 128  # the pixels of a step, times the bytes of an element
LEAST_PART_STEPS = 3


class Source(NamedTuple):
    """x or dy as a kernel reads it: with a row for each pixel, or with a plane for each channel."""

    image: Packing  # of one
    width: int  # a merged group's channels
    planar: bool

    @property
    def pitch(self) -> int:
        """In channels, from one merged group to the next."""
        return self.width if self.planar else self.image.pitch

    def of(self, images: int) -> Packing:
        return self.image._replace(rows=images * self.image.rows)


def rows(problem: Problem, pixels: int, channels: int, merged: int, whole_lines: bool = False) -> Source:
    """`channels` are those of all groups; `whole_lines` is as in `packed_channels`."""
    groups, plane = problem.groups // merged, pixels if problem.layout == "nchw" else 1
    width = channels // groups
    is_copied = plane > 1 or packed_channels(width, problem) > width
    pitch = packed_channels(width, problem, whole_lines and is_copied)
    return Source(Packing(problem.precision, pixels, groups, width, pitch, plane), width, False)


def planes(problem: Problem, pixels: int, channels: int, merged: int, pitch: int) -> Source:
    """`pitch` is the pixels of a plane with its padding."""
    image = Packing(
        problem.precision, channels, 1, pixels, pitch, channels if problem.layout == "nhwc" else 1
    )
    return Source(image, channels // problem.groups * merged, True)


class Job(NamedTuple):
    merged: int  # neighbouring groups that count as one; only the blocks on its diagonal are kept
    groups: int  # after that
    images: int  # in a chunk
    x: Source
    dy: Source


def job_of(problem: Problem, merged: int, x: Source, dy: Source, device: Device) -> Job:
    most = MOST_ROWS // 2 // _image_indices(problem)
    if image_bytes := x.image.packed_bytes + dy.image.packed_bytes:  # the other half is for the parts
        most = min(most, device.workspace_limit // 2 // image_bytes)
    return Job(merged, problem.groups // merged, even_chunk(problem.n, most), x, dy)


def _image_indices(problem: Problem) -> int:
    """A bound on what one image adds to any 32-bit index."""
    pixels, channels = max(problem.h * problem.w, 2 * problem.p * problem.q + 64), max(problem.c, problem.k)
    return max(pixels * ceil_div(channels, 512), channels)


def size_refusal(problem: Problem) -> str | None:
    packed_weights = problem.k * (problem.r * problem.s * (problem.group_c + 128) + 4)
    if max(32 * _image_indices(problem), packed_weights) > MOST_ROWS // 2:
        return "one image or the weights are too large for 32-bit tile indices"
    return None


def merged_groups(problem: Problem, least: int, most: int) -> int:
    """The fewest that give a tile's sides `least` channels, and better still whole vectors, so that none is
    packed. Together they have at most `most` channels or filters."""
    narrowest, widest = sorted((problem.group_c, problem.group_k))
    vector = 16 // problem.element_bytes
    counts = [each for each in range(1, max(1, most // widest) + 1) if problem.groups % each == 0]
    return min(
        counts,
        key=lambda each: (
            bool(each * problem.group_c % vector or each * problem.group_k % vector),
            -min(each * narrowest, least),
            each,
        ),
    )


def chunk_sizes(problem: Problem, job: Job) -> list[int]:
    whole, left = divmod(problem.n, job.images)
    return [job.images] * whole + [left] * (left > 0)


def packing_passes(problem: Problem, job: Job, device: Device) -> Passes:
    copies = [job.x.of(job.images), job.dy.of(job.images)]
    return packing.passes(copies, ceil_div(problem.n, job.images), None, problem, device)


def whole_cost(
    product: Cost, problem: Problem, job: Job, parts: Parts, packs: Passes, device: Device
) -> Cost:
    """From that of one chunk's launch."""
    passes = packs.and_then(parts.passes(problem, device)) if parts.number else packs
    return with_passes(product, ceil_div(problem.n, job.images), passes)


class WeightGemm(Algorithm[ConfigT, Program]):
    """A subclass answers for one kernel on one chunk."""

    family = "implicit_gemm"

    @abstractmethod
    def job(self, problem: Problem, tile: ConfigT, device: Device) -> Job: ...

    @abstractmethod
    def parts(self, problem: Problem, job: Job, tile: ConfigT, device: Device) -> Parts:
        """Of all chunks. There are none if the kernel writes the gradient itself."""

    @abstractmethod
    def launch(
        self, problem: Problem, job: Job, tile: ConfigT, images: int, pointers: list[Pointer], device: Device
    ) -> tuple[Launch, int]:
        """On x, dy and the chunk's first part, with the number of parts that it writes."""

    def plan(self, problem: Problem, config: ConfigT, device: Device) -> Program:
        job = self.job(problem, config, device)
        parts = self.parts(problem, job, config, device)
        x_at = parts.stored_bytes(problem)
        dy_at = x_at + aligned(job.x.of(job.images).packed_bytes)
        operands = (
            (job.x, INPUT, problem.input_bytes // problem.n, SCRATCH + x_at),
            (job.dy, OUTPUT, problem.output_bytes // problem.n, SCRATCH + dy_at),
        )
        steps, written = [], 0
        for chunk, images in enumerate(chunk_sizes(problem, job)):
            first = chunk * job.images
            copies = [(each.of(images), start + first * size, to) for each, start, size, to in operands]
            if needed := [each for each in copies if each[0].needed]:
                steps.append(packing.launch(*needed))
            pointers = [to if each.needed else source for each, source, to in copies]
            pointers.append(SCRATCH + written * parts.part_bytes(problem))
            launch, count = self.launch(problem, job, config, images, pointers, device)
            steps.append(launch)
            written += count
        if parts.number:
            steps.append(parts.launch(problem))
        return Program(steps=tuple(steps), scratch_bytes=dy_at + aligned(job.dy.of(job.images).packed_bytes))
