"""Scratch memory that each thread keeps between calls.

Fresh memory costs a page fault every 4 KiB, which is several times the cost of filling it.
"""

import threading
from collections.abc import Sequence

import numpy as np

from algosel.backends.cpu.storage import Array

KEPT_BYTES = 64 << 20  # a larger arena is freed after its call
_LINE_FLOATS = 16

_idle = threading.local()


def floats_for(sizes: Sequence[int]) -> int:
    """The arena that holds buffers of these sizes, each on cache lines of its own."""
    used = [size for size in sizes if size]
    return sum(used) + _LINE_FLOATS * len(used)


class Buffers:
    """A context that lends flat float32 arrays of the given sizes, with arbitrary contents."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes

    def __enter__(self) -> list[Array]:
        needed = floats_for(self._sizes)
        # Taken away while in use, so that a call from a signal handler gets another.
        arena = vars(_idle).pop("arena", None)
        if arena is None or arena[0].size < needed:
            memory = np.empty(needed, np.float32)
            arena = memory, memory.ctypes.data // 4
        self._arena = memory, origin = arena
        buffers, start = [], 0
        for size in self._sizes:
            start += -(origin + start) % _LINE_FLOATS
            buffers.append(memory[start : start + size])
            start += size
        return buffers

    def __exit__(self, *_: object) -> None:
        if self._arena[0].nbytes <= KEPT_BYTES:
            _idle.arena = self._arena
