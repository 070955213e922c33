"""What one launch of Hopper's weight gradient costs. Cycles are those of the busiest multiprocessor."""

from algosel.algorithms.contract import Cost, ceil_div
from algosel.algorithms.cuda.common import overlapped, transfer_us
from algosel.algorithms.cuda.gemm.job import SLAB_ROWS
from algosel.algorithms.cuda.gradients.weight_job import STEP_BYTES, Job, Source, moved_bytes
from algosel.algorithms.cuda.gradients.weight_wgmma.tiling import (
    Schedule,
    Tile,
    through_registers,
)
from algosel.device import Device
from algosel.problem import Problem

DETAILS = (
    *("steps", "stages", "turns", "merged_groups", "step_cycles"),
    *("tensor_share", "copy_share", "cache_share", "store_share", "flight_bytes"),
)


class Fit:
    # Cycles of a step.
    column: float = 1.27  # in the tensor cores, for each filter and slab
    read_columns: float = 40  # a narrow product takes as long as so many more filters
    fragment: float = 57.7  # taking a slab through registers
    wait: float = 154
    serial_share: float = 0.0684  # of its own tensor cycles, that a warpgroup waits for besides
    register_serial_share: float = 0.135
    load_wait: float = 1110
    bias_filter: float = 3.15
    copy_plain_row: float = 0.215
    copy_unrolled_row: float = 1.33
    copy_request: float = 50.7
    # What a row counts for beside a whole line of 128 bytes.
    straddling_line: float = 0.13
    straddling_sector: float = 0.69
    zeros: float = 0.575  # a row that runs past the tensor's channels or pixels
    line_cycles: float = 2.52  # from L2
    # The rest.
    power_slowdown: float = 0.102  # with all multiprocessors at work
    store_byte: float = 0.0421
    tile_cycles: float = 648
    memory_slowdown: float = 1.08
    packed_share: float = 0.841  # of the memory's time, for what a packing pass has just written
    idle_memory_loss: float = 0.184
    launch_us: float = 0.374
    crowding_us: float = 0.063


def _lines(source: Source, box: int, problem: Problem, job: Job, by_lines: bool = False) -> float:
    """What one step of one box counts for."""
    size = problem.element_bytes
    if source.planar:
        pitch = problem.q if by_lines else source.plane_pitch(job.chunk.output_pixels)
        rows, row_bytes, pitch_bytes = box, STEP_BYTES, pitch * size
        cut = pitch_bytes
    else:
        rows, row_bytes, pitch_bytes = STEP_BYTES // size, box * size, source.pitch * size
        cut = job.groups * pitch_bytes
    straddling = Fit.straddling_line * (pitch_bytes % row_bytes > 0) + Fit.straddling_sector * (
        pitch_bytes % 32 > 0
    )
    return rows * (1 + straddling + Fit.zeros * (cut % row_bytes > 0) / ceil_div(cut, row_bytes))


def product_cost(problem: Problem, job: Job, tile: Tile, schedule: Schedule, device: Device) -> Cost:
    size, slabs = problem.element_bytes, tile.bm // SLAB_ROWS
    tiles = job.groups * schedule.row_tiles * schedule.filter_tiles
    blocks, filters = tiles * schedule.parts, job.dy.width / schedule.filter_tiles
    turns = ceil_div(blocks, device.processors)
    resident, filled = min(turns, tile.blocks), blocks / (turns * device.processors)

    registers = through_registers(problem, job)
    tensor = slabs * (Fit.column * max(tile.bn, Fit.read_columns + 0.5 * tile.bn) + Fit.fragment * registers)
    tensor *= 1 + Fit.power_slowdown * filled
    serial = (Fit.register_serial_share if registers else Fit.serial_share) * tensor / tile.consumers
    serial += Fit.wait + Fit.bias_filter * problem.bias * tile.bn / tile.consumers
    x_boxes, dy_boxes = schedule.boxes / schedule.row_tiles, ceil_div(int(filters), tile.dy_box)
    x_lines = x_boxes * _lines(job.x, tile.box, problem, job)
    dy_box, has_halo = min(tile.dy_box, problem.k) if tile.planar else tile.dy_box, tile.taps > 1
    dy_lines = dy_boxes * _lines(job.dy, dy_box, problem, job, has_halo)
    copy = x_lines * (Fit.copy_plain_row if job.taps == 1 else Fit.copy_unrolled_row)
    copy += dy_lines * (Fit.copy_unrolled_row if has_halo and not tile.planar else Fit.copy_plain_row)
    copy += Fit.copy_request * (x_boxes + dy_boxes)
    x_share = 1.0 if job.x.planar else min(1.0, 0.25 + tile.box * size / 128)
    cache = Fit.line_cycles * (x_lines * x_share + dy_lines) * filled
    step = overlapped(
        tensor + serial / resident, copy, cache, Fit.load_wait / (resident * (schedule.stages - 1))
    )

    stored = (
        Fit.store_byte * 4 * filters * problem.t * problem.r * problem.s * job.x.width / schedule.row_tiles
    )
    per_cycle = turns / device.clock_mhz
    compute_us = per_cycle * schedule.part_steps * step
    ends_us = per_cycle * (stored + Fit.tile_cycles / resident)
    moved = moved_bytes(problem, job)
    memory_us = Fit.memory_slowdown * transfer_us(moved, device) * (1 + Fit.idle_memory_loss * (1 - filled))
    if job.x.is_copied and moved < device.cache_bytes:
        memory_us *= Fit.packed_share
    latency_us = Fit.launch_us + Fit.crowding_us * (tile.blocks == resident)
    time_us = latency_us + ends_us + overlapped(compute_us, memory_us)
    flops = 2 * tiles * tile.bm * tile.bn * schedule.steps * STEP_BYTES // size
    shares = (each / step * compute_us / time_us for each in (tensor, copy, cache))
    flight_bytes = min(blocks, resident * device.processors) * schedule.stages * tile.stage_bytes
    return Cost(
        flops=flops,
        bytes=moved,
        tiles=blocks,
        waves=blocks / (tile.blocks * device.processors),
        fill=problem.flops * job.share(problem) / flops,
        compute_us=compute_us + ends_us,
        memory_us=memory_us,
        latency_us=latency_us,
        time_us=time_us,
        details=(
            *(schedule.part_steps, schedule.stages, turns, job.layout.merged, step),
            *(*shares, ends_us / time_us, flight_bytes),
        ),
    )
