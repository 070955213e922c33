"""The headline figures of a model card."""

from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from algosel.model.training.card import Card, score_cells
from algosel.model.training.evaluation import ALL
from algosel.report.evaluation import SCORE_TITLES
from algosel.report.text import field, new_table, printable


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
            table = new_table(("Chooser",), SCORE_TITLES)
            table.add_row("model", *score_cells(overall.model), style="bold")
            table.add_row("bare estimate", *score_cells(overall.estimate))
            table.add_row("best single candidate", *score_cells(overall.single))
            title += "" if evaluation.headline == ALL else f", {evaluation.headline}"
            parts += [Text(), printable(f"Share of the best candidate's speed {title}"), table]
    return Group(*parts)
