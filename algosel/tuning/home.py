"""What tuning keeps in the user's data folder, and how that is changed and undone. See docs/tuning.md.

The device's model folder may hold a model that the user trained into it. That one is never deleted.
"""

import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algosel.algorithms import revisions
from algosel.device import Device
from algosel.errors import FileError
from algosel.model.choice import lookup, store, winners

RECORD = "tuning.json"
FORMAT = "algosel-tuning"
VERSION = 1
_SET_ASIDE, _STAGING = ".before-tune.", ".staging-"


@dataclass(frozen=True)
class Reset:
    device: str  # its key
    device_name: str
    folder: str
    removed: tuple[str, ...] = ()
    restored: bool = False  # the model that tuning had replaced is back
    kept: bool = False  # the folder holds a model that tuning did not put there

    def __str__(self) -> str:
        lines = [f"Removed {each}" for each in self.removed]
        if self.restored:
            lines.append(f"Put back the model that was in {self.folder} before tuning.")
        if not lines:
            lines.append(f"Nothing is tuned for {self.device}.")
        if self.kept:
            lines.append(f"Kept {self.folder}, which `algosel tune` did not write; to drop it, delete it.")
        return "\n".join(lines)


def work_folder(device: Device) -> Path:
    return lookup.data_home() / "tuning" / device.key


def measurements_folder(device: Device, method: str) -> Path:
    """One for each state of the hardware and the code, so that a model never learns from outdated times."""
    state = device.name, device.processors, method, sorted(revisions.fingerprints(device.kind).items())
    return work_folder(device) / hashlib.sha256(repr(state).encode()).hexdigest()[:12]


@contextmanager
def exclusive(device: Device) -> Iterator[None]:
    """Two tunings of one device would disturb each other's timings, and race for its folder."""
    parent = work_folder(device).parent
    with _naming_failures(parent):
        parent.mkdir(parents=True, exist_ok=True)
        lock = (parent / f"{device.key}.lock").open("w")
    with lock:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileError(f"another `algosel tune` is running for {device.key}") from None
            except OSError:
                pass  # a file system without locks
        yield


def install(device: Device, save: Callable[[Path], None], record: Mapping[str, Any]) -> Path | None:
    """Makes the model that `save` writes the machine's own. Returns where the user's own model was moved.

    Folders are exchanged whole, so a reader or a crash never meets the files of two models.
    """
    folder = lookup.tuned_folder(device)
    with _naming_failures(folder), _staging(folder) as staging:
        new = staging / "new"
        save(new)
        head = {"format": FORMAT, "version": VERSION, "forest_sha256": _forest_digest(new / store.MANIFEST)}
        (new / RECORD).write_text(json.dumps({**head, **record}, indent=1) + "\n")
        with suppress(FileNotFoundError):
            shutil.copy2(folder / winners.FILE, new)
        for path in new.iterdir():
            _sync(path)
        aside = _aside(folder, max(_aside_numbers(folder), default=0) + 1) if is_users(folder) else None
        _exchange(folder, new, aside or staging / "old")
    return aside


def store_winners(device: Device, found: winners.Winners) -> None:
    path = lookup.tuned_folder(device) / winners.FILE
    with _naming_failures(path), _staging(path) as staging:
        (staging / path.name).write_text(found.to_json())
        _sync(staging / path.name)
        (staging / path.name).replace(path)


def reset(device: Device) -> Reset:
    """Removes all that tuning wrote, and puts back the model that it replaced."""
    folder, work = lookup.tuned_folder(device), work_folder(device)
    if not (os.path.lexists(folder) or work.exists() or _aside_numbers(folder)):
        return Reset(device.key, device.name, str(folder))
    removed = []
    with exclusive(device), _naming_failures(folder):
        kept, restored = is_users(folder), False
        if not kept and os.path.lexists(folder):
            with _staging(folder) as staging:
                folder.rename(staging / "old")
            removed.append(folder)
        if not kept and (numbers := _aside_numbers(folder)):
            _aside(folder, max(numbers)).rename(folder)
            restored = True
        if (folder / winners.FILE).exists():
            (folder / winners.FILE).unlink()
            removed.append(folder / winners.FILE)
        if work.exists():
            shutil.rmtree(work)
            removed.append(work)
    return Reset(device.key, device.name, str(folder), tuple(map(str, removed)), restored, kept)


def is_users(folder: Path) -> bool:
    """Whether this holds a model, or anything else, that tuning did not put there."""
    if not folder.is_dir():
        return os.path.lexists(folder)
    if (folder / RECORD).exists():  # `algosel train` leaves that behind when it overwrites a tuned model
        return _forest_digest(folder / store.MANIFEST) not in (None, _forest_digest(folder / RECORD))
    others = (name for name in os.listdir(folder) if name != winners.FILE and not name.startswith(_STAGING))
    return folder.is_symlink() or any(others)


def _forest_digest(path: Path) -> str | None:
    try:
        return str(json.loads(path.read_bytes())["forest_sha256"])
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return None


def _aside(folder: Path, number: int) -> Path:
    return folder.with_name(f"{folder.name}{_SET_ASIDE}{number}")


def _aside_numbers(folder: Path) -> list[int]:
    endings = (path.name.rpartition(".")[2] for path in folder.parent.glob(f"{folder.name}{_SET_ASIDE}*"))
    return [int(each) for each in endings if each.isdecimal()]


def _exchange(folder: Path, new: Path, old: Path) -> None:
    try:
        if os.path.lexists(folder):
            folder.rename(old)
        new.rename(folder)
    finally:
        if not os.path.lexists(folder) and os.path.lexists(old):
            old.rename(folder)


def _sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def _staging(beside: Path) -> Iterator[Path]:
    beside.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=beside.parent) as name:
        yield Path(name)


@contextmanager
def _naming_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot change {path}: {error.strerror or error}") from None
