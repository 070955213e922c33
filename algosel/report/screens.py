"""The screens of `algosel explain`."""

from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from algosel.explanation.account import Account, Explanation, slowest_first, total_us
from algosel.explanation.variation import Point, Series, label
from algosel.report import rows, sentences
from algosel.report.rows import Row
from algosel.units import microseconds, size

_FACTORS, _FACTORS_IN_FULL = 3, 5


def facts(found: Iterable[sentences.Fact], width: int) -> Iterator[Text]:
    for name, text in found:
        yield from rows.labelled(name, text, width, "yellow" if name == "Caution" else "")


def decision_report(explanation: Explanation, width: int, *, everything: bool = False) -> Iterator[Text]:
    """The choice, its runner-up and the best of each family, or else `everything`; then the refusals."""
    shown = explanation.accounts if everything else explanation.highlights
    yield from facts(sentences.headline(explanation), width)
    yield Text()
    titles, lines = _candidates(shown, width, everything, compact=False)
    if not rows.fits(titles, lines, width):
        titles, lines = _candidates(shown, width, everything, compact=True)
    yield from rows.table(titles, lines, 2, width)
    if len(shown) < len(explanation.accounts):
        yield Text(f"{len(shown)} of {len(explanation.accounts)} candidates; --all lists every one.", "dim")
    for place, each in enumerate(sentences.refusals(explanation)):
        yield from rows.labelled("" if place else "Refused", each, width)


def _candidates(
    shown: Sequence[Account], width: int, in_full: bool, compact: bool
) -> tuple[list[str], list[Row]]:
    """A compact table has the floor, the launches and the workspace in a note."""
    lines, explanation = [], shown[0].explanation
    above: Sequence[str] = ()  # a runner-up of the same algorithm would repeat the choice's notes
    for each in shown:
        cost, floor = each.ranked.candidate.cost, microseconds(each.roofline.floor_us)
        cells = {
            "#": str(each.place + 1),
            "Candidate": each.ranked.id,
            "Predicted us": microseconds(each.ranked.predicted_us),
            "Ratio": f"{each.ratio:,.2f}x",
            "Measured": sentences.measured(each),
            "Bound": each.bound,
            "Floor us": floor,
            "Launches" if explanation.device.kind == "cuda" else "Steps": f"{cost.launches:,}",
            "Workspace": size(cost.workspace_bytes),
        }
        notes = [each.arithmetic, _correction(each, width, in_full)]
        if compact:
            cells = dict(list(cells.items())[: 5 if explanation.measurement else 6])
            launches = sentences.launches(cost.launches, explanation.device)
            workspace = f"{size(cost.workspace_bytes)} of" if cost.workspace_bytes else "no"
            bound = "" if "Bound" in cells else f"{each.bound}-bound; "
            notes.insert(0, f"{bound}floor {floor} us; {launches}; {workspace} workspace")
        if not explanation.measurement:
            del cells["Measured"]
        fresh = [note for note in notes if note and note not in above]
        lines.append(Row(list(cells.values()), fresh, bold=not each.place))
        above = () if in_full else notes
    return list(cells), lines


def _correction(account: Account, width: int, in_full: bool) -> str:
    """On one line, if that takes no more than leaving factors out."""
    if in_full:
        return sentences.correction(account, _FACTORS_IN_FULL)
    versions = [sentences.correction(account, most) for most in range(_FACTORS, 0, -1)]
    # The choice deserves a second line, rather than fewer factors.
    return next((each for each in versions if not account.place or rows.note_fits(each, width)), versions[-1])


def workload_report(layers: Sequence[Explanation], width: int) -> Iterator[Text]:
    """The layers, slowest first, and their total."""
    whole_us, shared, lines = total_us(layers), sentences.shared_cautions(layers), []
    for number, each in slowest_first(layers):
        chosen, layer_us = each.chosen, total_us([each])
        cells = {
            "#": str(number),
            "Layer": each.layer.name,
            "Count": f"{each.layer.count:,}",
            "Predicted us": microseconds(chosen.ranked.predicted_us),
            **({"Measured": sentences.measured(chosen)} if each.measurement else {}),
            "Floor us": microseconds(each.roofline.floor_us),
            "Bound": chosen.bound,
            "Share": f"{layer_us / whole_us:.1%}",
        }
        workspace = f", {size(chosen.ranked.workspace_bytes)} of workspace" * bool(
            chosen.ranked.workspace_bytes
        )
        notes = [str(each.problem), chosen.ranked.id + workspace]
        if rows.note_fits(joined := ": ".join(notes), width):
            notes = [joined]
        notes += _faster(each)
        notes += [f"caution: {text}" for text in each.decision.cautions if text not in shared]
        lines.append(Row(list(cells.values()), notes))
    yield from rows.table(list(cells), lines, 2, width)
    yield Text()
    yield from facts(sentences.total(layers), width)


def _faster(explanation: Explanation) -> list[str]:
    """A note if the choice was not the fastest."""
    measured = explanation.measurement
    if measured is None or measured.fastest == measured.chosen:
        return []
    return [f"measured faster: {measured.fastest}, {microseconds(measured.fastest_us)} us"]


def series_report(series: Series, width: int) -> Iterator[Text]:
    """The winner at each step, and what staying with the one before would cost."""
    first = series.points[0]
    if series.layer.name:
        yield from rows.labelled("Layer", series.layer.name, width)
    yield from rows.labelled(
        "Problem", f"{sentences.problem(first.explanation)} at {label(first.changes)}", width
    )
    steps = [_step(point, before) for before, point in series.steps]
    lines = [
        Row(list(cells.values()), _faster(point.explanation), bold=bool(cells["Former"]))
        for cells, point in zip(steps, series.points, strict=True)
    ]
    yield Text()
    yield from rows.table(list(steps[0]), lines, 2, width)
    if series.crossovers:
        yield Text("* A new winner. Former: the time of the one before, over the new one's.", "dim")
    yield Text()
    yield from rows.labelled("Changes", sentences.crossovers(series), width)
    yield from facts(sentences.series_cautions(series), width)


def _step(point: Point, before: Point | None) -> dict[str, str]:
    chosen, measurement = point.explanation.chosen, point.explanation.measurement
    cells = {
        "At": label(point.changes),
        "Chosen": chosen.ranked.id + (" *" if before else ""),
        "Predicted us": microseconds(chosen.ranked.predicted_us),
        "Bound": chosen.bound,
        "Former": "",
    }
    if before:
        former = before.explanation.decision.chosen
        ratios = (f"{each.ratio:,.2f}x" for each in point.explanation.accounts if each.ranked.id == former)
        cells["Former"] = next(ratios, "gone")
    if measurement:
        cells["Measured"] = microseconds(measurement.chosen_us)
        cells["Cost"] = f"{measurement.chosen_us / measurement.fastest_us - 1:.1%}"
    return cells


def totals_report(found: Sequence[Series], width: int) -> Iterator[Text]:
    """A network's total at each step, over the layers that have that step."""
    steps: dict[str, list[Explanation]] = {}
    for series in found:
        for point in series.points:
            steps.setdefault(label({**point.changes, **series.setting}), []).append(point.explanation)
    lines = [Row([at, f"{len(layers):,}", microseconds(total_us(layers))]) for at, layers in steps.items()]
    title = "Measured" if found[0].points[0].explanation.measurement else "Predicted"
    yield from rows.table(["At", "Layers", f"{title} total us"], lines, 1, width)
