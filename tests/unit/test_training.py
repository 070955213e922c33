"""Training, validation and the model card, on invented algorithms whose true times are known."""

import gzip
import json
import math
import runpy
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import lightgbm
import numpy as np
import pytest

from algosel import measurements, selection
from algosel.algorithms import registry
from algosel.cli import run
from algosel.errors import FileError
from algosel.model.choice import arrays, staleness, store
from algosel.model.choice.predictor import Inputs
from algosel.model.training import evaluation, trainer
from algosel.model.training.samples import collect
from algosel.problem import Problem
from algosel.workloads import layer_key
from tests.support import toy_gpu
from tests.support.toy_gpu import DEVICE, SAMPLE_MODEL, measure, problems, true_us, write


@pytest.fixture(scope="module", autouse=True)
def toy_algorithms():
    with toy_gpu.registered():
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """From a sweep that cut short or skipped most of the losers."""
    folder = tmp_path_factory.mktemp("trained")
    rows = measure(problems(150, seed=0), cut_over=1.5, skip_over=2)
    card = trainer.train([write(folder / "data", rows)], folder / "model")
    return card, store.load(folder / "model")


@pytest.fixture(scope="module")
def unseen(trained):
    """(predicted, true, estimated) times of the candidates of new problems."""
    times = []
    for problem in problems(100, seed=1):
        offered = registry.candidates(problem, DEVICE)[0]
        truth = np.array([(true_us(problem, each), each.cost.time_us) for each in offered]).T
        times.append((trained[1].predict_us(problem, DEVICE, offered), *truth))
    return times


def assert_lightgbm_agrees(model):
    path = model.folder.parent / "lightgbm.json.gz"
    with mock.patch("sys.argv", ["", str(model.folder), str(path)]):
        runpy.run_path(str(Path(__file__).parents[2] / "examples/to_lightgbm.py"), run_name="__main__")
    texts = json.loads(gzip.decompress(path.read_bytes()))
    for problem in problems(2, seed=2):
        offered = registry.candidates(problem, DEVICE)[0]
        inputs = Inputs.of(problem, DEVICE, offered)
        shortlist = model.walk(inputs)[1]
        assert 0 < len(shortlist) < len(offered)
        expected = []
        for index, each in enumerate(offered):
            correction = model.offset(inputs.signatures[index])
            for stage, text in texts[each.family]:
                booster = lightgbm.Booster(model_str=text)
                if stage == 0 or index in shortlist:
                    correction += booster.predict(inputs.rows[[index]], num_threads=1)[0]
            expected.append(each.cost.time_us * math.exp(correction))
        np.testing.assert_allclose(model.predict_us(problem, DEVICE, offered), expected, rtol=1e-6)


def test_the_model_chooses_well_on_unseen_layers_and_its_card_says_how_well(trained, unseen):
    by_model = np.mean([true.min() / true[predicted.argmin()] for predicted, true, _ in unseen])
    by_estimate = np.mean([true.min() / true[estimated.argmin()] for _, true, estimated in unseen])
    assert by_model >= 0.99
    assert 1 - by_model <= (1 - by_estimate) / 2
    stated = trained[0].validation.groups["all"]
    assert stated.model.mean == pytest.approx(by_model, abs=0.02)
    assert stated.model.median_error < 0.05


def test_the_card_scores_the_estimate_as_exhaustive_timing_would(trained):
    shares = []
    for problem in problems(150, seed=0):
        offered = registry.candidates(problem, DEVICE)[0]
        guess = min(offered, key=lambda each: each.cost.time_us)
        shares.append(min(true_us(problem, each) for each in offered) / true_us(problem, guess))
    assert trained[0].validation.groups["all"].estimate.mean == pytest.approx(np.mean(shares), abs=0.02)


def test_candidates_that_sweeps_cut_or_skip_are_not_predicted_optimistically(unseen):
    cut = np.concatenate([(predicted / true)[true > 1.5 * true.min()] for predicted, true, _ in unseen])
    skipped = np.concatenate(
        [(predicted / true)[guess > 2 * true.min()] for predicted, true, guess in unseen]
    )
    for ratios in (cut, skipped):
        assert len(ratios) > 100
        assert 0.99 < np.median(ratios) < 1.1
        assert np.percentile(ratios, 5) > 0.9


def test_a_dispatch_predicts_what_lightgbm_does_from_the_same_trees(trained):
    assert_lightgbm_agrees(trained[1])


def test_the_cards_files_hold_the_figures(trained):
    card, model = trained
    stored = json.loads((model.folder / "model_card.json").read_text())
    assert list(stored["validation"]["groups"]) == ["all", "timed in full", "pointwise", "spatial"]
    assert stored["cut_rows"] == card.cut_rows > 0
    mean = stored["validation"]["groups"]["spatial"]["model"]["mean"]
    assert f"| {mean:.3f} |" in (model.folder / "model_card.md").read_text()


