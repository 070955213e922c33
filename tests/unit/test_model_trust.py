"""When a model says that it should not be trusted: for unfamiliar shapes, and once the code has changed."""

from dataclasses import replace
from unittest import mock

import pytest

from algosel import measurements
from algosel.algorithms import registry, revisions
from algosel.algorithms.contract import INPUT_GRAD_2D
from algosel.device import H100
from algosel.model.choice import staleness, store
from algosel.model.choice.novelty import Seen
from algosel.model.training import trainer
from algosel.model.training.samples import collect
from algosel.problem import Problem
from tests.support import toy_gpu

USUAL = {"n": 8, "c": 64, "h": 56, "w": 56, "k": 64, "r": 3, "s": 3}
SEEN = Seen.of(
    Problem(**USUAL | change) for change in ({}, {"n": 256}, {"c": 2048, "k": 2048}, {"h": 512, "w": 512})
)


@pytest.mark.parametrize("change", [{}, {"n": 12, "c": 96, "h": 40}, {"bias": True, "padding": 1}])
def test_a_shape_like_those_in_training_is_not_flagged(change):
    assert SEEN.novelty(Problem(**USUAL | change)) == ()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"precision": "bf16"}, "no bf16 problem in nchw"),
        ({"layout": "nhwc"}, "no fp32 problem in nhwc"),
        ({"n": 4000}, "the batch size, 4,000, is outside the model's training data (8 to 256)"),
        ({"c": 3}, "channels in a group, 3,"),
        ({"r": 11}, "filter height, 11,"),
        ({"n": 64, "c": 512}, "combines sizes"),
        ({"d": 16}, "image depth, 16,"),
        ({"direction": "weight_grad"}, "no problem of the direction weight_grad"),
    ],
)
def test_an_unfamiliar_shape_is_flagged_with_its_reason(change, reason):
    assert reason in SEEN.novelty(Problem(**USUAL | change))[0]


def test_an_epilogue_makes_no_problem_unfamiliar():
    assert not SEEN.novelty(Problem(**USUAL, residual=True, activation="hardswish"))


def test_a_layer_is_known_in_every_mode_and_by_its_depth_too():
    assert SEEN.has_layer(Problem(**USUAL | {"n": 3, "precision": "bf16", "direction": "input_grad"}))
    assert not SEEN.has_layer(Problem(**USUAL, d=2)) and not SEEN.has_layer(Problem(**USUAL, padding=1))


def test_the_only_neighbour_among_thousands_of_problems_is_found():
    small = [Problem(**USUAL | {"n": 1, "c": c, "k": k}) for c in range(1, 101) for k in range(1, 101)]
    lone = [Problem(**USUAL | {"n": 64, "c": c, "k": k}) for c, k in ((1, 4000), (4000, 1), (4000, 4000))]
    seen = Seen.of(small + lone)
    assert [seen.novelty(each) for each in lone] == [(), (), ()]
    assert "combines sizes" in seen.novelty(Problem(**USUAL | {"n": 64}))[0]


@pytest.fixture(autouse=True)
def fresh():
    yield
    staleness._estimates.cache_clear()


def real_rows(**changes):
    problem = Problem(**USUAL, precision="fp16", layout="nhwc")
    return [
        measurements.Measurement(
            problem=problem,
            candidate=each.id,
            family=each.family,
            status="ok",
            time_us=each.cost.time_us,
            full=True,
            fingerprint=changes.get(each.algorithm.name) or revisions.fingerprint(each.algorithm, "cuda"),
        )
        for each in registry.candidates(problem, H100)[0]
    ]


@pytest.fixture
def description(tmp_path):
    samples = collect(measurements.read(toy_gpu.write(tmp_path, real_rows()))).samples
    return trainer.adapt(samples, H100, None).model().description


def test_a_raised_revision_outdates_that_algorithm_alone(description, monkeypatch):
    assert staleness.changed(description, H100) == ()
    winograd = next(each for each in registry.ALGORITHMS["cuda"] if each.name == "winograd")
    monkeypatch.setattr(type(winograd), "revision", winograd.revision + 1)
    assert staleness.changed(description, H100) == ("winograd",)


@pytest.mark.parametrize("kind", ["cuda", "cpu"])
def test_the_probes_reach_every_algorithms_estimate(kind):
    reached = {key.split()[0] for key, total in staleness.estimates(kind).items() if total}
    assert reached == {each.name for each in registry.ALGORITHMS[kind]}


def test_a_changed_estimate_and_a_new_algorithm_are_noticed(tmp_path):
    class Newer(toy_gpu.Direct):
        name = "direct_newer"

    with toy_gpu.registered():
        trainer.train([toy_gpu.write(tmp_path / "data", toy_gpu.measure(toy_gpu.problems(1, 0)))], tmp_path)
        trained = store.load(tmp_path).description
        assert staleness.changed(trained, H100) == ()
        registry.ALGORITHMS["cuda"] += (Newer(),)
        with mock.patch.object(toy_gpu.Winograd, "flops_per_us", 5e6):
            assert staleness.changed(trained, H100) == ("winograd", "direct_newer")
            assert staleness.changed(replace(trained, kernels={}), H100) == tuple(
                revisions.fingerprints("cuda")
            )  # format 1


def test_a_model_trained_on_measurements_of_older_kernels_predates_them_too(tmp_path):
    with pytest.warns(RuntimeWarning, match="predate today's winograd;"):
        card = trainer.train([toy_gpu.write(tmp_path / "data", real_rows(winograd="0ld"))], tmp_path)
    assert staleness.changed(store.load(tmp_path).description, H100) == card.outdated == ("winograd",)


def test_an_algorithm_of_a_direction_that_the_model_never_learned_does_not_outdate_it(
    description, monkeypatch
):
    class Gradient(toy_gpu.Direct):
        name, scope = "direct_newer_dgrad", INPUT_GRAD_2D

    monkeypatch.setitem(registry.ALGORITHMS, "cuda", (*registry.ALGORITHMS["cuda"], Gradient()))
    assert description.directions == ("forward",) and staleness.changed(description, H100) == ()
