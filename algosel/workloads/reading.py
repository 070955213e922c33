"""What every reader fills in: the layers of one source, those left out, and those not read as stated."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from algosel.errors import ArgumentError, ArgumentTypeError, FileError, warn
from algosel.problem import Problem
from algosel.workloads.layer import Layer, kind_of

_MOST_WARNINGS = 20  # of each sort
_MOST_NAMED = 10  # layers in one warning
_LONGEST_CAUSE = 400  # letters; a cause may quote a cell of any length


class Place(NamedTuple):
    """Where a layer stands. One in a model has no line, and one in a text may have no name."""

    name: str = ""
    line: int = 0

    def __str__(self) -> str:
        if not self.name:
            return f"line {self.line}"
        return f"{self.name!r} (line {self.line})" if self.line else repr(self.name)


class Reading:
    """Warns only at the end, once for each cause."""

    def __init__(self, source: object) -> None:
        self.source = str(source)
        self.found: list[tuple[Place, Layer]] = []
        self.as_routed: Reading | None = None  # of a PyTorch model: its calls as `enable()` meets them
        self._index: dict[Problem, int] = {}
        self._left_out: defaultdict[str, list[Place]] = defaultdict(list)
        self._remarks: defaultdict[str, list[Place]] = defaultdict(list)

    def add(self, place: Place, problem: Problem, count: int = 1, kind: str = "") -> None:
        layer = Layer(place.name or str(place), kind or kind_of(problem), count, problem)
        self.found.append((place, layer))

    def tally(self, place: Place, problem: Problem, kind: str = "") -> None:
        """One call. Equal calls make one layer, under the name of the first."""
        index = self._index.setdefault(problem, len(self.found))
        if index == len(self.found):
            self.add(place, problem, kind=kind)
        else:
            first, layer = self.found[index]
            self.found[index] = first, replace(layer, count=layer.count + 1)

    def remark(self, place: Place, text: str) -> None:
        """Says of a layer that is kept how it differs from what the source states."""
        self._remarks[text[:_LONGEST_CAUSE]].append(place)

    def leave_out(self, place: Place, cause: str) -> None:
        self._left_out[cause[:_LONGEST_CAUSE]].append(place)

    @contextmanager
    def attempt(self, place: Place) -> Iterator[None]:
        """A fault inside costs this layer alone."""
        try:
            yield
        except (ArgumentError, ArgumentTypeError) as error:
            self.leave_out(place, str(error))

    def layers(self) -> list[Layer]:
        if not self.found:
            raise FileError(self._why_none())
        for opening, notes in (("left out ", self._left_out), ("", self._remarks)):
            for text, places in islice(notes.items(), _MOST_WARNINGS):
                warn(f"{self.source}: {opening}{_listed(places)}: {text}")
            if rest := [place for places in islice(notes.values(), _MOST_WARNINGS, None) for place in places]:
                warn(f"{self.source}: {opening}{_listed(rest)}: more causes than are shown")
        return [layer for _, layer in self.found]

    def _why_none(self) -> str:
        if not self._left_out:
            return f"{self.source}: holds no layers"
        cause, (first, *_) = next(iter(self._left_out.items()))
        count = len({place for places in self._left_out.values() for place in places})
        where = f"{self.source}:{first.line}" if first.line else f"{self.source}: {first.name}"
        return f"{where}: {cause}" + (f" (none of the {count:,} layers is usable)" if count > 1 else "")


def _listed(places: Sequence[Place]) -> str:
    distinct = list(dict.fromkeys(places))
    more = len(distinct) - _MOST_NAMED
    return ", ".join(map(str, distinct[:_MOST_NAMED])) + (f" and {more:,} more" if more > 0 else "")
