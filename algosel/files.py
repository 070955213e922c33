"""Reading and writing the files that algosel keeps. Every error names the file."""

import json
import os
import re
import reprlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from algosel.errors import AlgoselError, FileError

STAGING_PREFIX = ".staging-"

ContentT = TypeVar("ContentT")
NumberT = TypeVar("NumberT", int, float)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Puts the system's failure to change `path` into words."""
    try:
        yield
    except OSError as error:
        raise FileError(f"{path}: cannot be written to: {error.strerror or error}") from None


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty folder inside `folder`, from which a rename is atomic. What is left in it is removed."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder) as name:
            yield Path(name)


def write(
    folder: Path, contents: Mapping[str, bytes], move: Callable[[Path, Path], object] = os.replace
) -> None:
    """Files appear whole, in the order given, and only once all are on the disk: a full one harms none."""
    with staging(folder) as staged:
        for name, content in contents.items():
            with (staged / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for name in contents:
            move(staged / name, folder / name)


def number(name: str, value: Any, least: NumberT, most: NumberT) -> NumberT:
    """An entry of a file, for the `parse` of `Format.read`. It must be whole if `least` is."""
    if type(value) not in (int, type(least)) or not least <= value <= most:
        kind = "a whole number" if isinstance(least, int) else "a number"
        raise ValueError(f"{name} must be {kind} from {least:g} to {most:g}, got {reprlib.repr(value)}")
    return type(least)(value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, got {reprlib.repr(value)}")
    return value


@dataclass(frozen=True, kw_only=True)
class Format:
    """A kind of file that states its name and version."""

    name: str
    version: int  # the one that is written, and the newest that can be read
    purpose: str  # what a foreign file does not do
    remedy: str  # for a newer file, besides upgrading

    @property
    def header(self) -> dict[str, Any]:
        return {"format": self.name, "version": self.version}

    def check_version(self, path: Path, version: object) -> None:
        if not re.fullmatch(r"[1-9][0-9]{0,8}", str(version)):
            shown = reprlib.repr(version)
            raise FileError(f"{path} is damaged, or does not {self.purpose}: its version is {shown}")
        if int(str(version)) > self.version:
            raise FileError(
                f"{path} has format version {version} and this algosel reads up to {self.version}: "
                f"upgrade algosel, or {self.remedy}"
            )

    def recognise(self, path: Path) -> dict[str, Any]:
        """The entries of a JSON file of this format, whatever its version."""
        try:
            stored = json.loads(read_bytes(path))
        except (ValueError, RecursionError) as error:
            raise FileError(f"{path} is truncated or is not JSON: {error}") from None
        if not isinstance(stored, dict) or stored.get("format") != self.name:
            raise FileError(f"{path} does not {self.purpose}")
        return stored

    def read(self, path: Path, parse: Callable[[dict[str, Any]], ContentT]) -> ContentT:
        stored = self.recognise(path)
        self.check_version(path, stored.get("version"))
        try:
            return parse(stored)
        except KeyError as error:
            raise FileError(f"{path} is damaged: it lacks the entry {error}") from None
        except (AttributeError, TypeError, ValueError, OverflowError, AlgoselError) as error:
            raise FileError(f"{path} is damaged: {error}") from None
