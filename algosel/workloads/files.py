"""Reads workloads from CSV and TSV as spreadsheets save them, from JSON, and from MIOpenDriver lines."""

import codecs
import csv
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from algosel.errors import ArgumentError, ArgumentTypeError, FileError
from algosel.resources import data_folder
from algosel.workloads import fields, miopen
from algosel.workloads.layer import Layer, family_of

LARGEST_FILE_BYTES = 16 << 20
_HEADER_WITHIN_ROWS = 100
_DELIMITERS = ",;\t|"
_MARKED_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CODE_FENCE = re.compile(r"^```\w*[^\S\n]*$", re.MULTILINE)
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.IGNORECASE)  # a spreadsheet's row of sums
_BETWEEN_ENTRIES = re.compile(r"[\s,]*")
_JSON_START = re.compile(r"\s*(\{|\[\s*([{\[\]\d\"]|$))")


def load(file_or_name: str | os.PathLike[str]) -> list[Layer]:
    """The layers of a file, a workload that ships, or pasted text. A fault is `file:line: cause`."""
    is_text = isinstance(file_or_name, str) and not os.path.exists(file_or_name)
    if is_text and miopen.COMMAND.search(_joined(str(file_or_name))):
        return read_pasted(str(file_or_name))
    path = _find(file_or_name)
    text = _CODE_FENCE.sub("", _text(path))
    if not text.strip():
        raise FileError(f"{path}: is empty")
    if _JSON_START.match(text):
        layers = list(_json_layers(path, text))
    elif miopen.COMMAND.search(_joined(text)) and not _is_table(path, text):
        layers = _command_layers(path, text)
    else:
        layers = list(_table_layers(path, text))
    if not layers:
        raise FileError(f"{path}: holds no layers")
    return layers


def read_pasted(text: str) -> list[Layer]:
    """The layers of one MIOpenDriver line or several."""
    if not miopen.COMMAND.search(_joined(text)):
        hint = f"; for a file, use --workload {text}" if os.path.exists(text) else ""
        raise ArgumentError(f"{text[:60]!r} is not a line such as 'MIOpenDriver conv -n 8 -c 64 ...'{hint}")
    return _command_layers(Path("pasted text"), text)


def _joined(text: str) -> str:
    """Without a shell's line continuations. Empty lines make up for them, so the numbering holds."""
    return re.sub(r"(?m)^(?:.*\\[^\S\n]*\n)+.*", _one_line, text)


def _one_line(match: re.Match[str]) -> str:
    return re.sub(r"\\[^\S\n]*\n", " ", match[0]) + "\n" * match[0].count("\n")


def _command_layers(path: Path, text: str) -> list[Layer]:
    layers = []
    for line, command in enumerate(_joined(text).split("\n"), start=1):
        with _blaming(path, line):
            if not command.lstrip().startswith("#") and (problem := miopen.parse(command)):
                layers.append(Layer(f"line {line}", family_of(problem), 1, problem))
    if not layers:
        raise FileError(f"{path}: holds no forward convolution (-F 1), and algosel has no backward kernels")
    return layers


def _find(file_or_name: str | os.PathLike[str]) -> Path:
    shipped = {path.stem: path for path in sorted((data_folder("datasets") / "workloads").glob("*.csv"))}
    if isinstance(file_or_name, str) and file_or_name in shipped:
        return shipped[file_or_name]
    if not os.path.exists(file_or_name):
        raise FileError(f"{file_or_name}: no such file; the workloads that ship are {', '.join(shipped)}")
    return Path(file_or_name)


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise FileError(f"{path}: cannot be read: {error.strerror}") from error
    if len(data) > LARGEST_FILE_BYTES:
        raise FileError(f"{path}: larger than the limit of {LARGEST_FILE_BYTES >> 20} MiB for a workload")
    encodings = [name for mark, name in _MARKED_ENCODINGS.items() if data.startswith(mark)]
    if not encodings and b"\0" in data[:2]:
        encodings = ["utf-16-le" if data[0] else "utf-16-be"]
    for encoding in encodings[:1] or ("utf-8-sig", "cp1252"):
        with suppress(UnicodeDecodeError):
            if "\0" not in (text := data.decode(encoding)):
                return re.sub(r"\r+\n|\r", "\n", text).rstrip("\x1a")
    raise FileError(f"{path}: not a text file; save it as CSV, TSV or JSON")


