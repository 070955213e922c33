"""Pieces of terminal reports. All text goes in as `Text`, so that no name can act as markup."""

from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text


def spelled(name: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in name)


def printable(name: str) -> Text:
    return Text(spelled(name))


def field(label: str, value: str) -> Table:
    """A long value goes on beneath itself, not beneath the label."""
    grid = Table.grid()
    grid.add_column(width=9, style="bold")
    grid.add_column(overflow="fold")
    grid.add_row(Text(label), printable(value))
    return grid


def new_table(names: Sequence[str], figures: Sequence[str]) -> Table:
    """Columns of names, then columns of figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in names:
        table.add_column(title, overflow="fold")  # not cut, since ids are there to be copied
    for title in figures:
        table.add_column(title, justify="right", no_wrap=True)
    return table
