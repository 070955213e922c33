"""3-D problems in each direction, as one matrix product for each tap of a tile. Right, and not tuned.

A tap joins a box of the output to a strided box of the input, so padding and stride are only slices.
The tiles stay under 1 MiB whatever the problem, so they do not count as workspace.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np

from algosel.algorithms.contract import (
    FORWARD_3D,
    INPUT_GRAD_3D,
    WEIGHT_GRAD_3D,
    Algorithm,
    Candidate,
    Cost,
    ceil_div,
)
from algosel.algorithms.cpu import estimates
from algosel.algorithms.cpu.blocks import even_share, pieces
from algosel.algorithms.cpu.epilogue import finish, place_residual
from algosel.algorithms.cpu.estimates import Fit
from algosel.algorithms.cpu.gradients import Config, within
from algosel.backends.cpu import Plan, blas, storage
from algosel.backends.cpu.storage import Array
from algosel.device import Device
from algosel.problem import Problem, Sides

_MOST_VOXELS = 8192  # of a tile; a longer float32 sum would use up the weight gradient's error bound

Box = tuple[slice, ...]  # along the batch, the depth, the height and the width
Index = tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class Cut:
    walked: Sides  # the batch and the sides of the array that the boxes cover
    box: Sides
    groups: int
    channels: int  # of one group, at a time
    filters: int  # likewise; a tile of several groups holds them whole

    @staticmethod
    def of(problem: Problem, config: Config) -> "Cut":
        channels, filters = (even_share(each, config.channels) for each in (problem.group_c, problem.group_k))
        groups = even_share(problem.groups, config.channels // max(problem.group_c, problem.group_k))
        voxels = min(config.channels * config.pixels // (groups * max(channels, filters)), _MOST_VOXELS)
        n, _, *sides = problem.input_shape if problem.direction == "input_grad" else problem.output_shape
        box: Sides = ()
        for size in reversed((n, *sides)):
            box = even_share(size, voxels // prod(box)), *box
        return Cut((n, *sides), box, groups, channels, filters)

    def boxes(self) -> Iterator[Box]:
        return product(*map(pieces, self.walked, self.box))


class _Direct3d(Algorithm[Config, Plan]):
    family = "direct"

    @abstractmethod
    def run(self, problem: Problem, cut: Cut, groups: slice, arrays: Mapping[str, Array]) -> None:
        """Computes the results of these groups."""

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return None

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        cut = Cut.of(problem, config := Config(128, 384))
        tiles = prod(map(ceil_div, (problem.groups, *cut.walked), (cut.groups, *cut.box)))
        passes = ceil_div(problem.group_k, cut.filters) * ceil_div(problem.group_c, cut.channels)
        taps = tiles * passes * prod(problem.weight_shape[2:])
        voxels = max(1, prod(cut.box) / (prod(problem.stride) if problem.direction == "input_grad" else 1))
        floats = cut.groups * ((cut.channels + cut.filters) * voxels + cut.channels * cut.filters)
        compute_us = taps * cut.groups * estimates.product_us(device, cut.filters, voxels, cut.channels)
        memory_us = taps * estimates.gather_us(problem, floats, "nchw")
        latency_us = Fit.call_us + 3 * taps * Fit.step_us
        cost = Cost(
            flops=problem.flops,
            bytes=problem.least_bytes,
            launches=3 * taps,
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
        cut = Cut.of(problem, config)

        def compute(arrays: Mapping[str, Array]) -> None:
            place_residual(problem, arrays)
            with np.errstate(all="ignore"):  # overflow and NaN are results, as they are on a GPU
                for groups in pieces(problem.groups, cut.groups):
                    self.run(problem, cut, groups, arrays)

        return compute


class Direct3d(_Direct3d):
    name = "direct_3d"
    scope = FORWARD_3D

    def run(self, problem: Problem, cut: Cut, groups: slice, arrays: Mapping[str, Array]) -> None:
        for box, filters in product(cut.boxes(), pieces(problem.group_k, cut.filters)):
            which = within(groups, problem.group_k, filters)
            out = _part(arrays["output"], which, box)
            sums = np.zeros(out.shape, np.float32)
            for channels in pieces(problem.group_c, cut.channels):
                x = _part(arrays["input"], within(groups, problem.group_c, channels), box[:1])
                for tap, outputs, inputs in _meetings(problem, outputs=box[1:]):
                    weights = _matrices(_tap(arrays["weight"], which, channels, tap), groups)
                    _add_product(weights, _matrices(x[inputs], groups), sums[outputs])
            _finish(problem, sums, arrays.get("bias"), which, out)


class Direct3dDgrad(_Direct3d):
    name = "direct_3d_dgrad"
    scope = INPUT_GRAD_3D

    def run(self, problem: Problem, cut: Cut, groups: slice, arrays: Mapping[str, Array]) -> None:
        for box, channels in product(cut.boxes(), pieces(problem.group_c, cut.channels)):
            which = within(groups, problem.group_c, channels)
            out = _part(arrays["input"], which, box)
            sums = np.zeros(out.shape, np.float32)
            for filters in pieces(problem.group_k, cut.filters):
                some = within(groups, problem.group_k, filters)
                dy = _part(arrays["output"], some, box[:1])
                for tap, outputs, inputs in _meetings(problem, inputs=box[1:]):
                    weights = _matrices(_tap(arrays["weight"], some, channels, tap), groups).swapaxes(1, 2)
                    _add_product(weights, _matrices(dy[outputs], groups), sums[inputs])
            _finish(problem, sums, arrays.get("bias"), which, out)


class Direct3dWgrad(_Direct3d):
    """The tiles' products are added in float64, so that a sum of millions of terms is as accurate as one."""

    name = "direct_3d_wgrad"
    scope = WEIGHT_GRAD_3D

    def run(self, problem: Problem, cut: Cut, groups: slice, arrays: Mapping[str, Array]) -> None:
        for filters in pieces(problem.group_k, cut.filters):
            which = within(groups, problem.group_k, filters)
            if problem.bias:
                parts = (_matrices(_part(arrays["output"], which, box), groups) for box in cut.boxes())
                total = sum(each.sum(2, np.float64).ravel() for each in parts)
                arrays["bias"][which] = storage.to_storage(total, problem.precision)
            for channels in pieces(problem.group_c, cut.channels):
                some = within(groups, problem.group_c, channels)
                for tap in np.ndindex(problem.weight_shape[2:]):
                    out = _tap(arrays["weight"], which, channels, tap)
                    sums = np.zeros(out.shape)
                    for box in cut.boxes():
                        x, dy = _part(arrays["input"], some, box[:1]), _part(arrays["output"], which, box)
                        if met := _meeting(problem, tap, outputs=box[1:]):
                            left, right = (
                                _matrices(dy[met[0]], groups),
                                _matrices(x[met[1]], groups),
                            )
                            _add_product(left, right.swapaxes(1, 2), sums)
                    out[...] = storage.to_storage(sums, problem.precision)


