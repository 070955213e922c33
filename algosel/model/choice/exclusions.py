"""Where an algorithm never won, so that a choice need not cost it. See docs/model.md."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]

_PREFIX = "exclusion_"


@dataclass(frozen=True, eq=False)
class Exclusions:
    """Each row is a box around training problems. It ends where they do."""

    low: NDArray[np.float32]  # a column for each of the problem's features
    high: NDArray[np.float32]
    loser: Mask  # a column for each algorithm, and one is set
    present: Mask  # those that could run all of the box's problems

    def at(self, values: NDArray[np.float32]) -> tuple[Mask, Mask]:
        """The algorithms that lose on a problem with these features, as long as the second ones can run."""
        inside = np.all(self._floors <= np.concatenate((values, -values))[:, None], axis=0)
        losers, present = np.logical_or.reduce(self._outcomes[inside])
        return losers, present > losers

    @cached_property
    def _floors(self) -> NDArray[np.float32]:
        """A column for each box: NumPy takes several times as long to reduce short rows."""
        return np.concatenate((self.low, -self.high), axis=1).T.copy()

    @cached_property
    def _outcomes(self) -> Mask:
        return np.stack((self.loser, self.present), axis=1)

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        return {_PREFIX + field.name: getattr(self, field.name) for field in fields(self)}

    @staticmethod
    def from_arrays(arrays: Mapping[str, NDArray[Any]], algorithms: int) -> "Exclusions | None":
        """Raises ValueError or KeyError if there are some that do not fit together."""
        if f"{_PREFIX}low" not in arrays:
            return None
        low, high, loser, present = (arrays[_PREFIX + field.name] for field in fields(Exclusions))
        typed = low.dtype == high.dtype == np.float32 and loser.dtype == present.dtype == bool
        boxes = low.ndim == 2 and low.shape == high.shape
        if not (typed and boxes and loser.shape == present.shape == (len(low), algorithms)):
            raise ValueError("its exclusions do not fit together")
        return Exclusions(low, high, loser, present)
