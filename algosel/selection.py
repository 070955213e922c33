"""Ranks the candidates for a problem on a device, and says where the ranking came from."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from algosel import backends
from algosel.algorithms import registry, revisions
from algosel.algorithms.contract import FAMILIES, Candidate, Refusal
from algosel.backends.cuda import driver
from algosel.decision import Decision, Ranked
from algosel.device import KNOWN_GPUS, Device
from algosel.errors import ArgumentError, ArgumentTypeError, RefusedError, warn
from algosel.model.choice import features, lookup, staleness, winners
from algosel.model.choice.predictor import Model, Times
from algosel.problem import Problem, check_choice

# `winograd` and `fft` turn exact zeros into noise of either sign, and spread a NaN over a whole tile.
WITHOUT_TRANSFORMS = ("direct", "unroll_gemm", "implicit_gemm")


def resolve_device(name: str | None) -> Device:
    """From "cpu", "cuda" or a known GPU, which need not be present. None is the GPU if there is one."""
    if name is None:
        name = "cpu" if driver.missing() else "cuda"
    check_choice("device", name, (*backends.BY_KIND, *KNOWN_GPUS))
    return KNOWN_GPUS.get(name) or backends.BY_KIND[name].describe()


def algorithm_names(algorithm: str | Sequence[str] | None) -> tuple[str, ...] | None:
    """The `algorithm` argument, checked, as families and candidate ids."""
    if algorithm is None:
        return None
    names = [algorithm] if isinstance(algorithm, str) else algorithm
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"algorithm must be a string or a list of strings, got {algorithm!r}")
    if not names:
        raise ArgumentError("algorithm is an empty list; pass None to allow all")
    for name in names:
        family_of(name)
    return tuple(dict.fromkeys(map(str, names)))


def inherited(names: Sequence[str], problem: Problem, device: Device) -> tuple[str, ...]:
    """What `names`, which were meant for a forward pass, allow a step of its backward pass.

    An id that is not offered here stands for its family. If nothing is left, the step must still run.
    """
    accepted, _ = registry.candidates(problem, device)
    offered = {each.id for each in accepted} | {each.family for each in accepted}
    nearest = dict.fromkeys(name if name in offered else family_of(name) for name in names)
    return tuple(name for name in nearest if name in offered) or WITHOUT_TRANSFORMS


def choose(
    problem: Problem,
    device: Device,
    *,
    algorithm: str | Sequence[str] | None = None,
    model: lookup.Folder | None = None,
) -> Candidate:
    """`decide(...).best`, without the cost of a ranking, intervals and cautions."""
    choice = _choose(problem, lookup.locate(device, model), algorithm_names(algorithm))
    return choice.accepted[choice.chosen]


def ranking(
    problem: Problem,
    device: Device,
    *,
    algorithm: str | Sequence[str] | None = None,
    model: lookup.Folder | None = None,
) -> list[Candidate]:
    """The candidates of `decide`, in its order, for little more than `choose` costs."""
    choice = _choose(problem, lookup.locate(device, model), algorithm_names(algorithm))
    return [choice.accepted[index] for index in choice.order]


def decide(
    problem: Problem,
    device: Device,
    *,
    algorithm: str | Sequence[str] | None = None,
    model: lookup.Folder | None = None,
) -> Decision:
    """Ranks by the winners and the model in use, which are those of the folder `model` if it is given."""
    names, in_use = algorithm_names(algorithm), lookup.locate(device, model)
    accepted, refused, times_us, measured, chosen = choice = _choose(problem, in_use, names)
    ranker, device = in_use.model_for(problem), in_use.device
    bounds = ranker and ranker.intervals_us(features.signatures(problem, accepted), times_us)
    intervals = list(zip(bounds[0].tolist(), bounds[1].tolist(), strict=True)) if bounds else None
    ranked, times = [], times_us.tolist()
    for index in choice.order:
        each, is_measured = accepted[index], index in measured
        figures = times[index], int(each.cost.workspace_bytes)
        interval = intervals[index] if intervals and not is_measured else None
        ranked.append(Ranked(each.id, each.family, *figures, each, interval, is_measured))
    source = "measured" if chosen in measured else "model" if ranker else "estimate"
    return Decision(
        problem=problem,
        device=device.key,
        source="pinned" if names and len(accepted) == 1 else source,
        candidates=tuple(ranked),
        refused=tuple(refused),
        cautions=_cautions(ranker, problem, device, accepted) if ranker and chosen not in measured else (),
        model_folder=ranker.folder if ranker else None,
        costed_on=device,
    )


class _Choice(NamedTuple):
    accepted: list[Candidate]
    refused: list[Refusal]
    times_us: Times
    measured: Mapping[int, winners.Timing]  # by index into `accepted`
    chosen: int

    @property
    def order(self) -> list[int]:
        return list(dict.fromkeys([self.chosen, *self.times_us.argsort(kind="stable").tolist()]))


def _choose(problem: Problem, in_use: lookup.InUse, names: Sequence[str] | None) -> _Choice:
    model, device = in_use.model_for(problem), in_use.device
    if model and in_use.origin == "borrowed":
        _announce_borrowing(device.name, model.description.device_name)
    accepted, refused = registry.candidates(problem, device)
    if names:
        accepted, refused = _restrict(names, accepted, refused, problem, device)
    if not accepted:
        raise _refused("no algorithm can run", problem, device, refused)

    if model:
        times_us = model.predict_us(problem, device, accepted)
    else:
        times_us = np.array([each.cost.time_us for each in accepted], np.float64)
    timings = in_use.winners.get(problem, ())
    measured = winners.still_true(timings, accepted, revisions.fingerprints(device.kind)) if timings else {}
    for index, timing in measured.items():
        times_us[index] = timing.time_us
    # No prediction outranks the winner. Where that may not run, predictions and the other times compete.
    winner = (index for index, timing in measured.items() if timing == timings[0])
    return _Choice(accepted, refused, times_us, measured, next(winner, int(times_us.argmin())))


def _cautions(
    model: Model, problem: Problem, device: Device, accepted: Sequence[Candidate]
) -> tuple[str, ...]:
    trained, found = model.description, list(model.novelty(problem))
    if trained.device_key != device.key:
        found.append(
            f"the model was trained on {trained.device_name}, not on {device.name}; "
            "`algosel tune` learns this GPU"
        )
    running = {each.algorithm.name for each in accepted}
    if changed := [name for name in staleness.changed(trained, device, problem) if name in running]:
        found.append(f"the model predates today's {', '.join(changed)}; `algosel tune` measures again")
    return tuple(found)


@cache
def _announce_borrowing(borrower: str, lender: str) -> None:
    warn(f"no model ships for {borrower}, so that of {lender} chooses; `algosel tune` learns this GPU")


def family_of(name: str) -> str:
    """An algorithm's name starts with its family, so even a retired id tells which that was."""
    stem, _, config = name.partition(":")
    for family in FAMILIES:
        if name == family or (config and (stem == family or stem.startswith(f"{family}_"))):
            return family
    raise ArgumentError(
        f"algorithm must be a family ({', '.join(FAMILIES)}) or a candidate id from explain; got {name!r}"
    )


