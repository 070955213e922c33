"""Models on disk: reading and writing a model's folder. See docs/model.md."""

import gzip
import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from algosel import files
from algosel.errors import FileError, warn
from algosel.model.choice import arrays, features
from algosel.model.choice.description import Description
from algosel.model.choice.forest import Forest, from_lightgbm, join
from algosel.model.choice.predictor import Model
from algosel.model.choice.stacking import stack
from algosel.problem import DIRECTIONS, LARGEST_SIZE
from algosel.resources import data_folder

MANIFEST = "model.json"
FOREST = "forest.npz"
LIGHTGBM = "lightgbm.json.gz"  # of formats 1 to 4
FORMAT = files.Format(
    name="algosel-model", version=5, purpose="describe an algosel model", remedy="train the model again"
)

T = TypeVar("T")

_DAMAGE = (AttributeError, EOFError, LookupError, TypeError, ValueError, zlib.error)


class _Manifest(NamedTuple):
    description: Description
    is_old: bool
    checksum: str
    coarse_trees: int
    base: str | None  # the shipped model whose trees this one adds to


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
    manifest = _manifest(folder)
    model = _Archive(folder, manifest).model()
    if manifest.base is None:
        return model
    try:
        base = data_folder("models") / manifest.base
        below = _manifest(base)
        if below.base or below.description.device_kind != manifest.description.device_kind:
            raise FileError("that cannot be its base")
        return stack(_Archive(base, below).model(), model)
    except FileError as error:
        raise FileError(f"{folder / MANIFEST} builds on the shipped model {manifest.base}: {error}") from None


def _manifest(folder: Path) -> _Manifest:
    def parse(stored: dict[str, Any]) -> _Manifest:
        base = Path(files.text("base", stored["base"])).name if stored.get("base") else None
        coarse_trees = files.number("coarse_trees", stored["coarse_trees"], 0, LARGEST_SIZE)
        own = int(stored["version"]) < 5, stored["forest_sha256"], coarse_trees, base
        return _Manifest(Description.from_json(stored), *own)

    return FORMAT.read(folder / MANIFEST, parse)


class _Archive:
    """A forest.npz, held in memory so that what is unpacked later is of the same model."""

    def __init__(self, folder: Path, manifest: _Manifest) -> None:
        self._path, self._manifest = folder / FOREST, manifest
        self._content = files.read_bytes(self._path)
        if hashlib.sha256(self._content).hexdigest() != manifest.checksum:
            raise FileError(
                f"{self._path} is truncated or belongs to another model: its checksum is not {MANIFEST}'s"
            )
        self._forward = self._forest("forward", False)  # a damaged model must fail before it is in use

    def model(self) -> Model:
        def read_forest(direction: str, counted: bool) -> Forest:
            return self._forest(direction, counted) if counted or direction != "forward" else self._forward

        read_seen = partial(self._unpack, arrays.seen)
        return Model(self._manifest.description, self._path.parent, read_forest, read_seen)

    def _forest(self, direction: str, counted: bool) -> Forest:
        description, is_old, _, coarse_trees, _ = self._manifest
        learned = description.of_direction(direction)
        if not learned and direction != "forward":
            return join([])
        if is_old:
            forest = self._unpack(lambda stored: arrays.old_forest(stored, coarse_trees))
        else:
            forest = self._unpack(lambda stored: arrays.forest(stored, direction, coarse_trees, counted))
        if len(forest.roots) != len(learned) + 1 or forest.feature.max() >= len(description.features):
            raise FileError(f"{self._path} does not have the algorithms and features that {MANIFEST} lists")
        if coarse_trees > forest.roots.shape[1] and not is_old:  # older formats may state a mere limit
            raise FileError(f"{self._path} has fewer trees than the coarse_trees of {MANIFEST}")
        try:
            if counted and is_old:
                return _with_counts(forest, description, self._path.with_name(LIGHTGBM))
            if counted and not forest.count[forest.step == 0][1:].all():
                raise FileError(f"{self._path} was trained on a base that had lost its {LIGHTGBM}")
        except FileError as error:
            warn(f"the model's corrections are not split by feature: {error}")
        return forest

    def _unpack(self, convert: Callable[[arrays.Arrays], T]) -> T:
        try:
            with np.load(io.BytesIO(self._content), allow_pickle=False) as stored:
                return convert(stored)
        except (*_DAMAGE, zipfile.BadZipFile) as error:
            raise FileError(f"{self._path} is not an algosel forest: {error}") from None


def _with_counts(forest: Forest, description: Description, path: Path) -> Forest:
    """From LightGBM's own models: by algorithm a list of [stage, text], or in format 1 a single text."""
    count = np.zeros_like(forest.count)
    try:
        stored = json.loads(gzip.decompress(files.read_bytes(path)))
        for index, each in enumerate(description.algorithms):
            parts = [(0, stored[each.name])] if isinstance(stored[each.name], str) else stored[each.name]
            texts = [text for _, text in sorted(parts, key=lambda part: part[0])]
            same, nodes = from_lightgbm(texts, description.features), forest.nodes_of(index)
            if not np.array_equal(same.step[1:], forest.step[nodes]):
                raise FileError(f"{path} belongs to another model")
            count[nodes] = same.count[1:]
    except (*_DAMAGE, OSError) as error:
        raise FileError(f"{path} is truncated or does not hold LightGBM's models: {error}") from None
    return replace(forest, count=count)


def check_destination(folder: Path) -> None:
    """Raises if `folder` is a file, or if saving would overwrite some other program's manifest."""
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise FileError(f"cannot write a model to {folder}: it is not a folder")
    if os.path.exists(folder / MANIFEST):
        try:
            FORMAT.recognise(folder / MANIFEST)
        except FileError as error:
            raise FileError(f"{error}; remove it, or choose another folder") from None


def may_name(base: Path, folder: Path) -> bool:
    """Whether a model in `folder` may leave out its base: only if both ship, and so are never apart."""
    base, folder = base.resolve(), folder.resolve()
    both_ship = base.parent == folder.parent == data_folder("models").resolve()
    return both_ship and base != folder and _manifest(base).base is None


def save(folder: Path, model: Model, extras: Mapping[str, bytes | None], base: str | None = None) -> None:
    """Writes the model and `extras` by file name, and removes those that are None.

    With the name of a shipped `base`, `model` is what adds to that. A full disk harms no earlier model.
    """
    check_destination(folder)
    description = replace(model.description, features=features.NAMES)
    ensembles = {
        direction: [[trees] if (trees := model.trees_of(each.signature, True)) else [] for each in learned]
        for direction in DIRECTIONS
        if (learned := description.of_direction(direction)) or direction == "forward"
    }
    coarse_trees = max(join(each).coarse_trees for each in ensembles.values())
    members: dict[str, Any] = dict(arrays.of_seen(model.seen)) if model.seen else {}
    for direction, each in ensembles.items():
        members |= arrays.of_forest(join(each, coarse_trees), direction)
    packed = io.BytesIO()
    np.savez_compressed(packed, **members)
    manifest = FORMAT.header | {"forest_sha256": hashlib.sha256(packed.getvalue()).hexdigest(), "base": base}
    manifest |= asdict(description) | {"coarse_trees": coarse_trees, "margin": None}  # a documented key
    contents = {LIGHTGBM: None, **extras, FOREST: packed.getvalue()}
    contents[MANIFEST] = (json.dumps(manifest, indent=1) + "\n").encode()
    files.write(folder, {name: content for name, content in contents.items() if content is not None})
    for name, content in contents.items():
        if content is None:
            (folder / name).unlink(missing_ok=True)
