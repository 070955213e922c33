"""What an algorithm is: four questions, of which the first three need no hardware."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from algosel.device import Device
from algosel.problem import Problem

FAMILIES = ("direct", "unroll_gemm", "implicit_gemm", "winograd", "fft")


class Config(Protocol):
    """A frozen dataclass of at most eight integers, which the model sees as features, in order."""

    @property
    def id(self) -> str:
        """Readable, and stable across releases."""


@dataclass(kw_only=True, slots=True, unsafe_hash=True)
class Cost:
    """The work that a candidate really does, and the time that this implies.

    Nothing changes one that an algorithm has returned. It is not frozen because a choice builds dozens,
    and that would triple their price.
    """

    flops: float  # with padding and transforms
    bytes: float  # to and from main memory, workspace included
    workspace_bytes: int
    launches: int
    tiles: int  # independent pieces of work in the main launch
    waves: float  # those, over how many run at once
    fill: float  # the share of the main launch's arithmetic that is not padding
    compute_us: float
    memory_us: float
    latency_us: float  # launches, and dependent steps that nothing hides
    time_us: float
    packing_blocks: int = 0  # of the launches that pack an implicit GEMM's operands
    details: tuple[float, ...] = ()  # the estimate's own terms, as `Algorithm.detail_names` lists them


ConfigT = TypeVar("ConfigT", bound=Config)
PlanT = TypeVar("PlanT")


class Algorithm(ABC, Generic[ConfigT, PlanT]):
    """Stateless. A plan may assume dense arrays in the problem's layouts, 16-byte aligned on a GPU."""

    name: ClassVar[str]
    family: ClassVar[str]
    detail_names: ClassVar[tuple[str, ...]] = ()  # at most 24; the model sees them as features

    @abstractmethod
    def refusal(self, problem: Problem, device: Device) -> str | None:
        """Why it cannot run the problem, or None if it can."""

    @abstractmethod
    def configs(self, problem: Problem, device: Device) -> Sequence[ConfigT]:
        """The configurations worth trying on a problem that it does not refuse; at least one.

        Each splits its work to stay under `device.workspace_limit` where it can. The registry drops
        those whose cost still exceeds the limit.
        """

    @abstractmethod
    def cost(self, problem: Problem, config: ConfigT, device: Device) -> Cost:
        """Called for every candidate of every new problem, so it takes microseconds."""

    @abstractmethod
    def plan(self, problem: Problem, config: ConfigT, device: Device) -> PlanT:
        """What the device's back end runs."""

    def candidates(self, problem: Problem, device: Device) -> list["Candidate"]:
        """`configs`, each with its `cost`. An algorithm overrides this where the two share their work."""
        return [
            Candidate(self, config, self.cost(problem, config, device))
            for config in self.configs(problem, device)
        ]


@dataclass(slots=True, unsafe_hash=True)
class Candidate:
    """The unit of choice: an algorithm in one configuration, costed for one problem and device."""

    algorithm: Algorithm[Any, Any]
    config: Config
    cost: Cost

    @property
    def id(self) -> str:
        return f"{self.algorithm.name}:{self.config.id}"

    @property
    def family(self) -> str:
        return self.algorithm.family

    def plan(self, problem: Problem, device: Device) -> Any:
        return self.algorithm.plan(problem, self.config, device)


@dataclass(frozen=True, slots=True)
class Refusal:
    algorithm: str
    reason: str


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return -(-a // multiple) * multiple
