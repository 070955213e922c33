"""Measures candidates into a dataset."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from algosel.sweep.runner import run

__all__ = ["run"]


def __getattr__(name: str) -> Any:
    """Every worker imports this package, and would start slowly if that brought in pandas."""
    if name != "run":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from algosel.sweep.runner import run

    return run
