"""What the terminal and the page both say about a decision."""

from collections.abc import Iterator, Sequence

from algosel import backends
from algosel.algorithms.contract import Refusal
from algosel.explanation import matrix_product
from algosel.explanation.account import Account, Explanation, total_us
from algosel.explanation.variation import Series, label
from algosel.units import counted, microseconds, scaled, size

Fact = tuple[str, str]  # a label and its text

_NOTABLE_FACTOR = 0.005
_NEGLIGIBLE_US = 0.01


def origin(explained: Sequence[Explanation], *, in_brief: bool = False) -> Iterator[Fact]:
    device, decisions = explained[0].device, [each.decision for each in explained]
    folder = next((each.model_folder for each in decisions if each.model_folder), None)
    unlearned = (each.problem for each in decisions if not each.model_folder)
    bare = " and ".join(dict.fromkeys("3-D " * (each.rank == 3) + each.direction for each in unlearned))
    lead = "as measured by `algosel tune`, or else " * any(each.source == "measured" for each in decisions)
    if not in_brief:
        yield "Device", f"{device.key} ({device.name})"
    if folder:
        rest = f"; bare estimates for {bare}" * bool(bare)
        yield "Times", f"for {device.key}, " * in_brief + f"{lead}from the model in {folder}{rest}"
    else:
        subject = "" if bare == "forward" else f" of {bare}"
        yield "Times", f"{lead}bare estimates: there is no model{subject} for {device.key}"


def problem(explanation: Explanation) -> str:
    if not explanation.is_product:
        return str(explanation.problem)
    shape = " x ".join(f"{value:,}" for value in matrix_product.sizes(explanation.problem).values())
    return f"a product of {shape}, as {explanation.problem}"


def headline(explanation: Explanation, *, with_bound: bool = True) -> Iterator[Fact]:
    """The problem, the choice, and how far that is from its rival and from the hardware."""
    decision, chosen = explanation.decision, explanation.chosen
    how = {"pinned": " (pinned)", "measured": " (a stored measurement)"}.get(decision.source, "")
    yield "Problem", problem(explanation)
    yield "Chosen", decision.chosen + how
    yield "Time", f"{predicted(chosen)}; {_margin(explanation)}"
    yield "Floor", _floor(explanation)
    if with_bound:
        yield "Bound", bound(chosen)
    if explanation.measurement:
        yield "Measured", cost_of_choice(explanation)
    for caution in decision.cautions:
        yield "Caution", caution


def predicted(account: Account) -> str:
    interval = account.ranked.interval_us
    spread = f" (90%: {microseconds(interval[0])} to {microseconds(interval[1])})" if interval else ""
    return f"{microseconds(account.ranked.predicted_us)} us{spread}"


def _margin(explanation: Explanation) -> str:
    if explanation.runner_up is None:
        return "no other candidate is in the running"
    if explanation.runner_up.ratio < 1:
        return "the runner-up is predicted to be faster, but a measured winner goes first"
    return f"the runner-up takes {_longer(explanation.runner_up.ratio)}"


def _longer(ratio: float) -> str:
    return f"{ratio - 1:.1%} longer" if ratio < 2 else f"{ratio:,.1f} times as long"


def _floor(explanation: Explanation) -> str:
    roofline = explanation.roofline
    if roofline.limit == "compute":
        work = f"{scaled(roofline.flops, 'FLOP')} at {scaled(1e6 * roofline.peak_flops_per_us, 'FLOP/s')}"
    else:
        work = f"{size(roofline.bytes)} at {scaled(1e6 * roofline.peak_bytes_per_us, 'B/s')}"
    if roofline.floor_us < _NEGLIGIBLE_US:
        return f"under {_NEGLIGIBLE_US} us for {work}"
    over = explanation.chosen.time_us / roofline.floor_us
    means = ""
    if over < 1 and roofline.limit == "memory":
        means = ", with the cache's help"
    elif over < 1 and explanation.chosen.ranked.candidate.cost.flops < roofline.flops:
        means = ", by multiplying less"
    return f"{microseconds(roofline.floor_us)} us for {work}; the choice takes {over:,.1f}x that{means}"


def bound(account: Account) -> str:
    latency = "call latency" if backends.of(account.explanation.device).is_host else "launch latency"
    name = latency if account.bound == "latency" else account.bound
    terms = ", ".join(f"{term} {microseconds(time_us)}" for term, time_us in account.terms_us.items())
    return f"by {name} (estimated us: {terms})"


