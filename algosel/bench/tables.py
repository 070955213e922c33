"""A run's rows, summed up as tables for the terminal or in Markdown."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import geometric_mean

from rich import box
from rich.console import Console
from rich.table import Table

from algosel.bench.cases import DENSE, direction_of, mode_of
from algosel.bench.results import Row
from algosel.problem import DIRECTIONS
from algosel.report.text import spelled

_DIRECTION_TITLES = {"forward": "Forward", "input_grad": "Input gradient", "weight_grad": "Weight gradient"}
_NETWORK_KINDS = (*DENSE, "depthwise", "grouped", "stem")
_PRECISION_ORDER = ("fp16", "bf16", "tf32", "fp32")
_LISTED_ROWS = 15


@dataclass(frozen=True)
class Section:
    title: str
    header: Sequence[str]
    lines: Sequence[Sequence[str]]
    text_columns: int  # these come first; the rest hold numbers


@dataclass(frozen=True)
class Summary:
    preamble: Sequence[str]
    sections: Sequence[Section]


def summarize(rows: Sequence[Row]) -> Summary:
    timed = [row for row in rows if row.speed_up()]
    sections = []
    is_forward = all(direction_of(row.case) == "forward" for row in rows)
    for direction in DIRECTIONS:
        if own := [row for row in timed if direction_of(row.case) == direction]:
            lead = "" if is_forward else f"{_DIRECTION_TITLES[direction]}: "
            sections += [replace(each, title=lead + each.title) for each in _of_one_direction(own)]
    gradients = [row for row in timed if direction_of(row.case) != "forward"]
    if len({direction_of(row.case) for row in gradients}) > 1:
        sections.append(
            _grid(f"Both gradients: Speed-up over {timed[0].setup.peer}, geometric mean", gradients, _mean)
        )
    if troubled := [row for row in rows if row.outcome.note]:
        sections.append(_troubles(troubled))
    return Summary(_preamble(rows, timed), sections)


def _of_one_direction(timed: Sequence[Row]) -> list[Section]:
    over = f"over {timed[0].setup.peer}"
    sections = [_grid(f"Speed-up {over}, geometric mean", timed, _mean)]
    if prepared := [row for row in timed if row.speed_up(prepared=True)]:
        title = f"Speed-up {over} with prepared weights"
        sections.append(_grid(title, prepared, partial(_mean, prepared=True)))
    return [
        *sections,
        _grid("Losses / rows (lowest speed-up)", timed, _losses),
        _worst(timed, bool(prepared)),
    ]


def show(summary: Summary, console: Console) -> None:
    for line in summary.preamble:
        console.print(line)
    for section in summary.sections:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for index, name in enumerate(section.header):
            is_text = index < section.text_columns
            table.add_column(name, justify="left" if is_text else "right", overflow="fold")
        for cells in section.lines:
            table.add_row(*cells)
        console.print(f"\n{section.title}", style="bold")
        console.print(table)


def markdown(summary: Summary) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\|*<>`\[\]]", r"\\\g<0>", spelled(" ".join(text.split())))

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(escaped, cells))} |"

    blocks = ["\n".join(map(escaped, summary.preamble))]
    for section in summary.sections:
        rule = ["---" if index < section.text_columns else "---:" for index in range(len(section.header))]
        blocks.append(f"**{escaped(section.title)}**")
        blocks.append("\n".join(map(line, [section.header, rule, *section.lines])))
    return "\n\n".join(blocks)


def _preamble(rows: Sequence[Row], timed: Sequence[Row]) -> list[str]:
    lines = []
    for setup in dict.fromkeys(row.setup for row in rows):
        restriction = f"; choice restricted to {setup.algorithm}" if setup.algorithm else ""
        lines.append(f"{setup.device_name}; {setup.versions}{restriction}.")
    lines.append(f"Rows: {_counts([row.outcome.status for row in rows])}.")
    if timed:
        lines.append(f"Slower than {timed[0].setup.peer}: {sum(ratio < 1 for ratio in _speed_ups(timed))}.")
        lines.append(f"Chosen by: {_counts([row.outcome.source for row in timed])}.")
    return lines


def _counts(values: Sequence[str]) -> str:
    return ", ".join(f"{count} {value}" for value, count in Counter(sorted(values)).most_common())


def _groups(rows: Sequence[Row]) -> list[tuple[str, Sequence[Row]]]:
    def of(*kinds: str) -> list[Row]:
        return [row for row in rows if row.case.kind in kinds]

    others = sorted({row.case.kind for row in rows} - set(_NETWORK_KINDS))
    aligned = [row for row in of(*DENSE) if row.case.problem.c % 8 == row.case.problem.k % 8 == 0]
    groups: list[tuple[str, Sequence[Row]]] = [
        (name, of(name)) for name in (*_NETWORK_KINDS, *others) if name != "dense"
    ]
    groups += [("dense", of(*DENSE)), ("dense, C and K multiples of 8", aligned)]
    groups += [("network rows", of(*_NETWORK_KINDS) if others else []), ("all rows", rows)]
    return [(name, members) for name, members in groups if members]


def _grid(title: str, rows: Sequence[Row], cell: Callable[[Sequence[Row]], str]) -> Section:
    def mode_order(row: Row) -> tuple[bool, int]:
        return row.case.problem.layout == "nchw", _PRECISION_ORDER.index(row.case.problem.precision)

    modes = list(dict.fromkeys(mode_of(row.case) for row in sorted(rows, key=mode_order)))
    lines = []
    for name, members in _groups(rows):
        by_mode = [[row for row in members if mode_of(row.case) == mode] for mode in modes]
        lines.append([name, *(cell(each) if each else "" for each in (*by_mode, members))])
    return Section(title, ["family", *modes, "all modes"], lines, text_columns=1)


def _speed_ups(rows: Sequence[Row], prepared: bool = False) -> list[float]:
    return [ratio for row in rows if (ratio := row.speed_up(prepared))]


def _mean(rows: Sequence[Row], prepared: bool = False) -> str:
    return _number(geometric_mean(_speed_ups(rows, prepared)))


def _losses(rows: Sequence[Row]) -> str:
    ratios = _speed_ups(rows)
    return f"{sum(ratio < 1 for ratio in ratios)}/{len(ratios)} ({min(ratios):.2f})"


def _worst(rows: Sequence[Row], prepared: bool) -> Section:
    header = ["name", "problem", "chosen", "algosel us", f"{rows[0].setup.peer} us", "speed-up"]
    lines = []
    for row in sorted(rows, key=lambda row: row.speed_up() or 0)[:_LISTED_ROWS]:
        outcome = row.outcome
        numbers = [outcome.algosel_us, outcome.best_peer_us, row.speed_up()]
        numbers += [outcome.prepared_us] * prepared
        lines.append([row.case.name, str(row.case.problem), outcome.chosen, *map(_number, numbers)])
    return Section("Lowest speed-ups", header + ["prepared us"] * prepared, lines, text_columns=3)


def _troubles(rows: Sequence[Row]) -> Section:
    gravest_first = sorted(
        rows, key=lambda row: ("wrong", "failed", "ok", "refused").index(row.outcome.status)
    )
    lines = [
        [row.outcome.status, str(row.case.problem), row.outcome.chosen, row.outcome.note]
        for row in gravest_first[:_LISTED_ROWS]
    ]
    title = f"Rows with trouble ({len(lines)} of {len(rows)})"
    return Section(title, ["status", "problem", "chosen", "cause"], lines, text_columns=4)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.2f}"
