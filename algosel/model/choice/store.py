"""Models on disk: reading and writing a model's folder. See docs/model.md."""

import gzip
import hashlib
import io
import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from algosel.errors import FileError
from algosel.files import Format, read_bytes
from algosel.model.choice.description import Description
from algosel.model.choice.exclusions import Exclusions
from algosel.model.choice.forest import Forest
from algosel.model.choice.novelty import Seen
from algosel.model.choice.predictor import Model

__all__ = ["Model", "Part", "check_destination", "lightgbm_texts", "load", "read", "save"]

FORMAT = "algosel-model"
VERSION = 4
MANIFEST = "model.json"
FOREST = "forest.npz"
LIGHTGBM = "lightgbm.json.gz"

T = TypeVar("T")

_DOCUMENT = Format(
    name=FORMAT, version=VERSION, purpose="describe an algosel model", remedy="train the model again"
)


class Part(NamedTuple):
    """One of LightGBM's text models, and the stage of its trees: 0 for coarse ones, 1 for fine ones."""

    stage: int
    text: str

    def split(self, trees: int) -> list["Part"]:
        """Leaves the trees after the first so many to the next stage."""
        body, end, tail = self.text.partition("\nend of trees")
        head, *blocks = body.split("\nTree=")
        return [
            Part(self.stage + later, "\nTree=".join([head, *own]) + end + tail)
            for later, own in enumerate((blocks[:trees], blocks[trees:]))
            if own
        ]


def load(folder: Path) -> Model:
    """Cached until the folder's manifest is replaced."""
    try:
        stat = os.stat(folder / MANIFEST)
    except OSError as error:
        raise FileError(f"{folder} is not a model folder: {folder / MANIFEST}: {error.strerror}") from None
    return _load(folder, (stat.st_ino, stat.st_mtime_ns, stat.st_size))


@lru_cache(maxsize=8)
def _load(folder: Path, stamp: tuple[int, ...]) -> Model:
    return read(folder)


def read(folder: Path) -> Model:
    """Never cached."""
    description, digest = _DOCUMENT.read(folder / MANIFEST, _manifest)
    path = folder / FOREST
    content = read_bytes(path)
    if hashlib.sha256(content).hexdigest() != digest:
        raise FileError(f"{path} is truncated or belongs to another model: its checksum is not {MANIFEST}'s")
    forest = _unpack(path, content, Forest.from_arrays)
    algorithms, features = len(description.algorithms), len(description.features)
    if len(forest.roots) != algorithms + 1 or forest.feature.max() >= features:
        raise FileError(f"{path} does not have the algorithms and features that {MANIFEST} lists")
    exclusions = _unpack(path, content, partial(Exclusions.from_arrays, algorithms=algorithms))
    return Model(description, forest, exclusions, folder, partial(_unpack, path, content, _seen))


def lightgbm_texts(folder: Path) -> dict[str, list[Part]]:
    """By algorithm. The raw predictions of its parts add up to those of its ensemble."""
    path, coarse_trees = folder / LIGHTGBM, load(folder).description.coarse_trees
    try:
        return {
            name: Part(0, stored).split(coarse_trees)  # format 1
            if isinstance(stored, str)
            else [Part(int(stage), str(text)) for stage, text in stored]
            for name, stored in json.loads(gzip.decompress(read_bytes(path))).items()
        }
    except (AttributeError, EOFError, LookupError, OSError, TypeError, ValueError, zlib.error) as error:
        raise FileError(f"{path} is truncated or does not hold LightGBM's models: {error}") from None


def _manifest(stored: dict[str, Any]) -> tuple[Description, str]:
    return Description.from_json(stored), stored["forest_sha256"]


def _pack(arrays: Mapping[str, Any]) -> bytes:
    """As `numpy.savez_compressed`, but `number` stays plain: inflating it would take most of a load."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, array in arrays.items():
            member = zipfile.ZipInfo(f"{name}.npy")
            member.compress_type = zipfile.ZIP_STORED if name == "number" else zipfile.ZIP_DEFLATED
            with archive.open(member, "w") as file:
                np.save(file, array, allow_pickle=False)
    return packed.getvalue()


def _unpack(path: Path, content: bytes, convert: Callable[[Mapping[str, Any]], T]) -> T:
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return convert(arrays)
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(f"{path} is not an algosel forest: {error}") from None


def _seen(arrays: Mapping[str, Any]) -> Seen | None:
    return Seen(arrays["problems"]) if "problems" in arrays else None


def check_destination(folder: Path) -> None:
    """Raises if `folder` is a file, or if saving would overwrite some other program's manifest."""
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise FileError(f"cannot write a model to {folder}: it is not a folder")
    if os.path.exists(folder / MANIFEST):
        try:
            _DOCUMENT.recognise(folder / MANIFEST)
        except FileError as error:
            raise FileError(f"{error}; remove it, or choose another folder") from None


def save(folder: Path, model: Model, extras: Mapping[str, bytes | None]) -> None:
    """Writes the model and `extras` by file name, and removes those that are None.

    A full disk leaves an earlier model in `folder` whole.
    """
    check_destination(folder)
    arrays = model.forest.to_arrays() | (model.exclusions.to_arrays() if model.exclusions else {})
    packed = _pack(arrays | ({"problems": model.seen.table} if model.seen else {}))
    digest = hashlib.sha256(packed).hexdigest()
    manifest = {"format": FORMAT, "version": VERSION, "forest_sha256": digest, **asdict(model.description)}
    files = {**extras, FOREST: packed, MANIFEST: (json.dumps(manifest, indent=1) + "\n").encode()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            for name, content in files.items():
                if content is not None:
                    Path(staging, name).write_bytes(content)
            for name, content in files.items():
                if content is None:
                    (folder / name).unlink(missing_ok=True)
                else:
                    Path(staging, name).replace(folder / name)
    except OSError as error:
        raise FileError(f"cannot write a model to {folder}: {error.strerror}") from None
