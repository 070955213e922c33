"""Caches whose hits are a dictionary's.

They have no lock for a fork to inherit: each step is atomic, and a race only builds a value twice.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any, Generic, TypeVar

ValueT = TypeVar("ValueT")

_TURNS = 4  # in the time that new entries take to fill a `Recent`


class Bounded(OrderedDict[Hashable, ValueT]):
    """Forgets the oldest entry, whether or not it is in use. For values that are cheap to make again."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def put(self, key: Hashable, value: ValueT) -> None:
        self[key] = value
        if len(self) > self._capacity:
            self.popitem(last=False)


class Recent(Generic[ValueT]):
    """Forgets an entry that has long gone unused.

    Look in `quick` first, and call `get` if the key is not there. Now and then, as new entries come,
    `quick` is emptied, so that those in use pass through `get`, which notes their use.
    """

    def __init__(self, capacity: int, on_forgetting: Callable[[ValueT], None] = lambda value: None) -> None:
        self.quick: dict[Hashable, ValueT] = {}
        self.fronts: list[dict[Any, Any]] = [self.quick]  # add any other that hides uses from `get`
        self._by_use: OrderedDict[Hashable, ValueT] = OrderedDict()
        self._capacity, self._on_forgetting = capacity, on_forgetting
        self._added = 0

    def __len__(self) -> int:
        return len(self._by_use)

    def get(self, key: Hashable) -> ValueT | None:
        value = self._by_use.get(key)
        if value is not None:
            with suppress(KeyError):  # another thread has just had it forgotten
                self._by_use.move_to_end(key)
                self.quick[key] = value
        return value

    def put(self, key: Hashable, value: ValueT) -> ValueT:
        """Returns what is kept, which is another thread's value if that was quicker."""
        self._added += 1
        turns = self._added % max(1, self._capacity // _TURNS) == 0
        kept = self._by_use.setdefault(key, value)
        if len(self._by_use) > self._capacity:
            unused_key, unused = self._by_use.popitem(last=False)
            turns |= unused_key in self.quick
            self._on_forgetting(unused)
        if turns:
            self._empty_fronts()
        self.quick[key] = kept
        return kept

    def values(self) -> Iterable[ValueT]:
        """Oldest first, whatever their use."""
        return list(dict.values(self._by_use))

    def clear(self) -> None:
        self._by_use.clear()
        self._empty_fronts()

    def _empty_fronts(self) -> None:
        for front in list(self.fronts):
            front.clear()
