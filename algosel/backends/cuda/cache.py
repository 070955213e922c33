"""Compiled kernels on disk.

An entry is the SHA-256 of a binary followed by the binary. Writes are atomic, so processes may share
the folder; a damaged entry is a miss; and where nothing can be written, nothing is.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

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
    with suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder()) as staging:
            staged = Path(staging) / key
            staged.write_bytes(hashlib.sha256(binary).digest() + binary)
            staged.replace(folder() / f"{key}.cubin")
