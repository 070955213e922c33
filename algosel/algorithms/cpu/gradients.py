"""What the two direct gradients share: one product for each tap of a tile, and its cost."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from algosel.algorithms.contract import Algorithm, Candidate, Cost, ceil_div
from algosel.algorithms.cpu import epilogue, estimates
from algosel.algorithms.cpu.blocks import Tile, even_share, tile_of
from algosel.algorithms.cpu.estimates import Fit
from algosel.backends.cpu import Plan, scratch
from algosel.backends.cpu.storage import Array
from algosel.device import Device
from algosel.problem import Problem

_MOST_PIXELS = 8192  # of a tile; a longer float32 sum would use up the weight gradient's error bound


@dataclass(frozen=True)
class Config:
    channels: int  # the most input or output channels in a tile
    pixels: int  # in a tile of that many channels

    @property
    def id(self) -> str:
        return f"{self.channels}x{self.pixels}"


@dataclass(frozen=True, slots=True)
class Cut:
    walked: Problem  # the tiles cover its output's pixels
    tile: Tile
    channels: int  # of one group, at a time
    filters: int  # likewise; a tile of several groups holds them whole

    @property
    def buffers(self) -> tuple[int, ...]:
        """Floats for a tile of the input, of the output, of one tap, and of the input again."""
        pixels = self.tile.groups * self.tile.pixels
        tap = self.tile.groups * self.filters * self.channels
        return pixels * self.channels, pixels * self.filters, tap, pixels * self.channels


class DirectGradient(Algorithm[Config, Plan]):
    """The tiles stay under 1 MiB whatever the problem, so they do not count as workspace."""

    @abstractmethod
    def walked(self, problem: Problem) -> Problem:
        """A problem whose output has the pixels that one tap is multiplied with."""

    @abstractmethod
    def run(self, problem: Problem, cut: Cut, buffers: list[Array], arrays: dict[str, Array]) -> None: ...

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return None

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        config = Config(128, 384)
        cut = self._cut(problem, config)
        tile, tiles = cut.tile, cut.tile.count(cut.walked)
        passes = ceil_div(problem.group_k, cut.filters) * ceil_div(problem.group_c, cut.channels)
        taps = tiles * passes * problem.r * problem.s
        compute_us = taps * tile.groups * estimates.product_us(device, cut.filters, tile.pixels, cut.channels)
        memory_us = taps * estimates.gather_us(problem, sum(cut.buffers[:3]), problem.layout)
        memory_us += problem.least_bytes / device.bytes_per_us
        latency_us = Fit.call_us + 2 * taps * Fit.step_us
        cost = Cost(
            flops=problem.flops,
            bytes=problem.least_bytes,
            launches=2 * taps,
            tiles=tiles,
            waves=tiles,
            fill=1.0,
            compute_us=compute_us,
            memory_us=memory_us,
            latency_us=latency_us,
            time_us=compute_us + memory_us + latency_us,
        )
        return [Candidate(self, config, cost)]

    def plan(self, problem: Problem, config: Config, device: Device) -> Plan:
        cut = self._cut(problem, config)

        def compute(arrays: Mapping[str, Array]) -> None:
            # Overflow and NaN are results, as they are on a GPU, and no reason to warn.
            with scratch.Buffers(cut.buffers) as buffers, np.errstate(all="ignore"):
                epilogue.place_residual(problem, arrays)
                self.run(problem, cut, buffers, dict(arrays))

        return compute

    def _cut(self, problem: Problem, config: Config) -> Cut:
        channels = even_share(problem.group_c, config.channels)
        filters = even_share(problem.group_k, config.channels)
        groups = even_share(problem.groups, config.channels // max(problem.group_c, problem.group_k))
        pixels = config.channels * config.pixels // (groups * max(channels, filters))
        walked = self.walked(problem)
        return Cut(walked, tile_of(walked, groups, min(pixels, _MOST_PIXELS)), channels, filters)


def within(groups: slice, group_size: int, part: slice) -> slice:
    """The channels of part of one group, or of several whole ones."""
    return slice(groups.start * group_size + part.start, (groups.stop - 1) * group_size + part.stop)
