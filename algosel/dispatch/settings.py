"""`options`, and the order in which settings override each other."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import lru_cache
from importlib import import_module
from typing import NamedTuple

from algosel.errors import ArgumentTypeError
from algosel.problem import PRECISIONS, as_integer, check_choice
from algosel.selection import algorithm_names

Algorithms = str | Sequence[str] | None

_COMPILE_MODES = ("wait", "background", "never")


class Settings(NamedTuple):
    """None leaves a setting open. A tuple, because every call hashes one."""

    precision: str | None = None
    algorithm: tuple[str, ...] | None = None
    workspace_limit: int | None = None
    model: str | None = None
    compile: str | None = None

    @classmethod
    def checked(
        cls,
        precision: str | None,
        algorithm: Algorithms,
        workspace_limit: int | None,
        model: str | os.PathLike[str] | None = None,
        compile: str | None = None,
    ) -> "Settings":
        check_choice("precision", precision, (None, *PRECISIONS))
        check_choice("compile", compile, (None, *_COMPILE_MODES))
        if not (model is None or isinstance(model, str | os.PathLike)):
            raise ArgumentTypeError(f"model must be the path of a folder, got {model!r}")
        return cls(
            precision,
            algorithm_names(algorithm),
            None if workspace_limit is None else as_integer("workspace_limit", workspace_limit, 0),
            None if model is None else os.path.abspath(os.path.expanduser(model)),
            compile,
        )

    @lru_cache(maxsize=256)  # noqa: B019 - few differ, and every remembered call holds two
    def over(self, weaker: "Settings") -> "Settings":
        return weaker._replace(**{name: value for name, value in self._asdict().items() if value is not None})


UNSET = Settings()
ACTIVE: ContextVar[Settings] = ContextVar("algosel.options", default=UNSET)


def compile_mode(given: str | None) -> str:
    """Where none is given, that of the environment."""
    mode = (os.environ.get("ALGOSEL_COMPILE") or "wait") if given is None else given
    check_choice("ALGOSEL_COMPILE" if given is None else "compile", mode, _COMPILE_MODES)
    return mode


def options(
    *,
    precision: str | None = None,
    algorithm: Algorithms = None,
    workspace_limit: int | None = None,
    model: str | os.PathLike[str] | None = None,
    compile: str | None = None,
) -> AbstractContextManager[None]:
    """Sets defaults for the calls inside a `with` block, in this thread or asyncio task.

    A call's own arguments override them, and an inner block inherits what it does not set.
    `precision="fp32"` and `"tf32"` concern float32 data alone. `model` is a folder from `algosel train`.
    `compile` says what a call does about kernels that are not in the cache: "wait" for them, have them
    compiled in the "background" and run the best candidate that is ready, or "never" compile.
    Gradients, and what a checkpoint recomputes, keep the options of the forward pass.
    """
    settings = Settings.checked(precision, algorithm, workspace_limit, model, compile)
    if "torch" in sys.modules:
        import_module("algosel.dispatch.backward")
    return activate(settings)


@contextmanager
def activate(settings: Settings) -> Iterator[None]:
    token = ACTIVE.set(settings.over(ACTIVE.get()))
    try:
        yield
    finally:
        ACTIVE.reset(token)
