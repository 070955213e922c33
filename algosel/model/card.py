"""The model card: what a model was trained on and how well it chooses, as data and as Markdown."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from algosel.model.evaluation import ALL, IN_FULL, Evaluation, Score


@dataclass(frozen=True, kw_only=True)
class Card:
    algosel_version: str
    device_key: str
    device_name: str
    layers: int  # this and the next five count the training data
    problems: int
    problems_in_full: int
    rows: dict[str, int]  # targets, by algorithm
    cut_rows: int
    faulty_rows: int  # wrong or failed, so not targets
    retired_rows: int  # of candidates that are no longer offered
    excluded: tuple[str, ...]  # workloads, by file name alone
    excluded_problems: int
    folds: int
    validation: Evaluation | None
    held_out: Evaluation | None

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    def to_markdown(self) -> str:
        sections = [f"# Model card: {self.device_name}", *self._data(), *self._validation()]
        if self.excluded:
            sections += self._held_out()
        return "\n\n".join(sections) + "\n"

    def _data(self) -> list[str]:
        return [
            f"Written by `algosel train` {self.algosel_version} for the device `{self.device_key}`. "
            "The model corrects each algorithm's own estimate of its time. The figures hold for this device "
            "and for the kernels as they were when measured.",
            "## Training data",
            f"{sum(self.rows.values()):,} timings of {self.problems:,} problems over {self.layers:,} layer "
            f"shapes; {self.problems_in_full:,} of the problems were timed in full, and {self.cut_rows:,} of "
            f"the timings were cut short. Not used: {self.faulty_rows:,} rows that were wrong or failed, and "
            f"{self.retired_rows:,} of candidates that are no longer offered.",
            _table(("Algorithm", "Timings"), ((name, f"{count:,}") for name, count in self.rows.items())),
        ]

    def _validation(self) -> list[str]:
        if self.validation is None:
            return [
                "## Validation",
                "None: it takes two layer shapes, and problems with two timed candidates.",
            ]
        return [
            "## Validation",
            f"{self.folds} folds grouped by layer shape: each problem is scored by a model that saw its "
            "layer at no batch size, precision or layout. A share is the best measured time over the chosen "
            "candidate's. The time error is the median of |predicted / measured - 1| over fully timed "
            "candidates. The best single candidate is picked with hindsight and scored where it was timed.",
            *_figures(self.validation),
        ]

    def _held_out(self) -> list[str]:
        names = ", ".join(_code(name) for name in self.excluded)
        text = f"No layer of {names} was trained on, at any batch size. "
        if self.held_out is None:
            return ["## Held-out test", text + "The data holds none of them with two timed candidates."]
        text += f"The data holds {self.excluded_problems:,} problems of those layers, scored here."
        return ["## Held-out test", text, *_figures(self.held_out)]


def score_cells(score: Score) -> tuple[str, ...]:
    """Under `SCORE_TITLES`."""
    shares = (f"{share:.3f}" for share in (score.mean, score.tenth_percentile, score.worst))
    return f"{score.problems:,}", *shares, "" if score.median_error is None else f"{score.median_error:.1%}"


SCORE_TITLES = ("Problems", "Mean share", "10th percentile", "Worst", "Time error")


def _figures(evaluation: Evaluation) -> list[str]:
    rows = []
    for name, group in evaluation.groups.items():
        rows += [
            (name, "**model**", *score_cells(group.model)),
            ("", "bare estimate", *score_cells(group.estimate)),
            ("", f"only {_code(group.single_id)}", *score_cells(group.single)),
        ]
    parts = [_table(("Layers", "Chooser", *SCORE_TITLES), rows)]
    overall = evaluation.groups[ALL]
    if overall.model.untimed_choices or overall.estimate.untimed_choices:
        parts.append(
            f"The first choice had no timing on {overall.model.untimed_choices:,} problems for the model "
            f"and on {overall.estimate.untimed_choices:,} for the estimate; there the next choice is scored. "
            f'The rows "{IN_FULL}" are the check on that.'
        )
    if evaluation.worst_cases:
        misses = (
            (_code(each.problem), _code(each.chosen), _code(each.best), f"{each.share:.3f}")
            for each in evaluation.worst_cases
        )
        parts.append(_table(("Worst problems", "Chosen", "Best", "Share"), misses))
    return parts


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (titles, ["---"] * len(titles), *rows))


def _code(name: str) -> str:
    return "`" + " ".join(name.replace("`", "'").split()) + "`"
