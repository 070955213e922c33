"""Switches a PyTorch program's convolutions to algosel, and back. See docs/torch.md."""

import csv
import os
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch

from algosel import files
from algosel.backends.cuda.compiler import compilations
from algosel.dispatch import readiness
from algosel.dispatch.settings import ACTIVE, compile_mode
from algosel.errors import ArgumentError, ArgumentTypeError, FileError, warn
from algosel.problem import Problem, check_choice
from algosel.problem.fields import FIELDS
from algosel.torch import switch
from algosel.torch.comparison import compare
from algosel.torch.kinds import Policy, Route
from algosel.torch.router import FORGOTTEN, Router
from algosel.torch.switch import DEVICES

__all__ = ["compare", "disable", "enable"]

_MOST_REASONS = 3  # in a warning
_DEFAULTS = {field.column: field.default for field in FIELDS}  # for what `Problem.to_dict` leaves out


class Routing:
    """What `enable` returns. It prints what went where, and a `with` block on it ends by undoing `enable`."""

    def __init__(self, router: Router, previous: Policy | None) -> None:
        """`previous` is what was in force before, or None if the switch was off."""
        self._router = router
        self._previous = previous
        self._earlier = self._counts()
        self._compiled_before = compilations()
        self._compiled_by_end: int | None = None

    @property
    def compilations(self) -> int:
        """How many kernels the process has compiled since `enable`, up to the end of its `with` block."""
        now = compilations() if self._compiled_by_end is None else self._compiled_by_end
        return now - self._compiled_before

    @property
    def routes(self) -> tuple[Route, ...]:
        """One for each kind of call so far, in the order of their first appearance; gradients last."""
        return self._router.routes()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the calls' problems, with their counts, as a CSV file that `--workload` reads."""
        if not isinstance(path, str | os.PathLike):
            raise ArgumentTypeError(f"path must be the path of a file, got {path!r}")
        counts: Counter[Problem] = Counter()
        routes = self.routes
        for route in routes:
            if route.problem is not None:
                counts[route.problem] += route.calls
        if lost := sum(route.calls for route in routes if route.call == FORGOTTEN):
            warn(f"{path} leaves out {lost:,} calls, of {FORGOTTEN}")
        if not counts:
            raise FileError(
                f"{path}: no convolution has run that algosel takes, so there is no workload to save"
            )
        rows = [
            {"name": f"conv{number}", "count": count, **problem.to_dict()}
            for number, (problem, count) in enumerate(counts.items(), start=1)
        ]
        columns = list({name: None for row in rows for name in row})
        with files.writing(os.fspath(path)), open(path, "w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(columns)
            writer.writerows([_cell(row.get(name, _DEFAULTS.get(name))) for name in columns] for row in rows)

    def __enter__(self) -> "Routing":
        return self

    def __exit__(self, exception_type: object, *exception: object) -> None:
        switch.go_back(self._router, self._previous)
        self._compiled_by_end = compilations()
        counts = self._counts() - self._earlier
        if exception_type is None and None not in counts:
            _warn_of_idleness(tuple(sorted(str(reason) for reason, _ in counts.most_common(_MOST_REASONS))))

    def _counts(self) -> Counter[str | None]:
        """Of the calls, by the reason for leaving them to PyTorch. None counts those that algosel ran."""
        counts: Counter[str | None] = Counter()
        for route in self.routes:
            counts[route.reason] += route.calls
        return counts

    def __str__(self) -> str:
        routes = self.routes
        routed = sum(route.calls for route in routes if route.chosen)
        left = sum(route.calls for route in routes) - routed
        lines = [f"{routed:,} convolutions ran in algosel and {left:,} in PyTorch"]
        lines += [
            f"{route.calls:>8,} x {route.call}: {route.chosen or f'PyTorch ({route.reason})'}"
            for route in routes
        ]
        lines.append(f"Kernels compiled: {self.compilations:,}")
        lines.append("Not counted, and always PyTorch's: meta, fake and quantised tensors, other devices")
        return "\n".join(lines)


def enable(
    *, devices: str | Iterable[str] = DEVICES, transforms: bool = False, compile: str | None = None
) -> Routing:
    """Routes convolutions and their gradients to algosel, in every thread, until `disable`.

    It is also a context manager, which warns if its block routed nothing.

    Args:
        devices: "cuda", "cpu" or both. Convolutions elsewhere stay with PyTorch.
        transforms: allows `fft` and `winograd`, which keep neither exact zeros nor signs, and spread NaN.
        compile: "wait", "background" or "never", as in `options`. Under the last two, PyTorch runs a call
            that has no compiled candidate. The default is $ALGOSEL_COMPILE, or else "wait".
    """
    policy = _checked(devices, transforms, compile)
    if policy.compile != "wait" and "cuda" in policy.devices:  # so that the first request need not
        cuda: Any = torch.cuda
        readiness.preload(cuda.current_device() if cuda.is_initialized() else None, ACTIVE.get().model)
    return Routing(*switch.turn_on(policy))


def disable() -> None:
    """Gives convolutions back to PyTorch. Does nothing if they are PyTorch's already."""
    switch.turn_off()


def _checked(devices: str | Iterable[str], transforms: bool, compile: str | None) -> Policy:
    if not isinstance(devices, Iterable):
        raise ArgumentTypeError(f"devices must be 'cuda', 'cpu' or a list of them, got {devices!r}")
    names = [devices] if isinstance(devices, str) else list(devices)
    if not names:
        raise ArgumentError("devices is empty; to route nothing, call disable()")
    for name in names:
        check_choice("each of devices", name, DEVICES)
    if not isinstance(transforms, bool):
        raise ArgumentTypeError(f"transforms must be True or False, got {transforms!r}")
    return Policy(frozenset(names), transforms, compile_mode(compile))


@cache  # Python's own record of warnings is wiped whenever a filter is set, as `enable` does
def _warn_of_idleness(reasons: tuple[str, ...]) -> None:
    cause = (
        f"all stayed with PyTorch ({'; '.join(reasons)})"
        if reasons
        else "none reached it. Is the model called inside the block? "
        "A CUDA graph's replays and a traced module's calls are not routed"
    )
    warn(f"algosel ran no convolution in this enable() block: {cause}")


def _cell(value: Any) -> Any:
    return "x".join(map(str, value)) if isinstance(value, list) else value
