"""The stored timings: a folder of Parquet files with a manifest, as docs/sweeps.md describes.

Every file appears by an atomic rename and is never changed, so the folder is readable at any moment.
"""

import io
import json
import os
import re
import reprlib
import secrets
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from algosel import failures, files
from algosel.backends.cuda.hardware import with_product_rate
from algosel.device import MOST_PROCESSORS, Device
from algosel.errors import AlgoselError, FileError
from algosel.problem import Problem, check_choice
from algosel.problem import fields as problem_fields
from algosel.problem.checks import as_flag

FORMAT = files.Format(
    name="algosel-measurements", version=2, purpose="hold algosel's measurements", remedy="measure again"
)
MANIFEST = "manifest.json"
STATUSES = ("ok", "cut", "wrong", "failed")
PROBLEM_COLUMNS = list(problem_fields.COLUMNS)

_ARROW_TYPES = {int: pa.int32(), str: pa.string(), bool: pa.bool_()}
_RESULT_TYPES = {
    **dict.fromkeys(("candidate", "family", "status"), pa.string()),
    "time_us": pa.float32(),
    "full": pa.bool_(),
    **dict.fromkeys(("fingerprint", "note"), pa.string()),
}
_SCHEMA = pa.schema(
    {field.column: _ARROW_TYPES[field.type] for field in problem_fields.FIELDS} | _RESULT_TYPES,
    metadata={FORMAT.name: str(FORMAT.version)},
)
_PART_SUFFIX = ".part.parquet"
_READ_ATTEMPTS = 5

# What a manifest may say of a device: far more than any has, yet nothing that stalls or breaks an estimate.
_RANGES: dict[str, tuple[float, float]] = {
    "processors": (1, MOST_PROCESSORS),
    "cache_bytes": (1, 1 << 40),
    "bytes_per_us": (1.0, 1e11),
    "flops_per_us": (1.0, 1e13),
    "workspace_limit": (0, 1 << 63),
}
_GPU_RANGES: dict[str, tuple[float, float]] = {  # a CPU may have 0
    "tensor_flops_per_us": (1.0, 1e13),
    "clock_mhz": (1.0, 1e5),
    "arch": (10, 999),
    "shared_bytes": (48 << 10, 1 << 30),
    "threads_per_processor": (512, 1 << 16),
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Measurement:
    """One row. A "cut" time is that of a single cold call, or NaN where the candidate was not run at all."""

    problem: Problem
    candidate: str
    family: str
    status: str
    time_us: float  # NaN for "wrong" and "failed"
    full: bool  # the problem is of the random share on which every family is timed in full
    fingerprint: str  # of the algorithm's revision
    note: str = ""  # what was wrong, or what failed


@dataclass(frozen=True, kw_only=True)
class Manifest:
    device: Device
    driver: str
    method: str


@dataclass(frozen=True, eq=False)
class Dataset:
    """`table` has one row per problem and candidate.

    Its columns are PROBLEM_COLUMNS, Measurement's other fields, and `retry`: a failure that may yet pass.
    """

    device: Device
    table: pd.DataFrame
    manifests: tuple[Manifest, ...] = ()

    def rows_by_problem(self) -> dict[Any, Any]:
        """The numbers of each problem's rows, by its values under PROBLEM_COLUMNS."""
        return dict(self.table.groupby(PROBLEM_COLUMNS).indices) if len(self.table) else {}


def problem_of(row: Any) -> Problem:
    """The problem of a table's row: a Series, a mapping, or a tuple as `itertuples` and `groupby` give."""
    if not hasattr(row, "keys"):
        row = dict(zip(getattr(row, "_fields", PROBLEM_COLUMNS), row, strict=True))
    try:
        return problem_fields.problem_of(row)
    except AlgoselError as error:
        raise FileError(f"the dataset is damaged, as one of its rows is no convolution: {error}") from None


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
    table["retry"] = _may_pass(table)
    latest = table.drop_duplicates([*PROBLEM_COLUMNS, "candidate"], keep="last", ignore_index=True)
    return Dataset(device, latest, manifests)


def create(folder: Path, manifest: Manifest) -> None:
    """Starts a dataset, or makes sure that the one already there may be continued."""
    table = next(folder.glob("*.parquet"), None)
    if not (folder / MANIFEST).exists():
        if table:
            raise FileError(f"{table} belongs to no dataset, as there is no {MANIFEST}; use another folder")
        text = json.dumps(FORMAT.header | asdict(manifest), indent=2) + "\n"
        files.write(folder, {MANIFEST: text.encode()}, _move_if_first)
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
        problems = {problem: problem_fields.row_of(problem) for problem in {row.problem for row in rows}}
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


def _may_pass(table: pd.DataFrame) -> "pd.Series[bool]":
    """No row is ever dropped from a folder, so a failure's earlier tries are among these."""
    failed = table[table["status"] == "failed"]
    allowed = failed["note"].fillna("").map(failures.tries).astype(int)
    tried = failed.groupby([*PROBLEM_COLUMNS, "candidate", "fingerprint", allowed]).cumcount() + 1
    return (tried < allowed).reindex(table.index, fill_value=False)


def _move_if_first(staged: Path, path: Path) -> None:
    """Of two sweeps that start a dataset at once, the second must find the first one's manifest."""
    try:
        os.link(staged, path)
    except OSError:
        if not path.exists():  # a file system without links
            staged.replace(path)


def _write_table(path: Path, table: pa.Table) -> None:
    content = io.BytesIO()
    pq.write_table(
        table,
        content,
        compression="zstd",
        compression_level=9,
        use_dictionary=[name for name in _SCHEMA.names if name != "time_us"],
        use_byte_stream_split=["time_us"],
        write_page_checksum=True,
    )
    files.write(path.parent, {path.name: content.getvalue()})


def _read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).exists():
        raise FileError(f"{folder}: holds no {MANIFEST}; `algosel sweep --out DIR` makes a dataset")
    return FORMAT.read(folder / MANIFEST, _parse_manifest)


