"""The arrays of forest.npz, in every format so far. See docs/model.md."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algosel.model.choice.forest import LEAF_UNIT, Forest
from algosel.model.choice.novelty import Seen

Arrays = Mapping[str, NDArray[Any]]

# The rows of `problems` in formats 2 to 4.
_OLD_COLUMNS = "c h w k r s stride_h stride_w pad_h pad_w dil_h dil_w groups n precision layout"


def of_forest(forest: Forest, direction: str) -> Arrays:
    """Trees repeat a few thousand thresholds, so a split is an index into a table of those."""
    is_split = forest.step > 0
    tests = forest.feature[is_split].astype(np.int64) << 32 | forest.number[is_split].view(np.uint32)
    table, splits = np.unique(tests, return_inverse=True)
    units = np.rint(forest.number[~is_split] / np.float64(LEAF_UNIT)).astype(np.int64)
    arrays = {
        "roots": forest.roots.astype(np.int32),
        "step": forest.step,
        "depth": np.array(forest.depth, np.int32),
        "features": (table >> 32).astype(np.uint8),
        "thresholds": table.astype(np.uint32).view(np.float32),
        "splits": _to_bytes(splits),
        "leaves": _to_bytes(2 * np.abs(units) - (units < 0)),
        "counts": _to_bytes(forest.count[~is_split]),
    }
    return {f"{direction}.{name}": array for name, array in arrays.items()}


def forest(arrays: Arrays, direction: str, coarse_trees: int, counted: bool) -> Forest:
    """Of format 5. Counts are left at 0 unless asked for, since a choice does not need them."""

    def read(name: str) -> NDArray[Any]:
        return arrays[f"{direction}.{name}"]

    step, splits, folded = read("step"), _from_bytes(read("splits")), _from_bytes(read("leaves"))
    at_splits, at_leaves = np.flatnonzero(step > 0), np.flatnonzero(step == 0)
    feature, number = np.zeros(step.size, np.uint8), np.zeros(step.size, np.float32)
    count = np.zeros(step.size, np.uint32)
    feature[at_splits], number[at_splits] = read("features").take(splits), read("thresholds").take(splits)
    number[at_leaves] = (folded >> 1 ^ -(folded & 1)) * LEAF_UNIT
    if counted:
        count[at_leaves] = _from_bytes(read("counts"))
    roots = read("roots").astype(np.intp)
    return Forest(roots, step, feature, number, count, int(read("depth")), coarse_trees).checked()


def old_forest(arrays: Arrays, coarse_trees: int) -> Forest:
    """Of formats 1 to 4, which keep the counts in another file."""
    roots, step, feature, number = (arrays[name] for name in ("roots", "step", "feature", "number"))
    count, depth = np.zeros(step.size, np.uint32), int(arrays["depth"])
    return Forest(roots.astype(np.intp), step, feature, number, count, depth, coarse_trees).checked()


def of_seen(seen: Seen) -> Arrays:
    return {f"problems.{name}": _to_bytes(column) for name, column in seen.in_order().items()}


def seen(arrays: Arrays) -> Seen | None:
    if "problems" in arrays:
        return Seen(dict(zip(_OLD_COLUMNS.split(), arrays["problems"], strict=True)))
    names = [name for name in arrays if name.startswith("problems.")]
    return Seen({name.partition(".")[2]: _from_bytes(arrays[name]) for name in names}) if names else None


def _to_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    """A row for each byte that the largest needs, the lowest first. Rows of like bytes compress best."""
    width = max(1, -(-int(values.max(initial=0)).bit_length() // 8))
    return np.array([values >> 8 * place & 255 for place in range(width)], np.uint8)


def _from_bytes(rows: NDArray[np.uint8]) -> NDArray[np.int32]:
    values: NDArray[np.int32] = rows[-1].astype(np.int32)
    for row in rows[-2::-1]:
        values <<= 8
        values |= row
    return values
