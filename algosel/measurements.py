"""The stored timings: a folder of Parquet files with a manifest, as docs/sweeps.md describes.

Every file appears by an atomic rename and is never changed, so the folder is readable at any moment.
"""

import json
import os
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from algosel.device import Device
from algosel.errors import FileError
from algosel.problem import Problem

FORMAT = "algosel-measurements"
VERSION = 1
MANIFEST = "manifest.json"
STATUSES = ("ok", "cut", "wrong", "failed")

_SIZES = ("n", "c", "h", "w", "k", "r", "s")
_PAIRS = ("stride_h", "stride_w", "pad_h", "pad_w", "dil_h", "dil_w")
_PROBLEM_TYPES = {
    **dict.fromkeys((*_SIZES, *_PAIRS, "groups"), pa.int32()),
    **dict.fromkeys(("precision", "layout", "weight_layout"), pa.string()),
    "bias": pa.bool_(),
    "activation": pa.string(),
}
_RESULT_TYPES = {
    **dict.fromkeys(("candidate", "family", "status"), pa.string()),
    "time_us": pa.float32(),
    "full": pa.bool_(),
    **dict.fromkeys(("fingerprint", "note"), pa.string()),
}
PROBLEM_COLUMNS = list(_PROBLEM_TYPES)
_SCHEMA = pa.schema(_PROBLEM_TYPES | _RESULT_TYPES, metadata={FORMAT: str(VERSION)})
_UNEVEN_SAME = -1  # in pad_h and pad_w
_PART_SUFFIX = ".part.parquet"
_READ_ATTEMPTS = 5


@dataclass(frozen=True, kw_only=True, slots=True)
class Measurement:
    """One row. A "cut" time is that of a single cold call, or NaN where the candidate was not run at all."""

    problem: Problem
    candidate: str
    family: str
    status: str
    time_us: float  # NaN for "wrong" and "failed"
    full: bool  # the problem is of the random share on which every family is timed in full
    fingerprint: str  # of the candidate's code
    note: str = ""  # what was wrong, or what failed


@dataclass(frozen=True, kw_only=True)
class Manifest:
    device: Device
    driver: str
    method: str


@dataclass(frozen=True, eq=False)
class Dataset:
    device: Device
    table: pd.DataFrame  # PROBLEM_COLUMNS and Measurement's other fields; one row per problem and candidate
    manifests: tuple[Manifest, ...] = ()


def problem_values(problem: Problem) -> tuple[Any, ...]:
    """What the problem has under PROBLEM_COLUMNS."""
    pad = (_UNEVEN_SAME, _UNEVEN_SAME) if isinstance(problem.padding, str) else problem.padding
    return (
        *(getattr(problem, size) for size in _SIZES), *problem.stride, *pad, *problem.dilation,
        problem.groups, problem.precision, problem.layout, problem.weight_layout, problem.bias,
        problem.activation or "",
    )  # fmt: skip


def problem_of(row: Any) -> Problem:
    """The problem of a table's row: a named tuple from `itertuples`, a Series or a mapping."""
    cell = row.__getitem__ if hasattr(row, "keys") else row.__getattribute__
    return Problem(
        **{size: cell(size) for size in (*_SIZES, "groups", "precision", "layout", "weight_layout")},
        stride=(cell("stride_h"), cell("stride_w")),
        padding="same" if cell("pad_h") == _UNEVEN_SAME else (cell("pad_h"), cell("pad_w")),
        dilation=(cell("dil_h"), cell("dil_w")),
        bias=bool(cell("bias")),
        activation=cell("activation") or None,
    )


