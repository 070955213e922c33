"""What the CPU algorithms share: a schedule that both the cost and the plan are made from."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

import numpy as np

from algosel.algorithms.contract import Algorithm, Candidate, ConfigT, Cost
from algosel.algorithms.cpu import epilogue, estimates
from algosel.algorithms.cpu.blocks import Tile, tile_of
from algosel.algorithms.cpu.estimates import Fit, Work
from algosel.backends.cpu import Plan, scratch
from algosel.backends.cpu.storage import Array
from algosel.device import Device
from algosel.problem import Problem, Sides

_CORE_CACHE_BYTES = 1 << 20
_UFUNC_BUFFER = 1024  # elements; NumPy copies shorter rows into a buffer, which only pays for short ones
_WIDE_PRODUCT_PIXELS = 1024  # a planar image of this size gains nothing from being joined with others


@dataclass(frozen=True, slots=True)
class Operands:
    x: Array
    w: Array
    bias: Array | None
    out: Array


@dataclass(frozen=True, kw_only=True, slots=True)
class Schedule:
    tile: Tile
    layout: str  # of the scratch
    buffers: tuple[int, ...]  # in floats; `run` gets exactly these
    temporary_floats: int  # the most that NumPy and SciPy allocate beside them

    @property
    def workspace_bytes(self) -> int:
        return 4 * (scratch.floats_for(self.buffers) + self.temporary_floats)


ScheduleT = TypeVar("ScheduleT", bound=Schedule)


class CpuAlgorithm(Algorithm[ConfigT, Plan], Generic[ConfigT, ScheduleT]):
    @abstractmethod
    def schedule(self, problem: Problem, config: ConfigT, device: Device) -> ScheduleT:
        """How the work is cut, and the memory that this needs."""

    @abstractmethod
    def work(self, problem: Problem, schedule: ScheduleT, device: Device) -> Work: ...

    @abstractmethod
    def run(
        self, problem: Problem, schedule: ScheduleT, buffers: list[Array], operands: Operands
    ) -> None: ...

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return None

    def costed(self, problem: Problem, config: ConfigT, device: Device) -> Candidate:
        schedule = self.schedule(problem, config, device)
        work = self.work(problem, schedule, device)
        tiles, workspace_bytes = schedule.tile.count(problem), schedule.workspace_bytes
        # The more of the cache the scratch fills, the more of it goes to memory and back in each block.
        spilled = min(1.0, max(0, workspace_bytes - _CORE_CACHE_BYTES) / device.cache_bytes)
        moved = problem.least_bytes
        moved_bytes = moved + spilled * workspace_bytes * tiles
        compute_us = work.compute_us + estimates.epilogue_us(problem)
        memory_us = work.copy_us + moved_bytes / device.bytes_per_us
        latency_us = Fit.call_us + Fit.step_us * work.steps
        cost = Cost(
            flops=work.flops,
            bytes=moved_bytes,
            workspace_bytes=workspace_bytes,
            launches=work.steps,
            tiles=tiles,
            waves=tiles,
            fill=work.fill,
            compute_us=compute_us,
            memory_us=memory_us,
            latency_us=latency_us,
            time_us=compute_us + memory_us + latency_us,
        )
        return Candidate(self, config, cost)

    def plan(self, problem: Problem, config: ConfigT, device: Device) -> Plan:
        schedule = self.schedule(problem, config, device)

        def convolve(arrays: Mapping[str, Array]) -> None:
            operands = Operands(arrays["input"], arrays["weight"], arrays.get("bias"), arrays["output"])
            # Overflow and NaN are results, as they are on a GPU, and no reason to warn.
            with scratch.Buffers(schedule.buffers) as buffers, np.errstate(all="ignore"):
                np.setbufsize(_UFUNC_BUFFER)  # undone with the error state
                epilogue.place_residual(problem, arrays)
                self.run(problem, schedule, buffers, operands)

        return convolve


def shrunk_to_fit(schedule_for: Callable[[int], ScheduleT], budget: int, device: Device) -> ScheduleT:
    """Halve `budget` until the schedule is within the workspace limit, or cannot get smaller."""
    budget = min(budget, device.workspace_limit)
    schedule = schedule_for(budget)
    while schedule.workspace_bytes > device.workspace_limit and budget:
        budget //= 2
        schedule = schedule_for(budget)
    return schedule


@dataclass(frozen=True)
class Chunking:
    kib: int  # about how much memory one block works in
    channels_last: int  # the order of the scratch

    @property
    def layout(self) -> str:
        return "nhwc" if self.channels_last else "nchw"

    @property
    def id(self) -> str:
        return f"{self.layout}_{self.kib}k"


class ChunkedAlgorithm(CpuAlgorithm[Chunking, Schedule]):
    """One whose configurations are block sizes: small ones stay in cache, large ones make better products."""

    sizes_kib: ClassVar[tuple[int, ...]]
    granule: ClassVar[Sides] = (1, 1)

    @abstractmethod
    def pixel_floats(self, problem: Problem) -> int:
        """About how much memory one output pixel of one group works in."""

    @abstractmethod
    def buffers(self, problem: Problem, tile: Tile, layout: str) -> tuple[int, ...]: ...

    def layouts(self, problem: Problem) -> Sequence[str]:
        return (problem.layout,)

    def temporary_floats(self, problem: Problem, tile: Tile) -> int:
        return epilogue.temporary_floats(problem, tile.groups * problem.group_k * tile.pixels)

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        distinct: dict[tuple[str, Tile], Chunking] = {}
        for layout in self.layouts(problem):
            for kib in self.sizes_kib:
                tile = self._tile(problem, layout, min(kib << 10, device.workspace_limit))
                distinct.setdefault((layout, tile), Chunking(kib, int(layout == "nhwc")))
        return [self.costed(problem, config, device) for config in distinct.values()]

    def schedule(self, problem: Problem, config: Chunking, device: Device) -> Schedule:
        def schedule_for(budget: int) -> Schedule:
            tile = self._tile(problem, config.layout, budget)
            return Schedule(
                tile=tile,
                layout=config.layout,
                buffers=self.buffers(problem, tile, config.layout),
                temporary_floats=self.temporary_floats(problem, tile),
            )

        return shrunk_to_fit(schedule_for, config.kib << 10, device)

    def _tile(self, problem: Problem, layout: str, budget: int) -> Tile:
        """Take first what is contiguous: all groups of a pixel in NHWC, all pixels of a group in NCHW."""
        room = max(1, budget // (4 * self.pixel_floats(problem)))
        if layout == "nhwc":
            groups = min(problem.groups, room)
            return tile_of(problem, groups, room // groups, self.granule)
        image = problem.p * problem.q
        pixels = min(room, image if image >= _WIDE_PRODUCT_PIXELS else image * problem.n)
        return tile_of(problem, room // pixels, pixels, self.granule)
