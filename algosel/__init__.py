"""Convolution with an open choice of algorithm."""

from importlib import import_module
from types import ModuleType

from algosel import grad
from algosel.decision import Decision
from algosel.dispatch import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    explain,
    options,
    prepare,
)
from algosel.errors import (
    AlgoselError,
    ArgumentError,
    ArgumentTypeError,
    BackendError,
    FileError,
    RefusedError,
)
from algosel.problem import Problem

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
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "explain",
    "grad",
    "options",
    "prepare",
]


def __getattr__(name: str) -> ModuleType:
    """`algosel.torch` imports PyTorch, so it loads on first use."""
    if name == "torch":
        return import_module("algosel.torch")
    raise AttributeError(f"module 'algosel' has no attribute {name!r}")