def _parse_manifest(stored: dict[str, Any]) -> Manifest:
    driver, method = (files.text(name, stored[name]) for name in ("driver", "method"))
    return Manifest(device=_parse_device(stored["device"]), driver=driver, method=method)


def _parse_device(stored: dict[str, Any]) -> Device:
    """Entries that are not known are left out: a later release may describe devices in more detail."""
    key, name, kind = (files.text(each, stored[each]) for each in ("key", "name", "kind"))
    check_choice("kind", kind, ("cpu", "cuda"))
    if not re.fullmatch(r"\w[\w.-]{0,199}", key):
        raise ValueError(f"key must be a folder's name, got {reprlib.repr(key)}")
    stored = {field.name: field.default for field in fields(Device) if field.default is not MISSING} | stored
    gpu = {each: (least * (kind == "cuda"), most) for each, (least, most) in _GPU_RANGES.items()}
    ranges = _RANGES | gpu
    numbers: dict[str, Any] = {each: files.number(each, stored[each], *ranges[each]) for each in ranges}
    if numbers["arch"] >= 80 and numbers["shared_bytes"] < 99 << 10:  # which the tensor-core kernels rely on
        raise ValueError(f"shared_bytes must be at least 99 KiB from sm_80 on, got {numbers['shared_bytes']}")
    portable_only = as_flag("portable_only", stored["portable_only"])
    return with_product_rate(Device(key=key, name=name, kind=kind, portable_only=portable_only, **numbers))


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
            version = (file.schema_arrow.metadata or {}).get(FORMAT.name.encode(), b"").decode()
            FORMAT.check_version(path, version)
            table = file.read()
        # An unknown column may tell problems apart. Refusing it spares each new one a new version.
        if version != "1" and (unknown := set(table.column_names) - set(_SCHEMA.names)):
            raise FileError(
                f"{path} has the column {min(unknown)!r}, which is new to this algosel: upgrade it"
            )
        for field in problem_fields.FIELDS:
            if field.column not in table.column_names and field.default is not None:
                default = pa.scalar(field.default, _ARROW_TYPES[field.type])
                table = table.append_column(field.column, pa.repeat(default, len(table)))
        return _checked(table.select(_SCHEMA.names).cast(_SCHEMA))
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        if isinstance(error, FileNotFoundError) and not path.is_symlink():
            raise
        raise FileError(f"{path}: is truncated or damaged ({error}); remove it to use the rest") from error


def _checked(table: pa.Table) -> pa.Table:
    for name in (*PROBLEM_COLUMNS, "candidate", "status"):
        if table[name].null_count:
            raise ValueError(f"a row has no {name}")
    if unknown := set(table["status"].unique().to_pylist()) - set(STATUSES):
        raise ValueError(f"a row has the status {min(unknown)!r}")
    return table
