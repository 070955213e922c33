"""A table whose rows may have notes beneath them, and labelled lines, fitted to a terminal's width."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from algosel.report.text import spelled

_GAP = "  "
_NOTE_INDENT = 4
_LABEL_WIDTH = 9


@dataclass(frozen=True)
class Row:
    cells: Sequence[str]
    notes: Sequence[str] = ()
    bold: bool = False


def widths(titles: Sequence[str], rows: Sequence[Row]) -> list[int]:
    columns = zip(titles, *(row.cells for row in rows), strict=True)
    return [max(cell_len(spelled(cell)) for cell in column) for column in columns]


def fits(titles: Sequence[str], rows: Sequence[Row], width: int) -> bool:
    return sum(widths(titles, rows)) + len(_GAP) * (len(titles) - 1) <= width


def table(titles: Sequence[str], rows: Sequence[Row], names: int, width: int) -> Iterator[Text]:
    """The first `names` columns hold text, and the rest figures.

    Where the width is short, the last of the names gives way: a long one gets a line of its own, uncut,
    since ids are there to be copied.
    """
    sizes, last = widths(titles, rows), names - 1
    excess = sum(sizes) + len(_GAP) * (len(titles) - 1) - width
    sizes[last] = max(len(titles[last]), sizes[last] - max(0, excess))

    def line(cells: Sequence[str]) -> str:
        padded = []
        for column, (cell, size) in enumerate(zip(cells, sizes, strict=True)):
            space = " " * (size - cell_len(cell))
            padded.append(cell + space if column < names else space + cell)
        return _GAP.join(padded).rstrip()

    yield Text(line(titles), style="underline")
    for row in rows:
        cells, style = [spelled(cell) for cell in row.cells], "bold" if row.bold else ""
        if cell_len(cells[last]) > sizes[last]:
            yield Text(line(cells[:names] + [""] * (len(cells) - names)), style=style)
            cells[:names] = [""] * names
        yield Text(line(cells), style=style)
        for note in row.notes:
            yield from _hanging(Text(" " * _NOTE_INDENT), note, _NOTE_INDENT + 2, width, "dim")


def labelled(label: str, text: str, width: int, style: str = "") -> Iterator[Text]:
    return _hanging(Text.assemble((f"{label:<{_LABEL_WIDTH}}", "bold")), text, _LABEL_WIDTH, width, style)


def note_fits(note: str, width: int) -> bool:
    return cell_len(note) + _NOTE_INDENT <= width


def _hanging(lead: Text, text: str, indent: int, width: int, style: str) -> Iterator[Text]:
    """Breaks between short clauses, or else at spaces, so that a path or an id stays whole."""
    clauses, line = re.split("(?<=[,;]) ", spelled(text)), ""
    pieces = ([each] if cell_len(each) <= width // 2 else each.split(" ") for each in clauses)
    for word in chain.from_iterable(pieces):
        if line and len(lead) + cell_len(f"{line} {word}") > width:
            yield Text.assemble(lead, (line, style))
            lead, line = Text(" " * indent), ""
        line = f"{line} {word}" if line else word
    yield Text.assemble(lead, (line, style))


def show(console: Console, lines: Iterator[Text]) -> None:
    console.print(Text("\n").join(lines), soft_wrap=True)
