"""What the implicit-GEMM kernels share: packing what they cannot read as it lies, a chunk at a time."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from algosel.algorithms.contract import Algorithm, Candidate, ConfigT, Cost, ceil_div
from algosel.algorithms.cuda.gemm import packing, parts
from algosel.algorithms.cuda.gemm.bands import Bands, bands_of
from algosel.algorithms.cuda.gemm.job import Gemm, Operands, even_chunk, gemm_of, most_images, packed_channels
from algosel.algorithms.cuda.gemm.packing import Packing
from algosel.algorithms.cuda.gemm.passes import PASS_DETAILS, with_passes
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
    Pointer,
    Program,
    aligned,
)
from algosel.device import Device
from algosel.problem import Problem


class _Chunks(NamedTuple):
    """As many images at a time as fit the workspace and the kernels' indices, or bands of one image."""

    number: int
    gemm: Gemm  # the largest chunk
    images: Packing | None  # of its input
    weights: Packing
    whole: Gemm  # `gemm` before it is cut into bands
    bands: Bands | None


def _chunks(problem: Problem, workspace_limit: int, planar: bool, whole_lines: bool) -> _Chunks:
    pixels, group_c = problem.h * problem.w, problem.group_c
    plane = pixels if problem.layout == "nchw" else 1
    is_copied = not planar and (plane > 1 or packed_channels(group_c, problem) > group_c)
    pitch = packed_channels(group_c, problem, whole_lines and is_copied)
    weights = packing.weight_packing(problem, taps=problem.r * problem.s, pitch=pitch)
    most, bands = most_images(problem), None
    spare_bytes = workspace_limit - weights.packed_bytes - SCRATCH_ALIGNMENT
    pixel_bytes = is_copied * problem.groups * pitch * problem.element_bytes
    if is_copied:
        most = min(most, spare_bytes // pixel_bytes // pixels)
        if spare_bytes < pixels * pixel_bytes:
            bands = bands_of(problem, spare_bytes // pixel_bytes)
    n = even_chunk(problem.n, most)
    spare_bytes -= n * pixels * pixel_bytes + SCRATCH_ALIGNMENT  # none is left beside bands
    whole = gemm_of(
        problem, n, pitch, planar=planar, follows_pass=is_copied or weights.needed, spare_bytes=spare_bytes
    )
    gemm, count = (bands.largest(problem, whole), bands.number) if bands else (whole, 1)
    rows = n * gemm.h * gemm.w
    images = Packing(problem.precision, rows, problem.groups, group_c, pitch, plane) if is_copied else None
    return _Chunks(count * ceil_div(problem.n, n), gemm, images, weights, whole, bands)


def _pieces(problem: Problem, chunks: _Chunks) -> Iterator[tuple[Gemm, Pointer, Pointer]]:
    """Each chunk, with where its input and its output start."""
    size, nhwc = problem.element_bytes, problem.layout == "nhwc"
    x_pixel_bytes, y_pixel_bytes = (size * problem.c, size * problem.k) if nhwc else (size, size)
    for first in range(0, problem.n, chunks.whole.n):
        x = INPUT + first * (problem.input_bytes // problem.n)
        y = OUTPUT + first * (problem.output_bytes // problem.n)
        if chunks.bands is None:
            yield replace(chunks.whole, n=min(chunks.whole.n, problem.n - first)), x, y
        else:
            for gemm, first_input, first_output in chunks.bands.each(problem, chunks.whole):
                yield gemm, x + first_input * x_pixel_bytes, y + first_output * y_pixel_bytes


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

    def reads_planes(self, problem: Problem) -> bool:
        """Whether the kernel takes this problem's NCHW input as it lies."""
        return False

    def parts_of(self, tile: ConfigT) -> int:
        """How many float32 outputs a launch writes for `parts.launch` to add; 1 if it writes the real one."""
        return 1

    def _chunks(self, problem: Problem, device: Device) -> _Chunks:
        return _chunks(problem, device.workspace_limit, self.reads_planes(problem), self.wants_whole_lines)

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        chunks = self._chunks(problem, device)
        images = [chunks.images] if chunks.images else []
        passes = packing.passes(images, chunks.number, chunks.weights, problem, device)
        return [
            Candidate(self, tile, with_passes(product, chunks.number, passes))
            for tile, product in self.best_tiles(chunks.gemm, device)
        ]

    def plan(self, problem: Problem, config: ConfigT, device: Device) -> Program:
        chunks = self._chunks(problem, device)
        filter_steps, weights = packing.filter_steps(chunks.weights)
        steps: list[Launch] = []
        fused_head, count = None, self.parts_of(config)
        parts_at = aligned(chunks.images.packed_bytes) if chunks.images else 0
        for gemm, x, y in _pieces(problem, chunks):
            if chunks.images:
                job = chunks.images._replace(rows=gemm.n * gemm.h * gemm.w), x, SCRATCH
                if filter_steps and not steps:
                    fused_head = packing.launch(job, (chunks.weights, WEIGHT, FILTERS))
                steps.append(packing.launch(job))
            operands = Operands(SCRATCH if chunks.images else x, weights, BIAS, y)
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
            scratch_bytes=parts_at + parts.stored_bytes(chunks.gemm, count),
            filter_bytes=chunks.weights.packed_bytes,
        )
