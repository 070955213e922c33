"""Compiled kernels on disk.

An entry is the SHA-256 of a binary followed by the binary. Writes are atomic, so processes may share
the folder; a damaged entry is a miss; and what cannot be written stays in this process's memory.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from algosel import files
from algosel.errors import FileError, warn

_DIGEST_BYTES = 32

_unwritten: dict[Path, dict[str, bytes]] = {}  # by folder and key


def folder() -> Path:
    if chosen := os.environ.get("ALGOSEL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "algosel"


def read(key: str) -> bytes | None:
    try:
        entry = (folder() / f"{key}.cubin").read_bytes()
    except OSError:
        entry = b""
    binary = entry[_DIGEST_BYTES:]
    return binary if hashlib.sha256(binary).digest() == entry[:_DIGEST_BYTES] else _kept().get(key)


def write(key: str, binary: bytes) -> None:
    try:
        files.write(folder(), {f"{key}.cubin": hashlib.sha256(binary).digest() + binary})
    except FileError as error:
        first = {key: binary}
        if (kept := _unwritten.setdefault(folder(), first)) is first:
            warn(f"each process will compile its kernels again: {_advice(error)}")
        kept[key] = binary


def listing() -> list[str]:
    """The keys of all entries, damaged ones too."""
    names = []
    with suppress(OSError):
        names = os.listdir(folder())
    return [*_kept(), *(name.removesuffix(".cubin") for name in names)]


def check_writable() -> None:
    try:
        with files.staging(folder()):
            pass
    except FileError as error:
        raise FileError(_advice(error)) from None


def _kept() -> dict[str, bytes]:
    return _unwritten.get(folder(), {})


def _advice(error: FileError) -> str:
    return f"{error}; set ALGOSEL_CACHE to another folder for the kernel cache"
