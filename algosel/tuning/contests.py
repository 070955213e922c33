"""From the measurements of a workload to its winners, and what those gain."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from algosel import files
from algosel.algorithms import registry, revisions
from algosel.device import Device
from algosel.errors import FileError, warn
from algosel.measurements import Dataset
from algosel.model.choice import lookup, winners
from algosel.model.choice.winners import Timing
from algosel.problem import Problem
from algosel.problem.fields import row_of
from algosel.tuning.outcome import Gain

Timings = dict[Problem, tuple[Timing, ...]]  # fastest first


def store(dataset: Dataset, problems: Sequence[Problem], device: Device) -> Timings:
    """Adds to this machine's winners. Returns the timings of the problems that now have one."""
    found = dict(_decided(dataset, problems, device))
    if found:
        text = winners.Winners(device.key, _earlier(device) | found).to_json()
        files.write(lookup.tuned_folder(device), {winners.FILE: text.encode()})
    return found


def gain(found: Timings, counts: Mapping[Problem, int], in_use: lookup.InUse) -> Gain | None:
    """Over the model's own choices, whatever winners were stored before. Both sides are measured times."""
    pairs = [
        (counts[problem] * chosen.time_us, counts[problem] * timings[0].time_us)
        for problem, timings in found.items()
        if (chosen := {each.id: each for each in timings}.get(_models_choice(problem, in_use)))
    ]
    if not pairs:
        return None
    model_us, winners_us = (round(sum(each), 3) for each in zip(*pairs, strict=True))
    return Gain(len(pairs), sum(new_us < old_us for old_us, new_us in pairs), model_us, winners_us)


def _models_choice(problem: Problem, in_use: lookup.InUse) -> str:
    model, candidates = in_use.model_for(problem), registry.candidates(problem, in_use.device)[0]
    estimates_us = [each.cost.time_us for each in candidates]
    times_us = model.predict_us(problem, in_use.device, candidates) if model else estimates_us
    return candidates[int(np.argmin(times_us))].id


def _earlier(device: Device) -> Timings:
    path, fingerprints = lookup.tuned_folder(device) / winners.FILE, revisions.fingerprints(device.kind)
    try:
        stored = winners.read(path) if path.exists() else None
    except FileError as error:
        warn(f"replacing the measured winners: {error}")
        return {}
    timings = stored.timings if stored and stored.device_key == device.key else {}
    return {problem: each for problem, each in timings.items() if each[0].is_current(fingerprints)}


def _decided(
    dataset: Dataset, problems: Sequence[Problem], device: Device
) -> Iterator[tuple[Problem, tuple[Timing, ...]]]:
    """A winner needs a result for every candidate, if only that it was too hopeless to run.

    A failure that may pass is none: a shortage of memory would leave a slow candidate as the winner.
    """
    table, fingerprints = dataset.table, revisions.fingerprints(device.kind)
    rows_of = dataset.rows_by_problem()
    ids, statuses, times_us = (table[name].to_numpy() for name in ("candidate", "status", "time_us"))
    retry = table["retry"].to_numpy()
    for problem in problems:
        rows = {ids[row]: row for row in rows_of.get(row_of(problem), ()) if not retry[row]}
        candidates = registry.candidates(problem, device)[0] if rows else []
        if not all(each.id in rows for each in candidates):
            continue
        timings = []
        for each in candidates:
            if statuses[row := rows[each.id]] in ("ok", "cut") and times_us[row] > 0:
                time_us, size_bytes = round(float(times_us[row]), 3), int(each.cost.workspace_bytes)
                timings.append(Timing(each.id, time_us, size_bytes, fingerprints[each.algorithm.name]))
        if timings:
            yield problem, tuple(sorted(timings, key=lambda each: each.time_us))
