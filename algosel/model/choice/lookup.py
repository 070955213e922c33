"""Which model and which measured winners are in use for a device. See docs/tuning.md."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

from algosel import backends
from algosel.device import KNOWN_GPUS, Device
from algosel.errors import ArgumentError, FileError, warn
from algosel.model.choice import store, winners
from algosel.model.choice.predictor import Model
from algosel.model.choice.winners import Timing
from algosel.problem import Problem
from algosel.resources import data_folder

Origin = Literal["named", "tuned", "shipped", "borrowed", "none"]
Folder = str | os.PathLike[str]
_Stamp = tuple[int, int, int] | None
_PORTABLE = "h100-portable"  # learned on an H100 from the kernels that GPUs without wgmma run
_WATCHED = (store.MANIFEST, store.FOREST, winners.FILE)


@dataclass(frozen=True)
class InUse:
    model: Model | None
    origin: Origin  # of the model
    winners: Mapping[Problem, tuple[Timing, ...]]
    device: Device  # to cost the candidates on
    ignored: tuple[str, ...] = ()  # what is wrong with the files of this machine's folder that were skipped

    def model_for(self, problem: Problem) -> Model | None:
        """None in a direction or a rank that the model has not learned: the bare estimates choose there."""
        scope = problem.direction, problem.rank
        return self.model if self.model and scope in self.model.description.scopes else None


def find(device: Device, folder: Folder | None = None) -> Model | None:
    return locate(device, folder).model


def locate(device: Device, folder: Folder | None = None) -> InUse:
    """From the first of: `folder`, $ALGOSEL_MODEL, this machine's own folder, the models that ship."""
    if named := folder or os.environ.get("ALGOSEL_MODEL"):
        return _named(device, os.fspath(named), _stamps(named))
    return unnamed(device)


def unnamed(device: Device) -> InUse:
    """What is in use where no model is named."""
    own = _own_folder(device)
    return _own(device, own, _stamps(own))


def tuned_folder(device: Device) -> Path:
    return Path(_own_folder(device))


def shipped(device: Device) -> tuple[Model | None, Origin]:
    """The device's own shipped model, or else that of the most similar GPU."""
    others = (each for each in KNOWN_GPUS.values() if each.kind == device.kind)
    keys = [each.key for each in (device, *sorted(others, key=lambda other: _distance(device, other)))]
    if not backends.of(device).is_host and not device.uses_wgmma:
        keys.insert(0 if device.portable_only else 1, _PORTABLE)
    for key in keys:
        folder = data_folder("models") / key
        if os.path.exists(folder / store.MANIFEST):
            model = _load_for(device, folder)
            return model, "shipped" if device.key in (key, model.description.device_key) else "borrowed"
    return None, "none"


def _distance(one: Device, other: Device) -> float:
    """A model corrects estimates, so what counts is whether the same limit binds on both GPUs."""
    traits = (
        (each.bytes_per_us / each.processors, each.bytes_per_us / each.tensor_flops_per_us, each.cache_bytes)
        for each in (one, other)
    )
    apart = sum(abs(math.log(max(a, 1e-9) / max(b, 1e-9))) for a, b in zip(*traits, strict=True))
    return apart + abs(one.arch - other.arch)


# Every choice comes through here, so paths stay strings, and all else is cached until a file changes.
def data_home() -> str:
    return f"{os.environ.get('XDG_DATA_HOME') or os.path.expanduser('~/.local/share')}/algosel"


def _own_folder(device: Device) -> str:
    return f"{data_home()}/models/{device.key}"


def _stamps(folder: Folder) -> tuple[_Stamp, ...]:
    if not os.access(folder, os.F_OK):
        return (None,) * len(_WATCHED)
    return tuple(_stamp(f"{os.fspath(folder)}/{name}") for name in _WATCHED)


def _stamp(path: str) -> _Stamp:
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_ino, stat.st_mtime_ns, stat.st_size


@lru_cache(maxsize=16)
def _named(device: Device, name: str, stamps: tuple[_Stamp, ...]) -> InUse:
    """Nothing of this machine's counts, so that the folder chooses alike everywhere."""
    folder, (manifest, forest, measured) = Path(name), stamps
    only_winners = measured and not manifest and not forest
    model, origin = shipped(device) if only_winners else (_load_for(device, folder), "named")
    timings = _winners_for(device, folder) if measured else {}
    if backends.of(device).is_host and model and (threads := model.description.device_processors):
        # All CPUs share a key, and their estimates differ by the number of threads alone.
        device = replace(
            device, processors=threads, flops_per_us=device.flops_per_us / device.processors * threads
        )
    return InUse(model, origin, timings, device)


@lru_cache(maxsize=16)
def _own(device: Device, name: str, stamps: tuple[_Stamp, ...]) -> InUse:
    folder, (manifest, forest, measured) = Path(name), stamps
    model, ignored = None, []
    timings: Mapping[Problem, tuple[Timing, ...]] = {}
    try:
        model = _load_for(device, folder) if manifest or forest else None
    except (FileError, ArgumentError) as error:
        ignored.append(f"ignoring the tuned model: {error}")
    try:
        timings = _winners_for(device, folder) if measured else {}
    except FileError as error:
        ignored.append(f"ignoring the measured winners: {error}")
    for message in ignored:
        warn(message)
    model, origin = (model, "tuned") if model else shipped(device)
    return InUse(model, origin, timings, device, tuple(ignored))


def _winners_for(device: Device, folder: Path) -> Mapping[Problem, tuple[Timing, ...]]:
    stored = winners.read(folder / winners.FILE)
    return stored.timings if stored.device_key == device.key and not device.portable_only else {}


def _load_for(device: Device, folder: Path) -> Model:
    model = store.load(folder)
    trained = model.description
    if trained.device_kind != device.kind:
        raise ArgumentError(
            f"the model in {folder} was trained for a {trained.device_kind} device ({trained.device_name}) "
            f"and cannot choose for a {device.kind} device ({device.name})"
        )
    return model
