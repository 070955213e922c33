"""The datasets and models that ship."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import algosel
from algosel import measurements, selection, workloads
from algosel.algorithms.registry import in_direction
from algosel.model.choice import staleness, store
from algosel.model.training import evaluation
from algosel.model.training.samples import collect
from algosel.problem import DIRECTIONS
from algosel.problem.fields import COLUMNS, problem_of
from algosel.resources import data_folder

DATASETS, MODELS = data_folder("datasets"), data_folder("models")
RESULTS = Path(__file__).parents[2] / "docs" / "results"

each_device = pytest.mark.parametrize("key", ["h100", "h200", "cpu"])
each_model = pytest.mark.parametrize("key", ["h100", "h100-portable", "h200", "cpu"])


def channels(problem):
    return problem.c << 32 | problem.k


@pytest.mark.parametrize(
    "key", ["h100", "h100-gradient-sample", "h100-portable", "h100-targeted", "h200", "h200-targeted", "cpu"]
)
def test_the_dataset_holds_no_fault_and_no_layer_of_the_scoreboard(key):
    scoreboard = workloads.load("scoreboard")
    suspects = pa.array({channels(each.problem) for each in scoreboard})
    paths = list((DATASETS / key).glob("*.parquet"))
    assert paths
    for table in map(pq.read_table, paths):
        assert set(table["status"].unique().to_pylist()) <= {"ok", "cut"}
        # Building every problem would take long, and other numbers of channels make another layer.
        own = pc.add(pc.shift_left(table["c"].cast(pa.int64()), 32), table["k"])
        columns = [name for name in COLUMNS if name in table.column_names]
        rows = table.filter(pc.is_in(own, suspects)).group_by(columns).aggregate([]).to_pylist()
        measured = {workloads.layer_key(problem_of(row)) for row in rows}
        assert measured.isdisjoint(workloads.layer_keys(scoreboard))


@each_model
def test_the_model_knows_every_algorithm_of_its_directions_as_it_is_today(key):
    device, trained = selection.resolve_device(key.partition("-")[0]), store.load(MODELS / key).description
    assert trained.directions == (("forward",) if key == "cpu" else DIRECTIONS)
    for direction in trained.directions:
        learned = {each.name for each in trained.of_direction(direction)}
        ranks = (2,) if key == "cpu" else (2, 3)
        known = {each.name for rank in ranks for each in in_direction(device.kind, direction, rank)}
        assert learned == known
    assert staleness.changed(trained, device) == ()


@each_device
def test_the_shipped_model_chooses_by_default(key):
    problem = algosel.Problem(n=8, c=64, h=56, w=56, k=64, r=3, s=3, padding=1)
    decision = algosel.explain(problem, device=key)
    assert (decision.source, decision.model_folder) == ("model", MODELS / key)


@pytest.mark.parametrize(
    ("key", "name", "count"), [("h100", "h100-unseen", 2969), ("h200", "h200-scoreboard", 890)]
)
def test_the_model_keeps_its_share_on_layers_that_it_never_saw(key, name, count):
    model, samples = store.load(MODELS / key), collect(measurements.read(DATASETS / name)).samples
    assert not any(each.outdated for each in samples)
    unseen = [each for each in samples if not model.has_seen(each.problem)]
    score = evaluation.score(model, unseen).groups["all"].model
    assert score.problems == count and score.mean >= 0.99


@pytest.mark.parametrize("direction", DIRECTIONS[1:])
def test_the_model_keeps_its_share_on_gradients_that_it_never_saw(direction):
    model, dataset = store.load(MODELS / "h100"), measurements.read(DATASETS / "h100-gradients")
    samples = [each for each in collect(dataset).samples if each.problem.direction == direction]
    assert not any(model.has_seen(each.problem) or each.outdated for each in samples)
    score = evaluation.score(model, samples).groups["all"].model
    assert score.problems == len(samples) > 200 and score.mean >= 0.98


@pytest.mark.parametrize("key", ["h100", "h200"])
def test_the_model_keeps_its_share_on_signals_and_volumes_that_it_never_saw(key):
    model, samples = store.load(MODELS / key), collect(measurements.read(DATASETS / f"{key}-ranks")).samples
    assert not any(model.has_seen(each.problem) or each.outdated for each in samples)
    score = evaluation.score(model, samples).groups["all"].model
    assert score.problems == len(samples) > 300 and score.mean >= 0.98


@pytest.mark.parametrize("key", ["h100", "h200"])
@pytest.mark.parametrize(
    "name", ["gradients", "ranks", RESULTS / "other-ranks.csv", RESULTS / "further-layers.csv"]
)
def test_the_model_has_seen_no_layer_of_a_benchmark(name, key):
    model = store.load(MODELS / key)
    assert not [each.name for each in workloads.load(name) if model.has_seen(each.problem)]
