"""Switches a PyTorch program's 2-D convolutions to algosel, and back. See docs/torch.md."""

import csv
import os
import threading
from collections import Counter
from typing import Any

from algosel import files
from algosel.errors import ArgumentTypeError, FileError
from algosel.problem import Problem
from algosel.torch.override import Override
from algosel.torch.router import Route, Router
from algosel.torch.shortcut import Shortcut

__all__ = ["disable", "enable"]

_lock = threading.Lock()
_override = Override()
_shortcut = Shortcut()
_router: Router | None = None


class Routing:
    """What `enable` returns. It prints what went where, and a `with` block on it ends by undoing `enable`."""

    def __init__(self, router: Router, was_enabled: bool) -> None:
        self._router = router
        self._was_enabled = was_enabled

    @property
    def routes(self) -> tuple[Route, ...]:
        """One for each kind of call so far, in the order of their first appearance."""
        return self._router.routes()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the routed calls, with their counts, as a CSV file that `--workload` reads."""
        if not isinstance(path, str | os.PathLike):
            raise ArgumentTypeError(f"path must be the path of a file, got {path!r}")
        counts: Counter[Problem] = Counter()
        for route in self.routes:
            if route.problem is not None:
                counts[route.problem] += route.calls
        if not counts:
            raise FileError(f"{path}: no convolution has run in algosel, so there is no workload to save")
        rows = [
            {"name": f"conv{number}", "count": count, **problem.to_dict()}
            for number, (problem, count) in enumerate(counts.items(), start=1)
        ]
        with files.writing(os.fspath(path)), open(path, "w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([rows[0], *(map(_cell, row.values()) for row in rows)])

    def __enter__(self) -> "Routing":
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._was_enabled:
            disable()

    def __str__(self) -> str:
        routes = self.routes
        routed = sum(route.calls for route in routes if route.chosen)
        left = sum(route.calls for route in routes) - routed
        lines = [f"{routed:,} convolutions ran in algosel and {left:,} in PyTorch"]
        lines += [
            f"{route.calls:>8,} x {route.call}: {route.chosen or f'PyTorch ({route.reason})'}"
            for route in routes
        ]
        lines.append("Not counted, and always PyTorch's: meta, fake and quantised tensors, other devices")
        return "\n".join(lines)


def enable() -> Routing:
    """Routes every 2-D convolution, in every thread, to algosel until `disable`. Also a context manager."""
    global _router
    with _lock:
        if _router is not None:
            return Routing(_router, was_enabled=True)
        router = Router(_override.stock)
        _override.install(router.convolution)
        _shortcut.install(router)
        _router = router
        return Routing(router, was_enabled=False)


def disable() -> None:
    """Gives convolutions back to PyTorch. Does nothing if they are PyTorch's already."""
    global _router
    with _lock:
        _shortcut.remove()
        _override.remove()
        _router = None


def _cell(value: Any) -> Any:
    return "x".join(map(str, value)) if isinstance(value, list) else value
