"""The datasets and models that ship."""

import pytest

import algosel
from algosel import measurements, workloads
from algosel.algorithms.registry import ALGORITHMS
from algosel.model.choice import lookup
from algosel.resources import data_folder


@pytest.fixture(params=["h100", "h200", "cpu"], scope="module")
def dataset(request):
    return measurements.read(data_folder("datasets") / request.param)


def test_the_dataset_holds_no_fault_and_no_layer_of_the_scoreboard(dataset):
    assert set(dataset.table["status"]) == {"ok", "cut"}
    problems = dataset.table.drop_duplicates(measurements.PROBLEM_COLUMNS).itertuples()
    measured = {workloads.layer_key(measurements.problem_of(row)) for row in problems}
    assert measured.isdisjoint(workloads.layer_keys(workloads.load("scoreboard")))


def test_the_model_knows_every_algorithm(dataset):
    model = lookup.find(dataset.device, data_folder("models") / dataset.device.key)
    known = {each.name for each in model.description.algorithms}
    assert known == {each.name for each in ALGORITHMS[dataset.device.kind]}


def test_the_shipped_model_chooses_by_default(dataset):
    problem = algosel.Problem(n=8, c=64, h=56, w=56, k=64, r=3, s=3, padding=1)
    assert algosel.explain(problem, device=dataset.device.key).source == "model"
