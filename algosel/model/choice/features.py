"""What the model sees of a candidate. Training and dispatch both call `matrix`, so they cannot disagree.

Stored models refer to features by name: a feature whose meaning changes needs a new name.
"""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cache
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from algosel.algorithms.contract import Candidate
from algosel.device import Device
from algosel.problem import ACTIVATIONS, PRECISIONS, Problem
from algosel.problem.fields import FIELDS

CONFIG_SLOTS = 8
DETAIL_SLOTS = 25
_FIELDS = [each.column for each in FIELDS if each.type is not str and not each.part_of]
# These take a few plain instructions, as the clamps do, so a model need not have seen them.
_COSTS_LIKE: dict[str | None, str] = {"hardswish": "relu6", "leaky_relu": "relu"}


def _alignment(size_bytes: int) -> int:
    """The widest access, up to a cache line, that rows of this length allow."""
    return min(size_bytes & -size_bytes, 128)


_OF_PROBLEM: dict[str, Callable[[Problem], float]] = {
    # LightGBM draws among the features that vary by their places, so another order gives other trees.
    **{name: attrgetter(name) for name in ("n", "c", "k", "r", "s", "p", "q", "w", "groups")},
    **{name: attrgetter(name) for name in ("group_c", "group_k", "terms", "element_bytes", "bias")},
    **{name: attrgetter(name) for name in _FIELDS if name != "h"},  # `p` and the stride tell the height
    **{name: attrgetter(name) for name in ("input_bytes", "weight_bytes", "output_bytes")},
    "taps": lambda p: p.t * p.r * p.s,
    "plane": lambda p: prod(p.output_shape[2:]),
    "pixels": lambda p: p.n * prod(p.output_shape[2:]),
    "stride": lambda p: prod(p.stride),
    "dilation": lambda p: prod(p.dilation),
    "padding": lambda p: sum(p.pad),
    "intensity": lambda p: p.flops / p.least_bytes,
    "input_per_output": lambda p: p.input_bytes / p.output_bytes,
    "weight_share": lambda p: p.weight_bytes / p.least_bytes,
    "precision": lambda p: PRECISIONS.index(p.precision),
    "activation": lambda p: ACTIVATIONS.index(_COSTS_LIKE.get(p.activation_kind, p.activation_kind)),
    "nhwc": lambda p: p.layout == "nhwc",
    "weights_nhwc": lambda p: p.weight_layout == "nhwc",
    "c_alignment": lambda p: _alignment(p.group_c * p.element_bytes),
    "k_alignment": lambda p: _alignment(p.group_k * p.element_bytes),
    "row_alignment": lambda p: _alignment(p.w * p.element_bytes),
    "plane_alignment": lambda p: _alignment(prod(p.output_shape[2:]) * p.element_bytes),
}
_OF_COST = ("time_us", "launches", "tiles", "waves", "fill", "workspace_bytes", "bytes", "packing_blocks")
# Trees cannot divide, so the other terms of a cost come as the ratios that say what bounds a kernel.
_RATIOS = {
    "compute_share": ("compute_us", "time_us"),
    "memory_share": ("memory_us", "time_us"),
    "latency_share": ("latency_us", "time_us"),
    "flops_per_tile": ("flops", "tiles"),
    "bytes_per_tile": ("bytes", "tiles"),
    "tiles_at_once": ("tiles", "waves"),
    "extra_flops": ("flops", "least_flops"),
    "extra_bytes": ("bytes", "least_bytes"),
    "cache_pressure": ("bytes", "cache_bytes"),
    "wave_fill": ("waves", "whole_waves"),
    "processor_fill": ("tiles", "whole_rounds"),
    "tiles_per_processor": ("tiles", "processors"),
    "compute_per_memory": ("compute_us", "memory_us"),
    "compute_per_latency": ("compute_us", "latency_us"),
    "wave_us": ("compute_us", "whole_waves"),
    "bytes_per_us": ("least_bytes", "time_us"),
    "flops_per_us": ("flops", "time_us"),
    # Most configurations begin with a tile's two sides.
    "tile_aspect": ("config_0", "config_1"),
    "plane_per_tile": ("plane", "config_0"),
    "filters_per_tile": ("group_k", "config_1"),
}
_SLOTS = (
    *(f"config_{slot}" for slot in range(CONFIG_SLOTS)),
    *(f"detail_{slot}" for slot in range(DETAIL_SLOTS)),
)
NAMES = (*_OF_PROBLEM, *_OF_COST, *_RATIOS, *_SLOTS)

