"""The model card: what a model was trained on and how well it chooses, as data and as Markdown."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from algosel.model.training.evaluation import ALL, Evaluation, Score
from algosel.model.training.host import HostTimes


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
    held_out: Evaluation | None  # on all the excluded workloads together
    held_out_by_workload: dict[str, Evaluation | None]
    outdated: tuple[str, ...]  # algorithms with measurements that are older than their code
    base: str | None  # the device of the model that this one was trained on top of
    problems_known_to_base: int  # whose layers the base was trained on
    held_out_known_to_base: int
    host: HostTimes

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    def to_markdown(self) -> str:
        sections = [f"# Model card: {self.device_name}", *self._data(), *self._validation()]
        for name, evaluation in self.held_out_by_workload.items():
            sections += self._held_out(name, evaluation)
        sections += ["## On the host", f"On the machine that trained it, {host_sentence(self.host)}."]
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
            *self.cautions(),
        ]

    def cautions(self) -> list[str]:
        found = []
        if self.outdated:
            found.append(f"Some measurements predate the code of {', '.join(self.outdated)}.")
        if self.base:
            found.append(
                f"It adds to the trees of a model for {self.base}, whose training data holds the layers of "
                f"{self.problems_known_to_base:,} of these problems and of {self.held_out_known_to_base:,} "
                "of the held-out ones. To those the model is not wholly new."
            )
        return found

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
            "candidates. Coverage is the share of timings within their 90% intervals, which are calibrated "
            "on the other folds. The best single candidate is picked with hindsight and scored where it was "
            "timed.",
            *_figures(self.validation),
        ]

    def _held_out(self, name: str, evaluation: Evaluation | None) -> list[str]:
        title = f"## Held-out test: {_code(name)}"
        text = "None of its layers was trained on, at any batch size."
        if evaluation is None:
            return [title, f"{text} The data holds none of them with two timed candidates."]
        return [title, text, *_figures(evaluation)]


def score_cells(score: Score) -> tuple[str, ...]:
    """Under `SCORE_TITLES`."""
    shares = (f"{share:.3f}" for share in (score.mean, score.tenth_percentile, score.worst))
    rates = ("" if rate is None else f"{rate:.1%}" for rate in (score.median_error, score.coverage))
    return f"{score.problems:,}", *shares, *rates


SCORE_TITLES = ("Problems", "Mean share", "10th percentile", "Worst", "Time error", "Coverage")


def host_sentence(times: HostTimes) -> str:
    return (
        f"choosing for a new shape takes {times.choose_ms:.2f} ms, of which features and trees take "
        f"{times.model_ms:.2f} ms, and the model loads in {times.load_ms:.0f} ms"
    )


def caveats(evaluation: Evaluation) -> list[str]:
    """What the figures leave out."""
    found = []
    if evaluation.partly_timed:
        found.append(
            f"On {evaluation.partly_timed:,} problems some plausible candidates were not timed, which "
            "flatters every chooser."
        )
    if evaluation.headline != ALL:
        found.append(f'Only the rows "{ALL}" include them; the figures to go by are "{evaluation.headline}".')
    overall = evaluation.groups[evaluation.headline]
    if overall.model.untimed_choices or overall.estimate.untimed_choices:
        found.append(
            f"The first choice had no timing on {overall.model.untimed_choices:,} problems for the model "
            f"and on {overall.estimate.untimed_choices:,} for the estimate; there the next choice is scored."
        )
    return found


def _figures(evaluation: Evaluation) -> list[str]:
    rows = []
    for name, group in evaluation.groups.items():
        rows += [
            (name, "**model**", *score_cells(group.model)),
            ("", "bare estimate", *score_cells(group.estimate)),
            ("", f"only {_code(group.single_id)}", *score_cells(group.single)),
        ]
    parts = [_table(("Layers", "Chooser", *SCORE_TITLES), rows)]
    if notes := caveats(evaluation):
        parts.append(" ".join(notes))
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
