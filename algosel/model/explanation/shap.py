"""SHAP values of a forest's prediction: LightGBM's `pred_contrib`, with NumPy alone.

A feature that is left out sends a row down both sides of its splits, in the shares of the training rows. If
each is left out with the chance 1 - t, the chance of reaching a leaf is a product with a factor for each
feature on the way: `share * (1 - t) + taken * t`, where `share` of the training rows pass that feature's
splits, and `taken` says whether this row does. A feature's SHAP value is the integral, over t from 0 to 1, of
what knowing it adds. That is a polynomial of a degree under the depth, so a few Gauss points are exact.
"""

import numpy as np
from numpy.typing import NDArray

from algosel.model.choice.forest import Forest

Values = NDArray[np.float64]


def values(forest: Forest, trees: slice, row: NDArray[np.float32]) -> Values | None:
    """For each feature, from these trees of the first ensemble. None if their leaves' counts are unknown."""
    # Each level has the left children of the splits above it, then the right ones.
    levels, splits = [forest.roots[0, trees][forest.roots[0, trees] > 0]], []
    while (own := np.flatnonzero(forest.step[levels[-1]])).size:
        left = levels[-1][own] + forest.step[levels[-1][own]]
        levels.append(np.concatenate((left, left + 1)))
        splits.append(own)
    counts = [forest.count[nodes].astype(float) for nodes in levels]
    for level in reversed(range(len(splits))):
        counts[level][splits[level]] = counts[level + 1].reshape(2, -1).sum(axis=0)
    if not all(each.all() for each in counts):
        return None

    points, weights = np.polynomial.legendre.leggauss(len(levels) // 2 + 1)
    t = (points[:, None] + 1) / 2
    chances, edges = [np.ones((len(t), len(levels[0])))], []
    path = np.empty((0, 3, len(levels[0])))  # the feature, share and taken of each split above a node
    for level, own in enumerate(splits):
        nodes, path = levels[level][own], path[:, :, own]
        feature, before = forest.feature[nodes], np.ones((2, len(own)))
        for above in path:  # a feature that was met before has one factor for all its splits
            np.copyto(before, above[1:], where=above[0] == feature)
        goes_right = row[feature] > forest.number[nodes]
        feature, before = np.tile(feature, 2), np.tile(before, 2)
        share = before[0] * counts[level + 1] / np.tile(counts[level][own], 2)
        taken = before[1] * np.concatenate((~goes_right, goes_right))
        old, new = before[0] + (before[1] - before[0]) * t, share + (taken - share) * t
        chances.append(np.tile(chances[level][:, own], 2) * new / old)
        edges.append((feature, (taken - share) / new - (before[1] - before[0]) / old))
        path = np.concatenate((np.tile(path, 2), [[feature, share, taken]]))

    found, below = np.zeros(len(row)), chances[-1] * forest.number[levels[-1]]
    for level in reversed(range(len(splits))):
        feature, gain = edges[level]
        found += np.bincount(feature, weights / 2 @ (below * gain), len(row))
        sums, below = below.reshape(len(t), 2, -1).sum(axis=1), chances[level] * forest.number[levels[level]]
        below[:, splits[level]] = sums
    return found