_COST_TERMS = (*_OF_COST, "flops", "compute_us", "memory_us", "latency_us")
_STATED = (*_COST_TERMS, *_SLOTS)
_SHARED = ("least_flops", "least_bytes", "cache_bytes", "processors", *_OF_PROBLEM)
_TERMS = ("whole_waves", "whole_rounds", *_STATED, *_SHARED)
_ABOVE, _BELOW = (np.array([_TERMS.index(pair[side]) for pair in _RATIOS.values()]) for side in (0, 1))
_COLUMNS = np.array([(*_TERMS, *_RATIOS).index(name) for name in NAMES])
_TILES, _WAVES = _TERMS.index("tiles"), _TERMS.index("waves")
_NO_DETAILS = [(0,) * (DETAIL_SLOTS - used) for used in range(DETAIL_SLOTS + 1)]
_cost_terms = attrgetter(*_COST_TERMS)


class Signature(NamedTuple):
    """Which trees a candidate needs, and what its numbered features mean."""

    algorithm: str
    config_fields: tuple[str, ...]
    details: tuple[str, ...]
    direction: str


def signatures(problem: Problem, candidates: Sequence[Candidate]) -> list[Signature]:
    return [_signature(each.algorithm, each.config.__class__, problem.direction) for each in candidates]


@cache
def _signature(algorithm: Any, config_type: Any, direction: str) -> Signature:
    return Signature(algorithm.name, config_fields(config_type), algorithm.detail_names, direction)


@cache
def config_fields(config_type: Any) -> tuple[str, ...]:
    """The fields that fill the features `config_0` and onwards."""
    return tuple(field.name for field in fields(config_type))[:CONFIG_SLOTS]


@cache
def _config_reader(config_type: Any) -> Callable[[Any], tuple[int, ...]]:
    names = config_fields(config_type)
    unused = (0,) * (CONFIG_SLOTS - len(names))
    if len(names) < 2:  # attrgetter gives a tuple only for two names or more
        return lambda config: (*(getattr(config, name) for name in names), *unused)
    read = attrgetter(*names)
    return lambda config: read(config) + unused


def matrix(problem: Problem, device: Device, candidates: Sequence[Candidate]) -> NDArray[np.float32]:
    """A row for each candidate and a column for each of `NAMES`."""
    count = len(candidates)
    values: list[float] = []
    for each in candidates:
        values += _cost_terms(each.cost)
        values += _config_reader(each.config.__class__)(each.config)
        values += each.cost.details
        values += _NO_DETAILS[len(each.cost.details)]
    shared: list[float] = [problem.flops, problem.least_bytes, device.cache_bytes, device.processors]
    shared += [read(problem) for read in _OF_PROBLEM.values()]

    terms = np.empty((len(_TERMS) + len(_RATIOS), count))
    shared_at = len(_TERMS) - len(_SHARED)
    terms[2:shared_at] = np.fromiter(values, np.float64, len(values)).reshape(count, len(_STATED)).T
    terms[shared_at : len(_TERMS)] = np.fromiter(shared, np.float64, len(shared))[:, None]
    terms[0] = np.ceil(terms[_WAVES])
    terms[1] = np.ceil(terms[_TILES] / device.processors) * device.processors
    terms[len(_TERMS) :] = terms.take(_ABOVE, axis=0) / np.maximum(terms.take(_BELOW, axis=0), 1e-9)
    return np.ascontiguousarray(terms.take(_COLUMNS, axis=0).T, np.float32)
