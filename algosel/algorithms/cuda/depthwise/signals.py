"""Depthwise convolution of signals, channels first: a block passes its rows through shared memory."""

from collections import namedtuple
from dataclasses import dataclass
from math import lcm
from typing import NamedTuple

from algosel.algorithms.contract import (
    FORWARD_2D,
    INPUT_GRAD_2D,
    Algorithm,
    Candidate,
    Cost,
    ceil_div,
    round_up,
)
from algosel.algorithms.cuda.common import (
    INT32_MAX,
    and_residual,
    cuda_core_defines,
    overlapped,
    resident_blocks,
    transfer_us,
)
from algosel.algorithms.cuda.depthwise.tiling import MOST_UNROLLED_TAPS, THREADS, along_channels, walk_of
from algosel.backends.cuda.program import BIAS, INPUT, OUTPUT, WEIGHT, Argument, Kernel, Launch, Program
from algosel.backends.cuda.structs import divisors
from algosel.device import Device
from algosel.problem import Problem

_THREAD_SAMPLES = 7, 15, 31  # that a thread moves on by, in the longer of the two arrays
_MOST_STRIDE = 32
_MOST_UNROLLED = 2048  # turns of a loop, which keeps a compilation under a second
_MOST_SHARED_BYTES = 64 << 10

_Work = namedtuple("_Work", "inputs outputs pad last_tile window_room row_tiles channels")


class Fit:
    # A thread's instructions.
    fixed_instructions: float = 69.1
    value_instructions: float = 2.22  # of its window, before any conversion
    output_instructions: float = 0.772
    issue_cycles: float = 1.56  # an instruction; each of a block's four warps has a scheduler
    access_cycles: float = 0.757  # a warp's 128 bytes of shared memory or L1
    wait_us: float = 0.233  # for a block's loads
    transfer: float = 0.984
    launch_us: float = 0.599
    exposed_blocks: float = 1.24  # whose time nothing hides


@dataclass(frozen=True, slots=True)
class Span:
    outputs: int  # of a thread

    @property
    def id(self) -> str:
        return str(self.outputs)


