"""What the implicit-GEMM kernels share: packing what they cannot read as it lies, in chunks of images."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from algosel.algorithms.contract import Cost, ceil_div
from algosel.algorithms.cuda import packing
from algosel.algorithms.cuda.common import ConfigT, CudaAlgorithm
from algosel.algorithms.cuda.gemm import (
    MOST_ROWS,
    Gemm,
    Operands,
    even_chunk,
    output_plane,
    packed_channels,
    with_passes,
)
from algosel.algorithms.cuda.packing import Packing
from algosel.backends.cuda.program import (
    BIAS,
    FILTERS,
    INPUT,
    OUTPUT,
    SCRATCH,
    SCRATCH_ALIGNMENT,
    WEIGHT,
    Launch,
    Program,
    workspace_bytes,
)
from algosel.device import Device
from algosel.problem import Problem


@dataclass(frozen=True, slots=True)
class _Chunk:
    """The work on as many images as fit the workspace and the kernels' indices."""

    gemm: Gemm
    images: Packing | None
    weights: Packing
    scratch_bytes: int


@lru_cache(maxsize=16)
def _chunk(problem: Problem, workspace_limit: int, planar: bool, whole_lines: bool) -> _Chunk:
    pixels, turned = problem.h * problem.w, problem.layout == "nchw"
    is_copied = (turned and pixels > 1 and not planar) or packed_channels(
        problem.group_c, problem
    ) > problem.group_c
    pitch = packed_channels(problem.group_c, problem, whole_lines and is_copied)
    image = Packing(
        precision=problem.precision,
        outer=1 if turned else pixels,
        groups=problem.groups,
        group_c=problem.group_c,
        pitch=pitch,
        plane=pixels if turned else 1,
    )
    weights = packing.weight_packing(problem, taps=problem.r * problem.s, pitch=pitch)
    image_bytes = 0 if planar else image.packed_bytes
    tile_columns = problem.groups * ceil_div(problem.group_k, 16)
    most = MOST_ROWS // (max(pixels, 2 * problem.p * problem.q + 64) * ceil_div(tile_columns, 64))
    if image_bytes:
        most = min(most, (workspace_limit - weights.packed_bytes - SCRATCH_ALIGNMENT) // image_bytes)
    n = even_chunk(problem.n, most)
    gemm = Gemm(
        precision=problem.precision, n=n, h=problem.h, w=problem.w, p=problem.p, q=problem.q,
        groups=problem.groups, group_c=pitch, group_k=problem.group_k,
        r=problem.r, s=problem.s, stride=problem.stride, pad=problem.pad, pad_after=problem.pad_after,
        dilation=problem.dilation, planar=planar, output_plane=output_plane(problem),
        activation=problem.activation,
    )  # fmt: skip
    return _Chunk(gemm, image if image_bytes else None, weights, n * image_bytes)


class ImplicitGemm(CudaAlgorithm[ConfigT]):
    """A subclass answers for one kernel on one `Gemm`."""

    family = "implicit_gemm"
    wants_whole_lines = False  # as in `packed_channels`

    @abstractmethod
    def tiles(self, gemm: Gemm, device: Device) -> Sequence[ConfigT]: ...

    @abstractmethod
    def gemm_cost(self, gemm: Gemm, tile: ConfigT, device: Device) -> Cost: ...

    @abstractmethod
    def launch(self, gemm: Gemm, tile: ConfigT, operands: Operands, device: Device) -> Launch: ...

    def reads_planes(self, problem: Problem) -> bool:
        """Whether the kernel takes this problem's NCHW input as it lies."""
        return False

    def _chunk(self, problem: Problem, device: Device) -> _Chunk:
        return _chunk(problem, device.workspace_limit, self.reads_planes(problem), self.wants_whole_lines)

    def configs(self, problem: Problem, device: Device) -> Sequence[ConfigT]:
        return self.tiles(self._chunk(problem, device).gemm, device)

    def cost(self, problem: Problem, config: ConfigT, device: Device) -> Cost:
        chunk = self._chunk(problem, device)
        chunks = ceil_div(problem.n, chunk.gemm.n)
        return with_passes(
            self.gemm_cost(chunk.gemm, config, device),
            device,
            chunks=chunks,
            launches=chunks if chunk.images else int(chunk.weights.needed),
            moved_bytes=2 * (chunks * chunk.scratch_bytes + chunk.weights.packed_bytes),
            workspace_bytes=workspace_bytes(chunk.scratch_bytes, chunk.weights.packed_bytes),
        )

    def plan(self, problem: Problem, config: ConfigT, device: Device) -> Program:
        chunk = self._chunk(problem, device)
        filter_steps, weights = packing.filter_steps(chunk.weights)
        steps, fused_head = [], None
        for first in range(0, problem.n, chunk.gemm.n):
            n = min(chunk.gemm.n, problem.n - first)
            x = INPUT + first * (problem.input_bytes // problem.n)
            y = OUTPUT + first * (problem.output_bytes // problem.n)
            if chunk.images:
                job = replace(chunk.images, outer=n * chunk.images.outer), x, SCRATCH
                steps.append(packing.launch(job))
                x = SCRATCH
                if filter_steps and first == 0:
                    fused_head = packing.launch(job, (chunk.weights, WEIGHT, FILTERS))
            steps.append(self.launch(replace(chunk.gemm, n=n), config, Operands(x, weights, BIAS, y), device))
        return Program(
            steps=tuple(steps),
            filter_steps=filter_steps,
            fused_head=fused_head,
            scratch_bytes=chunk.scratch_bytes,
            filter_bytes=chunk.weights.packed_bytes,
        )