@contextmanager
def _blaming(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        raise FileError(f"{path}:{line}: {error}") from error


def _layer(line: int, columns: Sequence[str | None], cells: Sequence[Any]) -> Layer:
    given = ((field, cell) for field, cell in zip(columns, cells, strict=False) if cell not in (None, ""))
    values = {field: fields.parse(field, cell) for field, cell in given if field}
    if "n" in columns and "n" not in values:  # as under a merged cell, where the default would be a misread
        raise ArgumentError("no value for n")
    name, family, count = values.pop("name", f"line {line}"), values.pop("family", ""), values.pop("count", 1)
    problem = fields.make_problem(values)
    return Layer(name, family or family_of(problem), count, problem)


def _rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold something, each with its line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip().strip("\ufeff\u200b") for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise FileError(f"{path}:{reader.line_num}: {error}") from error


def _find_header(path: Path, text: str) -> tuple[str, int, list[str]]:
    """The delimiter, line and cells of the early row that names the most fields."""
    best: tuple[str, int, list[str]] = ",", 1, []
    most = 0
    for delimiter in _DELIMITERS:
        with suppress(FileError):  # under a wrong delimiter, quotes may not pair up
            for line, cells in islice(_rows(path, text, delimiter), _HEADER_WITHIN_ROWS):
                if (named := len(set(map(fields.field_named, cells)) - {None})) > most:
                    best, most = (delimiter, line, cells), named
    if missing := fields.missing_from(map(fields.field_named, best[2])):
        raise FileError(
            f"{path}:{best[1]}: no column for {', '.join(missing)}; a header names at least c, h, w, k, r, s"
        )
    return best


def _is_table(path: Path, text: str) -> bool:
    with suppress(FileError):
        _find_header(path, text)
        return True
    return False


def _table_layers(path: Path, text: str) -> Iterator[Layer]:
    delimiter, header_line, header = _find_header(path, text)
    with _blaming(path, header_line):
        columns = fields.recognise(header)
    needed = max(index for index, field in enumerate(columns) if field) + 1
    for line, cells in _rows(path, text, delimiter):
        is_comment = cells[0].startswith("#") and len(cells) < needed
        if line <= header_line or cells == header or is_comment or _TOTAL.fullmatch(cells[0]):
            continue
        with _blaming(path, line):
            if len(cells) < needed or any(cells[len(header) :]):
                raise ArgumentError(f"the header has {len(header)} cells and this row has {len(cells)}")
            yield _layer(line, columns, cells)


def _json_entries(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """The entries of one list, or a series of bare objects, each with the line where it starts."""
    decoder = json.JSONDecoder()
    line, at = 1, 0
    try:
        if text.lstrip().startswith("["):
            json.loads(text)
            text = text.replace("[", " ", 1).rstrip()[:-1]
        while (gap := _BETWEEN_ENTRIES.match(text, at)) and (start := gap.end()) < len(text):
            line += text.count("\n", at, start)
            entry, at = decoder.raw_decode(text, start)
            yield line, entry
            line += text.count("\n", start, at)
    except json.JSONDecodeError as error:
        raise FileError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from error
    except (RecursionError, ValueError) as error:
        raise FileError(f"{path}:{line}: not a workload: {error}") from error


def _json_layers(path: Path, text: str) -> Iterator[Layer]:
    for line, entry in _json_entries(path, text):
        with _blaming(path, line):
            if not isinstance(entry, dict):
                raise ArgumentError(f"a layer must be an object, got {type(entry).__name__}")
            if isinstance(entry.get("problem"), dict):  # as `explain --json` prints it
                entry = entry["problem"]
            cells = [cell.strip() if isinstance(cell, str) else cell for cell in entry.values()]
            yield _layer(line, fields.recognise(entry), cells)
