"""What the weight gradient's matrix products share: merged groups, packed operands, chunks and parts."""

from abc import abstractmethod
from collections import namedtuple
from typing import NamedTuple

from algosel.algorithms.contract import Algorithm, ConfigT, Cost, round_up
from algosel.algorithms.cuda.gemm import packing
from algosel.algorithms.cuda.gemm.chunks import Chunks, aligned_chunks_of
from algosel.algorithms.cuda.gemm.job import (
    MOST_ROWS,
    Gemm,
    even_chunk,
    filter_taps,
    gemm_of,
    input_pixels,
    output_pixels,
    packed_channels,
)
from algosel.algorithms.cuda.gemm.packing import Packing
from algosel.algorithms.cuda.gemm.passes import Passes, with_passes
from algosel.algorithms.cuda.gradients.weight_parts import Parts
from algosel.backends.cuda.program import (
    INPUT,
    OUTPUT,
    SCRATCH,
    SCRATCH_ALIGNMENT,
    Launch,
    Pointer,
    Program,
    aligned,
)
from algosel.backends.cuda.structs import Struct, divisors
from algosel.device import Device
from algosel.problem import ELEMENT_BYTES, Problem

STEP_BYTES = 128  # the pixels of a step, times the bytes of an element
LEAST_PART_STEPS = 3
MOST_PLANE_PIXELS = MOST_ROWS // 32  # one copy on mma.sync reaches over 32 NCHW planes
_MOST_PARTS_BYTES = 1 << 32  # their sums are counted in an int32

_Depth = namedtuple("_Depth", "inputs taps stride pad dilation outputs plane_rows")