def cost_of_choice(explanation: Explanation) -> str:
    measured = explanation.measurement
    assert measured is not None
    took, timed = f"{microseconds(measured.chosen_us)} us", len(measured.times_us)
    if measured.fastest == measured.chosen:
        return f"{took}, the fastest of {timed} timed: the choice costs nothing"
    lost_us = measured.chosen_us - measured.fastest_us
    return (
        f"{took}; the choice costs {microseconds(lost_us)} us ({lost_us / measured.fastest_us:.1%}) "
        f"over the fastest of {timed} timed, {measured.fastest}"
    )


def measured(account: Account) -> str:
    """The time, or why there is none."""
    measurement = account.explanation.measurement
    if measurement is None:
        return ""
    if account.measured_us is not None:
        return microseconds(account.measured_us)
    status = measurement.results[account.ranked.id].status
    return "not run" if status == "cut" else status


def correction(account: Account, most: int, *, with_baseline: bool = True) -> str:
    """The way from the estimate to the prediction, by the `most` strongest features; "" if there is none."""
    if not account.factors:
        return ""
    first = 0 if with_baseline or len(account.factors) == 1 else 1
    named = [each for each in account.factors[first : 1 + most] if abs(each.factor - 1) >= _NOTABLE_FACTOR]
    parts = [f"{each.text} ({_change(each.factor)})" for each in named]
    estimate_us = account.ranked.candidate.cost.time_us
    rest = account.ranked.predicted_us / estimate_us
    for each in named:
        rest /= each.factor
    if abs(rest - 1) >= _NOTABLE_FACTOR:
        parts.append(f"rest ({_change(rest)})")
    return f"estimate {microseconds(estimate_us)}: {', '.join(parts) or 'the model agrees'}"


def strongest(account: Account) -> str:
    """The shortest form of `correction`: one feature, or the whole model if it is not split."""
    return "".join(f"model: {each.text} ({_change(each.factor)})" for each in account.factors[:2][-1:])


def _change(factor: float) -> str:
    return f"{factor - 1:+.0%}" if factor < 2 else f"x{factor:,.1f}"


def refusals(refused: Sequence[Refusal]) -> list[str]:
    """Algorithms that give the same reason share a sentence."""
    by_reason: dict[str, list[str]] = {}
    for each in refused:
        by_reason.setdefault(each.reason, []).append(each.algorithm)
    return [f"{', '.join(names)}: {reason}" for reason, names in by_reason.items()]


def total(layers: Sequence[Explanation]) -> Iterator[Fact]:
    """Of a network, with every layer counted as often as it runs."""
    calls = sum(each.layer.count for each in layers)
    predicted_us = sum(each.layer.count * each.chosen.ranked.predicted_us for each in layers)
    floor_us = sum(each.layer.count * each.roofline.floor_us for each in layers)
    extent = f"{counted(calls, 'call')} of {counted(len(layers), 'layer')}"
    yield (
        "Total",
        f"{microseconds(predicted_us)} us predicted for {extent}; floor {microseconds(floor_us)} us",
    )
    whole_us = total_us(layers)
    shares = {
        name: total_us([each for each in layers if each.chosen.bound == name]) / whole_us
        for name in layers[0].chosen.terms_us
    }
    yield (
        "Bound",
        "share of the time, by " + ", ".join(f"{name} {share:.0%}" for name, share in shares.items()),
    )
    if best_us := sum(each.layer.count * each.measurement.fastest_us for each in layers if each.measurement):
        cost = f"{microseconds(whole_us - best_us)} us ({whole_us / best_us - 1:.1%})"
        yield "Measured", f"{microseconds(whole_us)} us; the choices cost {cost} over the fastest candidates"
    for caution in shared_cautions(layers):
        yield "Caution", caution


def shared_cautions(layers: Sequence[Explanation]) -> list[str]:
    return [
        text for text in layers[0].decision.cautions if all(text in each.decision.cautions for each in layers)
    ]


def crossovers(series: Series) -> str:
    if not series.crossovers:
        return f"{series.points[0].explanation.decision.chosen} wins throughout"
    between_algorithms = [
        f"{old} to {new} between {label(before.changes)} and {label(after.changes)}"
        for before, after in series.crossovers
        if (old := before.explanation.chosen.algorithm) != (new := after.explanation.chosen.algorithm)
    ]
    count = len(series.crossovers)
    times = f"the winner changes {'once' if count == 1 else counted(count, 'time')}"
    if not between_algorithms:
        return f"{times}, always within {series.points[0].explanation.chosen.algorithm}"
    return f"{times}; the algorithm goes from {', from '.join(between_algorithms)}"


def series_cautions(series: Series) -> Iterator[Fact]:
    shared = shared_cautions([point.explanation for point in series.points])
    yield from (("Caution", text) for text in shared)
    for point in series.points:
        if own := [text for text in point.explanation.decision.cautions if text not in shared]:
            yield "Caution", f"at {label(point.changes)}, {'; '.join(own)}"
