"""Direct convolution under filters with a long side. kernels/direct_long.cu defines lines and phases."""

from collections import namedtuple
from dataclasses import dataclass
from math import gcd, lcm
from typing import NamedTuple

from algosel.algorithms.contract import FORWARD_2D, Algorithm, Candidate, Cost, ceil_div, round_up
from algosel.algorithms.cuda.common import (
    INT32_MAX,
    and_residual,
    crowding,
    cuda_core_defines,
    overlapped,
    resident_blocks,
    transfer_us,
)
from algosel.backends.cuda.program import BIAS, INPUT, OUTPUT, WEIGHT, Kernel, Launch, Program
from algosel.backends.cuda.structs import divisors
from algosel.device import Device
from algosel.problem import Problem, strides

_THREADS = 128
_LEAST_TAPS, _LEAST_DEPTHWISE_TAPS = 7, 12  # on the long side
_MOST_FILTERS = 16  # of a group, each of which stages the input anew
_SHARED_FLOATS = 10240
_MOST_STAGE_TAPS = 1024
_MOST_SAMPLES = 8192  # more than a thread's index ever reaches in one stage
_PART_STAGES = 1024  # as in the kernel
_BATCH = 8
_DETAILS = "stages", "stage_taps", "block_lines", "staging_share", "cache_share", "chain_share"

_Axis = namedtuple("_Axis", "inputs outputs taps stride dilation pad x_step w_step y_step")
_Work = namedtuple(
    "_Work",
    "lines block_lines stage_taps pitch c group_c x_channel_step w_channel_step y_channel_step "
    "tap_phases sample_step segments pieces k group_k output_phases outputs_across",
)


class Fit:
    # Cycles of a scheduler.
    product_cycles: float = 1.19
    tap_cycles: float = 2.1  # beside a tap's products
    stage_cycles: float = 4
    batch_cycles: float = 215  # staging a batch of samples
    # Cycles between L2 and a multiprocessor.
    loaded_sector: float = 0.63
    stored_sector: float = 3.1
    # What nothing hides.
    trip_cycles: float = 560  # a batch of loads
    serial_work: float = 0.67  # the share of its cycles that a block waits for
    launch_us: float = 1.74
    crowding_us: float = 3.1


@dataclass(frozen=True, slots=True)
class Run:
    outputs: int  # of a thread

    @property
    def id(self) -> str:
        return str(self.outputs)


_RUNS = Run(4), Run(12), Run(20)


class _Block(NamedTuple):
    segments: int  # threads to a piece of a line
    pieces: int
    lines: int
    block_lines: int
    stage_taps: int
    pitch: int
    stages: int
    blocks: int

    @property
    def shared_bytes(self) -> int:
        return 4 * (self.stage_taps + self.block_lines * self.pitch)


def _steps(problem: Problem) -> list[tuple[int, ...]]:
    """Of the input, the weights and the output."""
    shapes = problem.input_shape, problem.weight_shape, problem.output_shape
    layouts = problem.layout, problem.weight_layout, problem.layout
    # An axis of one element needs no step, however large that would be.
    return [
        tuple(step * (size > 1) for step, size in zip(strides(shape, layout), shape, strict=True))
        for shape, layout in zip(shapes, layouts, strict=True)
    ]


def _axes(problem: Problem) -> tuple[_Axis, _Axis]:
    """Along the side on which a staged input is used most often, and across it."""
    sizes = (problem.h, problem.w), (problem.p, problem.q), (problem.r, problem.s)
    steps = (each[2:] for each in _steps(problem))
    down, right = map(_Axis, *sizes, problem.stride, problem.dilation, problem.pad, *steps)
    is_wide = min(problem.s, problem.q) >= min(problem.r, problem.p)
    return (right, down) if is_wide else (down, right)


def _phases(along: _Axis) -> tuple[int, int]:
    """Of the taps, and of the outputs."""
    common = gcd(along.stride, along.dilation)
    return along.stride // common, min(along.dilation // common, along.outputs)