class Source(NamedTuple):
    """x or dy as a kernel reads it: with a row for each pixel, or with a plane for each channel."""

    precision: str
    channels: int  # of all groups
    pixels: int  # of a whole image
    is_nchw: bool
    width: int  # a merged group's channels
    pitch: int  # the same with their padding
    planar: bool
    is_copied: bool

    def plane_pitch(self, pixels: int) -> int:
        """From plane to plane, for a chunk with so many pixels to an image. A copy has whole steps."""
        return (
            round_up(pixels, STEP_BYTES // ELEMENT_BYTES[self.precision]) if self.is_copied else self.pixels
        )

    def packing(self, images: int, pixels: int) -> Packing:
        if not self.planar:
            groups, plane = self.channels // self.width, self.pixels if self.is_nchw else 1
            return Packing(self.precision, images * pixels, groups, self.width, self.pitch, plane)
        if not self.is_copied:
            return Packing(self.precision, 0, 1, 1, 1, 1)
        sizes = (
            images * self.channels,
            1,
            pixels,
            self.plane_pitch(pixels),
            1 if self.is_nchw else self.channels,
        )
        return Packing(self.precision, *sizes, outer_pitch=self.pixels)


def rows(problem: Problem, pixels: int, channels: int, merged: int, whole_lines: bool = False) -> Source:
    """`whole_lines` is as in `packed_channels`."""
    width, is_nchw = channels // problem.groups * merged, problem.layout == "nchw"
    is_copied = (is_nchw and pixels > 1) or packed_channels(width, problem) > width
    pitch = packed_channels(width, problem, whole_lines and is_copied)
    return Source(problem.precision, channels, pixels, is_nchw, width, pitch, False, is_copied)


def planes(problem: Problem, pixels: int, channels: int, merged: int, is_copied: bool = False) -> Source:
    width = channels // problem.groups * merged
    return Source(
        problem.precision, channels, pixels, problem.layout == "nchw", width, width, True, is_copied
    )


class Job(NamedTuple):
    groups: int  # after merging
    x: Source
    dy: Source
    layout: Parts  # of one part
    most_parts: int  # of a chunk
    chunks: Chunks
    chunk: Gemm  # the largest
    pixels: int  # of that
    taps: int

    def share(self, problem: Problem) -> float:
        """Of the work, that lies in the largest chunk."""
        return self.pixels / problem.terms

    def packings(self, chunk: Gemm) -> tuple[Packing, Packing]:
        return self.x.packing(chunk.n, chunk.input_pixels), self.dy.packing(chunk.n, chunk.output_pixels)

    def stored_parts(self, each: int) -> Parts:
        """For chunks of so many. One more holds what the earlier chunks add up to."""
        return self.layout._replace(number=each + (self.chunks.number > 1))


def job_of(
    problem: Problem,
    sources: tuple[Source, Source],
    pitch: int,
    device: Device,
    *,
    most_part_pixels: int = MOST_ROWS,
    most_images: int = MOST_ROWS,
) -> Job:
    """`pitch` is that of the parts. They get half of the workspace if an operand is copied."""
    x, dy = sources
    layout = Parts(1, filter_taps(problem) * pitch + 4 * problem.bias, pitch, x.width // problem.group_c)
    image_bytes = sum(each.packing(1, each.pixels).packed_bytes for each in sources)
    room = max(0, device.workspace_limit - 3 * SCRATCH_ALIGNMENT) // (2 if image_bytes else 1)
    most_parts = max(1, min(room, _MOST_PARTS_BYTES) // layout.part_bytes(problem) - 1)
    fitting = most_parts * most_part_pixels / dy.pixels  # images, or a fraction of one
    if image_bytes:
        fitting = min(fitting, room / image_bytes)
    images = even_chunk(problem.n, min(int(fitting), most_images, MOST_ROWS // 2 // _image_indices(problem)))
    chunks = aligned_chunks_of(problem.n, gemm_of(problem, images, x.pitch), int(fitting * x.pixels))
    chunk, groups = chunks.largest, problem.groups // layout.merged
    return Job(
        groups, x, dy, layout, most_parts, chunks, chunk, chunk.n * chunk.output_pixels, filter_taps(problem)
    )


def _image_indices(problem: Problem) -> int:
    """A bound on what one image adds to any 32-bit index."""
    return max(input_pixels(problem), 2 * output_pixels(problem) + 64, problem.c, problem.k)


def size_refusal(problem: Problem) -> str | None:
    packed_weights = problem.k * (filter_taps(problem) * (problem.group_c + 128) + 4)
    most = max(_image_indices(problem), packed_weights, 16 * problem.c, 16 * problem.k)
    plane = problem.p * problem.q if problem.layout == "nchw" else 0
    if most > MOST_ROWS // 2 or plane > MOST_PLANE_PIXELS:
        return "one image or the weights are too large for 32-bit tile indices"
    return None


def merged_groups(problem: Problem, least: int, most: int) -> int:
    """How many neighbouring groups to multiply as one, keeping only the blocks on the diagonal.

    The fewest that give a tile's sides `least` channels, and better still whole vectors, so that none is
    packed. Together they have at most `most` channels or filters.
    """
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


def moved_bytes(problem: Problem, job: Job) -> float:
    """That the largest chunk's launch reads."""
    read_pixels = min(1.0, job.dy.pixels * job.taps / job.x.pixels)
    return (problem.input_bytes * read_pixels + problem.output_bytes) * job.share(problem)


def packing_passes(problem: Problem, job: Job, device: Device) -> Passes:
    return packing.passes(job.packings(job.chunk), job.chunks.number, None, problem, device)


def whole_cost(
    product: Cost, problem: Problem, job: Job, parts: Parts, packs: Passes, device: Device
) -> Cost:
    """From that of one chunk's launch."""
    chunks = job.chunks.number
    passes = packs.and_then(parts.passes(problem, device, chunks)) if parts.number else packs
    return with_passes(product, chunks, passes)


def rank_defines(problem: Problem) -> dict[str, int]:
    return {"VOLUME": 1} if problem.rank == 3 else {}


def depth_argument(chunk: Gemm) -> Struct:
    """The `Depth` of common/weight_depth.cuh."""
    window = {"stride": chunk.stride[0], "pad": chunk.pad[0], "dilation": chunk.dilation[0]}
    return _Depth(inputs=chunk.d, taps=chunk.t, **window, **divisors(outputs=chunk.o, plane_rows=chunk.r))


class WeightGemm(Algorithm[ConfigT, Program]):
    """A subclass answers for one kernel on one chunk."""

    family = "implicit_gemm"

    @abstractmethod
    def job(self, problem: Problem, tile: ConfigT, device: Device) -> Job: ...

    @abstractmethod
    def parts(self, problem: Problem, job: Job, tile: ConfigT, device: Device) -> Parts:
        """Those that the workspace holds. There are none if the kernel writes the gradient itself."""

    @abstractmethod
    def launch(
        self, problem: Problem, job: Job, tile: ConfigT, chunk: Gemm, at: list[Pointer], device: Device
    ) -> tuple[Launch, int]:
        """On x, dy and the chunk's first part, with the number of parts that it writes."""

    def plan(self, problem: Problem, config: ConfigT, device: Device) -> Program:
        job = self.job(problem, config, device)
        parts, (x, dy, *_) = self.parts(problem, job, config, device), problem.operands
        x_bytes, dy_bytes = (aligned(each.packed_bytes) for each in job.packings(job.chunk))
        copies = SCRATCH + parts.stored_bytes(problem), SCRATCH + parts.stored_bytes(problem) + x_bytes
        steps, held = [], 0
        for chunk in job.chunks.each():
            if held > 1:
                steps.append(parts._replace(number=held).folding(problem))
                held = 1
            sources = INPUT + chunk.input_at(x), OUTPUT + chunk.output_at(dy)
            jobs = list(zip(job.packings(chunk.gemm), sources, copies, strict=True))
            if needed := [each for each in jobs if each[0].needed]:
                steps.append(packing.launch(*needed))
            at = [copy if each.needed else source for each, source, copy in jobs]
            at.append(SCRATCH + held * parts.part_bytes(problem))
            launch, written = self.launch(problem, job, config, chunk.gemm, at, device)
            steps.append(launch)
            held += written
        if parts.number:
            steps.append(parts._replace(number=held).launch(problem))
        return Program(steps=tuple(steps), scratch_bytes=copies[1].offset_bytes + dy_bytes)
