"""The forest gives LightGBM's own predictions and SHAP values."""

from dataclasses import replace

import lightgbm
import numpy as np
import pytest

from algosel.model.choice import arrays
from algosel.model.choice.forest import Forest, from_lightgbm, join
from algosel.model.explanation import shap

PARAMETERS = {"verbosity": -1, "num_threads": 1, "use_missing": False, "min_data_in_leaf": 2}
NAMES = [f"Column_{index}" for index in range(4)]


@pytest.fixture(scope="module")
def rows():
    random = np.random.default_rng(0)
    drawn = random.normal(size=(400, 4)) * [1, 1e9, 1e-6, 2]
    drawn[:, 3] = drawn[:, 3].round()
    return drawn.astype(np.float32)


@pytest.fixture(scope="module")
def boosters(rows):
    """Deep and lopsided, shallow and short, and one that cannot split at all."""
    smooth = np.sin(rows[:, 0]) + (rows[:, 1] > 0) * rows[:, 3] + rows[:, 2] * 1e6
    return [
        lightgbm.train({**PARAMETERS, "num_leaves": leaves}, lightgbm.Dataset(rows, targets), trees)
        for targets, leaves, trees in (
            (smooth, 40, 30),
            (rows[:, 3].copy(), 3, 5),
            (np.full(len(rows), 2.5), 3, 5),
        )
    ]


@pytest.fixture(scope="module")
def forest(boosters):
    return join([[from_lightgbm([each.model_to_string()], NAMES)] for each in boosters]).checked()


def test_each_row_gets_its_own_ensembles_prediction(rows, boosters, forest):
    ensembles = np.arange(len(rows)) % 4
    expected = np.array([*(booster.predict(rows, num_threads=1) for booster in boosters), 0 * ensembles])
    np.testing.assert_allclose(forest.predict(rows, ensembles), ensembles.choose(expected), atol=1e-6)


@pytest.mark.parametrize("towards", [-np.inf, None, np.inf])
def test_values_at_and_beside_every_threshold_go_lightgbms_way(rows, boosters, forest, towards):
    splits = np.flatnonzero(forest.step)
    values = forest.number[splits]
    if towards:
        values = np.nextafter(values, np.float32(towards))
    probes = np.resize(rows, (len(splits), rows.shape[1]))
    probes[np.arange(len(splits)), forest.feature[splits]] = values
    predicted = forest.predict(probes, np.zeros(len(probes), np.intp))
    np.testing.assert_allclose(predicted, boosters[0].predict(probes, num_threads=1), atol=1e-6)


def test_a_slice_of_trees_is_lightgbms_range_of_iterations(rows, boosters, forest):
    expected = boosters[0].predict(rows, start_iteration=7, num_iteration=9, num_threads=1)
    predicted = forest.predict(rows, np.zeros(len(rows), np.intp), slice(7, 16))
    np.testing.assert_allclose(predicted, expected, atol=1e-6)


def test_features_may_move_and_a_lost_one_breaks_only_the_ensembles_that_use_it(rows, forest):
    ensembles = np.arange(len(rows)) % 2
    moved, broken = forest.reading([3, 2, 1, 0])
    assert not broken
    np.testing.assert_array_equal(moved.predict(rows[:, ::-1], ensembles), forest.predict(rows, ensembles))
    assert forest.reading([None, 1, 2, 3])[1] == {0}
    assert forest.reading([0, 1, 2, None])[1] == {0, 1}


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("roots", lambda roots: roots + 10**6),
        ("step", lambda step: step + np.uint8(1)),
        ("feature", lambda feature: feature[1:]),
        ("number", lambda number: number * np.float32(np.nan)),
    ],
)
def test_arrays_that_are_no_forest_are_refused(forest, name, spoil):
    with pytest.raises(ValueError, match=r"^its? "):
        replace(forest, **{name: spoil(getattr(forest, name))}).checked()


def test_joined_forests_add_up_stage_by_stage(rows, forest):
    large, small = replace(forest.only(0), coarse_trees=7), replace(forest.only(1), coarse_trees=5)
    joined, first = join([[large, small], [small]]), np.zeros(len(rows), np.intp)
    early, late = large.predict(rows, first, slice(7)), large.predict(rows, first, slice(7, None))
    assert joined.coarse_trees == 12
    np.testing.assert_allclose(joined.predict(rows, first, slice(12)), early + small.predict(rows, first))
    np.testing.assert_allclose(joined.predict(rows, first, slice(12, None)), late)
    np.testing.assert_allclose(joined.predict(rows, first + 1), small.predict(rows, first))
    assert joined.reading([None, 1, 2, 3])[1] == {0}


def test_the_extremes_of_float32_and_all_256_features_are_compared_as_numbers():
    limits = np.finfo(np.float32)
    edges = [limits.min, -1.0, -limits.tiny, -0.0, 0.0, limits.tiny, 1.0, limits.max]
    values = np.array([-np.inf, *edges, np.inf], np.float32)
    for feature in (0, 127, 128, 255):
        probes = np.full((len(values), 256), 0.5, np.float32)
        probes[:, feature] = values
        for threshold in edges:
            step, read = np.array([[0, 1, 0, 0], [0, feature, 0, 0]], np.uint8)
            number = np.array([0, threshold, -1, 1], np.float32)
            stump = Forest(np.array([[1]]), step, read, number, np.ones(4, np.uint32), 3, 0)
            found = stump.predict(probes, np.zeros(len(values), np.intp))
            assert found.tolist() == np.where(values > threshold, 1, -1).tolist()


@pytest.mark.parametrize("ensemble", range(3))
@pytest.mark.parametrize("trees", [3, None])
def test_shap_values_are_lightgbms(rows, boosters, forest, ensemble, trees):
    expected = boosters[ensemble].predict(rows[:8], num_iteration=trees, pred_contrib=True, num_threads=1)
    found = [shap.values(forest.only(ensemble), slice(trees), row) for row in rows[:8]]
    np.testing.assert_allclose(found, expected[:, :-1], atol=1e-6)


@pytest.mark.parametrize("scale", [1, 1000])
def test_a_file_keeps_every_threshold_and_count_and_rounds_only_the_leaves(forest, scale):
    forest = replace(forest, number=forest.number * np.float32(scale))
    read = arrays.forest(arrays.of_forest(forest, "forward"), "forward", 0, counted=True)
    for name in ("roots", "step", "feature", "count", "number"):
        np.testing.assert_array_equal(getattr(read, name), getattr(forest.rounded(), name))
    np.testing.assert_array_equal(read.number[read.step > 0], forest.number[forest.step > 0])
    np.testing.assert_allclose(read.number, forest.number, atol=5e-5, rtol=1e-7)
