"""Workloads in JSON."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from algosel.errors import ArgumentError, FileError, warn
from algosel.workloads import columns, fields
from algosel.workloads.layer import Layer

_BETWEEN_ENTRIES = re.compile(r"[\s,]*")
_LAYERS_KEY = re.compile(r'"layers"\s*:\s*(?=\[)')


class _Object(dict[str, Any]):
    """Remembers a repeated key, whose last value would otherwise win unseen."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = next((key for key, value in pairs if self[key] is not value), None)


_DECODER = json.JSONDecoder(object_pairs_hook=_Object)


def layers(path: Path, text: str) -> Iterator[Layer]:
    doubted: set[str] = set()
    for line, entry in _entries(path, text):
        with fields.blaming(path, line):
            cells = _cells(entry)
            named = columns.recognise(tuple(cells))
            layer = fields.make_layer(line, named, list(cells.values()))
        for doubt in sorted(set(columns.doubts(tuple(cells))) - doubted):
            warn(f"{path}:{line}: {doubt}")
            doubted.add(doubt)
        yield layer


def _cells(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, _Object):
        raise ArgumentError(f"a layer must be an object, got {type(entry).__name__}")
    if isinstance(entry.get("problem"), _Object):  # as `explain` and `profile` print it
        return {key: entry[key] for key in ("name", "count") if key in entry} | _cells(entry["problem"])
    if entry.repeated and columns.field_named(entry.repeated):
        raise ArgumentError(f"{entry.repeated!r} is given twice")
    return {key: cell.strip() if isinstance(cell, str) else cell for key, cell in entry.items()}


def _entries(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """The entries of a list, of an object's "layers", or a series of bare objects, each with its line."""
    line, counted = 1, 0
    try:
        start, stop = _extent(text)
        for at, entry in _values(text, start, stop):
            line, counted = line + text.count("\n", counted, at), at
            yield line, entry
    except json.JSONDecodeError as error:
        raise FileError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from error
    except (RecursionError, ValueError) as error:
        raise FileError(f"{path}:{line}: not a workload: {error}") from error


def _extent(text: str) -> tuple[int, int]:
    """Where the entries lie."""
    start = len(text) - len(text.lstrip())
    if text.startswith("[", start):
        json.loads(text)
        return start + 1, len(text.rstrip()) - 1
    first, end = _DECODER.raw_decode(text, start)
    if isinstance(first, dict) and isinstance(first.get("layers"), list) and not text[end:].strip():
        for key in _LAYERS_KEY.finditer(text):
            found, end = _DECODER.raw_decode(text, key.end())
            if found == first["layers"]:
                return key.end() + 1, end - 1
    return start, len(text)


def _values(text: str, at: int, stop: int) -> Iterator[tuple[int, Any]]:
    while (gap := _BETWEEN_ENTRIES.match(text, at)) and (start := gap.end()) < stop:
        value, at = _DECODER.raw_decode(text, start)
        yield start, value
