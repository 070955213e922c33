"""The weight gradient of a stem or another thin layer, which gathers its windows from x as it lies."""

from collections import namedtuple
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from operator import attrgetter

from algosel.algorithms.contract import WEIGHT_GRAD_2D, WEIGHT_GRAD_3D, Candidate, Cost, ceil_div, round_up
from algosel.algorithms.cuda.common import (
    INT32_MAX,
    NEEDS_TENSOR_CORES,
    element_defines,
    overlapped,
    resident_blocks,
    transfer_us,
)
from algosel.algorithms.cuda.gemm.job import (
    Gemm,
    even_chunk,
    filter_taps,
    input_pixels,
    tile_refusal,
)
from algosel.algorithms.cuda.gradients import pixel_steps, weight_job
from algosel.algorithms.cuda.gradients.pixel_steps import MOST_PART_PIXELS, STAGES
from algosel.algorithms.cuda.gradients.weight_job import STEP_BYTES, Job, WeightGemm
from algosel.algorithms.cuda.gradients.weight_parts import Parts
from algosel.backends.cuda.program import Kernel, Launch, Pointer, Work
from algosel.backends.cuda.structs import Struct, divisor, divisors, extended, sides
from algosel.device import Device
from algosel.problem import Problem

_MOST_TERMS = {2: 1024, 3: 4096}  # by rank
_MOST_WINDOW_BITS = 31
_MOST_WARPS = 8
_SHORTLIST = 8

_Work = namedtuple(
    "_Work",
    "h w k pitch_k group_k pixels part_pixels terms has_bias columns channels_last image_step channel_step "
    "line_step pixel_step stride_h stride_w pad_h pad_w dilation_h dilation_w groups filter_tiles "
    "column_tiles group_c r s q p plane",
)


class Fit:
    # Cycles of a step.
    gather_cycles: float = 3.26  # a warp's load
    spread_cycles: float = 0.00168  # more, for each byte between neighbouring windows
    product_cycles: float = 5.49
    fragment_cycles: float = 5.4  # a warp's read of dy
    window_cycles: float = 4.1  # for each row and column
    wait_cycles: float = 1250
    serial_share: float = 0.525  # of its own busy cycles, that a block waits for besides
    tile_cycles: float = 181
    memory_slowdown: float = 1.42
    launch_us: float = 1.93


