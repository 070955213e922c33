"""What algosel finds on this machine: the device, the model, the caches and the libraries."""

import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from algosel.algorithms import revisions
from algosel.backends.cuda import cache, compiler, driver, packages
from algosel.device import Device
from algosel.errors import BackendError
from algosel.model.choice import lookup, staleness

# By the name that is shown, the distributions that may provide it.
_LIBRARIES = {
    **{name: (name,) for name in ("numpy", "scipy", "lightgbm", "scikit-learn", "pandas", "pyarrow")},
    "cupy": ("cupy-cuda13x", "cupy-cuda12x", "cupy"),
    **{name: (name,) for name in ("cuda-bindings", "torch", "ray")},
}


@dataclass(frozen=True, kw_only=True)
class ModelStatus:
    origin: lookup.Origin
    folder: str | None
    trained_on: str | None  # a device's name
    predates_kernels: bool | None  # None without a model, or where it does not record its kernels
    changed_algorithms: tuple[str, ...]
    winners: int  # problems
    outdated_winners: int  # of those; they are not used
    ignored: tuple[str, ...]


@dataclass(frozen=True)
class Cache:
    folder: str
    files: int
    bytes: int
    writable: bool


@dataclass(frozen=True, kw_only=True)
class Status:
    device: str  # its key
    device_name: str
    processors: int
    compute_capability: str | None
    model: ModelStatus
    caches: dict[str, Cache]
    versions: dict[str, str | None]  # None for what is not installed
    missing: tuple[str, ...]  # why no GPU can be used


def survey(device: Device, model: Path | None = None) -> Status:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    versions |= {name: _installed(distributions) for name, distributions in _LIBRARIES.items()}
    missing = []
    for name, read in (("cuda-driver", driver.driver_version), ("nvrtc", compiler.version)):
        try:
            versions[name] = read()
        except BackendError as error:
            versions[name] = None
            missing.append(str(error))
    if versions["cuda-bindings"] is None:
        del missing[1:]  # one cause
    elif versions["cupy"] is None:
        missing.append(f"CuPy is not installed: {packages.install_hint()}")
    if (nvrtc := versions["nvrtc"]) and (installed := versions["cuda-driver"]):
        missing += _mismatches(device, installed, nvrtc)
    return Status(
        device=device.key,
        device_name=device.name,
        processors=device.processors,
        compute_capability=f"{device.arch // 10}.{device.arch % 10}" if device.arch else None,
        model=_model(lookup.locate(device, model), device),
        caches={"kernels": _cache(cache.folder()), "tuning": _cache(Path(lookup.data_home()))},
        versions=versions,
        missing=tuple(missing),
    )


def _mismatches(device: Device, driver_version: str, nvrtc_version: str) -> Iterator[str]:
    if reason := packages.old_driver(driver_version, nvrtc_version):
        yield reason
    if device.arch:
        try:
            compiler.check_arch(device.arch)
        except BackendError as error:
            yield str(error)


def _model(in_use: lookup.InUse, device: Device) -> ModelStatus:
    model, fingerprints = in_use.model, revisions.fingerprints(device.kind)
    changed = staleness.changed(model.description, device) if model else ()
    return ModelStatus(
        origin=in_use.origin,
        folder=str(model.folder) if model else None,
        trained_on=model.description.device_name if model else None,
        predates_kernels=bool(changed) if model and (changed or model.description.kernels) else None,
        changed_algorithms=changed,
        winners=len(in_use.winners),
        outdated_winners=sum(not timings[0].is_current(fingerprints) for timings in in_use.winners.values()),
        ignored=in_use.ignored,
    )


def _installed(distributions: Iterable[str]) -> str | None:
    for name in distributions:
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None


def _cache(folder: Path) -> Cache:
    sizes = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # another process is at work there
                sizes.append(os.lstat(os.path.join(parent, name)).st_size)
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    is_writable = os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)
    return Cache(str(folder), len(sizes), sum(sizes), is_writable)
