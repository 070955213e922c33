"""What gives a forest its meaning: the contents of model.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from algosel.algorithms.registry import ALGORITHMS
from algosel.device import MOST_PROCESSORS
from algosel.files import number, text
from algosel.model.choice.features import Signature
from algosel.problem import DIRECTIONS, LARGEST_SIZE, check_choice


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

    @cached_property
    def directions(self) -> tuple[str, ...]:
        """Those that the model has learned, at any rank."""
        return tuple(each for each in DIRECTIONS if self.of_direction(each))

    @cached_property
    def scopes(self) -> frozenset[tuple[str, int]]:
        """Each direction and rank that it has learned. For any other it is not used.

        Only an algorithm that takes nothing but volumes shows that volumes were measured.
        """
        ranks = {each.name: min(each.scope.ranks) for each in ALGORITHMS[self.device_kind]}
        return frozenset((each.direction, ranks.get(each.name, 2)) for each in self.algorithms)

    def of_direction(self, direction: str) -> list[Learned]:
        """In the order of the ensembles of that direction's forest."""
        return [each for each in self.algorithms if each.direction == direction]

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Description":
        """Of any format so far. Raises KeyError for a missing entry, and the like for a senseless one."""
        check_choice("device_kind", stored["device_kind"], ("cpu", "cuda"))
        processors = stored.get("device_processors", 0)
        return Description(
            device_key=text("device_key", stored["device_key"]),
            device_name=text("device_name", stored["device_name"]),
            device_kind=stored["device_kind"],
            features=_names("features", stored["features"]),
            algorithms=tuple(map(_learned, stored["algorithms"])),
            default_offset=_logarithm("default_offset", stored["default_offset"]),
            shortlist=number("shortlist", stored["shortlist"], 0, LARGEST_SIZE),
            device_processors=number("device_processors", processors, 0, MOST_PROCESSORS),
            default_band=_band("default_band", stored.get("default_band")),
            kernels={name: text("kernels", value) for name, value in stored.get("kernels", {}).items()},
            estimates={
                name: number("estimates", total, 0.0, 1e9)
                for name, total in stored.get("estimates", {}).items()
            },
        )


def _learned(stored: Mapping[str, Any]) -> Learned:
    direction = stored.get("direction", "forward")
    check_choice("direction", direction, DIRECTIONS)
    return Learned(
        text("name", stored["name"]),
        _names("config_fields", stored["config_fields"]),
        _logarithm("offset", stored["offset"]),
        _names("details", stored.get("details", [])),
        _band("near", stored.get("near")),
        _band("far", stored.get("far")),
        direction,
    )


def _names(name: str, stored: Any) -> tuple[str, ...]:
    if not isinstance(stored, list):
        raise ValueError(f"{name} must be a list")
    return tuple(text(f"each of {name}", each) for each in stored)


def _band(name: str, stored: Any) -> Band | None:
    if stored is None:
        return None
    band = Band(*(_logarithm(name, each) for each in stored))
    if band.low > band.high:
        raise ValueError(f"{name} ends before it begins")
    return band


def _logarithm(name: str, value: Any) -> float:
    """Of a ratio of times."""
    return number(name, value, -100.0, 100.0)
