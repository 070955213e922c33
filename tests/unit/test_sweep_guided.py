"""Sweeps that a model guides."""

import json
import math
from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest

from algosel import cli, measurements
from algosel.algorithms import registry, revisions
from algosel.backends import cpu
from algosel.device import H100
from algosel.measurements import Manifest, Measurement
from algosel.problem import Problem
from algosel.resources import data_folder
from algosel.sweep import runner as sweep
from algosel.sweep import triage
from algosel.sweep.intake import JobSource, Wanted
from algosel.sweep.stored import StoredRows
from algosel.sweep.summary import Summary
from algosel.workloads import sampler
from tests.support.toy_cpu import Toy, candidates_of

PROBLEMS = [Problem(n=n, c=2, h=5, w=5, k=2, r=3, s=3) for n in range(1, 501)]
TOY = Toy("toy", "1.0", "1.1", "1.5", "3.0", "20.0")


def by_name(problem, device, candidates):
    return [float(each.config.id) for each in candidates]


def by_estimate(problem, device, candidates):
    return [each.cost.time_us for each in candidates]


def shortlists(toy, novelty=None):
    return [triage.shortlist(each, H100, candidates_of(toy), by_name, novelty) for each in PROBLEMS]


def test_contenders_are_always_chosen_and_others_now_and_then():
    found = shortlists(TOY)
    counts = Counter(index for each in found for index in each.chosen)
    assert counts[0] == counts[1] == 500 > counts[2] > counts[3] > counts[4] == 0
    assert not any(each.is_too_clear for each in found)
    assert [each.chosen for each in shortlists(TOY)] == [each.chosen for each in found]
    assert 90 < sum(1 in each.chosen for each in shortlists(Toy("toy", "1.0", "9.0"))) < 160
    assert all(2 in each.chosen for each in shortlists(TOY, lambda problem: ("too large",)))


def test_most_clear_winners_are_taken_for_granted_unless_the_shape_is_novel():
    clear = Toy("toy", "1.0", "2.0")
    assert 360 < sum(each.is_too_clear for each in shortlists(clear)) < 440
    assert not any(each.is_too_clear for each in shortlists(clear, lambda problem: True))


def test_slow_problems_are_thinned_in_proportion():
    assert not any(each.is_too_slow for each in shortlists(Toy("toy", "900", "901")))
    assert 345 < sum(each.is_too_slow for each in shortlists(Toy("toy", "4000", "4001"))) < 405


def test_a_guided_sweeps_full_share_lies_within_the_usual_one():
    full = [each for each in PROBLEMS if triage.is_timed_in_full(each, guided=True)]
    assert 3 < len(full) < 20
    assert all(map(triage.is_timed_in_full, full))


def test_a_guided_sweep_resumes_and_an_unguided_one_measures_what_it_skipped(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.ALGORITHMS, "cpu", (TOY,))
    full = next(each for each in PROBLEMS if triage.is_timed_in_full(each, guided=True))
    problems = [full, *(each for each in PROBLEMS[:8] if not triage.is_timed_in_full(each, guided=True))]
    first = sweep.run(tmp_path, cpu.describe(), workload=problems, guide=by_name)
    table = measurements.read(tmp_path).table
    assert set(table["status"]) == {"ok"}
    assert list(table["n"][table["candidate"] == "toy:20.0"]) == [full.n]
    assert list(table["n"][table["full"]]) == [full.n] * 5
    assert first.skipped == 5 * len(problems) - len(table) > 0

    assert sweep.run(tmp_path, cpu.describe(), workload=problems, guide=by_name).measured == 0
    assert sweep.run(tmp_path, cpu.describe(), workload=problems).measured == first.skipped


def test_the_command_takes_its_guide_from_a_model(tmp_path, capsys):
    (tmp_path / "layers.csv").write_text("c,h,w,k,r,s\n16,12,12,16,3,3\n")
    arguments = ["sweep", "--device", "cpu", "--workload", str(tmp_path / "layers.csv"), "--json"]
    assert cli.run([*arguments, "--model", str(tmp_path / "none"), "--out", str(tmp_path / "out")]) == 1
    assert not (tmp_path / "out").exists()
    model = str(data_folder("models") / "cpu")
    assert cli.run([*arguments, "--model", model, "--out", str(tmp_path / "out")]) == 0
    offered, _ = registry.candidates(Problem(n=1, c=16, h=12, w=12, k=16, r=3, s=3), cpu.describe())
    assert 0 < json.loads(capsys.readouterr().out)["measured"] < len(offered)


@pytest.fixture
def folder(tmp_path):
    """Two candidates of each of 30 problems. One row of the seventh is of a kernel that has changed since."""
    problems = list(islice(sampler.sample(H100, seed=5), 30))
    rows = [
        Measurement(
            problem=problem, candidate=each.id, family=each.family, status="ok", time_us=5.0, full=False,
            fingerprint=revisions.fingerprint(each.algorithm, "cuda"),
        )
        for problem in problems
        for each in registry.candidates(problem, H100)[0][:2]
    ]  # fmt: skip
    outdated = replace(next(row for row in rows if row.problem == problems[6]), fingerprint="earlier")
    not_run = replace(rows[0], status="cut", time_us=math.nan, fingerprint="older")
    measurements.create(tmp_path, Manifest(device=H100, driver="none", method="made up"))
    measurements.append(tmp_path, [*rows, outdated, not_run])
    return tmp_path, problems, outdated


def jobs_of(folder, guide, count):
    summary = Summary("h100", H100.name, str(folder))
    source = JobSource(H100, Wanted(guide=guide, seed=5), StoredRows(folder), summary)
    return list(islice(filter(None, iter(lambda: source.take(jobs_waiting=100), "never")), count))


def test_a_guided_sample_renews_changed_rows_and_then_draws_new_problems(folder):
    path, problems, outdated = folder
    first, *rest = jobs_of(path, by_estimate, 20)
    assert (first.problem, first.outdated) == (outdated.problem, {outdated.candidate})
    assert outdated.candidate in [entry.candidate.id for entry in first.entries]
    assert {job.problem for job in rest}.isdisjoint(problems)


def test_an_unguided_sample_first_completes_the_stored_problems(folder):
    path, problems, _ = folder
    incomplete = {each for each in problems if len(registry.candidates(each, H100)[0]) > 2}
    jobs = jobs_of(path, None, 31)
    assert incomplete <= {job.problem for job in jobs}
    assert len({job.problem for job in jobs}) == 31
