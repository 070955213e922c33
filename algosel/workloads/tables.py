"""Workloads in CSV and TSV, as spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, repeat
from pathlib import Path

from algosel.errors import ArgumentError, FileError, warn
from algosel.problem.fields import REQUIRED
from algosel.workloads import columns, rows
from algosel.workloads.reading import Place, Reading

_HEADER_WITHIN_ROWS = 100
_HEADER_WITHIN_LETTERS = 1 << 18
_ROW_WITHIN_LINES = 100
_DELIMITERS = ",;\t|"
_RULE = re.compile(r"[-:=]{6,}")  # as under the header of a Markdown table
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.IGNORECASE)  # a spreadsheet's row of sums


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold something, each with its line."""
    lines, done = [f"{line}\n" for line in text.split("\n")], 0
    while done < len(lines):
        row, used = _first_row(lines[done : done + _ROW_WITHIN_LINES], delimiter)
        if any(cells := [cell.strip().strip("\ufeff\u200b") for cell in row]):
            yield done + 1, cells
        done += used


def _first_row(lines: list[str], delimiter: str) -> tuple[list[str], int]:
    """Its cells, and how many lines it takes. A quote that is never closed reaches to the end of its line."""
    for strict, within in ((True, lines), (False, lines[:1])):
        reader = csv.reader(within, delimiter=delimiter, skipinitialspace=True, strict=strict)
        with suppress(csv.Error):
            return next(reader), reader.line_num
    return lines[:1], 1  # a cell is too long for `csv`


def _find_header(path: Path, text: str) -> tuple[str, int, list[str]]:
    """The delimiter, line and cells of the early row that names the most fields."""
    best: tuple[str, int, list[str]] = ",", 1, []
    most, start = 0, text[:_HEADER_WITHIN_LETTERS]
    for delimiter in _DELIMITERS:
        for line, cells in islice(_rows(start, delimiter), _HEADER_WITHIN_ROWS):
            if (named := len(set(columns.fields_named(cells)) - {None})) > most:
                best, most = (delimiter, line, cells), named
    if missing := columns.missing_from(columns.fields_named(best[2])):
        needed = f"a header names at least {', '.join(REQUIRED)}"
        raise FileError(f"{path}:{best[1]}: no column for {', '.join(missing)}; {needed}")
    return best


def is_table(path: Path, text: str) -> bool:
    with suppress(FileError):
        _find_header(path, text)
        return True
    return False


def read(path: Path, text: str) -> Reading:
    delimiter, header_line, header = _find_header(path, text)
    try:
        named = columns.recognise(tuple(header))
    except ArgumentError as error:
        raise FileError(f"{path}:{header_line}: {error}") from error
    for doubt in columns.doubts(tuple(header)):
        warn(f"{path}:{header_line}: {doubt}")
    reading = Reading(path)
    needed = max(index for index, field in enumerate(named) if field) + 1
    for line, cells in _rows(text, delimiter):
        is_comment = cells[0].startswith("#") and len(cells) < needed
        is_rule = _RULE.fullmatch("".join(cells))
        if line <= header_line or cells == header or is_comment or is_rule:
            continue
        row = list(zip(header, chain(cells, repeat("")), strict=False))
        if _TOTAL.fullmatch(cells[0]):
            rows.add(trial := Reading(path), line, row)
            if trial.found:
                reading.leave_out(
                    Place(cells[0], line), "it is taken for a total; a layer needs another name"
                )
        elif len(cells) < needed or any(cells[len(header) :]):
            place = Place(cells[0] if named[0] == "name" and len(cells) > 1 else "", line)
            reading.leave_out(place, f"the header has {len(header)} cells and this row has {len(cells)}")
        else:
            rows.add(reading, line, row)
    return reading
