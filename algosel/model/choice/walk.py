"""Takes rows of features through many trees at once, a level at a time, in integer arithmetic alone.

A node is one 64-bit word: from the top, its feature (8 bits), its left child (24), and what its threshold
lacks to the largest float32's rank (32). A feature's word holds its rank, less its own number at the top.
Their sum clears the feature, and carries into the child exactly when the value is over the threshold.
That takes two thirds of the time of comparing floats, and a visit misses the processor's cache once.
"""

import numpy as np
from numpy.typing import NDArray

MOST_NODES = 1 << 24

Words = NDArray[np.int64]

_CHILD_AT, _FEATURE_AT = np.array(32, np.int64), np.array(56, np.uint64)
_FEATURE_BITS = (np.arange(256, dtype=np.uint64) << _FEATURE_AT).view(np.int64)


def _ranks(values: NDArray[np.float32]) -> NDArray[np.uint32]:
    """Integers in the order of the values. Adding zero makes -0 and 0 the same."""
    bits = (values + np.float32(0)).view(np.int32)
    ranks: NDArray[np.uint32] = (bits ^ (bits >> 31 | np.int32(-(1 << 31)))).view(np.uint32)
    return ranks


def node_words(step: NDArray[np.uint8], feature: NDArray[np.uint8], number: NDArray[np.float32]) -> Words:
    """A leaf is its own left child, and no value carries past it."""
    halves = np.empty((step.size, 2), "<u4")
    halves[:, 0] = ~_ranks(number) * (step > 0)
    halves[:, 1] = (feature.astype(np.uint32) << 24) + np.arange(step.size, dtype=np.uint32) + step
    return halves.view("<i8").ravel().astype(np.int64, copy=False)


def leaves(words: Words, roots: NDArray[np.intp], rows: NDArray[np.float32], depth: int) -> NDArray[np.intp]:
    """Where each row ends up from each of its roots, which are used up."""
    row_words = (_ranks(rows) - _FEATURE_BITS[: rows.shape[1]]).ravel()
    starts = np.arange(0, rows.size, rows.shape[1]).repeat(roots.shape[1])
    nodes = roots.ravel()
    visited, values = np.empty_like(nodes), np.empty_like(nodes)
    unsigned_visited, unsigned_nodes = visited.view(np.uint64), nodes.view(np.uint64)
    for _ in range(depth):
        words.take(nodes, None, visited, "wrap")  # unlike the default mode, this needs no buffer
        np.right_shift(unsigned_visited, _FEATURE_AT, unsigned_nodes)
        nodes += starts
        row_words.take(nodes, None, values, "wrap")
        visited += values
        np.right_shift(visited, _CHILD_AT, nodes)
    return nodes.reshape(roots.shape)
