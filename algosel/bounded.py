"""A cache whose lookups are a dictionary's."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import TypeVar

ValueT = TypeVar("ValueT")


class Bounded(OrderedDict[Hashable, ValueT]):
    """Forgets the oldest entry, not the least used, so that a hit needs no bookkeeping.

    It has no lock for a fork to inherit: each step is atomic, and a race only builds a value twice.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def put(self, key: Hashable, value: ValueT) -> None:
        self[key] = value
        if len(self) > self._capacity:
            self.popitem(last=False)
