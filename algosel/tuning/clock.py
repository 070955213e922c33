"""Shares a budget between measuring and training, which takes the longer the more has been measured."""

import time

import joblib

# Seconds on a slow core: to start, save and exit, for a problem's features and predictions, and to fit a row.
_FIXED_S, _PROBLEM_S, _ROW_S = 5.5, 5e-3, 1e-3
_USEFUL_CORES = 6  # the folds of the largest algorithm take as long as all the rest
_TRAINING_SHARE = 0.5  # of the budget, at most
_ALWAYS_AFFORDABLE = 200  # problems


class Clock:
    def __init__(self, began: float, budget_s: float) -> None:
        """`began` is a reading of `time.monotonic`."""
        self._deadline, self._most_training_s = began + budget_s, _TRAINING_SHARE * budget_s
        self._cores = min(_USEFUL_CORES, int(joblib.cpu_count()))

    @property
    def left_s(self) -> float:
        return self._deadline - time.monotonic()

    def must_train(self, problems: int, rows: int) -> bool:
        """Whether what is left is needed to train on so much."""
        return self.left_s <= min(self._training_s(problems, rows), self._most_training_s)

    def affordable(self, problems: int, rows: int) -> int:
        """How many of the problems training has time for."""
        share = min(1.0, self._most_training_s / self._training_s(problems, rows))
        return max(_ALWAYS_AFFORDABLE, round(share * problems))

    def _training_s(self, problems: int, rows: int) -> float:
        return _FIXED_S + _PROBLEM_S * problems + _ROW_S * rows / self._cores
