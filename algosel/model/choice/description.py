"""What gives a forest its meaning: the contents of model.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from algosel.model.choice.features import Signature


class Band(NamedTuple):
    """Nine in ten values of log(measured / predicted) lie between these."""

    low: float
    high: float


@dataclass(frozen=True)
class Learned:
    """An algorithm in one direction. Its trees predict log(measured / estimated) - offset."""

    name: str
    config_fields: tuple[str, ...]
    offset: float
    details: tuple[str, ...] = ()
    near: Band | None = None  # of candidates that are predicted close to the fastest
    far: Band | None = None
    direction: str = "forward"

    @property
    def signature(self) -> Signature:
        return Signature(self.name, self.config_fields, self.details, self.direction)

    def fits(self, today: Signature) -> bool:
        """Whether its numbered features mean the same there. More may follow them."""
        config_fields = today.config_fields[: len(self.config_fields)]
        details = today.details[: len(self.details)]
        return self.signature == today._replace(config_fields=config_fields, details=details)


@dataclass(frozen=True, kw_only=True)
class Description:
    device_key: str
    device_name: str
    device_kind: str
    features: tuple[str, ...]
    algorithms: tuple[Learned, ...]
    default_offset: float  # for algorithms that the model has not seen
    shortlist: int  # how many of the fastest candidates go on through the fine trees
    device_processors: int = 0  # 0 where format 1 does not say
    default_band: Band | None = None  # where no trees apply; None if the model has no intervals
    kernels: Mapping[str, str] = field(default_factory=dict, hash=False)  # by algorithm; see staleness.py
    estimates: Mapping[str, float] = field(default_factory=dict, hash=False)

    def of_direction(self, direction: str) -> list[Learned]:
        """In the order of the ensembles of that direction's forest."""
        return [each for each in self.algorithms if each.direction == direction]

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
            shortlist=as_count(stored["shortlist"]),
            device_processors=as_count(stored.get("device_processors", 0)),
            default_band=_band(stored.get("default_band")),
            kernels={name: str(value) for name, value in stored.get("kernels", {}).items()},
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
        str(stored.get("direction", "forward")),
    )


def as_count(value: Any) -> int:
    if int(value) < 0:
        raise ValueError(f"a count is {value}")
    return int(value)


def _band(stored: Any) -> Band | None:
    return None if stored is None else Band(*map(_logarithm, stored))


def _logarithm(value: Any) -> float:
    if not math.isfinite(value) or abs(value) > 100:
        raise ValueError(f"{value} is no logarithm of a ratio of times")
    return float(value)
