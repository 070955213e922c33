"""The page's plots, as SVG that can stand inside HTML. Their words stay text, and are never read as TeX."""

import io
import re
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import cycle
from typing import ParamSpec

import matplotlib
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from numpy.typing import NDArray

from algosel.algorithms.contract import FAMILIES, ceil_div
from algosel.explanation.account import Account, Explanation, total_us
from algosel.explanation.roofline import Roofline
from algosel.explanation.variation import Series, value_text
from algosel.report.text import spelled
from algosel.units import microseconds, scaled

# Okabe and Ito's colours, which the colour-blind can tell apart.
COLOURS = dict(zip(FAMILIES, ("#d55e00", "#e69f00", "#0072b2", "#009e73", "#cc79a7"), strict=True))
_MARKERS = dict(zip(FAMILIES, "s^oDv", strict=True))
_DASHES = ("-", "--", ":", "-.")
_INK, _FAINT = "#1f2933", "#8a94a0"
_WIDTH_INCHES = 10
_LONGEST_NAME = 28
_MOST_TICKS = 16
_LABELLED_LAYERS = 8
_LABEL_DECADES = 0.25, 0.15  # what a label covers, across and up
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e7eb",
    "legend.frameon": False,
}

Arguments = ParamSpec("Arguments")


def _as_svg(draw: Callable[Arguments, Figure]) -> Callable[Arguments, str]:
    @wraps(draw)
    def drawn(*args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
        text = io.StringIO()
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
            unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            draw(*args, **kwargs).savefig(text, format="svg", metadata=unsigned)
        start, _, body = text.getvalue().partition("<svg")[2].partition(">")
        box = re.findall(r'viewBox="[^"]*"', start)[0]
        return f"<svg {box}>" + re.sub(r'<g id="[^"]*"', "<g", body)  # every plot has the same ids

    return drawn


def _canvas(height_inches: float) -> tuple[Figure, Axes]:
    figure = Figure((_WIDTH_INCHES, height_inches), layout="constrained")
    return figure, figure.add_subplot()


def _plain_logarithm(axes: Axes, which: str) -> None:
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1,) if high > 1000 * low else (1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _legend(figure: Figure, axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    distinct = dict(zip(reversed(labels), reversed(handles), strict=True))
    names = list(dict.fromkeys(labels))
    figure.legend([distinct[name] for name in names], names, loc="outside right upper")


def _short(name: str) -> str:
    """The end of a layer's name tells more than its start."""
    text = spelled(name)
    return text if len(text) <= _LONGEST_NAME else "\N{HORIZONTAL ELLIPSIS}" + text[1 - _LONGEST_NAME :]


def _roofs(axes: Axes, rooflines: Sequence[Roofline]) -> None:
    bytes_per_us, peaks = rooflines[0].peak_bytes_per_us, {each.peak_flops_per_us for each in rooflines}
    reach = [*(each.intensity for each in rooflines), *(peak / bytes_per_us for peak in peaks)]
    left, right = min(reach) / 4, max(reach) * 4
    for peak in sorted(peaks):
        ridge = peak / bytes_per_us
        axes.plot([ridge, right], [peak / 1e6] * 2, color=_INK, linewidth=1.2)
        axes.annotate(
            scaled(1e6 * peak, "FLOP/s"), (right, peak / 1e6), (-2, 3), textcoords="offset points", ha="right"
        )
    slope = [left * bytes_per_us / 1e6, max(peaks) / 1e6]
    memory = f"memory, {scaled(1e6 * bytes_per_us, 'B/s')}"
    axes.plot(
        [left, max(peaks) / bytes_per_us], slope, color=_INK, linestyle="--", linewidth=1.2, label=memory
    )
    axes.set(xlim=(left, right), xlabel="FLOP for each byte moved", ylabel="TFLOP/s", ymargin=0.12)
    _plain_logarithm(axes, "x")
    _plain_logarithm(axes, "y")
    axes.grid()


def _dot(axes: Axes, account: Account, roofline: Roofline, area: float, name: str, mark: str) -> None:
    family, at = account.ranked.family, (roofline.intensity, roofline.flops / account.time_us / 1e6)
    axes.scatter(
        *at, s=area, c=COLOURS[family], marker=_MARKERS[family], edgecolors="white", zorder=3, label=name
    )
    if mark:
        axes.annotate(mark, at, (area**0.5 / 2 + 2, -3), textcoords="offset points", fontweight="bold")


@_as_svg
def candidate_roofline(explanation: Explanation) -> Figure:
    """The best of each family, at the work that it really does."""
    figure, axes = _canvas(3.8)
    best = {each.ranked.family: each for each in reversed(explanation.accounts)}
    shown = sorted(best.values(), key=lambda each: each.place)
    for each in shown:
        _dot(axes, each, each.roofline, 70, each.ranked.id, "" if each.place else "chosen")
    _roofs(axes, [each.roofline for each in shown])
    _legend(figure, axes)
    return figure


@_as_svg
def layer_roofline(ranking: Sequence[tuple[int, Explanation]]) -> Figure:
    """Every layer at its useful work, with an area that follows its share of the time."""
    figure, axes = _canvas(4.2)
    most_us = total_us([ranking[0][1]])
    marked: list[NDArray[np.float64]] = []
    for place, (number, each) in enumerate(ranking):
        area, mark = 30 + 130 * total_us([each]) / most_us, ""
        at = np.log10([each.roofline.intensity, each.roofline.flops / each.chosen.time_us])
        if place < _LABELLED_LAYERS and all((abs(at - other) > _LABEL_DECADES).any() for other in marked):
            mark = f"#{number}"
            marked.append(at)
        _dot(axes, each.chosen, each.roofline, area, each.chosen.ranked.family, mark)
    _roofs(axes, [each.roofline for _, each in ranking])
    _legend(figure, axes)
    return figure


def _bars(
    names: Sequence[str], accounts: Sequence[Account], times_us: Sequence[float]
) -> tuple[Figure, Axes]:
    figure, axes = _canvas(0.8 + 0.25 * max(len(names), 4))
    for place, (each, time_us) in enumerate(zip(accounts, times_us, strict=True)):
        axes.barh(place, time_us, 0.7, color=COLOURS[each.ranked.family], label=each.ranked.family)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    figures = axes.secondary_yaxis("right")
    figures.set_yticks(range(len(names)), [f"{microseconds(time_us)} us" for time_us in times_us])
    figures.tick_params(length=0)
    figures.spines["right"].set_visible(False)
    return figure, axes


@_as_svg
def candidate_bars(shown: Sequence[Account]) -> Figure:
    times_us = [each.ranked.predicted_us for each in shown]
    figure, axes = _bars([each.ranked.id for each in shown], shown, times_us)
    for place, each in enumerate(shown):
        if each.ranked.interval_us:
            axes.plot(each.ranked.interval_us, [place] * 2, color=_INK, linewidth=1, label="90% interval")
        if each.measured_us:
            axes.plot(each.measured_us, place, "o", color=_INK, markerfacecolor="white", label="measured")
    floor_us = shown[0].explanation.roofline.floor_us
    axes.axvline(floor_us, color=_INK, linestyle=":", label="the problem's floor")
    axes.set_xlabel("predicted time, us")
    if max(times_us) > 30 * min(times_us):
        axes.set_xlim(left=min(times_us) / 10)
        axes.set(xscale="log", xlabel="predicted time, us (logarithmic)")
        axes.set_xlim(right=1.5 * axes.dataLim.x1)
        _plain_logarithm(axes, "x")
    _legend(figure, axes)
    return figure


@_as_svg
def layer_bars(ranking: Sequence[tuple[int, Explanation]]) -> Figure:
    names = [f"{_short(each.layer.name)} #{number}" for number, each in ranking]
    layers = [each for _, each in ranking]
    figure, axes = _bars(names, [each.chosen for each in layers], [total_us([each]) for each in layers])
    floors_us = [each.layer.count * each.roofline.floor_us for each in layers]
    axes.plot(floors_us, range(len(layers)), "|", color=_INK, markersize=13, markeredgewidth=2, label="floor")
    axes.set_xlabel("time of all its calls, us")
    _legend(figure, axes)
    return figure


@_as_svg
def crossover(series: Series) -> Figure:
    """The best time of each algorithm at each step."""
    figure, axes = _canvas(4.2)
    points = series.points
    curves: dict[str, dict[str, list[float]]] = {family: {} for family in FAMILIES}
    for step, point in enumerate(points):
        for each in reversed(point.explanation.accounts):  # so that an algorithm's best comes last
            curve = curves[each.ranked.family].setdefault(each.algorithm, [np.nan] * len(points))
            curve[step] = each.ranked.predicted_us
    for family, algorithms in curves.items():
        for (name, curve), dashes in zip(sorted(algorithms.items(), key=_by_median), cycle(_DASHES)):
            axes.plot(
                curve, color=COLOURS[family], linestyle=dashes, marker=_MARKERS[family], ms=3.5, label=name
            )
    axes.plot(
        [each.explanation.roofline.floor_us for each in points], color=_FAINT, linewidth=1, label="floor"
    )
    for step, point in enumerate(points):
        chosen = point.explanation.chosen
        if chosen.measured_us:
            axes.plot(step, chosen.measured_us, "o", color=_INK, mfc="white", label="the choice, measured")
        if step and (former := points[step - 1].explanation.chosen).ranked.id != chosen.ranked.id:
            if former.algorithm == chosen.algorithm:
                axes.axvline(step - 0.5, color=_FAINT, linestyle=":", label="another configuration wins")
            else:
                axes.axvline(step - 0.5, color=_INK, linewidth=1, label="another algorithm wins")
    ticks = range(0, len(points), ceil_div(len(points), _MOST_TICKS))
    axes.set_xticks(ticks, [value_text(next(iter(points[step].changes.values()))) for step in ticks])
    axes.set(xlabel=series.axis, ylabel="predicted time, us")
    _plain_logarithm(axes, "y")
    axes.grid(axis="y")
    _legend(figure, axes)
    return figure


def _by_median(curve: tuple[str, list[float]]) -> float:
    return float(np.nanmedian(curve[1]))
