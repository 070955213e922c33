"""The page of `algosel explain --html`: one file, with no script and nothing to fetch."""

from collections.abc import Sequence
from heapq import nlargest
from typing import Any

import jinja2
from markupsafe import Markup

from algosel import backends, units
from algosel.explanation.account import Account, Explanation, slowest_first, total_us
from algosel.explanation.variation import Series, label
from algosel.report import plots, sentences
from algosel.report.text import spelled

_MOST_BARS = 20
_LEADING_CANDIDATES = 8
_MOST_SERIES = 8
_MOST_ATTRIBUTED = 100  # layers; their SHAP values take milliseconds each


def render(
    layers: Sequence[Explanation], series: Sequence[Series], *, workload: str | None, everything: bool
) -> str:
    """The slowest of the layers in detail, and if they are a `workload`, all of them ranked."""
    ranking = slowest_first(layers)
    number, subject = ranking[0]
    wanted = {each.place for each in subject.highlights} | set(range(_LEADING_CANDIDATES))
    barred: list[Account] = [each for each in subject.accounts if everything or each.place in wanted]
    figures = {"bars": plots.candidate_bars(barred), "roofline": plots.candidate_roofline(subject)}
    if workload is not None:
        figures["layer_bars"] = plots.layer_bars(ranking[:_MOST_BARS])
        figures["layer_roofline"] = plots.layer_roofline(ranking)
    plotted = nlargest(_MOST_SERIES, series, lambda each: total_us([at.explanation for at in each.points]))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("algosel.report", "."),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(us=units.microseconds, size=units.size, label=label)
    return environment.get_template("page.html").render(
        workload=workload,
        layers=layers,
        ranking=ranking,
        subject=subject,
        subject_number=number,
        shown=subject.accounts if everything else subject.highlights,
        barred=barred,
        most_bars=_MOST_BARS,
        most_attributed=_MOST_ATTRIBUTED,
        series=[(each, Markup(plots.crossover(each))) for each in series if each in plotted],
        series_count=len(series),
        figures={name: Markup(svg) for name, svg in figures.items()},
        colours=plots.COLOURS,
        launches=backends.of(subject.device).launch_words[1],
        sentences=sentences,
        total_us=total_us,
    )


def _visible(value: Any) -> Any:
    return spelled(value) if type(value) is str else value
