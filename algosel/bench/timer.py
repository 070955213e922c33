"""What the GPU's and the CPU's timers have in common."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

import torch

ROUNDS = 3

# The variants, by the names of their columns.
ALGOSEL, PREPARED, PEER, AUTOTUNED = "algosel_us", "prepared_us", "peer_us", "autotuned_us"

Call = Callable[[], torch.Tensor]
T = TypeVar("T")


class Timer(Protocol):
    peer: str
    peer_variants: tuple[str, ...]
    versions: str
    sample_us: float  # how long the calls of one variant should take together

    def run(self, variant: str, precision: str, work: Callable[[], T]) -> T:
        """Does the work in the variant's thread and under its settings."""

    def first_call(self, variant: str, precision: str, call: Call) -> tuple[torch.Tensor, float]:
        """The call's result, and a rough time for it in microseconds."""

    def times_us(self, precision: str, calls: Mapping[str, Sequence[Call]]) -> dict[str, float]:
        """For each variant the time of one call, as the median of interleaved rounds."""

    def recover(self) -> None:
        """Clears what a failure left behind. Raises if the device is lost."""
