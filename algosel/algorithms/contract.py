"""What an algorithm is: what it takes, what that would cost, and how to run it. None of it needs hardware."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from algosel.device import Device
from algosel.problem import ACTIVATIONS, Problem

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
    workspace_bytes: int = 0
    launches: int = 1
    tiles: int  # independent pieces of work in the main launch
    waves: float  # those, over how many run at once
    fill: float  # the share of the main launch's arithmetic that is not padding
    compute_us: float
    memory_us: float
    latency_us: float  # launches, and dependent steps that nothing hides
    time_us: float
    packing_blocks: int = 0  # of the launches that pack an implicit GEMM's operands
    details: tuple[float, ...] = ()  # the estimate's own terms, as `Algorithm.detail_names` lists them


@dataclass(frozen=True, kw_only=True)
class Scope:
    """The kinds of problem that an algorithm was written for. The registry refuses it all others."""

    directions: tuple[str, ...]
    ranks: tuple[int, ...]
    activations: tuple[str | None, ...]
    residual: bool

    def answers_for(self, problem: Problem) -> bool:
        """No one misses an algorithm of another direction, or one for volumes among those for images."""
        return problem.direction in self.directions and problem.rank >= min(self.ranks)

    def refusal(self, problem: Problem) -> str | None:
        """Of a problem that it `answers_for`."""
        if problem.rank not in self.ranks:
            return f"does not take {problem.rank}-D problems"
        if problem.activation and problem.activation_kind not in self.activations:
            return f"cannot apply {problem.activation}"
        return "cannot add a residual" if problem.residual and not self.residual else None


FORWARD_2D = Scope(directions=("forward",), ranks=(2,), activations=ACTIVATIONS, residual=True)
INPUT_GRAD_2D = replace(FORWARD_2D, directions=("input_grad",))  # with the epilogue of a transposed layer
WEIGHT_GRAD_2D = replace(FORWARD_2D, directions=("weight_grad",), activations=(), residual=False)
FORWARD_3D, INPUT_GRAD_3D, WEIGHT_GRAD_3D = (
    replace(each, ranks=(3,)) for each in (FORWARD_2D, INPUT_GRAD_2D, WEIGHT_GRAD_2D)
)

ConfigT = TypeVar("ConfigT", bound=Config)
PlanT = TypeVar("PlanT")


class Algorithm(ABC, Generic[ConfigT, PlanT]):
    """Stateless. A plan may assume dense arrays in the problem's layouts, 16-byte aligned on a GPU."""

    name: str
    family: str
    scope: ClassVar[Scope]  # each algorithm states its own, so that none takes a new kind by inheritance
    revision: int = 1  # raised when a change makes stored times untrue; see CONTRIBUTING.md
    detail_names: tuple[str, ...] = ()  # at most 25; the model sees them as features

    @abstractmethod
    def refusal(self, problem: Problem, device: Device) -> str | None:
        """Why it cannot run a problem within its scope, or None if it can."""

    @abstractmethod
    def candidates(self, problem: Problem, device: Device) -> list["Candidate"]:
        """The configurations worth trying on a problem that it does not refuse, with their costs.

        There is at least one, and each splits its work to stay under `device.workspace_limit` where it can.
        The registry drops those that still exceed it. This runs for every new problem, so it must be quick.
        """

    @abstractmethod
    def plan(self, problem: Problem, config: ConfigT, device: Device) -> PlanT:
        """What the device's back end runs."""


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
