"""What gives a forest its meaning: the contents of model.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Band(NamedTuple):
    """Nine in ten values of log(measured / predicted) lie between these."""

    low: float
    high: float


@dataclass(frozen=True)
class Learned:
    """An algorithm that the model has seen. Its trees predict log(measured / estimated) - offset."""

    name: str
    config_fields: tuple[str, ...]
    offset: float
    details: tuple[str, ...] = ()
    near: Band | None = None  # of candidates that are predicted close to the fastest
    far: Band | None = None


@dataclass(frozen=True, kw_only=True)
class Description:
    """Ensemble `i` belongs to `algorithms[i]`."""

    device_key: str
    device_name: str
    device_kind: str
    features: tuple[str, ...]
    algorithms: tuple[Learned, ...]
    default_offset: float  # for algorithms that the model has not seen
    coarse_trees: int  # every candidate goes through this many trees,
    shortlist: int  # and this many of the fastest through the rest
    margin: float | None = None  # a choice spares those whose coarse log time trails by more
    device_processors: int = 0  # 0 where format 1 does not say
    default_band: Band | None = None  # where no trees apply; None if the model has no intervals
    kernels: Mapping[str, str] = field(default_factory=dict, hash=False)  # by algorithm; see staleness.py
    estimates: Mapping[str, float] = field(default_factory=dict, hash=False)

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Description":
        """Of any format so far. Raises KeyError for a missing entry, and the like for a senseless one."""
        return Description(
            device_key=str(stored["device_key"]),
            device_name=str(stored["device_name"]),
            device_kind=str(stored["device_kind"]),
            features=tuple(map(str, stored["features"])),
            algorithms=tuple(map(_learned, stored["algorithms"])),
            default_offset=_logarithm(stored["default_offset"]),
            coarse_trees=_count(stored["coarse_trees"]),
            shortlist=_count(stored["shortlist"]),
            margin=_margin(stored.get("margin")),
            device_processors=_count(stored.get("device_processors", 0)),
            default_band=_band(stored.get("default_band")),
            kernels={name: str(digest) for name, digest in stored.get("kernels", {}).items()},
            estimates={name: float(total) for name, total in stored.get("estimates", {}).items()},
        )


def _learned(stored: Mapping[str, Any]) -> Learned:
    return Learned(
        str(stored["name"]),
        tuple(stored["config_fields"]),
        _logarithm(stored["offset"]),
        tuple(stored.get("details", ())),
        _band(stored.get("near")),
        _band(stored.get("far")),
    )


def _count(value: Any) -> int:
    if int(value) < 0:
        raise ValueError(f"a count is {value}")
    return int(value)


def _margin(stored: Any) -> float | None:
    if stored is not None and _logarithm(stored) < 0:
        raise ValueError(f"the margin is {stored}")
    return None if stored is None else float(stored)


def _band(stored: Any) -> Band | None:
    return None if stored is None else Band(*map(_logarithm, stored))


def _logarithm(value: Any) -> float:
    if not math.isfinite(value) or abs(value) > 100:
        raise ValueError(f"{value} is no logarithm of a ratio of times")
    return float(value)
