"""Workloads in CSV and TSV, as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from algosel.errors import ArgumentError, FileError, warn
from algosel.problem.fields import REQUIRED
from algosel.workloads import columns, fields
from algosel.workloads.layer import Layer

_HEADER_WITHIN_ROWS = 100
_HEADER_WITHIN_LETTERS = 1 << 18
_DELIMITERS = ",;\t|"
_RULE = re.compile(r"[-:=]{6,}")  # as under the header of a Markdown table
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.IGNORECASE)  # a spreadsheet's row of sums


def _rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold something, each with its line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in filter(None, reader):
            if any(cells := [cell.strip().strip("\ufeff\u200b") for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise FileError(f"{path}:{reader.line_num}: {error}") from error


def _find_header(path: Path, text: str) -> tuple[str, int, list[str]]:
    """The delimiter, line and cells of the early row that names the most fields."""
    best: tuple[str, int, list[str]] = ",", 1, []
    most, start = 0, text[:_HEADER_WITHIN_LETTERS]
    for delimiter in _DELIMITERS:
        with suppress(FileError):  # under a wrong delimiter, quotes may not pair up
            for line, cells in islice(_rows(path, start, delimiter), _HEADER_WITHIN_ROWS):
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


def layers(path: Path, text: str) -> Iterator[Layer]:
    delimiter, header_line, header = _find_header(path, text)
    with fields.blaming(path, header_line):
        named = columns.recognise(tuple(header))
    for doubt in columns.doubts(tuple(header)):
        warn(f"{path}:{header_line}: {doubt}")
    needed = max(index for index, field in enumerate(named) if field) + 1
    for line, cells in _rows(path, text, delimiter):
        is_comment = cells[0].startswith("#") and len(cells) < needed
        is_rule = _RULE.fullmatch("".join(cells))
        if line <= header_line or cells == header or is_comment or is_rule:
            continue
        if _TOTAL.fullmatch(cells[0]):
            with suppress(ArgumentError, FileError):
                if len(cells) >= needed and fields.make_layer(line, named, cells):
                    warn(f"{path}:{line}: {cells[0]!r} is left out as a total; a layer needs another name")
            continue
        with fields.blaming(path, line):
            if len(cells) < needed or any(cells[len(header) :]):
                raise ArgumentError(f"the header has {len(header)} cells and this row has {len(cells)}")
            yield fields.make_layer(line, named, cells)