def test_wrong_failed_and_retired_rows_leave_no_trace_in_the_model(tmp_path):
    rows = measure(problems(6, seed=3))
    sound = [row for row in rows if row.candidate != "direct:32x16"]
    faulty = [
        replace(row, status=("wrong", "failed")[row.problem.n % 2], time_us=0.001)
        for row in rows
        if row.candidate == "direct:32x16"
    ]
    retired = [replace(rows[0], candidate="direct:gone", time_us=0.001)]
    trainer.train([write(tmp_path / "sound", sound)], tmp_path / "a")
    card = trainer.train([write(tmp_path / "mixed", retired + faulty + sound[::-1])], tmp_path / "b")
    assert (card.faulty_rows, card.retired_rows, sum(card.rows.values())) == (len(faulty), 1, len(sound))
    assert (tmp_path / "a/model.json").read_bytes() == (tmp_path / "b/model.json").read_bytes()


def test_an_excluded_layer_is_scored_and_leaves_no_trace_in_the_model(tmp_path):
    drawn = problems(8, seed=4)
    workload = tmp_path / "private" / "outside.json"
    workload.parent.mkdir()
    workload.write_text(json.dumps([{**drawn[0].to_dict(), "n": 77, "precision": "bf16"}]))
    rows = measure(drawn)
    card = trainer.train([write(tmp_path / "data", rows)], tmp_path / "out", exclude=[str(workload)])
    kept = [row for row in rows if layer_key(row.problem) != layer_key(drawn[0])]
    trainer.train([write(tmp_path / "less", kept)], tmp_path / "same")

    assert (tmp_path / "out/model.json").read_bytes() == (tmp_path / "same/model.json").read_bytes()
    assert list(map(store.load(tmp_path / "out").has_seen, drawn)) == [False] * 2 + [True] * 14
    assert card.held_out_by_workload == {"outside.json": card.held_out}
    assert card.held_out.groups["all"].model.problems == card.excluded_problems == 2
    for name in ("model_card.md", "model_card.json"):
        text = (tmp_path / "out" / name).read_text()
        assert "outside.json" in text and "private" not in text


def test_a_single_row_trains_and_is_not_called_validated(tmp_path):
    problem = problems(1, seed=5)[0]
    row = measure([problem])[0]
    assert trainer.train([write(tmp_path / "data", [row])], tmp_path / "out").validation is None
    predicted = store.load(tmp_path / "out").predict_us(
        problem, DEVICE, registry.candidates(problem, DEVICE)[0]
    )
    assert predicted[0] == pytest.approx(row.time_us)


