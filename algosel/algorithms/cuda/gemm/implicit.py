"""What the implicit-GEMM kernels share: packing what they cannot read as it lies, a chunk at a time."""

from abc import abstractmethod
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from algosel.algorithms.contract import Algorithm, Candidate, ConfigT, Cost
from algosel.algorithms.cuda.gemm import packing, parts
from algosel.algorithms.cuda.gemm.chunks import Chunks, chunks_of
from algosel.algorithms.cuda.gemm.job import (
    Gemm,
    Operands,
    even_chunk,
    filter_taps,
    gemm_of,
    input_pixels,
    most_images,
    packed_channels,
)
from algosel.algorithms.cuda.gemm.packing import Packing
from algosel.algorithms.cuda.gemm.passes import PASS_DETAILS, with_passes
from algosel.algorithms.cuda.gemm.views import flattened
from algosel.backends.cuda.program import (
    BIAS,
    FILTERS,
    INPUT,
    NULL,
    OUTPUT,
    SCRATCH,
    SCRATCH_ALIGNMENT,
    WEIGHT,
    Launch,
    Program,
    aligned,
)
from algosel.device import Device
from algosel.problem import Problem


class Reading(Enum):
    """How a kernel gets its input."""

    PIXELS = auto()  # channels innermost, packed first if they are not
    PLANES = auto()  # NCHW as it lies
    RAGGED_PLANES = auto()  # the same, where channels or planes fill no multiple of 16 bytes

    def fields(self, group_c: int) -> dict[str, Any]:
        """Those of a `Gemm`."""
        return {"planar": self is not Reading.PIXELS, "ragged_c": group_c * (self is Reading.RAGGED_PLANES)}


class _Job(NamedTuple):
    """As many images at a time as fit the workspace and the kernels' indices, or bands of one image."""

    chunks: Chunks
    gemm: Gemm  # the largest chunk
    images: Packing | None  # of its input
    weights: Packing


def _job(problem: Problem, workspace_limit: int, reading: Reading, whole_lines: bool) -> _Job:
    pixels, group_c = input_pixels(problem), problem.group_c
    plane = pixels if problem.layout == "nchw" else 1
    is_padded = packed_channels(group_c, problem) > group_c
    is_copied = reading is Reading.PIXELS and (plane > 1 or is_padded)
    pitch = packed_channels(group_c, problem, whole_lines and (is_copied or is_padded))
    weights = packing.weight_packing(problem, taps=filter_taps(problem), pitch=pitch)
    spare_bytes = workspace_limit - weights.packed_bytes - SCRATCH_ALIGNMENT
    pixel_bytes = is_copied * problem.groups * pitch * problem.element_bytes
    most, most_pixels = most_images(problem), spare_bytes // pixel_bytes if is_copied else None
    n = even_chunk(problem.n, most if most_pixels is None else min(most, most_pixels // pixels))
    spare_bytes -= n * pixels * pixel_bytes + SCRATCH_ALIGNMENT  # none is left beside bands
    follows_pass = is_copied or weights.needed
    whole = gemm_of(
        problem, n, pitch, **reading.fields(group_c), follows_pass=follows_pass, spare_bytes=spare_bytes
    )
    chunks = chunks_of(problem.n, whole, most_pixels)
    gemm = chunks.largest
    rows = n * gemm.input_pixels
    images = Packing(problem.precision, rows, problem.groups, group_c, pitch, plane) if is_copied else None
    return _Job(chunks, gemm, images, weights)


class ImplicitGemm(Algorithm[ConfigT, Program]):
    """A subclass answers for one kernel on one `Gemm`."""

    family = "implicit_gemm"
    detail_names: tuple[str, ...] = PASS_DETAILS  # a subclass appends those of its product
    wants_whole_lines = False  # as in `packed_channels`

    @abstractmethod
    def best_tiles(self, gemm: Gemm, device: Device) -> Sequence[tuple[ConfigT, Cost]]:
        """The fastest first, each with the cost of its one launch."""

    @abstractmethod
    def launch(self, gemm: Gemm, tile: ConfigT, operands: Operands, device: Device) -> Launch: ...

    def readings(self, problem: Problem) -> tuple[Reading, ...]:
        """Each has candidates of its own."""
        return (Reading.PIXELS,)

    def reading_of(self, tile: ConfigT, readings: tuple[Reading, ...]) -> Reading:
        """Which of a problem's the tile was offered for."""
        return readings[0]

    def parts_of(self, tile: ConfigT) -> int:
        """How many float32 outputs a launch writes for `parts.launch` to add; 1 if it writes the real one."""
        return 1

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        problem, costed = flattened(problem), []
        for reading in self.readings(problem):
            job = _job(problem, device.workspace_limit, reading, self.wants_whole_lines)
            images = [job.images] if job.images else []
            passes = packing.passes(images, job.chunks.number, job.weights, problem, device)
            for tile, product in self.best_tiles(job.gemm, device):
                costed.append(Candidate(self, tile, with_passes(product, job.chunks.number, passes)))
        return costed

    def plan(self, problem: Problem, config: ConfigT, device: Device) -> Program:
        problem = flattened(problem)
        reading = self.reading_of(config, self.readings(problem))
        job = _job(problem, device.workspace_limit, reading, self.wants_whole_lines)
        filter_steps, weights = packing.filter_steps(job.weights)
        steps: list[Launch] = []
        fused_head, count = None, self.parts_of(config)
        parts_at = aligned(job.images.packed_bytes) if job.images else 0
        read, written = problem.operands[0], problem.operands[-1]
        for chunk in job.chunks.each():
            gemm, x, y = chunk.gemm, INPUT + chunk.input_at(read), OUTPUT + chunk.output_at(written)
            if job.images:
                copy = job.images.of_chunk(gemm, job.chunks.whole), x, SCRATCH
                if filter_steps and not steps:
                    fused_head = packing.launch(copy, (job.weights, WEIGHT, FILTERS))
                steps.append(packing.launch(copy))
            operands = Operands(SCRATCH if job.images else x, weights, BIAS, y)
            if count == 1:
                steps.append(self.launch(gemm, config, operands, device))
            else:
                to_parts = operands._replace(bias=NULL, y=SCRATCH + parts_at)
                steps.append(self.launch(parts.unfinished(gemm), config, to_parts, device))
                steps.append(parts.launch(gemm, count, to_parts.y, y))
        return Program(
            steps=tuple(steps),
            filter_steps=filter_steps,
            fused_head=fused_head,
            scratch_bytes=parts_at + parts.stored_bytes(job.gemm, count),
            filter_bytes=job.weights.packed_bytes,
        )
