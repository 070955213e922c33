"""Models on disk: reading and writing a model's folder. See docs/model.md."""

import hashlib
import io
import json
import math
import os
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from algosel.errors import FileError
from algosel.model.forest import Forest
from algosel.model.predictor import Description, Learned, Model

__all__ = ["Model", "check_destination", "load", "save"]

FORMAT = "algosel-model"
VERSION = 1
MANIFEST = "model.json"
FOREST = "forest.npz"


def load(folder: Path) -> Model:
    """Cached until the folder's manifest is replaced."""
    try:
        stat = os.stat(folder / MANIFEST)
    except OSError as error:
        raise FileError(f"{folder} is not a model folder: {folder / MANIFEST}: {error.strerror}") from None
    return _load(folder, (stat.st_ino, stat.st_mtime_ns, stat.st_size))


@lru_cache(maxsize=8)
def _load(folder: Path, stamp: tuple[int, ...]) -> Model:
    description, digest = _read_manifest(folder / MANIFEST)
    return Model(description, _read_forest(folder / FOREST, description, digest), folder)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(_read(path))
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is truncated or is not JSON: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise FileError(f"{path} does not describe an algosel model")
    return manifest


def _read_manifest(path: Path) -> tuple[Description, str]:
    manifest = _read_json(path)
    try:
        if manifest["version"] > VERSION:
            raise FileError(
                f"{path} has format version {manifest['version']} and this algosel reads up to {VERSION}: "
                "upgrade algosel, or train the model again"
            )
        return _description(manifest), manifest["forest_sha256"]
    except KeyError as error:
        raise FileError(f"{path} is damaged: it lacks the entry {error}") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise FileError(f"{path} is damaged: {error}") from None


def _description(manifest: dict[str, Any]) -> Description:
    return Description(
        device_key=str(manifest["device_key"]),
        device_name=str(manifest["device_name"]),
        device_kind=str(manifest["device_kind"]),
        features=tuple(map(str, manifest["features"])),
        algorithms=tuple(
            Learned(str(each["name"]), tuple(each["config_fields"]), _finite(each["offset"]))
            for each in manifest["algorithms"]
        ),
        default_offset=_finite(manifest["default_offset"]),
        coarse_trees=int(manifest["coarse_trees"]),
        shortlist=int(manifest["shortlist"]),
    )


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(f"an offset is {value}")
    return float(value)


def _read_forest(path: Path, description: Description, digest: str) -> Forest:
    content = _read(path)
    if hashlib.sha256(content).hexdigest() != digest:
        raise FileError(f"{path} is truncated or belongs to another model: its checksum is not {MANIFEST}'s")
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            forest = Forest.from_arrays(arrays)
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(f"{path} is not an algosel forest: {error}") from None
    if len(forest.roots) != len(description.algorithms) + 1 or forest.feature.max() >= len(
        description.features
    ):
        raise FileError(f"{path} does not have the algorithms and features that {MANIFEST} lists")
    return forest


def check_destination(folder: Path) -> None:
    """Raises if `folder` is a file, or if saving would overwrite some other program's manifest."""
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise FileError(f"cannot write a model to {folder}: it is not a folder")
    if os.path.exists(folder / MANIFEST):
        try:
            _read_json(folder / MANIFEST)
        except FileError as error:
            raise FileError(f"{error}; remove it, or choose another folder") from None


def save(folder: Path, description: Description, forest: Forest, extras: Mapping[str, bytes]) -> None:
    """Writes the model and `extras` by file name. A full disk leaves an earlier model in `folder` whole."""
    check_destination(folder)
    packed = io.BytesIO()
    np.savez_compressed(packed, **forest.to_arrays())  # type: ignore[arg-type]
    digest = hashlib.sha256(packed.getvalue()).hexdigest()
    manifest = {"format": FORMAT, "version": VERSION, "forest_sha256": digest, **asdict(description)}
    files = {**extras, FOREST: packed.getvalue(), MANIFEST: (json.dumps(manifest, indent=1) + "\n").encode()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            for name, content in files.items():
                Path(staging, name).write_bytes(content)
            for name in files:
                Path(staging, name).replace(folder / name)
    except OSError as error:
        raise FileError(f"cannot write a model to {folder}: {error.strerror}") from None
