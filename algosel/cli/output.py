"""What the commands share in printing: results go to standard output, all else to standard error."""

import json
import os
import sys
import time
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from algosel.report.text import spelled

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

INTERRUPTED = 130  # the exit status after Ctrl-C
_UNWRAPPED_WIDTH = 200
_PROGRESS_EVERY_S = 10


class _LiteralConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Every plain string comes through here, also a table's cells."""
        return super().render_str("\n".join(map(spelled, text.split("\n"))), **options)


def console(*, stderr: bool = False) -> Console:
    """A console that prints names from users' files as they are, never as markup, emoji or escape codes."""
    # Rich assumes 80 columns for a pipe, and would cut candidate ids there.
    has_width = (sys.stderr if stderr else sys.stdout).isatty() or os.environ.get("COLUMNS", "").isdecimal()
    width = None if has_width else _UNWRAPPED_WIDTH
    return _LiteralConsole(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def note(message: str) -> None:
    """One line of progress, warning or error."""
    print(spelled(" ".join(line.strip() for line in message.splitlines())), file=sys.stderr, flush=True)


class Progress:
    """Counts things done, in a line now and then and one at the end."""

    def __init__(self, total: int, things: str) -> None:
        self._done, self._total, self._things = 0, total, things
        self._start = self._reported = time.monotonic()

    def advance(self) -> None:
        self._done += 1
        if time.monotonic() - self._reported > _PROGRESS_EVERY_S or self._done == self._total:
            self._reported = time.monotonic()
            note(f"{self._done} of {self._total} {self._things} after {self._reported - self._start:.0f} s")
