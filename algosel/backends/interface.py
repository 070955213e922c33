"""What the rest of algosel asks of a kind of device, so that it need not know which kind it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from algosel.backends.cuda.program import Kernel
from algosel.backends.timing import Timer
from algosel.device import Device
from algosel.problem import Problem

# Takes the addresses of `problem.operands`, then a workspace and a stream, which the CPU ignores.
Loaded = Callable[[Sequence[int], int, int], None]


class Backend(ABC):
    """Stateless. Hardware is touched by the methods that need it, never by an import."""

    is_host: bool  # plans run in Python on this process's memory: nothing is compiled, copied or launched
    launch_words: tuple[str, str]  # for one part of a call, and for several
    timing_method: str  # stored with each dataset, which only the same method may continue
    patience_s: float  # a candidate that overruns its estimate by this long is taken to hang
    queue_depth: int  # problems that a sweep's worker holds, so that it never waits for the next
    affordable_us: float  # what the candidates of one problem may take together in a guided sweep
    slow_loading_families: tuple[str, ...] = ()  # loading one takes as long as many measurements

    @abstractmethod
    def describe(self, index: int = 0) -> Device:
        """Raises BackendError if there is no such device."""

    @abstractmethod
    def versions(self) -> str:
        """Of the software outside algosel that times depend on."""

    @abstractmethod
    def load(self, plan: Any, problem: Problem, index: int = 0) -> Loaded: ...

    @abstractmethod
    def timer(self) -> Timer:
        """A new one for the first device. The caller closes it."""

    @abstractmethod
    def host_bytes(self, problem: Problem) -> int:
        """The memory of this process that timing or profiling the problem takes."""

    def kernels(self, plan: Any, *, prepared: bool = False) -> set[Kernel]:
        """The binaries that a call needs compiled; if `prepared`, also a function from `prepare`."""
        return set()

    def worker_environments(self, device: Device) -> list[dict[str, str]]:
        """For each device like this one, the variables that make it a process's first."""
        return [{}]
