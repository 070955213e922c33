"""How well a model chooses, for the terminal: on given measurements, and as its card says."""

from collections.abc import Iterator
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from algosel.model.training.assessment import Assessment
from algosel.model.training.card import Card, caveats, host_sentence, score_cells
from algosel.model.training.evaluation import ALL, Evaluation
from algosel.report.text import field, new_table, printable

_SCORE_TITLES = "Problems", "Mean", "10th", "Worst", "Time error", "Covered"


def evaluation_report(assessment: Assessment) -> RenderableType:
    evaluation = assessment.evaluation
    parts: list[RenderableType] = [
        field("Model", f"{assessment.model}, for {assessment.model_device} ({assessment.model_device_name})"),
        field("Data", f"{', '.join(assessment.datasets)}, of {assessment.device} ({assessment.device_name})"),
        field("Layers", _layers(assessment)),
        field("Host", host_sentence(assessment.host)),
        *(field("Note", each) for each in (*_notes(assessment), *caveats(evaluation))),
        Text("\nShare of the best candidate's speed"),
        _scores(evaluation),
    ]
    if evaluation.worst_cases:
        parts.append(Text("\nWorst cases"))
    for miss in evaluation.worst_cases:
        lines = (
            f"{miss.share:.3f}  {miss.problem}",
            f"       chose {miss.chosen}",
            f"       best  {miss.best}",
        )
        parts += map(printable, lines)
    return Group(*parts)


def _layers(assessment: Assessment) -> str:
    problems, trained_on = assessment.problems, assessment.trained_on
    if trained_on is None:
        return (
            f"{problems:,} problems; this older model does not record whether it was trained on their layers"
        )
    if assessment.scored == "trained":
        return (
            f"the model was trained on the layers of {trained_on:,} of the {problems:,} problems, so these "
            "figures flatter it; its model_card.md has those for unseen layers"
        )
    if trained_on:
        return (
            f"{trained_on:,} of the {problems:,} problems are left out: the model was trained on their layers"
        )
    return f"{problems:,} problems; the model was trained on none of their layers"


def _notes(assessment: Assessment) -> Iterator[str]:
    if assessment.novel:
        yield f"Far from the model's training data: {assessment.novel:,} of the problems."
    if assessment.outdated_model:
        yield f"The model predates today's {', '.join(assessment.outdated_model)}."
    if assessment.outdated_measurements:
        yield f"Some measurements predate today's {', '.join(assessment.outdated_measurements)}."
    if assessment.retired_rows:
        yield f"Not used: {assessment.retired_rows:,} timings of candidates that are no longer offered."


def _scores(evaluation: Evaluation) -> RenderableType:
    table = new_table(("Layers", "Chooser"), _SCORE_TITLES)
    for name, group in evaluation.groups.items():
        table.add_row(name, "model", *score_cells(group.model), style="bold" * (name == evaluation.headline))
        table.add_row("", "estimate", *score_cells(group.estimate))
        table.add_row("", "best single", *score_cells(group.single))
    single = evaluation.groups[evaluation.headline].single_id
    return Group(table, printable(f"The best single candidate is {single}; each kind of layer has its own."))


def training_report(card: Card, folder: Path) -> RenderableType:
    parts: list[RenderableType] = [
        field("Model", f"{folder}, for {card.device_key} ({card.device_name})"),
        field(
            "Data", f"{sum(card.rows.values()):,} timings, {card.problems:,} problems, {card.layers:,} layers"
        ),
        field("Card", str(folder / "model_card.md")),
    ]
    if card.validation is None:
        parts.append(
            Text("Not validated: that takes two layer shapes, and problems with two timed candidates.")
        )
    tests = {
        f"on unseen layers ({card.folds} folds)": card.validation,
        **{f"on the layers of {name}": each for name, each in card.held_out_by_workload.items()},
    }
    for title, evaluation in tests.items():
        if evaluation is not None:
            overall = evaluation.groups[evaluation.headline]
            table = new_table(("Chooser",), _SCORE_TITLES)
            table.add_row("model", *score_cells(overall.model), style="bold")
            table.add_row("bare estimate", *score_cells(overall.estimate))
            table.add_row("best single candidate", *score_cells(overall.single))
            title += "" if evaluation.headline == ALL else f", {evaluation.headline}"
            parts += [Text(), printable(f"Share of the best candidate's speed {title}"), table]
    return Group(*parts)
