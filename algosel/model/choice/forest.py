"""LightGBM's trees as flat arrays, walked with NumPy alone.

Importing LightGBM takes seconds, and a process that has loaded one of its models can hang after a fork.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algosel.model.choice import walk

_LIGHTGBM_ZERO = np.float32(1e-35)  # it reads values up to this size as 0
_LEAF = np.zeros(1, np.uint8), np.zeros(1, np.uint8), np.zeros(1, np.float32)
_LONGEST_STEP = 255


@dataclass(frozen=True, eq=False)
class Forest:
    """Several ensembles, each a row of `roots`, over one pool of nodes.

    A walk at `node` moves on by `step[node]`, and by one more if its `feature[node]` is over
    `number[node]`. A leaf has no step, and its number is its value.
    Node 0 is a leaf of value 0 that pads the shorter ensembles.
    """

    roots: NDArray[np.intp]
    step: NDArray[np.uint8]
    feature: NDArray[np.uint8]
    number: NDArray[np.float32]
    depth: int

    def predict(
        self, rows: NDArray[np.float32], ensembles: NDArray[np.intp], trees: slice = slice(None)
    ) -> NDArray[np.float64]:
        """For each row of features, the sum of these trees of its ensemble."""
        leaves = walk.leaves(self.words, self.roots[ensembles, trees], rows, self.depth)
        total: NDArray[np.float64] = self.number.take(leaves).sum(axis=1, dtype=np.float64)
        return total

    @cached_property
    def words(self) -> walk.Words:
        return walk.node_words(self.step, self.feature, self.number)

    @property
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
        missing = np.array([column is None for column in columns])
        lost = np.flatnonzero(missing.take(self.feature) & (self.step > 0))
        # A tree's nodes lie together, from its root on.
        in_order = self.roots.argsort(axis=None) if lost.size else lost
        trees = in_order[np.searchsorted(self.roots.take(in_order), lost, side="right") - 1]
        broken = trees // self.roots.shape[1]
        moved = np.array([column or 0 for column in columns], np.uint8)
        return replace(self, feature=moved.take(self.feature)), set(broken.tolist())

    def part(self, ensemble: int, trees: slice) -> "Forest":
        return replace(self, roots=self.roots[ensemble : ensemble + 1, trees])

    def nodes_of(self, roots: NDArray[np.intp]) -> NDArray[np.intp]:
        """All that these trees hold, in order."""
        held = np.zeros(self.step.size, bool)
        while roots.size:
            held[roots] = True
            left = (roots + self.step[roots])[self.step[roots] > 0]
            roots = np.union1d(left, left + 1)
        return np.flatnonzero(held)

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        return {
            "roots": self.roots.astype(np.int32),
            "step": self.step,
            "feature": self.feature,
            "number": self.number,
            "depth": np.array(self.depth, np.int32),
        }

    @staticmethod
    def from_arrays(arrays: Mapping[str, NDArray[Any]]) -> "Forest":
        """Raises ValueError unless every walk stays inside the arrays."""
        roots = arrays["roots"].astype(np.intp)
        step, feature, number = arrays["step"], arrays["feature"], arrays["number"]
        typed = step.dtype == feature.dtype == np.uint8 and number.dtype == np.float32
        shaped = roots.ndim == 2 and step.shape == feature.shape == number.shape == (step.size,)
        if not (typed and shaped):
            raise ValueError("its arrays do not fit together")
        if step.size > walk.MOST_NODES:
            raise ValueError(f"it has more than {walk.MOST_NODES:,} nodes")
        last = np.arange(max(0, step.size - _LONGEST_STEP - 1), step.size)
        furthest = max(roots.max(), (last + step[last] + (step[last] > 0)).max())
        if roots.min() < 0 or furthest >= step.size:
            raise ValueError("it points to nodes that it does not hold")
        if not np.isfinite(number).all():
            raise ValueError("it holds numbers that are not finite")
        if not 0 <= int(arrays["depth"]) < 256:
            raise ValueError("its depth is impossible")
        return Forest(roots, step, feature, number, int(arrays["depth"]))


def join(grid: Sequence[Sequence[Sequence[Forest]]]) -> tuple[Forest, list[int]]:
    """`grid[ensemble][stage]` lists forests whose first ensembles are to be added up. A last one is empty.

    Each stage starts in the same column for all ensembles; those columns are returned too.
    """
    used = [[[part for part in parts if part.roots[0].any()] for parts in row] for row in grid]
    counts = [[sum(int((part.roots[0] > 0).sum()) for part in parts) for parts in row] for row in used]
    starts = [0, *np.max(counts, axis=0).cumsum().tolist()]
    roots = np.zeros((len(grid) + 1, max(1, starts[-1])), np.intp)
    pieces, size, depth = [_LEAF], 1, 0
    for ensemble, row in enumerate(used):
        for column, parts in zip(starts, row, strict=False):
            for part in parts:
                own = part.roots[0][part.roots[0] > 0]
                nodes = part.nodes_of(own)
                roots[ensemble, column : column + len(own)] = size + np.searchsorted(nodes, own)
                pieces.append((part.step[nodes], part.feature[nodes], part.number[nodes]))
                column, size, depth = column + len(own), size + len(nodes), max(depth, part.depth)
    step, feature, number = map(np.concatenate, zip(*pieces, strict=True))
    return Forest(roots, step, feature, number, depth), starts[:-1]


def export(models: Sequence[str], names: Sequence[str] | None = None) -> Forest:
    """One ensemble for each of LightGBM's text models, and a last one that is empty.

    Features are numbered as in `names`, or else as in each model.
    The models must have no categorical features, no missing values and under 256 leaves a tree.
    """
    ensembles = [[_parse(block) for block in text.split("\nTree=")[1:]] for text in models]
    roots = np.zeros((len(models) + 1, max([1, *map(len, ensembles)])), np.int32)
    nodes, depth = [(0, 0, 0.0)], 0
    for row, trees in enumerate(ensembles):
        own = models[row].partition("\nfeature_names=")[2].partition("\n")[0].split()
        columns = [(names or own).index(name) for name in own]
        for column, tree in enumerate(trees):
            roots[row, column] = len(nodes)
            levels, tree_nodes = _breadth_first(tree, columns)
            nodes += tree_nodes
            depth = max(depth, levels)
    steps, features, values = zip(*nodes, strict=True)
    step, feature, exact = np.array(steps, np.uint8), np.array(features, np.uint8), np.array(values)
    number = exact.astype(np.float32)
    # Features are float32, so a threshold rounded *down* to float32 sends every one the same way.
    too_high = (number > exact) | (number == -_LIGHTGBM_ZERO)
    number = np.where((step > 0) & too_high, np.nextafter(number, np.float32(-np.inf)), number)
    return Forest.from_arrays(
        {"roots": roots, "step": step, "feature": feature, "number": number, "depth": np.array(depth)}
    )


def _parse(block: str) -> dict[str, list[str]]:
    pairs = (line.split("=") for line in block.split("\n\n")[0].splitlines()[1:])
    return {name: values.split() for name, values in pairs}


def _breadth_first(
    tree: dict[str, list[str]], columns: Sequence[int]
) -> tuple[int, list[tuple[int, int, float]]]:
    """The depth, and (step, feature, threshold or value) of each node, with siblings side by side."""
    # LightGBM numbers splits from 0 up, and leaves from -1 down.
    queue = [(0 if len(tree["leaf_value"]) > 1 else -1, 0)]
    nodes = []
    for position, (index, level) in enumerate(queue):
        if index < 0:
            nodes.append((0, 0, float(tree["leaf_value"][~index])))
        else:
            step = len(queue) - position
            nodes.append((step, columns[int(tree["split_feature"][index])], float(tree["threshold"][index])))
            queue += [(int(tree[side][index]), level + 1) for side in ("left_child", "right_child")]
    return queue[-1][1], nodes