def test_nothing_to_train_on_is_an_error(tmp_path):
    with pytest.raises(FileError, match=r"nothing to train on in .*empty"):
        trainer.train([write(tmp_path / "empty", [])], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_scores_worked_out_by_hand(tmp_path):
    first, second = problems(1, seed=6)
    measured = {first: (10, 20, 40), second: (50, 40, math.nan)}
    rows = [
        replace(row, time_us=time_us)
        for problem, times_us in measured.items()
        for row, time_us in zip(measure([problem]), times_us, strict=False)
    ]
    samples = collect(measurements.read(write(tmp_path, rows))).samples
    guesses = {first: [11, 22, 44], second: [25, 40, 1]}
    predicted = [np.array(guesses[each.problem] + [99.0] * (len(each.ids) - 3)) for each in samples]
    scores = evaluation.evaluate(samples, predicted)

    model, single = scores.groups["all"].model, scores.groups["all"].single
    assert (model.mean, model.tenth_percentile, model.worst) == pytest.approx((0.9, 0.82, 0.8))
    assert (model.median_error, model.untimed_choices) == pytest.approx((0.1, 1))
    assert (scores.groups["all"].single_id, single.mean) == ("direct:32x16", pytest.approx(0.9))
    assert [(miss.problem, miss.best) for miss in scores.worst_cases] == [(str(second), "direct:64x16")]


def samples_of(folder, rows):
    return collect(measurements.read(write(folder, rows))).samples


def on_another_gpu(rows):
    """Where everything is slower, and wide tiles more so on small filters."""
    slow = [row.candidate.endswith("x128") and row.problem.r < 5 for row in rows]
    return [
        replace(row, time_us=row.time_us * (2.4 if each else 1.3))
        for row, each in zip(rows, slow, strict=True)
    ]


def test_intervals_hold_nine_in_ten_times_of_unseen_layers_as_the_card_says(tmp_path):
    def noisy(seed):
        rows, noise = measure(problems(300, seed)), np.random.default_rng(seed)
        spread = {"direct": 0.2, "implicit_gemm": 0.03, "winograd": 0.03}
        return [replace(row, time_us=row.time_us * noise.lognormal(0, spread[row.family])) for row in rows]

    card = trainer.train([write(tmp_path / "data", noisy(7))], tmp_path / "model")
    model, inside, widths = store.load(tmp_path / "model"), [], {}
    for sample in samples_of(tmp_path / "test", noisy(8)):
        offered = registry.candidates(sample.problem, DEVICE)[0]
        predicted = model.predict_us(sample.problem, DEVICE, offered)
        low, high = model.intervals_us(sample.signatures, predicted)
        assert (low <= predicted).all() and (predicted <= high).all()
        inside += list((low <= sample.times_us) & (sample.times_us <= high))
        widths |= {each.family: width for each, width in zip(offered, np.log(high / low), strict=True)}
    assert np.mean(inside) == pytest.approx(0.9, abs=0.03)
    assert card.validation.groups["all"].model.coverage == pytest.approx(np.mean(inside), abs=0.03)
    assert widths["direct"] > 2 * widths["implicit_gemm"]


def test_a_layer_is_validated_by_a_fit_that_never_saw_it(tmp_path):
    drawn = problems(12, seed=9)
    rows = measure(drawn)
    spoilt = [replace(row, time_us=row.time_us * 9) if row.problem == drawn[0] else row for row in rows]
    samples = samples_of(tmp_path / "a", rows)
    before = trainer.adapt(samples, DEVICE, None).out_of_fold_us
    after = trainer.adapt(samples_of(tmp_path / "b", spoilt), DEVICE, None).out_of_fold_us
    same = {each.problem for each, a, b in zip(samples, before, after, strict=True) if np.array_equal(a, b)}
    assert set(drawn[:2]) <= same < set(drawn)


def test_a_few_measurements_adapt_a_model_to_another_gpu(trained, tmp_path, capsys):
    base = trained[1]
    few = write(tmp_path / "few", on_another_gpu(measure(problems(40, seed=10))))
    assert run(["train", str(few), "--base", str(base.folder), "--out", str(tmp_path / "out"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["base"] == "Toy GPU"
    adapted = store.load(tmp_path / "out")

    test = samples_of(tmp_path / "test", on_another_gpu(measure(problems(60, seed=11))))
    before, after = (evaluation.score(model, test).groups["all"].model for model in (base, adapted))
    assert before.mean < 0.97 and after.mean > 0.99
    assert after.median_error < 0.03
    assert all(map(adapted.has_seen, problems(150, seed=0) + problems(40, seed=10)))
    assert_lightgbm_agrees(adapted)


def test_adapting_keeps_what_the_base_knows_of_algorithms_that_were_not_measured(trained, tmp_path):
    base = trained[1]
    rows = [row for row in measure(problems(6, seed=12)) if row.family == "direct"]
    adapted = trainer.adapt(samples_of(tmp_path, on_another_gpu(rows)), DEVICE, base, folds=0).model()
    problem = Problem(n=8, c=64, h=20, w=20, k=64, r=3, s=3)
    others = [each for each in registry.candidates(problem, DEVICE)[0] if each.family != "direct"]
    np.testing.assert_allclose(*(model.predict_us(problem, DEVICE, others) for model in (adapted, base)))


def test_an_older_base_whose_lightgbm_file_is_damaged_is_named_once(tmp_path, capsys):
    base = shutil.copytree(toy_gpu.sample_model(4), tmp_path / "base")
    (base / "lightgbm.json.gz").write_bytes(b"")
    data = write(tmp_path / "data", measure(problems(2, seed=0)))
    assert run(["train", str(data), "--base", str(base), "--out", str(tmp_path / "out")]) == 0
    err = capsys.readouterr().err
    assert f"{base / 'lightgbm.json.gz'} is truncated" in err and err.count("warning") == 1


def predictions(model, drawn):
    return np.concatenate(
        [model.predict_us(each, DEVICE, registry.candidates(each, DEVICE)[0]) for each in drawn]
    )


def gradients(layers, seed):
    return [replace(each, direction="input_grad") for each in problems(layers, seed)]


def test_each_direction_has_its_own_trees_which_are_read_when_first_needed(tmp_path):
    with toy_gpu.registered(gradients=True):
        samples = samples_of(tmp_path / "data", measure(problems(20, seed=15) + gradients(20, seed=15)))
        trainer.save(tmp_path / "model", trainer.adapt(samples, DEVICE, None, folds=0))
        with mock.patch.object(arrays, "forest", wraps=arrays.forest) as reading:
            model = store.read(tmp_path / "model")
            for count, drawn in enumerate((problems(5, seed=16), gradients(5, seed=16)), start=1):
                own = [each for each in samples if each.problem.direction == drawn[0].direction]
                alone = trainer.adapt(own, DEVICE, None, folds=0).model()
                np.testing.assert_array_equal(predictions(model, drawn), predictions(alone, drawn))
                assert reading.call_count == count


def test_a_direction_that_the_model_never_met_is_ranked_by_its_bare_estimates(trained):
    with toy_gpu.registered(gradients=True):
        forward, gradient = (
            selection.decide(each, DEVICE, model=trained[1].folder)
            for each in (problems(1, seed=0)[0], gradients(1, seed=0)[0])
        )
    assert all(each.predicted_us == each.candidate.cost.time_us for each in gradient.candidates)
    assert (gradient.source, gradient.model_folder, gradient.cautions) == ("estimate", None, ())
    assert (forward.source, forward.cautions) == ("model", ())


@pytest.fixture
def shipped(trained, tmp_path, monkeypatch):
    """Models that ship: `first`, and `second` on top of it. `mine` is trained like `second`, elsewhere."""
    monkeypatch.setattr(store, "data_folder", lambda name: tmp_path / name)
    first = shutil.copytree(trained[1].folder, tmp_path / "models/first")
    samples = samples_of(tmp_path / "few", on_another_gpu(measure(problems(20, seed=17))))
    fitted = trainer.adapt(samples, replace(DEVICE, key="second"), store.load(first), folds=2)
    for folder in ("models/second", "mine"):
        trainer.save(tmp_path / folder, fitted)
    return tmp_path / "models"


def test_only_a_shipped_model_leaves_out_its_shipped_base(shipped, tmp_path):
    second, drawn = store.read(shutil.copytree(shipped / "second", tmp_path / "copy")), problems(5, seed=0)
    shutil.rmtree(shipped / "first")
    mine = store.read(tmp_path / "mine")
    assert second.description == mine.description and all(map(second.has_seen, drawn))
    np.testing.assert_array_equal(predictions(second, drawn), predictions(mine, drawn))
    assert 2 * (second.folder / store.FOREST).stat().st_size < (mine.folder / store.FOREST).stat().st_size
    with pytest.raises(FileError, match=r"second/model\.json builds on the shipped model first"):
        store.read(shipped / "second")


def test_a_shipped_model_gains_what_its_base_learns_later(shipped, tmp_path):
    forward, drawn = problems(5, seed=0), gradients(20, seed=19)
    before = predictions(store.read(shipped / "second"), forward)
    with toy_gpu.registered(gradients=True):
        assert staleness.changed(store.read(shipped / "second").description, DEVICE) == ()
        data = write(tmp_path / "new", measure(gradients(40, seed=18)))
        alone = trainer.train([data], tmp_path / "alone").validation.groups["all"]
        assert alone.model.median_error < alone.estimate.median_error / 4
        trainer.train([data], shipped / "first", base=shipped / "first")
        first, second = store.read(shipped / "first"), store.read(shipped / "second")
        expected = predictions(store.read(tmp_path / "alone"), drawn)
        np.testing.assert_allclose(predictions(first, drawn), expected, rtol=1e-3)
        np.testing.assert_array_equal(predictions(second, drawn), predictions(first, drawn))
        np.testing.assert_array_equal(predictions(second, forward), before)
        assert staleness.changed(first.description, DEVICE) == ()
        assert staleness.changed(second.description, DEVICE) == ()


def test_a_model_of_format_1_without_lightgbms_files_is_a_base_too(trained, tmp_path):
    out = shutil.copytree(trained[1].folder, tmp_path / "out")
    samples = samples_of(tmp_path / "data", on_another_gpu(measure(problems(30, seed=13))))
    with pytest.warns(RuntimeWarning, match="not split by feature"):
        trainer.save(out, trainer.adapt(samples, DEVICE, store.read(SAMPLE_MODEL)))
    assert evaluation.score(store.load(out), samples).groups["all"].model.median_error < 0.03
    assert {each.name for each in out.iterdir()} == {
        "model.json",
        "forest.npz",
    }  # nothing of the model before


def test_problems_with_only_their_leaders_timed_do_not_make_the_headline(tmp_path):
    rows = measure(problems(100, seed=14))
    leaders = [row for row in rows if row.full or row.candidate in ("direct:32x16", "direct:64x16")]
    samples = samples_of(tmp_path, leaders)
    scores = evaluation.evaluate(samples, [each.estimates_us for each in samples])
    in_full = len({row.problem for row in rows if row.full})
    assert scores.groups[scores.headline].model.problems == in_full
    assert scores.groups["pointwise"].model.problems + scores.groups["spatial"].model.problems == in_full
    assert scores.partly_timed > in_full
