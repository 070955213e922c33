"""What a benchmark yields, and the CSV file that holds it: one self-contained line for each problem."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from algosel import files
from algosel.errors import FileError
from algosel.problem import Problem, check_choice
from algosel.problem.fields import FIELDS, UNEVEN_SAME, Field, problem_of, row_of
from algosel.report.text import spelled
from algosel.workloads import Layer

STATUSES = ("ok", "wrong", "refused", "failed")

# A spreadsheet runs a cell that starts so, and one set to another separator sees a start after each ";".
_FORMULA = re.compile(r"""(?:^|(?<=;))(?=['" ]*[=+\-@])""")
_GUARD = re.compile(r"""(?:^|(?<=;))'(?=['" ]*[=+\-@])""")


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The hardware and the libraries of one run."""

    device_name: str
    peer: str
    versions: str
    algorithm: str = ""  # what the choice was restricted to


@dataclass(frozen=True, kw_only=True)
class Outcome:
    status: str
    chosen: str = ""
    source: str = ""
    algosel_us: float | None = None
    prepared_us: float | None = None
    peer_us: float | None = None  # cuDNN's heuristic, or PyTorch on the CPU
    autotuned_us: float | None = None
    difference: float | None = None  # relative L2, from the peer's result
    note: str = ""

    @property
    def best_peer_us(self) -> float:
        return min(time_us for time_us in (self.peer_us, self.autotuned_us) if time_us is not None)


@dataclass(frozen=True)
class Row:
    case: Layer
    outcome: Outcome
    setup: Setup

    def speed_up(self, prepared: bool = False) -> float | None:
        """The peer's better time over algosel's. A wrong result has none."""
        own_us = self.outcome.prepared_us if prepared else self.outcome.algosel_us
        if self.outcome.status != "ok" or own_us is None:
            return None
        return self.outcome.best_peer_us / own_us

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        case = {"name": self.case.name, "family": self.case.kind, "problem": self.case.problem.to_dict()}
        return case | {"speed_up": self.speed_up()} | asdict(self.outcome) | asdict(self.setup)


_NUMBERS = ("algosel_us", "prepared_us", "peer_us", "autotuned_us", "difference")
# Every file has these. Any other field of a problem follows them, once a row departs from its default.
COLUMNS = (
    *("name", "family", *"nchwkrs", "groups", "stride_h", "stride_w", "pad_h", "pad_w", "dil_h", "dil_w"),
    *("precision", "layout", "speed_up"),
    *(field.name for kind in (Outcome, Setup) for field in fields(kind)),
)


def saving(rows: Iterable[Row], path: Path) -> Iterator[Row]:
    """Passes the rows on, each once it is in the file. The old file stays until the first arrives."""
    saved: list[Row] = []
    columns: list[str] = []
    for row in rows:
        saved.append(row)
        added = [
            name for name in dict.fromkeys((*COLUMNS, *_stated(row.case.problem))) if name not in columns
        ]
        columns += added
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("w" if added else "a", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
                if added:
                    writer.writeheader()
                writer.writerows(map(_cells, saved if added else [row]))
        yield row


def read(path: Path) -> list[Row]:
    """The rows of a saved run, less a last line that a kill cut short."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise FileError(f"cannot read {path}: {error}") from error
    finished, _, last = text.rpartition("\n")
    reader = csv.DictReader(io.StringIO(text), restval="")
    try:
        # An editor may drop just the final newline.
        if len(next(csv.reader([last]))) < len(reader.fieldnames or ()):
            reader = csv.DictReader(io.StringIO(finished), restval="")
        if missing := [column for column in COLUMNS if column not in (reader.fieldnames or ())]:
            raise FileError(f"{path} was not saved by `algosel bench`: it has no column {missing[0]!r}")
        return [_row(cells) for cells in reader]
    except (ValueError, csv.Error) as error:
        raise FileError(f"{path}, line {reader.line_num}: {error}") from error


def _stated(problem: Problem) -> list[str]:
    """The columns without which the problem would read as another."""
    defaults = {field.column: field.default for field in FIELDS} | {"weight_layout": problem.layout}
    if problem.rank == 3:  # a workload's row needs every side
        defaults.update(d=None, t=None, stride_d=None, pad_d=None, dil_d=None)
    return [name for name, value in zip(defaults, row_of(problem), strict=True) if value != defaults[name]]


def _cells(row: Row) -> dict[str, Any]:
    values, speed_up = zip(FIELDS, row_of(row.case.problem), strict=True), row.speed_up()
    cells = {field.column: "same" if value == UNEVEN_SAME else value for field, value in values}
    cells.update(name=row.case.name, family=row.case.kind, speed_up=speed_up and f"{speed_up:.3f}")
    cells |= asdict(row.outcome) | asdict(row.setup)
    return {
        name: _FORMULA.sub("'", spelled(cell)) if isinstance(cell, str) else cell
        for name, cell in cells.items()
    }


def _value(field: Field, cell: str) -> Any:
    if field.type is bool:
        check_choice(field.column, cell.lower(), ("true", "false"))
        return cell.lower() == "true"
    return UNEVEN_SAME if (field.part_of, cell) == ("padding", "same") else field.type(cell)


def _row(cells: dict[str, str]) -> Row:
    cells = {name: _GUARD.sub("", cell) for name, cell in cells.items() if name}
    problem = problem_of(
        {each.column: _value(each, cells[each.column]) for each in FIELDS if each.column in cells}
    )
    values: dict[str, Any] = {field.name: cells[field.name] for field in fields(Outcome)}
    values |= {name: float(cells[name]) if cells[name] else None for name in _NUMBERS}
    outcome = Outcome(**values)
    check_choice("status", outcome.status, STATUSES)
    for name in _NUMBERS[:-1]:
        required = outcome.status == "ok" and name in ("algosel_us", "peer_us")
        if (required or cells[name]) and not 0 < (values[name] or 0) < math.inf:
            raise ValueError(f"{name} must be a positive time, got {cells[name]!r}")
    setup = Setup(**{field.name: cells[field.name] for field in fields(Setup)})
    return Row(Layer(cells["name"], cells["family"], 1, problem), outcome, setup)