def _restrict(
    names: Sequence[str], accepted: list[Candidate], refused: list[Refusal], problem: Problem, device: Device
) -> tuple[list[Candidate], list[Refusal]]:
    """Keeps what `names` ask for. A list may hold names that cannot run, as long as one can."""
    known = {each.id for each in accepted} | set(FAMILIES)
    wanted: set[str] = set()
    reasons: list[Refusal] = []
    for name in names:
        if name in known:
            wanted.add(name)
        elif refusal := _refusal_of_id(name, refused, problem, device):
            reasons.append(refusal)
        else:
            family = family_of(name)
            warn(f"{name} is retired or not offered for {problem}; choosing among the {family} family")
            wanted.add(family)

    kept = [each for each in accepted if each.id in wanted or each.family in wanted]
    if not kept:
        in_families = {each.name for each in registry.ALGORITHMS[device.kind] if each.family in wanted}
        reasons += [each for each in refused if each.algorithm in in_families]
        raise _refused(f"algorithm {', '.join(names)} cannot run", problem, device, reasons)
    running = {each.algorithm.name for each in kept}
    left_out = dict.fromkeys(each.algorithm.name for each in accepted if each.algorithm.name not in running)
    return kept, refused + [Refusal(name, "left out by the `algorithm` option") for name in left_out]


def _refusal_of_id(name: str, refused: list[Refusal], problem: Problem, device: Device) -> Refusal | None:
    """Why a candidate that was not accepted cannot run, or None if there is no such candidate."""
    stem = name.partition(":")[0]
    for refusal in refused:
        if refusal.algorithm == stem:
            return refusal
    for algorithm in registry.in_direction(device.kind, problem.direction, problem.rank):
        for each in algorithm.candidates(problem, device) if algorithm.name == stem else ():
            if each.id == name:
                needed, limit = each.cost.workspace_bytes, device.workspace_limit
                return Refusal(name, f"needs {needed:,} bytes of workspace, over the limit of {limit:,}")
    return None


def _refused(what: str, problem: Problem, device: Device, reasons: Sequence[Refusal]) -> RefusedError:
    details = "".join(f"\n  {each.algorithm}: {each.reason}." for each in dict.fromkeys(reasons))
    return RefusedError(f"{what} {problem} on {device.key}:{details}")
