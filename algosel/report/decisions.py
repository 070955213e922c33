"""The tables of `algosel explain`."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from algosel.device import Device
from algosel.report.text import field, new_table, printable
from algosel.selection import Decision, Ranked
from algosel.workloads import Layer

RUNNERS_UP = 3


def decision_report(decision: Decision, *, everything: bool = False) -> RenderableType:
    """The choice, its runners-up and the best of each family, or else `everything`; then the refusals."""
    ranked = decision.candidates
    table = new_table(("#", "Candidate"), ("Predicted us", "Ratio", "Workspace"))
    shown = range(len(ranked)) if everything else _highlights(ranked)
    for place in shown:
        each = ranked[place]
        ratio = f"{each.predicted_us / ranked[0].predicted_us:,.2f}x"
        cells = (
            str(place + 1),
            each.id,
            _time(each.predicted_us),
            ratio,
            _size(each.workspace_bytes),
        )
        table.add_row(*map(Text, cells), style=None if place else "bold")
    parts: list[RenderableType] = [
        field("Problem", str(decision.problem)),
        field("Chosen", decision.chosen + (" (pinned)" if decision.source == "pinned" else "")),
        Text(),
        table,
    ]
    if len(shown) < len(ranked):
        parts.append(Text(f"{len(shown)} of {len(ranked)} candidates; --all lists every one.", style="dim"))
    if decision.refused:
        parts += [Text(), Text("Refused", style="bold")]
        parts += [Text(f"  {each.algorithm}: {each.reason}") for each in decision.refused]
    return Group(*parts)


def workload_report(layers: Sequence[Layer], decisions: Sequence[Decision]) -> RenderableType:
    """A line for each layer, and the total."""
    table = new_table(("Layer", "Problem", "Chosen"), ("Count", "Predicted us", "Workspace"))
    total_us = 0.0
    for layer, decision in zip(layers, decisions, strict=True):
        chosen = decision.candidates[0]
        total_us += layer.count * chosen.predicted_us
        names = layer.name, str(decision.problem), chosen.id
        figures = str(layer.count), _time(chosen.predicted_us), _size(chosen.workspace_bytes)
        table.add_row(*map(printable, names + figures))
    calls = sum(layer.count for layer in layers)
    return Group(table, field("Total", f"{_time(total_us)} us predicted for {calls:,} calls"))


def origin_report(device: Device, model: Path | None) -> RenderableType:
    """The device, and where the predicted times come from."""
    times = f"from the model in {model}" if model else f"bare estimates: there is no model for {device.key}"
    return Group(field("Device", f"{device.key} ({device.name})"), field("Times", times))


def _highlights(ranked: Sequence[Ranked]) -> list[int]:
    first_of_family = {each.family: place for place, each in reversed(list(enumerate(ranked)))}
    return sorted({*range(min(len(ranked), 1 + RUNNERS_UP)), *first_of_family.values()})


def _time(time_us: float) -> str:
    return f"{time_us:,.{2 if time_us < 10 else 1 if time_us < 1000 else 0}f}"


def _size(size_bytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size_bytes >> shift:
            return f"{size_bytes / (1 << shift):,.1f} {unit}"
    return f"{size_bytes} B"