@dataclass(frozen=True, slots=True)
class Tile:
    filters: int
    terms: int  # of a warp
    warps: int
    blocks: int  # to a multiprocessor, which sets the number of parts

    @property
    def id(self) -> str:
        return f"{self.filters}x{self.terms}-{self.warps}warps-{self.blocks}up"

    def registers(self, problem: Problem) -> int:
        gathered = 4 if problem.precision == "fp32" else 2.5 if problem.element_bytes == 2 else 1.5
        return round_up(self.filters * self.terms // 32 + int(gathered * self.terms) + 56, 8)

    def shared_bytes(self, job: Job) -> int:
        return STAGES * pixel_steps.stage_bytes(job.dy, self.filters)

    def most_blocks(self, problem: Problem, job: Job, device: Device) -> int:
        """Each quarter of a multiprocessor has its own registers. The windows take a kilobyte."""
        by_registers = 4 * (512 // self.registers(problem)) // self.warps
        return min(
            8, by_registers, resident_blocks(device, 32 * self.warps, self.shared_bytes(job) + 1024, 1)
        )


def _terms(problem: Problem) -> int:
    return problem.group_c * filter_taps(problem)


def _window_bits(problem: Problem) -> int:
    """One for each plane, row and column that may lie on padding. An unpadded volume needs none."""
    return sum(problem.weight_shape[2:]) if problem.rank == 2 or any(problem.pad_after) else 0


def _job(problem: Problem, device: Device) -> Job:
    x = weight_job.planes(problem, input_pixels(problem), problem.c, 1)  # read as it lies, in either layout
    return weight_job.job_of(
        problem,
        (x, pixel_steps.source(problem, problem.k, 1)),
        problem.group_c,
        device,
        most_part_pixels=MOST_PART_PIXELS,
        most_images=INT32_MAX // (problem.c * x.pixels),
    )


def _tile_counts(problem: Problem, tile: Tile) -> tuple[int, int]:
    """Of one group: along its filters, and along a filter."""
    columns = ceil_div(_terms(problem) + problem.bias, tile.terms * tile.warps)
    return ceil_div(problem.group_k, tile.filters), columns


def _tiles(problem: Problem, tile: Tile) -> int:
    down, across = _tile_counts(problem, tile)
    return problem.groups * down * across


def _part_pixels(problem: Problem, job: Job, tile: Tile, device: Device) -> int:
    return pixel_steps.part_pixels(problem, job, tile.blocks * device.processors // _tiles(problem, tile))


def _plausible(problem: Problem, job: Job, device: Device) -> Iterator[Tile]:
    products = ceil_div(_terms(problem) + problem.bias, 8)
    widths = {
        next(each for each in (16, 32, 48, 64, 96, 128) if each >= even_chunk(problem.group_k, most))
        for most in (64, 128)
    }
    for filters in sorted(widths):
        for across in range(1, min(5, ceil_div(products, 2)) + 1):
            tile = Tile(filters, 8 * across, max(2, even_chunk(ceil_div(products, across), _MOST_WARPS)), 1)
            if tile.registers(problem) < 256:
                most = tile.most_blocks(problem, job, device)
                yield from (replace(tile, blocks=each) for each in sorted({most, ceil_div(most, 2)}))


def _product_cost(problem: Problem, job: Job, tile: Tile, device: Device) -> Cost:
    size, pixels, tiles = problem.element_bytes, job.pixels, _tiles(problem, tile)
    part_pixels, products = _part_pixels(problem, job, tile, device), 3 if problem.precision == "fp32" else 1
    parts, steps = ceil_div(pixels, part_pixels), ceil_div(min(part_pixels, pixels) * size, STEP_BYTES)
    turns = ceil_div(tiles * parts, device.processors)
    resident, terms = min(turns, tile.most_blocks(problem, job, device)), tile.terms * tile.warps

    apart_bytes = min(128, problem.stride[-1] * size * (problem.c if problem.layout == "nhwc" else 1))
    gather = terms * 4 / size * (Fit.gather_cycles + Fit.spread_cycles * apart_bytes)
    reading = Fit.fragment_cycles * tile.filters / 4 * tile.warps
    tensor = Fit.product_cycles * products * tile.filters * terms / 32
    busy = overlapped(gather + reading, tensor) + Fit.window_cycles * _window_bits(problem)
    step = overlapped(busy, (Fit.wait_cycles + Fit.serial_share * busy) / resident)
    compute_us = turns * (steps * step + Fit.tile_cycles / resident) / device.clock_mhz
    moved, flops = weight_job.moved_bytes(problem, job), 2 * tiles * tile.filters * terms * pixels
    memory_us = Fit.memory_slowdown * transfer_us(moved, device)
    pieces = pixel_steps.piece(problem) * size
    return Cost(
        flops=flops * products,
        bytes=moved,
        tiles=tiles * parts,
        waves=tiles * parts / (tile.blocks * device.processors),
        fill=problem.flops * job.share(problem) / flops,
        compute_us=compute_us,
        memory_us=memory_us,
        latency_us=Fit.launch_us,
        time_us=Fit.launch_us + overlapped(compute_us, memory_us),
        details=(steps, resident * tile.warps, parts, pieces, apart_bytes, gather / step, busy / step),
    )


class ImplicitGemmThinWgrad(WeightGemm[Tile]):
    name = "implicit_gemm_thin_wgrad"
    scope = WEIGHT_GRAD_2D
    detail_names = (
        *("passes_share", "steps", "resident_warps", "parts", "piece_bytes"),
        *("window_step_bytes", "gather_share", "busy_share"),
    )

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if device.arch < 80:
            return NEEDS_TENSOR_CORES
        if problem.group_c > 16 and (filter_taps(problem) == 1 or problem.group_c > 48):
            return f"is for thin layers, not for {problem.group_c} channels to a group"
        most = _MOST_TERMS[problem.rank]
        if _terms(problem) > most or _window_bits(problem) > _MOST_WINDOW_BITS:
            return (
                f"takes filters of up to {most:,} weights, whose sides add up to {_MOST_WINDOW_BITS} at most"
            )
        padded = [
            side + 2 * pad for side, pad in zip(problem.input_shape[2:], problem.pad_after, strict=True)
        ]
        if problem.c * prod(padded) > INT32_MAX:
            return "one image is too large for 32-bit offsets"
        return tile_refusal(problem) or weight_job.size_refusal(problem)

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        job, costed = _job(problem, device), []
        packs = weight_job.packing_passes(problem, job, device)
        for tile in _plausible(problem, job, device):
            product, parts = _product_cost(problem, job, tile, device), self.parts(problem, job, tile, device)
            costed.append(
                Candidate(self, tile, weight_job.whole_cost(product, problem, job, parts, packs, device))
            )
        return sorted(costed, key=attrgetter("cost.time_us"))[:_SHORTLIST]

    def job(self, problem: Problem, tile: Tile, device: Device) -> Job:
        return _job(problem, device)

    def parts(self, problem: Problem, job: Job, tile: Tile, device: Device) -> Parts:
        return job.stored_parts(ceil_div(job.pixels, _part_pixels(problem, job, tile, device)))

    def launch(
        self, problem: Problem, job: Job, tile: Tile, chunk: Gemm, at: list[Pointer], device: Device
    ) -> tuple[Launch, int]:
        kernel = Kernel.of(
            ImplicitGemmThinWgrad.name,
            **element_defines(problem),
            **weight_job.rank_defines(problem),
            **({} if _window_bits(problem) else {"UNPADDED": 1}),
            BM=tile.filters,
            ACROSS=tile.terms // 8,
            THREADS=32 * tile.warps,
            DY_PIECE=pixel_steps.piece(problem),
            STAGES=STAGES,
            BLOCKS_PER_SM=tile.most_blocks(problem, job, device),
        )
        pixels, part_pixels = chunk.n * chunk.output_pixels, _part_pixels(problem, job, tile, device)
        filter_tiles, column_tiles = _tile_counts(problem, tile)
        image_step, channel_step, *plane_step, line_step, pixel_step = problem.operands[0].strides
        work = _Work(
            h=chunk.h,
            w=chunk.w,
            k=problem.groups * job.dy.pitch,
            pitch_k=job.dy.pitch,
            group_k=problem.group_k,
            pixels=pixels,
            part_pixels=part_pixels,
            terms=_terms(problem),
            has_bias=int(problem.bias),
            columns=job.layout.columns,
            channels_last=int(problem.layout == "nhwc"),
            image_step=image_step,
            channel_step=channel_step,
            line_step=line_step,
            pixel_step=pixel_step,
            **sides(stride=problem.stride, pad=chunk.pad, dilation=problem.dilation),
            **divisors(groups=problem.groups, filter_tiles=filter_tiles, column_tiles=column_tiles),
            **divisors(group_c=problem.group_c, r=problem.r, s=problem.s),
            **divisors(q=chunk.q, p=chunk.p, plane=job.dy.pixels),
        )
        argument: Struct = work
        if problem.rank == 3:
            rows = divisor(problem.t * problem.r)
            argument = extended(
                work, depth=weight_job.depth_argument(chunk), plane_step=plane_step[0], rows=rows
            )
        cost, parts = _product_cost(problem, job, tile, device), ceil_div(pixels, part_pixels)
        return Launch(
            kernel,
            grid=(_tiles(problem, tile) * parts, 1, 1),
            threads=32 * tile.warps,
            arguments=(*at, argument),
            shared_bytes=tile.shared_bytes(job),
            work=Work(cost.flops, cost.bytes + parts * job.layout.part_bytes(problem), tensor_cores=True),
        ), parts


class ImplicitGemmThin3dWgrad(ImplicitGemmThinWgrad):
    name = "implicit_gemm_thin_3d_wgrad"
    scope = WEIGHT_GRAD_3D
