"""Adapters for array libraries. One is imported only when an array of its library arrives."""

import sys
from importlib import import_module
from typing import Any

from algosel.backends.arrays.library import Library
from algosel.errors import ArgumentTypeError

_ARRAY_CLASSES = {"numpy": "ndarray", "cupy": "ndarray", "torch": "Tensor"}

LIBRARY_BY_TYPE: dict[type, Library] = {}  # the types seen so far, subclasses included


def known_library(array: Any) -> Library | None:
    kind = type(array)
    if kind not in LIBRARY_BY_TYPE:
        if isinstance(array, getattr(sys.modules.get("jax.core"), "Tracer", ())):
            raise ArgumentTypeError(
                "tracing is unsupported: algosel needs a JAX array's memory, and a traced one has none. "
                "Call it outside jax.jit, jax.grad and jax.vmap"
            )
        for module, array_class in _ARRAY_CLASSES.items():
            if isinstance(array, getattr(sys.modules.get(module), array_class, ())):
                LIBRARY_BY_TYPE[kind] = import_module(f"{__name__}.{module}_library").LIBRARY
                break
    return LIBRARY_BY_TYPE.get(kind)


def library_of(name: str, array: Any) -> Library:
    library = known_library(array)
    if library is None:
        raise ArgumentTypeError(
            f"{name} must be a NumPy array, a CuPy array or a torch tensor, got {type(array).__name__}"
        )
    return library


def common_library(**arrays: Any) -> Library:
    """The one library of all the named arrays."""
    (first, library), *others = ((name, library_of(name, array)) for name, array in arrays.items())
    for name, other in others:
        if other is not library:
            raise ArgumentTypeError(
                f"{first} is {library.noun} but {name} is {other.noun}; convert one of them"
            )
    return library
