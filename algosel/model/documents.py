"""Reads the versioned JSON files of a model's folder. Every error names the file."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from algosel.errors import AlgoselError, FileError

ContentT = TypeVar("ContentT")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    version: int  # the newest that can be read
    purpose: str  # what a foreign file does not do
    remedy: str  # for a newer file, besides upgrading

    def recognise(self, path: Path) -> dict[str, Any]:
        """The entries of a file of this format, whatever its version."""
        try:
            stored = json.loads(read_bytes(path))
        except (ValueError, RecursionError) as error:
            raise FileError(f"{path} is truncated or is not JSON: {error}") from None
        if not isinstance(stored, dict) or stored.get("format") != self.name:
            raise FileError(f"{path} does not {self.purpose}")
        return stored

    def read(self, path: Path, parse: Callable[[dict[str, Any]], ContentT]) -> ContentT:
        stored = self.recognise(path)
        try:
            if stored["version"] <= self.version:
                return parse(stored)
        except KeyError as error:
            raise FileError(f"{path} is damaged: it lacks the entry {error}") from None
        except (AttributeError, TypeError, ValueError, OverflowError, AlgoselError) as error:
            raise FileError(f"{path} is damaged: {error}") from None
        raise FileError(
            f"{path} has format version {stored['version']} and this algosel reads up to {self.version}: "
            f"upgrade algosel, or {self.remedy}"
        )
