"""LightGBM's trees as flat arrays, walked with NumPy alone.

Importing LightGBM takes seconds, and a process that has loaded one of its models can hang after a fork.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from algosel.model.choice import walk

LEAF_UNIT = 1e-4  # of a stored leaf: a ratio of times far below any timer's noise

_LIGHTGBM_ZERO = np.float32(1e-35)  # it reads values up to this size as 0
_LONGEST_STEP = 255


@dataclass(frozen=True, eq=False)
class Forest:
    """Several ensembles, each a row of `roots`, over one pool of nodes. An ensemble's nodes lie together.

    A walk at `node` moves on by `step[node]`, and by one more if its `feature[node]` is over
    `number[node]`. A leaf has no step, and its number is its value.
    Node 0 is a leaf of value 0 that pads the shorter ensembles.
    """

    roots: NDArray[np.intp]
    step: NDArray[np.uint8]
    feature: NDArray[np.uint8]
    number: NDArray[np.float32]
    count: NDArray[np.uint32]  # of the training rows that reached a leaf; 0 where that is not known
    depth: int
    coarse_trees: int  # the first columns of `roots`

    def predict(
        self, rows: NDArray[np.float32], ensembles: NDArray[np.intp], trees: slice = slice(None)
    ) -> NDArray[np.float64]:
        """For each row of features, the sum of these trees of its ensemble."""
        leaves = walk.leaves(self._words, self.roots[ensembles, trees], rows, self.depth)
        total: NDArray[np.float64] = self.number.take(leaves).sum(axis=1, dtype=np.float64)
        return total

    @cached_property
    def _words(self) -> walk.Words:
        return walk.node_words(self.step, self.feature, self.number)

    @cached_property
    def lengths(self) -> NDArray[np.intp]:
        """Of each ensemble, without the padding at its end."""
        lengths: NDArray[np.intp] = ((self.roots > 0) * np.arange(1, self.roots.shape[1] + 1)).max(axis=1)
        return lengths

    def reading(self, columns: Sequence[int | None]) -> tuple["Forest", set[int]]:
        """The forest for rows that hold its feature `i` in `columns[i]`, or not at all where that is None.

        Also the ensembles that ask for a feature which is not there, and so must not be used.
        """
        if list(columns) == list(range(len(columns))):
            return self, set()
        lost = np.array([column is None for column in columns]).take(self.feature) & (self.step > 0)
        broken = {index for index in range(len(self.roots)) if lost[self.nodes_of(index)].any()}
        moved = np.array([column or 0 for column in columns], np.uint8)
        return replace(self, feature=moved.take(self.feature)), broken

    def only(self, ensemble: int) -> "Forest":
        return replace(self, roots=self.roots[[ensemble]])

    def nodes_of(self, ensemble: int) -> slice:
        roots = self.roots[ensemble][self.roots[ensemble] > 0]
        if not roots.size:
            return slice(0, 0)
        node = last = int(roots.max())
        while node <= last:
            step = int(self.step[node])
            last, node = max(last, node + step + (step > 0)), node + 1
        return slice(int(roots.min()), node)

    def rounded(self) -> "Forest":
        """With its leaves as a file holds them."""
        leaves = (np.rint(self.number / np.float64(LEAF_UNIT)) * LEAF_UNIT).astype(np.float32)
        return replace(self, number=np.where(self.step > 0, self.number, leaves))

    def checked(self) -> "Forest":
        """Raises ValueError unless every walk stays inside the arrays."""
        roots, step, feature, number = self.roots, self.step, self.feature, self.number
        typed = step.dtype == feature.dtype == np.uint8 and number.dtype == np.float32
        if not (typed and roots.ndim == 2 and step.shape == feature.shape == number.shape == (step.size,)):
            raise ValueError("its arrays do not fit together")
        if step.size > walk.MOST_NODES:
            raise ValueError(f"it has more than {walk.MOST_NODES:,} nodes")
        last = np.arange(max(0, step.size - _LONGEST_STEP - 1), step.size)
        furthest = max(roots.max(), (last + step[last] + (step[last] > 0)).max())
        if roots.min() < 0 or furthest >= step.size:
            raise ValueError("it points to nodes that it does not hold")
        if not np.isfinite(number).all():
            raise ValueError("it holds numbers that are not finite")
        if not 0 <= self.depth < 256:
            raise ValueError("its depth is impossible")
        return self


def join(ensembles: Sequence[Sequence[Forest]], least_coarse_trees: int = 0) -> Forest:
    """Each ensemble is the sum of the first ones of these forests, stage by stage. A last one is empty."""
    pieces = [tuple(np.zeros(1, dtype) for dtype in (np.uint8, np.uint8, np.float32, np.uint32))]
    coarse: list[list[int]] = [[] for _ in ensembles]
    fine: list[list[int]] = [[] for _ in ensembles]
    size, depth = 1, 0
    for index, parts in enumerate(ensembles):
        for part in parts:
            nodes = part.nodes_of(0)
            for stage, own in zip((coarse, fine), np.split(part.roots[0], [part.coarse_trees]), strict=True):
                stage[index] += (own[own > 0] + size - nodes.start).tolist()
            pieces.append((part.step[nodes], part.feature[nodes], part.number[nodes], part.count[nodes]))
            size, depth = size + nodes.stop - nodes.start, max(depth, part.depth)
    start = max([least_coarse_trees, *map(len, coarse)])
    roots = np.zeros((len(ensembles) + 1, start + max([1, *map(len, fine)])), np.intp)
    for row, early, late in zip(roots, coarse, fine, strict=False):
        row[: len(early)], row[start : start + len(late)] = early, late
    step, feature, number, count = map(np.concatenate, zip(*pieces, strict=True))
    return Forest(roots, step, feature, number, count, depth, start)


def from_lightgbm(texts: Sequence[str], names: Sequence[str], coarse_trees: int = 0) -> Forest:
    """One ensemble of all the trees of LightGBM's text models, with features numbered as in `names`.

    The models must have no categorical features, no missing values and under 256 leaves a tree.
    """
    trees, depth = [np.zeros((4, 1))], 0
    for text in texts:
        own = text.partition("\nfeature_names=")[2].partition("\n")[0].split()
        for block in text.split("\nTree=")[1:]:
            levels, nodes = _breadth_first(block, [names.index(name) for name in own])
            trees.append(nodes)
            depth = max(depth, levels)
    step, feature, exact, count = np.concatenate(trees, axis=1)
    number = exact.astype(np.float32)
    # Features are float32, so a threshold rounded *down* to float32 sends every one the same way.
    too_high = (number > exact) | (number == -_LIGHTGBM_ZERO)
    number = np.where((step > 0) & too_high, np.nextafter(number, np.float32(-np.inf)), number)
    roots = np.cumsum([[each.shape[1] for each in trees[:-1]]], axis=1, dtype=np.intp)
    step, feature = step.astype(np.uint8), feature.astype(np.uint8)
    return Forest(roots, step, feature, number, count.astype(np.uint32), depth, coarse_trees)


def _breadth_first(block: str, columns: Sequence[int]) -> tuple[int, NDArray[np.float64]]:
    """The depth, and a column for each node, siblings side by side: step, feature, number and count."""
    pairs = (line.split("=") for line in block.split("\n\n")[0].splitlines()[1:])
    tree = {name: values.split() for name, values in pairs}
    children = list(zip(map(int, tree["left_child"]), map(int, tree["right_child"]), strict=True))
    # LightGBM numbers splits from 0 up, and leaves from -1 down.
    order, levels = [0 if children else -1], [0]
    for index, level in zip(order, levels, strict=True):
        if index >= 0:
            order += children[index]
            levels += (level + 1, level + 1)
    indexes, nodes = np.array(order), np.zeros((4, len(order)))
    splits, leaves = np.flatnonzero(indexes >= 0), np.flatnonzero(indexes < 0)
    nodes[0, splits] = 1 + 2 * np.arange(len(splits)) - splits
    nodes[1, splits] = np.take(columns, np.array(tree["split_feature"], int))[indexes[splits]]
    nodes[2, splits] = np.array(tree["threshold"], float)[indexes[splits]]
    nodes[2, leaves] = np.array(tree["leaf_value"], float)[~indexes[leaves]]
    nodes[3, leaves] = np.array(tree.get("leaf_count") or ["1"], float).clip(1)[~indexes[leaves]]
    return levels[-1], nodes