def _meeting(problem: Problem, tap: Sides, outputs: Box = (), inputs: Box = ()) -> tuple[Index, Index] | None:
    """The outputs and the inputs that a tap joins, counted within these boxes or the whole arrays."""
    in_output, in_input = [], []
    for axis, stride in enumerate(problem.stride):
        out = outputs[axis] if outputs else slice(0, problem.output_shape[2 + axis])
        seen = inputs[axis] if inputs else slice(0, problem.input_shape[2 + axis])
        shift = out.start * stride + tap[axis] * problem.dilation[axis] - problem.pad[axis] - seen.start
        first = max(0, ceil_div(-shift, stride))
        stop = min(out.stop - out.start, ceil_div(seen.stop - seen.start - shift, stride))
        if first >= stop:
            return None
        in_output.append(slice(first, stop))
        in_input.append(slice(shift + first * stride, shift + stop * stride, stride))
    return (..., *in_output), (..., *in_input)


def _meetings(problem: Problem, **boxes: Box) -> Iterator[tuple[Sides, Index, Index]]:
    for tap in np.ndindex(problem.weight_shape[2:]):
        if met := _meeting(problem, tap, **boxes):
            yield tap, *met


def _part(volumes: Array, channels: slice, box: Box) -> Array:
    """A view with the channels in front of the batch."""
    return volumes[box[0], channels, *box[1:]].swapaxes(0, 1)


def _tap(w: Array, filters: slice, channels: slice, tap: Sides) -> Array:
    return w[filters, channels, tap[0], tap[1], tap[2]]


def _matrices(stored: Array, groups: slice) -> Array:
    """A float32 copy, as a matrix for each group. The first axis gives the rows, and the rest the columns."""
    floats, count = np.empty(stored.shape, np.float32), groups.stop - groups.start
    storage.widen(stored, floats)
    return floats.reshape(count, len(stored) // count, -1)


def _add_product(left: Array, right: Array, sums: Array) -> None:
    term = np.empty((*left.shape[:2], right.shape[2]), np.float32)
    blas.multiply(left, right, term)
    sums += term.reshape(sums.shape)


def _finish(problem: Problem, sums: Array, bias: Array | None, channels: slice, out: Array) -> None:
    """The epilogue takes planes, with their channels third from the end."""
    finish(problem, np.moveaxis(sums, 0, 2), bias, channels, np.moveaxis(out, 0, 2))
