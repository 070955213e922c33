"""Workloads in JSON."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from algosel.errors import ArgumentError, FileError
from algosel.workloads import fields
from algosel.workloads.layer import Layer

_BETWEEN_ENTRIES = re.compile(r"[\s,]*")


def _entries(path: Path, text: str) -> Iterator[tuple[int, Any]]:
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


def layers(path: Path, text: str) -> Iterator[Layer]:
    for line, entry in _entries(path, text):
        with fields.blaming(path, line):
            if not isinstance(entry, dict):
                raise ArgumentError(f"a layer must be an object, got {type(entry).__name__}")
            if isinstance(entry.get("problem"), dict):  # as `explain` and `profile` print it
                entry = {key: entry[key] for key in ("name", "count") if key in entry} | entry["problem"]
            cells = [cell.strip() if isinstance(cell, str) else cell for cell in entry.values()]
            yield fields.make_layer(line, fields.recognise(entry), cells)