class _Tiling(NamedTuple):
    advance: int  # from one thread's window to the next
    values: int  # in a window
    products: int
    unrolled: int
    registers: int
    row_tiles: int
    tiles: int
    window_room: int  # elements
    shared_bytes: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.tiles, THREADS)

    @property
    def launch_bound(self) -> int:
        return max(2, 512 // round_up(self.registers, 8))


def _tiling(problem: Problem, outputs: int) -> _Tiling:
    walk, size = walk_of(problem), problem.element_bytes
    step, up, vector = walk.stride[1], walk.up[1], 16 // size
    advance, extent = outputs // up * step, (outputs - 1) * step + 1
    products = ceil_div(outputs * problem.s, up)
    values = min(products, ceil_div(extent + problem.span[1] - 1, up))
    registers = min(values // 2, 48) + problem.s + outputs + 24
    unrolled = max(outputs * problem.s, extent + (problem.s - 1) * min(extent, problem.dilation[1]))
    row_tiles = ceil_div(walk.q, outputs)

    # At each row's end, a block's stretch also passes over the samples that the tiles did not advance by.
    passed_over = ceil_div(THREADS - 1, row_tiles) * max(0, walk.w - row_tiles * advance)
    stretch = THREADS * advance + ceil_div(problem.span[1], up) + passed_over
    window_room = round_up(stretch, vector) + vector
    shared_bytes = (window_room + THREADS * outputs + vector) * size
    tiles = problem.n * problem.k * row_tiles
    return _Tiling(
        advance, values, products, unrolled, registers, row_tiles, tiles, window_room, shared_bytes
    )


def _usable(problem: Problem) -> dict[int, _Tiling]:
    """By a thread's outputs. Lanes lie an odd number of words apart where they can, to use all banks."""
    walk = walk_of(problem)
    step = walk.stride[1]
    unit = lcm(walk.up[1], 4 // problem.element_bytes if step % 2 else 1)
    sizes = (unit * (max(1, samples // (unit * step)) - 1 | 1) for samples in _THREAD_SAMPLES)
    tilings = {outputs: _tiling(problem, outputs) for outputs in sizes}
    return {
        outputs: tiling
        for outputs, tiling in tilings.items()
        if tiling.unrolled <= _MOST_UNROLLED
        and tiling.shared_bytes <= _MOST_SHARED_BYTES
        and tiling.tiles <= INT32_MAX - THREADS
    }


def _conflicts(step_bytes: int) -> int:
    """The lanes that share a bank, when each is so far from the last."""
    return 2 if step_bytes % 4 else min(32, (step_bytes & -step_bytes) // 4)


def _cost(problem: Problem, outputs: int, tiling: _Tiling, device: Device) -> Cost:
    size, blocks, results = problem.element_bytes, tiling.blocks, (1 + problem.residual) * outputs
    instructions = Fit.fixed_instructions + tiling.products + Fit.output_instructions * results
    instructions += Fit.value_instructions * tiling.values + problem.s
    instructions += (size == 2) * (tiling.values + problem.s + outputs)
    accesses = tiling.values * _conflicts(tiling.advance * size) + results * _conflicts(outputs * size)
    tap_lines = problem.s * (1 + 32 / tiling.row_tiles * min(1, problem.s * size / 128))
    issue = Fit.issue_cycles * instructions
    shared_cycles = Fit.access_cycles * (
        (accesses + tap_lines) * THREADS / 32 + 2 * tiling.shared_bytes / 128
    )

    resident = resident_blocks(device, THREADS, tiling.shared_bytes, tiling.registers)
    turns, busy_us = ceil_div(blocks, device.processors), overlapped(issue, shared_cycles) / device.clock_mhz
    compute_us, block_us = turns * busy_us, Fit.wait_us + busy_us
    memory_us = Fit.transfer * transfer_us(problem.least_bytes, device)
    chain_us = max(1, turns / resident) * block_us
    latency_us = Fit.launch_us + Fit.exposed_blocks * block_us
    time_us = latency_us + overlapped(compute_us, memory_us, chain_us)
    flops = 2 * blocks * THREADS * tiling.products
    return Cost(
        flops=flops,
        bytes=problem.least_bytes,
        tiles=blocks,
        waves=blocks / (device.processors * resident),
        fill=min(1.0, problem.flops / flops),
        compute_us=compute_us,
        memory_us=memory_us,
        latency_us=latency_us,
        time_us=time_us,
        details=(
            *(min(turns, resident), tiling.registers, tiling.row_tiles, instructions),
            *(turns * shared_cycles / device.clock_mhz / time_us, chain_us / time_us),
        ),
    )


class DirectDepthwise1d(Algorithm[Span, Program]):
    name = "direct_depthwise_1d"
    family = "direct"
    scope = FORWARD_2D
    detail_names = "resident_blocks", "registers", "row_tiles", "instructions", "shared_share", "chain_share"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.h > 1 or problem.pad_after[0] or along_channels(problem):
            return "takes only signals, with the channels first"
        if problem.group_c * problem.group_k > 1:
            return "needs one input channel and one filter per group"
        if device.arch < 80:
            return "needs the asynchronous copies of compute capability 8.0 or later"
        if problem.s > MOST_UNROLLED_TAPS or problem.stride[1] > _MOST_STRIDE:
            return f"takes filters of up to {MOST_UNROLLED_TAPS} taps, and strides up to {_MOST_STRIDE}"
        if max(problem.w + 2 * problem.pad_after[1], problem.k * problem.s) > INT32_MAX // 2:
            return "its rows or filters are too long for 32-bit steps"
        if not _usable(problem):
            return "its windows are too wide to unroll or for shared memory, or it needs over 2^31 threads"
        return None

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        return [
            Candidate(self, Span(outputs), _cost(problem, outputs, tiling, device))
            for outputs, tiling in _usable(problem).items()
        ]

    def plan(self, problem: Problem, config: Span, device: Device) -> Program:
        walk, tiling = walk_of(problem), _tiling(problem, config.outputs)
        is_turned = problem.direction == "input_grad"
        kernel = Kernel.of(
            "direct_depthwise_1d",
            **cuda_core_defines(problem),
            S=problem.s,
            OUTPUTS=config.outputs,
            STEP=walk.stride[1],
            DILATION=problem.dilation[1],
            TURNED=is_turned,
            UP=walk.up[1],
            SKIP=walk.skip[1],
            THREADS=THREADS,
            BLOCKS=tiling.launch_bound,
        )
        work = _Work(
            inputs=walk.w,
            outputs=walk.q,
            pad=walk.pad[1],
            last_tile=tiling.tiles - 1,
            window_room=tiling.window_room,
            **divisors(row_tiles=tiling.row_tiles, channels=problem.k),
        )
        read, written = (OUTPUT, INPUT) if is_turned else (INPUT, OUTPUT)
        arguments: tuple[Argument, ...] = read, WEIGHT, BIAS, written, work, *and_residual(problem)
        return Program(
            steps=(Launch(kernel, (tiling.blocks, 1, 1), THREADS, arguments, tiling.shared_bytes),)
        )


class DirectDepthwise1dDgrad(DirectDepthwise1d):
    """The same kernel, which then reverses the taps and skips those that meet no sample."""

    name = "direct_depthwise_1d_dgrad"
    scope = INPUT_GRAD_2D
