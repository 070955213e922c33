"""The screens of `algosel explain`."""

from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from algosel import backends
from algosel.explanation.account import Account, Explanation, slowest_first, total_us
from algosel.explanation.variation import Point, Series, label
from algosel.report import rows, sentences
from algosel.report.rows import Row
from algosel.units import counted, microseconds, size

_FACTORS, _FACTORS_IN_FULL = 3, 5


def facts(found: Iterable[sentences.Fact], width: int) -> Iterator[Text]:
    for name, text in found:
        yield from rows.labelled(name, text, width, "yellow" if name == "Caution" else "")


def decision_report(explanation: Explanation, width: int, *, everything: bool = False) -> Iterator[Text]:
    """The choice, its runner-up and the best of each family on one screen, or else `everything`."""
    shown = explanation.accounts if everything else explanation.highlights
    yield from facts(sentences.headline(explanation, with_bound=everything), width)
    if everything:
        yield Text()
    yield from _candidates(shown, width, everything)
    families = {each.ranked.family for each in shown}
    refused = [
        each
        for each in explanation.decision.refused
        if everything or not each.algorithm.startswith(tuple(families))
    ]
    for place, each in enumerate(sentences.refusals(refused)):
        yield from rows.labelled("" if place else "Refused", each, width)
    if not everything:
        of = counted(len(explanation.accounts), "candidate")
        yield Text(f"{len(shown)} of {of}; --all lists every one in full, and every refusal.", "dim")


def _candidates(shown: Sequence[Account], width: int, in_full: bool) -> Iterator[Text]:
    """Columns give way until the table fits. Those that the others do not imply move into a note."""
    figures = [_figures(each) for each in shown]
    titles = list(figures[0])
    for title in ("Ratio", "#", "Workspace", "Launches", "Steps", "Floor"):
        if rows.fits(titles, [Row([each[name] for name in titles]) for each in figures], width):
            break
        titles = [each for each in titles if each != title]
    lines, above = [], ""
    for each, cells in zip(shown, figures, strict=True):
        moved = [text for title, text in _in_words(each).items() if title in cells and title not in titles]
        if in_full:
            notes = ["; ".join(moved), each.arithmetic, sentences.correction(each, _FACTORS_IN_FULL)]
        else:  # a runner-up of the same algorithm would repeat the choice's arithmetic
            notes = [each.arithmetic * (each.algorithm != above), _one_line(moved, each, width)]
        lines.append(Row([cells[title] for title in titles], list(filter(None, notes)), bold=not each.place))
        above = each.algorithm
    return rows.table(titles, lines, titles.index("Candidate") + 1, width)


def _figures(account: Account) -> dict[str, str]:
    cost, explanation = account.ranked.candidate.cost, account.explanation
    return {
        "#": str(account.place + 1),
        "Candidate": account.ranked.id,
        "us": microseconds(account.ranked.predicted_us),
        "Ratio": f"{account.ratio:,.2f}x",
        **({"Measured": sentences.measured(account)} if explanation.measurement else {}),
        "Floor": microseconds(account.roofline.floor_us),
        "Bound": account.bound,
        backends.of(explanation.device).launch_words[1].capitalize(): f"{cost.launches:,}",
        "Workspace": size(cost.workspace_bytes),
    }


def _in_words(account: Account) -> dict[str, str]:
    """The columns that can move into a note."""
    cost, (one, many) = account.ranked.candidate.cost, backends.of(account.explanation.device).launch_words
    return {
        "Floor": f"floor {microseconds(account.roofline.floor_us)} us",
        many.capitalize(): counted(cost.launches, one, many),
        "Workspace": f"{size(cost.workspace_bytes) if cost.workspace_bytes else 'no'} workspace",
    }


def _one_line(moved: Sequence[str], account: Account, width: int) -> str:
    """With as many factors as fit, and at least the strongest feature."""
    corrections = [sentences.correction(account, most) for most in range(_FACTORS, 0, -1)]
    corrections += [sentences.correction(account, 1, with_baseline=False), sentences.strongest(account)]
    versions = ["; ".join(filter(None, [*moved, each])) for each in corrections]
    return next((each for each in versions if rows.note_fits(each, width)), versions[-1])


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
        size_bytes = chosen.ranked.workspace_bytes
        workspace = f", {size(size_bytes)} of workspace" if size_bytes else ""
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
