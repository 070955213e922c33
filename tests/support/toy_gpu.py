"""Invented algorithms with a known true time, for testing the learning apart from any kernel or clock."""

import math
import random
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

from algosel import measurements
from algosel.algorithms import registry
from algosel.algorithms.contract import FORWARD_2D, Algorithm, Candidate, Cost, ceil_div
from algosel.device import H100
from algosel.problem import Problem

DEVICE = replace(H100, key="toy", name="Toy GPU")


def sample_model(version):
    """Trained on these algorithms and kept as it was written: never train it again."""
    return Path(__file__).parents[1] / "data" / f"model_v{version}"


SAMPLE_MODEL = sample_model(1)


@dataclass(frozen=True)
class Tile:
    pixels: int
    filters: int

    @property
    def id(self):
        return f"{self.pixels}x{self.filters}"


class Tiled(Algorithm):
    name = family = "implicit_gemm"
    scope = FORWARD_2D
    tiles = tuple(Tile(pixels, filters) for pixels in (64, 128, 256) for filters in (32, 128))
    flops_per_us = 2e6
    workspace_share = 0

    def refusal(self, problem, device):
        return None

    def candidates(self, problem, device):
        return [Candidate(self, each, self.cost(problem, each, device)) for each in self.tiles]

    def cost(self, problem, config, device):
        tiles = ceil_div(problem.n * problem.p * problem.q, config.pixels) * ceil_div(
            problem.k, config.filters
        )
        tile_flops = 2 * config.pixels * config.filters * problem.terms
        moved = problem.input_bytes + problem.weight_bytes + problem.output_bytes
        compute_us = ceil_div(tiles, device.processors) * tile_flops / self.flops_per_us
        memory_us = moved / device.bytes_per_us
        return Cost(
            flops=tiles * tile_flops,
            bytes=moved,
            workspace_bytes=self.workspace_share * problem.weight_bytes,
            launches=1,
            tiles=tiles,
            waves=tiles / device.processors,
            fill=problem.flops / (tiles * tile_flops),
            compute_us=compute_us,
            memory_us=memory_us,
            latency_us=2.0,
            time_us=2.0 + max(compute_us, memory_us),
        )

    def plan(self, problem, config, device):
        raise AssertionError("nothing that uses a model needs a plan")

    def surprise(self, problem, config):
        """What the estimate does not know."""
        return (1.6 if config.filters == 32 and problem.terms > 300 else 1) * (
            1.3 if config.pixels == 64 else 1
        )


class Direct(Tiled):
    name = family = "direct"
    tiles = (Tile(32, 16), Tile(64, 16), Tile(128, 32))
    flops_per_us = 1e6

    def surprise(self, problem, config):
        return 0.6 if problem.layout == "nchw" else 1.5


class Winograd(Tiled):
    name = family = "winograd"
    tiles = (Tile(64, 64), Tile(128, 64))
    flops_per_us = 4e6
    workspace_share = 2

    def refusal(self, problem, device):
        return None if problem.r == problem.s == 3 else "needs a [3x3] filter"

    def surprise(self, problem, config):
        return 4.0 if problem.c < 100 else 1.1


class TiledBothWays(Tiled):
    """In a gradient, the tiles that are slow forwards are the fast ones."""

    scope = replace(FORWARD_2D, directions=("forward", "input_grad"))

    def surprise(self, problem, config):
        forward = super().surprise(problem, config)
        return forward if problem.direction == "forward" else 3 / forward**3


def registered(*, gradients=False):
    """A context in which these are the GPU's algorithms."""
    tiled = TiledBothWays() if gradients else Tiled()
    return mock.patch.dict(registry.ALGORITHMS, cuda=(Direct(), tiled, Winograd()))


def true_us(problem, candidate):
    return candidate.cost.time_us * candidate.algorithm.surprise(problem, candidate.config)


def problems(layers, seed):
    """Each layer at two batch sizes."""
    draw = random.Random(seed)
    drawn = []
    for _ in range(layers):
        side, taps = draw.randint(7, 64), draw.choice((1, 3, 3, 5))
        c, k = (8 * round(2 ** draw.uniform(0, 6)) for _ in range(2))
        for n in draw.sample((1, 2, 8, 32, 64), 2):
            layout = draw.choice(("nchw", "nhwc"))
            drawn.append(Problem(n=n, c=c, h=side, w=side, k=k, r=taps, s=taps, layout=layout))
    return drawn


def measure(problems, *, cut_over=math.inf, skip_over=math.inf):
    """Rows as a sweep leaves them: outside every fifth problem, slow candidates are cut short or skipped."""
    noise = random.Random(0)
    rows = []
    for number, problem in enumerate(problems):
        full = number % 5 == 0
        offered = registry.candidates(problem, DEVICE)[0]
        best_us = min(true_us(problem, each) for each in offered)
        for each in offered:
            status, time_us = "ok", true_us(problem, each) * noise.gauss(1, 0.005)
            if not full and each.cost.time_us > skip_over * best_us:
                status, time_us = "cut", math.nan
            elif not full and true_us(problem, each) > cut_over * best_us:
                status, time_us = "cut", time_us * noise.uniform(1, 1.1)
            rows.append(
                measurements.Measurement(
                    problem=problem,
                    candidate=each.id,
                    family=each.family,
                    status=status,
                    time_us=time_us,
                    full=full,
                    fingerprint="",
                )
            )
    return rows


def write(folder, rows):
    measurements.create(folder, measurements.Manifest(device=DEVICE, driver="none", method="formula"))
    measurements.append(folder, rows)
    return folder
