"""The register-tiled direct convolution that accepts every legal problem, with no workspace."""

from dataclasses import dataclass
from math import hypot

from algosel.algorithms.contract import FORWARD_2D, Algorithm, Candidate, Cost, ceil_div
from algosel.algorithms.cuda.common import (
    INT32_MAX,
    and_residual,
    cuda_core_defines,
    overlapped,
    resident_blocks,
    transfer_us,
)
from algosel.backends.cuda.program import BIAS, INPUT, OUTPUT, WEIGHT, Int64, Kernel, Launch, Program
from algosel.backends.cuda.structs import shape_argument
from algosel.device import Device
from algosel.problem import Problem

THREADS = 128


class Fit:
    load_cycles: float = 320  # a batch of loads, of which some hit L1 and the others L2
    stage_cycles: float = 2300  # looking up its terms in 64 bits, and loading their weights
    l1_load_cycles: float = 1.4
    l1_line_cycles: float = 2.1
    l1_stored_line_cycles: float = 14
    issue_cycles: float = 1.15  # an instruction, on a busy multiprocessor
    chain_cycles: float = 0.7  # an instruction, between one block's waits
    launch_us: float = 1


@dataclass(frozen=True, slots=True)
class DirectTile:
    """The outputs that one thread keeps in registers."""

    pixels: int
    filters: int

    @property
    def id(self) -> str:
        return f"{self.pixels}x{self.filters}"


_ONE_FILTER = DirectTile(1, 1), DirectTile(4, 1)
_FEW_FILTERS = DirectTile(1, 4), DirectTile(4, 4)
_MANY_FILTERS = DirectTile(1, 4), DirectTile(2, 8), DirectTile(2, 16)


def _blocks(problem: Problem, tile: DirectTile) -> int:
    pixel_blocks = ceil_div(problem.n * problem.p * problem.q, THREADS * tile.pixels)
    return pixel_blocks * problem.groups * ceil_div(problem.group_k, tile.filters)


class Direct(Algorithm[DirectTile, Program]):
    name = "direct"
    family = "direct"
    scope = FORWARD_2D

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return None

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        many = problem.group_k > 4
        tiles = _MANY_FILTERS if many else _ONE_FILTER if problem.group_k == 1 else _FEW_FILTERS
        costed = [Candidate(self, tile, self._cost(problem, tile, device)) for tile in tiles]
        if many and device.arch >= 80:  # only a fallback where there are tensor cores
            return [min(costed, key=lambda each: each.cost.time_us)]
        return costed

    def _cost(self, problem: Problem, config: DirectTile, device: Device) -> Cost:
        pixels, filters, terms = config.pixels, config.filters, problem.terms
        blocks, sums = _blocks(problem, config), pixels * filters
        resident = resident_blocks(device, THREADS, THREADS * (16 + 4 * filters), 48 + 4 * sums)
        turns = ceil_div(blocks, device.processors)

        # A block's four warps issue side by side but share L1, which serves one line a cycle.
        channels_last = problem.layout == "nhwc"
        apart_bytes = problem.element_bytes * problem.stride[1] * (problem.c if channels_last else 1)
        lines = min(32, 1 + apart_bytes / 4)
        stored_lines = min(32, 1 + problem.element_bytes * problem.k / 4) if channels_last else 2
        stages = ceil_div(terms, THREADS)
        issue = terms * (sums + 12 * pixels + filters / 4 + 2) + stages * (100 + 5 * sums + 10 * filters)
        issue += 200 + 90 * pixels + 8 * sums
        cache = (
            terms * (pixels * (Fit.l1_load_cycles + Fit.l1_line_cycles * lines) + filters + 4)
            + Fit.l1_stored_line_cycles * sums * stored_lines
        )
        compute_us = turns * overlapped(Fit.issue_cycles * issue, cache) / device.clock_mhz

        waits = ceil_div(terms, 8 if pixels == 1 else 4) * Fit.load_cycles + stages * Fit.stage_cycles
        chain_us = max(1.0, turns / resident) * (waits + Fit.chain_cycles * issue) / device.clock_mhz
        moved = problem.least_bytes
        memory_us = transfer_us(moved, device)
        flops = 2 * blocks * THREADS * sums * terms
        return Cost(
            flops=flops,
            bytes=moved,
            tiles=blocks,
            waves=blocks / (resident * device.processors),
            fill=problem.flops / flops,
            compute_us=compute_us,
            memory_us=memory_us,
            latency_us=Fit.launch_us + chain_us,
            time_us=Fit.launch_us + hypot(compute_us, memory_us, chain_us),
        )

    def plan(self, problem: Problem, config: DirectTile, device: Device) -> Program:
        defines = cuda_core_defines(problem) | {"PIXELS": config.pixels, "FILTERS": config.filters}
        kernel = Kernel.of(self.name, **defines)
        blocks = _blocks(problem, config)
        layouts = int(problem.layout == "nhwc"), int(problem.weight_layout == "nhwc")
        tiling = ceil_div(problem.group_k, config.filters), Int64(blocks)
        arguments = INPUT, WEIGHT, BIAS, OUTPUT, shape_argument(problem), *layouts, *tiling
        grid = min(blocks, INT32_MAX), 1, 1
        return Program(steps=(Launch(kernel, grid, THREADS, (*arguments, *and_residual(problem))),))