def read(folders: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> Dataset:
    """Measurements of one device. Of two rows for a problem and candidate, the later one is kept."""
    paths = [Path(folders)] if isinstance(folders, str | os.PathLike) else list(map(Path, folders))
    if not paths:
        raise FileError("no folder of measurements was given")
    manifests = tuple(map(_read_manifest, paths))
    device = manifests[0].device
    for path, manifest in zip(paths, manifests, strict=True):
        if manifest.device.key != device.key:
            raise FileError(f"{path} was measured on {manifest.device.name}, but {paths[0]} on {device.name}")
    table = pa.concat_tables(_read_files(path, "*.parquet")[1] for path in paths).to_pandas()
    latest = table.drop_duplicates([*PROBLEM_COLUMNS, "candidate"], keep="last", ignore_index=True)
    return Dataset(device, latest, manifests)


def create(folder: Path, manifest: Manifest) -> None:
    """Starts a dataset, or makes sure that the one already there may be continued."""
    table = next(folder.glob("*.parquet"), None)
    if not (folder / MANIFEST).exists():
        if table:
            raise FileError(f"{table} belongs to no dataset, as there is no {MANIFEST}; use another folder")
        text = json.dumps({"format": FORMAT, "version": VERSION, **asdict(manifest)}, indent=2) + "\n"
        _publish(folder / MANIFEST, lambda file: file.write(text.encode()), _move_if_first)
    found = _read_manifest(folder)
    for what, theirs, ours in (
        ("on", found.device.name, manifest.device.name),
        ("with a processor count of", found.device.processors, manifest.device.processors),
        ("by the method", found.method, manifest.method),
    ):
        if theirs != ours:
            raise FileError(f"{folder} was measured {what} {theirs!r}, not {ours!r}; use another folder")


def append(folder: Path, rows: Sequence[Measurement]) -> None:
    """Adds one part."""
    if rows:
        problems = {problem: problem_values(problem) for problem in {row.problem for row in rows}}
        columns = [*zip(*(problems[row.problem] for row in rows), strict=True)]
        columns += [tuple(getattr(row, name) for row in rows) for name in _RESULT_TYPES]
        table = pa.table(dict(zip(_SCHEMA.names, columns, strict=True)), schema=_SCHEMA)
        _write_table(folder / f"{time.time_ns():020}-{secrets.token_hex(4)}{_PART_SUFFIX}", table)


def compact(folder: Path) -> None:
    """Merges the parts into one file. Stopped halfway it leaves rows twice, which `read` counts once."""
    parts, table = _read_files(folder, f"*{_PART_SUFFIX}")
    if parts:
        _write_table(folder / f"{parts[-1].name.partition('-')[0]}-{secrets.token_hex(4)}.parquet", table)
        for part in parts:
            part.unlink(missing_ok=True)


def _move_if_first(staged: Path, path: Path) -> None:
    """Of two sweeps that start a dataset at once, the second must find the first one's manifest."""
    try:
        os.link(staged, path)
    except OSError:
        if not path.exists():  # a file system without links
            staged.replace(path)


def _publish(
    path: Path, write: Callable[[Any], object], move: Callable[[Path, Path], object] = os.replace
) -> None:
    staged = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with staged.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        move(staged, path)
    except OSError as error:
        raise FileError(f"{path}: cannot be written: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            staged.unlink()


def _write_table(path: Path, table: pa.Table) -> None:
    options = {
        "compression": "zstd",
        "compression_level": 9,
        "use_dictionary": [name for name in _SCHEMA.names if name != "time_us"],
        "use_byte_stream_split": ["time_us"],
        "write_page_checksum": True,
    }
    _publish(path, lambda file: pq.write_table(table, file, **options))


def _check_version(path: Path, version: Any) -> None:
    if not str(version).isdecimal():
        raise FileError(f"{path}: not a file of algosel's measurements")
    if int(version) > VERSION:
        raise FileError(f"{path}: has format version {version}, and this algosel reads {VERSION}; upgrade it")


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        stored = json.loads(path.read_bytes())
        is_ours = isinstance(stored, dict) and stored.get("format") == FORMAT
        _check_version(path, stored.get("version") if is_ours else None)
        known = {
            field.name for field in fields(Device)
        }  # a later release may describe devices in more detail
        device = Device(**{name: value for name, value in dict(stored["device"]).items() if name in known})
        return Manifest(device=device, driver=stored["driver"], method=stored["method"])
    except (FileNotFoundError, NotADirectoryError) as error:
        raise FileError(
            f"{folder}: holds no {MANIFEST}; `algosel sweep --out DIR` makes a dataset"
        ) from error
    except OSError as error:
        raise FileError(f"{path}: cannot be read: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise FileError(f"{path}: is damaged ({type(error).__name__}: {error})") from error


def _read_files(folder: Path, pattern: str) -> tuple[list[Path], pa.Table]:
    """Names begin with the time of writing, so their order is the rows'."""
    for _ in range(_READ_ATTEMPTS):
        paths = sorted(folder.glob(pattern))
        with suppress(FileNotFoundError):  # a sweep that is finishing has just merged its parts
            return paths, pa.concat_tables([_SCHEMA.empty_table(), *map(_read_table, paths)])
    raise FileError(f"{folder}: its files keep disappearing while they are read")


def _read_table(path: Path) -> pa.Table:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            version = (file.schema_arrow.metadata or {}).get(FORMAT.encode(), b"")
            _check_version(path, version.decode())
            return file.read().select(_SCHEMA.names).cast(_SCHEMA)
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        if isinstance(error, FileNotFoundError) and not path.is_symlink():
            raise
        raise FileError(f"{path}: is truncated or damaged ({error}); remove it to use the rest") from error
