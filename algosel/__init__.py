"""Convolution with an open choice of algorithm."""

from algosel.dispatch import conv2d, explain, options, prepare
from algosel.errors import (
    AlgoselError,
    ArgumentError,
    ArgumentTypeError,
    BackendError,
    FileError,
    RefusedError,
)
from algosel.problem import Problem
from algosel.selection import Decision

__version__ = "0.1.0"

__all__ = [
    "AlgoselError",
    "ArgumentError",
    "ArgumentTypeError",
    "BackendError",
    "Decision",
    "FileError",
    "Problem",
    "RefusedError",
    "__version__",
    "conv2d",
    "explain",
    "options",
    "prepare",
]