def _block(problem: Problem, along: _Axis, across: _Axis, outputs: int) -> _Block:
    tap_phases, output_phases = _phases(along)
    threads = ceil_div(along.outputs, output_phases * outputs)
    pieces = ceil_div(threads, _THREADS)
    segments, lines = ceil_div(threads, pieces), problem.n * across.outputs * output_phases
    block_lines, phase_taps = min(_THREADS // segments, lines), ceil_div(along.taps, tap_phases)
    # A line's slack is a multiple of 32 floats, so that the next line's threads go on through the banks.
    room = (_SHARED_FLOATS - block_lines * segments * outputs) // (block_lines + 1) // 32 * 32 - 4
    phase_stages = ceil_div(phase_taps, min(room, _MOST_STAGE_TAPS))
    stage_taps = round_up(ceil_div(phase_taps, phase_stages), 4)
    pitch = segments * outputs + round_up(stage_taps + 4, 32)
    stages = problem.group_c * across.taps * min(tap_phases, along.taps) * phase_stages
    blocks = pieces * problem.k * ceil_div(lines, block_lines)
    return _Block(segments, pieces, lines, block_lines, stage_taps, pitch, stages, blocks)


def _cost(problem: Problem, along: _Axis, across: _Axis, outputs: int, device: Device) -> Cost:
    block, size = _block(problem, along, across, outputs), problem.element_bytes
    threads, taps = block.block_lines * block.segments, problem.terms / block.stages
    samples = block.segments * outputs + block.stage_taps
    batches = ceil_div(samples, _BATCH * block.segments) + 1
    staging = block.stages * (Fit.stage_cycles + Fit.batch_cycles * batches)
    work = staging + problem.terms * (Fit.product_cycles * outputs + Fit.tap_cycles)

    apart_bytes = size * along.x_step * lcm(along.stride, along.dilation)
    loaded = block.stages * block.block_lines * samples * min(1, max(apart_bytes, 32 / block.segments) / 32)
    stored = threads * outputs * min(1, outputs * size * along.y_step / 32)
    resident = resident_blocks(device, _THREADS, block.shared_bytes, 56 + 2 * outputs)
    turns = ceil_div(block.blocks, device.processors)
    flops_per_cycle = device.flops_per_us / (device.processors * device.clock_mhz)
    compute_us = ceil_div(turns * ceil_div(threads, 32), 4) * work * 256 / flops_per_cycle / device.clock_mhz
    cache_us = turns * (Fit.loaded_sector * loaded + Fit.stored_sector * stored) / device.clock_mhz
    waits = Fit.trip_cycles * block.stages * batches + Fit.serial_work * work
    chain_us = max(1, turns / resident) * waits / device.clock_mhz
    memory_us = transfer_us(problem.least_bytes, device)
    launch_us = Fit.launch_us + Fit.crowding_us * crowding(block.blocks, resident, device)
    time_us = launch_us + overlapped(compute_us, cache_us, memory_us, chain_us)
    flops = 2 * block.blocks * threads * outputs * problem.terms
    return Cost(
        flops=flops,
        bytes=problem.least_bytes,
        tiles=block.blocks,
        waves=block.blocks / (device.processors * resident),
        fill=problem.flops / flops,
        compute_us=compute_us,
        memory_us=memory_us,
        latency_us=launch_us + chain_us,
        time_us=time_us,
        details=(
            block.stages,
            taps,
            block.block_lines,
            staging / work,
            cache_us / time_us,
            chain_us / time_us,
        ),
    )


class DirectLong(Algorithm[Run, Program]):
    name = "direct_long"
    family = "direct"
    scope = FORWARD_2D
    detail_names = _DETAILS

    def refusal(self, problem: Problem, device: Device) -> str | None:
        side, least = max(problem.r, problem.s), _LEAST_TAPS if problem.group_c > 1 else _LEAST_DEPTHWISE_TAPS
        if side < least:
            return f"is for filters with a side of {least} taps or more"
        if problem.group_k > min(side, _MOST_FILTERS):
            return f"is for groups of up to {min(side, _MOST_FILTERS)} such filters"
        along, across = _axes(problem)
        padded = max(problem.h, problem.w) + 2 * max(problem.pad_after)
        reach = padded + _MOST_SAMPLES * lcm(along.stride, along.dilation)
        block = _block(problem, along, across, _RUNS[0].outputs)
        steps = (step for each in _steps(problem) for step in each[1:])
        if max(reach, block.lines + _THREADS, block.blocks, *steps) > INT32_MAX:
            return "its planes or rows are too long for 32-bit steps"
        return None

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        along, across = _axes(problem)
        longest = max(_RUNS[0].outputs, 2 * along.outputs / _phases(along)[1])
        runs = (run for run in _RUNS if run.outputs <= longest)
        return [Candidate(self, run, _cost(problem, along, across, run.outputs, device)) for run in runs]

    def plan(self, problem: Problem, config: Run, device: Device) -> Program:
        along, across = _axes(problem)
        block, (tap_phases, output_phases) = _block(problem, along, across, config.outputs), _phases(along)
        x_steps, w_steps, y_steps = _steps(problem)
        work = _Work(
            lines=block.lines,
            block_lines=block.block_lines,
            stage_taps=block.stage_taps,
            pitch=block.pitch,
            c=problem.c,
            group_c=problem.group_c,
            x_channel_step=x_steps[1],
            w_channel_step=w_steps[1],
            y_channel_step=y_steps[1],
            tap_phases=tap_phases,
            sample_step=lcm(along.stride, along.dilation),
            **divisors(segments=block.segments, pieces=block.pieces, k=problem.k, group_k=problem.group_k),
            **divisors(output_phases=output_phases, outputs_across=across.outputs),
        )
        sizes = {"OUTPUTS": config.outputs, "THREADS": _THREADS, "LONG_SUMS": block.stages > _PART_STAGES}
        kernel = Kernel.of(self.name, **cuda_core_defines(problem), **sizes)
        arguments = INPUT, WEIGHT, BIAS, OUTPUT, along, across, work
        launch = Launch(
            kernel, (block.blocks, 1, 1), _THREADS, (*arguments, *and_residual(problem)), block.shared_bytes
        )
        return Program(steps=(launch,))
