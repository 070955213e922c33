"""Learns a model's exclusions from which algorithm was measured fastest on each problem."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.tree import DecisionTreeClassifier

from algosel.model.choice import features
from algosel.model.choice.exclusions import Exclusions, Mask
from algosel.model.training.samples import Sample

FEWEST_PROBLEMS = 300  # of a box: the chance that the loser wins the next one is about one in so many
FEWEST_CONFIRMING = 20  # problems in a box that was learned on another device

_CLOSE = 0.95  # of the best speed; a near miss shows where the wins begin
_CLOSE_WEIGHT = 100
_MOST_REGIONS = 48
# The upper ends of each class but the last. A box stays within one class of each: across them it would hold
# combinations that no training problem has, such as a few groups of one channel under a long stride.
_KINDS = {
    "groups": (1,), "group_c": (1, 8), "group_k": (1, 8), "taps": (1, 9, 49), "stride": (1, 4),
    "dilation": (1,),
}  # fmt: skip


@dataclass(frozen=True)
class Results:
    """A row for each sample."""

    values: NDArray[np.float32]  # the problem's features
    shares: dict[str, NDArray[np.float64]]  # by algorithm: NaN if it cannot run, 0 if it was not timed

    @staticmethod
    def of(samples: Sequence[Sample]) -> "Results":
        names = {signature.algorithm for each in samples for signature in each.signatures}
        shares = {name: np.full(len(samples), np.nan) for name in names}
        for row, sample in enumerate(samples):
            own = np.nan_to_num(sample.shares)
            for index in own.argsort().tolist():  # each algorithm's best comes last
                shares[sample.signatures[index].algorithm][row] = own[index]
        return Results(np.array([each.features[0, : len(features.OF_PROBLEM)] for each in samples]), shares)


class Heritage(NamedTuple):
    """The exclusions of the model that is trained on top of."""

    exclusions: Exclusions
    algorithms: Sequence[str]  # of their columns
    is_same_device: bool


def learn(
    results: Results, used: Mask, algorithms: Sequence[str], heritage: Heritage | None = None
) -> Exclusions | None:
    values, absent = results.values[used], np.full(len(used), np.nan)
    shares = np.column_stack([results.shares.get(name, absent)[used] for name in algorithms])
    classes = [
        np.searchsorted(ends, values[:, features.OF_PROBLEM.index(name)]) for name, ends in _KINDS.items()
    ]
    kinds = np.ravel_multi_index(classes, [len(ends) + 1 for ends in _KINDS.values()])
    boxes = [
        box
        for kind in np.unique(kinds)
        for column in range(len(algorithms))
        for box in _boxes(values[kinds == kind], shares[kinds == kind], column)
    ]
    if heritage:
        boxes += _confirmed(values, shares, algorithms, heritage)
    return Exclusions(*map(np.array, zip(*boxes, strict=True))) if boxes else None


def _confirmed(
    values: NDArray[np.float32], shares: NDArray[np.float64], algorithms: Sequence[str], heritage: Heritage
) -> Iterator[tuple[Any, ...]]:
    """The inherited boxes whose losers did not win here either."""
    earlier, fewest = heritage.exclusions, 0 if heritage.is_same_device else FEWEST_CONFIRMING
    columns = np.equal.outer(heritage.algorithms, algorithms)
    boxes = earlier.low, earlier.high, earlier.loser @ columns, earlier.present @ columns
    for low, high, loser, present in zip(*boxes, strict=True):
        own = shares[np.all((values >= low) & (values <= high), axis=1)][:, loser]
        if np.isfinite(own).sum() >= fewest and not (own >= 1).any():
            yield low, high, loser, present


def _boxes(
    values: NDArray[np.float32], shares: NDArray[np.float64], column: int
) -> Iterator[tuple[Any, ...]]:
    """A small tree parts the problems that one algorithm can run; a part that it never won becomes a box."""
    runs = ~np.isnan(shares)
    rows = np.flatnonzero(runs[:, column])
    if len(rows) < FEWEST_PROBLEMS:
        return
    is_close = shares[rows, column] >= _CLOSE
    tree = DecisionTreeClassifier(
        criterion="entropy", max_leaf_nodes=_MOST_REGIONS, min_samples_leaf=FEWEST_PROBLEMS, random_state=0
    )
    regions = tree.fit(values[rows], is_close, np.where(is_close, _CLOSE_WEIGHT, 1)).apply(values[rows])
    for region in np.unique(regions):
        members = rows[regions == region]
        if shares[members, column].max() < 1:
            low, high = values[members].min(axis=0), values[members].max(axis=0)
            yield low, high, np.arange(shares.shape[1]) == column, runs[members].all(axis=0)
