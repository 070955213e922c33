"""Compiled kernels on disk.

An entry is the SHA-256 of a binary followed by the binary. Writes are atomic, so processes may share
the folder; a damaged entry is a miss; and where nothing can be written, nothing is.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from algosel import files
from algosel.errors import FileError

_DIGEST_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("ALGOSEL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "algosel"


def read(key: str) -> bytes | None:
    try:
        entry = (folder() / f"{key}.cubin").read_bytes()
    except OSError:
        return None
    binary = entry[_DIGEST_BYTES:]
    return binary if hashlib.sha256(binary).digest() == entry[:_DIGEST_BYTES] else None


def write(key: str, binary: bytes) -> None:
    with suppress(FileError):
        files.write(folder(), {f"{key}.cubin": hashlib.sha256(binary).digest() + binary})


def check_writable() -> None:
    try:
        with files.staging(folder()):
            pass
    except FileError as error:
        raise FileError(f"{error}; set ALGOSEL_CACHE to another folder for the kernel cache") from None
