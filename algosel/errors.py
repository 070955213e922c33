"""The exceptions algosel raises on purpose, and its warnings."""

import sys
import warnings


class AlgoselError(RuntimeError):
    """Base of them all. A RuntimeError, as PyTorch's convolution errors are."""


class ArgumentError(AlgoselError, ValueError):
    """A shape, size or option has a value that makes no sense."""


class ArgumentTypeError(AlgoselError, TypeError):
    """An argument is of the wrong type or dtype."""


class RefusedError(AlgoselError):
    """The requested algorithm cannot run this problem."""


class BackendError(AlgoselError):
    """The CUDA driver, NVRTC or CuPy is missing or reported a failure."""


class FileError(AlgoselError):
    """A workload, dataset or model cannot be read or written."""


def warn(message: str) -> None:
    """A RuntimeWarning that points at the first caller outside algosel."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "algosel":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
