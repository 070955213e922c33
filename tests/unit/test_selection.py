import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import algosel
from algosel import selection
from algosel.device import H100
from algosel.model.choice import features, lookup
from tests.support import fake_dispatch

PROBLEM = algosel.Problem(n=1, c=2, h=8, w=8, k=4, r=3, s=3)
WIDE = replace(PROBLEM, r=5)


@pytest.fixture(autouse=True)
def scripted_algorithms(monkeypatch):
    fake_dispatch.Gpu(monkeypatch)


def ids(decision):
    return [each.id for each in decision.candidates]


def test_a_decision_as_data():
    decision = algosel.explain(WIDE, device="h100", workspace_limit=2000)
    assert json.loads(json.dumps(decision.to_dict())) == {
        "problem": WIDE.to_dict(),
        "device": "h100",
        "chosen": "direct_tiled:small",
        "source": "estimate",
        "candidates": [
            {"id": name, "family": "direct", "predicted_us": us, "workspace_bytes": size, "interval_us": None}
            for name, us, size in (("direct_tiled:small", 5.0, 1024), ("direct:plain", 9.0, 0))
        ],
        "refused": [
            {"algorithm": "winograd", "reason": "needs a 3x3 filter"},
            {"algorithm": "fft", "reason": "needs 65,536 bytes of workspace, over the limit of 2,000"},
        ],
        "cautions": [],
    }
    assert "direct_tiled:small (estimate)" in str(decision) and "needs a 3x3 filter" in str(decision)


def test_the_model_of_the_options_ranks(monkeypatch, tmp_path):
    contrary = SimpleNamespace(predict_us=lambda _, __, each: np.array([1 / c.cost.time_us for c in each]))
    contrary.folder, contrary.description = tmp_path, SimpleNamespace(scopes={("forward", 2)})
    contrary.intervals_us = lambda *_: None
    monkeypatch.setattr(lookup, "_load_for", lambda device, folder: contrary if folder == tmp_path else None)
    monkeypatch.setattr(features, "signatures", lambda *_: [])
    monkeypatch.setattr(selection, "_cautions", lambda *_: ())
    with algosel.options(model=tmp_path):
        decision = algosel.explain(PROBLEM, device="h100")
    assert decision.source == "model"
    assert ids(decision) == ids(algosel.explain(PROBLEM, device="h100"))[::-1]


@pytest.mark.parametrize(
    ("algorithm", "expected", "source"),
    [
        ("direct", ["direct_tiled:large", "direct_tiled:small", "direct:plain"], "estimate"),
        ("direct:plain", ["direct:plain"], "pinned"),
        (["winograd", "fft"], ["fft:whole"], "pinned"),
        (("direct:plain", "fft", "winograd:f2"), ["fft:whole", "direct:plain"], "estimate"),
    ],
)
def test_algorithm_narrows_the_choice(algorithm, expected, source):
    decision = selection.decide(WIDE, H100, algorithm=algorithm)
    assert (ids(decision), decision.source) == (expected, source)


@pytest.mark.parametrize(
    ("algorithm", "reason"),
    [("winograd", "3x3 filter"), ("winograd:f2", "3x3 filter"), ("direct_tiled:large", "4,096 bytes")],
)
def test_an_algorithm_that_cannot_run_raises_its_refusal(algorithm, reason):
    with pytest.raises(algosel.RefusedError, match=reason):
        selection.decide(WIDE, replace(H100, workspace_limit=2000), algorithm=algorithm)


@pytest.mark.parametrize("retired", ["direct_tiled:huge", "direct_gone:small"])
def test_a_retired_id_falls_back_to_its_family(retired):
    with pytest.warns(RuntimeWarning, match=f"{retired} is retired"):
        assert selection.decide(PROBLEM, H100, algorithm=retired).chosen == "direct_tiled:large"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algorithm": "cudnn"}, "direct, unroll_gemm, implicit_gemm, winograd, fft"),
        ({"algorithm": []}, "empty list"),
        ({"algorithm": 3}, "algorithm must be a string"),
        ({"device": "h1000"}, "'h100'"),
        ({"precision": "fp16"}, "precision cannot be given beside a Problem"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(algosel.AlgoselError, match=message):
        algosel.explain(PROBLEM, **{"device": "h100", **arguments})
