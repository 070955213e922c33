"""Workloads in JSON."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from algosel.errors import ArgumentError, FileError, warn
from algosel.workloads import columns, rows
from algosel.workloads.reading import Place, Reading

_BETWEEN_ENTRIES = re.compile(r"[\s,]*")
_LAYERS_KEY = re.compile(r'"layers"\s*:\s*(?=\[)')


class _Object(dict[str, Any]):
    """Remembers a repeated key, whose last value would otherwise win unseen."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = next((key for key, value in pairs if self[key] is not value), None)


# Python refuses to convert thousands of digits. As text, they cost only the layer that holds them.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_Object, parse_int=lambda digits: int(digits) if len(digits) < 100 else digits
)


def read(path: Path, text: str) -> Reading:
    reading = Reading(path)
    try:
        start, stop, outer = _extent(text)
        entries = list(_entries(text, start, stop))
    except (json.JSONDecodeError, RecursionError) as error:
        if text.lstrip().startswith("[") or _LAYERS_KEY.search(text):
            raise FileError(f"{path}:{getattr(error, 'lineno', 1)}: {_fault(error)}") from error
        outer, entries = {}, list(_whole_entries(reading, text))
    context = _context({key: value for key, value in outer.items() if key != "layers"})
    doubts = {
        f"{key!r} is ignored outside the layers; give it in each": 1
        for key in outer
        if columns.field_named(key) == "n"
    }
    for line, entry in entries:
        with reading.attempt(Place(line=line)):
            cells = _cells(entry)
            around = _context({key: value for key, value in entry.items() if key not in cells}, nested=False)
            inside = _context({key: value for key, value in cells.items() if isinstance(value, dict)})
            rows.add(reading, line, list(cells.items()), [*around, *inside, *context])
            with suppress(ArgumentError):  # the layer is left out for it
                doubts = dict.fromkeys(columns.doubts(tuple(cells)), line) | doubts
    for doubt, line in sorted(doubts.items(), key=lambda each: each[1]):
        warn(f"{path}:{line}: {doubt}")
    return reading


def _cells(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, _Object):
        raise ArgumentError(f"a layer must be an object, got {type(entry).__name__}")
    if isinstance(entry.get("problem"), _Object):  # as `explain` and `profile` print it
        return {key: entry[key] for key in ("name", "count") if key in entry} | _cells(entry["problem"])
    if entry.repeated and columns.field_named(entry.repeated):
        raise ArgumentError(f"{entry.repeated!r} is given twice")
    return {key: cell.strip() if isinstance(cell, str) else cell for key, cell in entry.items()}


def _context(values: dict[str, Any], nested: bool = True) -> list[rows.Cell]:
    """The plain values, and with `nested` those one level down, under names such as "input.dtype"."""
    found = list(values.items())
    for key, value in values.items():
        if nested and isinstance(value, dict):
            found += [(f"{key}.{name}", cell) for name, cell in value.items()]
    return [(key, cell) for key, cell in found if cell and isinstance(cell, str | int)]


def _fault(error: Exception) -> str:
    return f"not valid JSON: {error.msg}" if isinstance(error, json.JSONDecodeError) else "nested too deeply"


def _extent(text: str) -> tuple[int, int, dict[str, Any]]:
    """Where the entries lie: in a list, in an object's "layers", or bare. With them comes that object."""
    start = len(text) - len(text.lstrip())
    if text.startswith("[", start):
        _DECODER.decode(text)
        return start + 1, len(text.rstrip()) - 1, {}
    first, end = _DECODER.raw_decode(text, start)
    if isinstance(first, dict) and isinstance(first.get("layers"), list) and not text[end:].strip():
        for key in _LAYERS_KEY.finditer(text):
            found, end = _DECODER.raw_decode(text, key.end())
            if found == first["layers"]:
                return key.end() + 1, end - 1, first
    return start, len(text), {}


def _whole_entries(reading: Reading, text: str) -> Iterator[tuple[int, Any]]:
    """Of bare objects, of which some are broken. Each starts at the left margin."""
    line = 1
    for part in re.split(r"\n(?=\{)", text):
        try:
            yield from _entries(part, 0, len(part), line)
        except (json.JSONDecodeError, RecursionError) as error:
            within = min(getattr(error, "lineno", 1) - 1, part.rstrip().count("\n"))
            reading.leave_out(Place(line=line + within), _fault(error))
        line += part.count("\n") + 1


def _entries(text: str, at: int, stop: int, line: int = 1) -> Iterator[tuple[int, Any]]:
    """Each with its line."""
    counted = 0
    while (gap := _BETWEEN_ENTRIES.match(text, at)) and (start := gap.end()) < stop:
        line, counted = line + text.count("\n", counted, start), start
        value, at = _DECODER.raw_decode(text, start)
        yield line, value
