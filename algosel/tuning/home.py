"""What tuning keeps in the user's data folder, and how that is changed and undone. See docs/tuning.md.

The device's model folder may hold a model that the user trained into it. That one is never deleted.
"""

import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algosel import files
from algosel.algorithms import registry, revisions
from algosel.device import Device
from algosel.errors import FileError, warn
from algosel.model.choice import lookup, store, winners

RECORD = "tuning.json"
_FORMAT = files.Format(name="algosel-tuning", version=1, purpose="record a tuning", remedy="tune again")
_SET_ASIDE = ".before-tune."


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
    return Path(lookup.data_home(), "tuning", device.key)


def measurements_folder(device: Device, method: str) -> Path:
    """One for each state of the hardware and the code, so that a model never learns from outdated times."""
    # An algorithm for gradients or volumes counts once it is revised: its arrival outdates no stored time.
    counted = {each.name for each in registry.in_direction(device.kind, "forward")}
    counted |= {each.name for each in registry.ALGORITHMS[device.kind] if each.revision > 1}
    fingerprints = [each for each in revisions.fingerprints(device.kind).items() if each[0] in counted]
    state = device.name, device.processors, method, sorted(fingerprints)
    return work_folder(device) / hashlib.sha256(repr(state).encode()).hexdigest()[:12]


@contextmanager
def exclusive(device: Device) -> Iterator[None]:
    """Two tunings of one device would disturb each other's timings, and race for its folder."""
    parent = work_folder(device).parent
    with files.writing(parent):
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
    with files.staging(folder.parent) as staging:
        new = staging / "new"
        save(new)
        head = _FORMAT.header | {"forest_sha256": _model_checksum(new)}
        contents = {RECORD: (json.dumps({**head, **record}, indent=1) + "\n").encode()}
        with suppress(FileNotFoundError):
            contents[winners.FILE] = (folder / winners.FILE).read_bytes()
        files.write(new, contents)
        aside = _aside(folder, max(_aside_numbers(folder), default=0) + 1) if is_users(folder) else None
        _exchange(folder, new, aside or staging / "old")
    return aside


def reset(device: Device) -> Reset:
    """Removes all that tuning wrote, and puts back the model that it replaced."""
    folder, work = lookup.tuned_folder(device), work_folder(device)
    if not (os.path.lexists(folder) or work.exists() or _aside_numbers(folder)):
        return Reset(device.key, device.name, str(folder))
    removed = []
    with exclusive(device), files.writing(folder):
        kept, restored = is_users(folder), False
        if not kept and os.path.lexists(folder):
            with files.staging(folder.parent) as staging:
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
        if (found := _model_checksum(folder)) is None:
            return False
        try:
            return found != _recorded_checksum(folder)
        except FileError as error:
            warn(f"cannot tell whether tuning wrote the model in {folder}, so it counts as your own: {error}")
            return True
    names = set(os.listdir(folder)) - {winners.FILE}
    return folder.is_symlink() or any(not name.startswith(files.STAGING_PREFIX) for name in names)


def _model_checksum(folder: Path) -> str | None:
    """In any version of the file, so that a later release's model is not taken for a damaged one."""
    with suppress(FileError, KeyError):
        return str(store.FORMAT.recognise(folder / store.MANIFEST)["forest_sha256"])
    return None


def _recorded_checksum(folder: Path) -> str:
    found = str(_FORMAT.recognise(folder / RECORD).get("forest_sha256"))
    if not re.fullmatch("[0-9a-f]{64}", found):
        raise FileError(f"{folder / RECORD} is damaged: forest_sha256 must be 64 hexadecimal digits")
    return found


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
