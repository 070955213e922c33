"""What the model sees."""

from dataclasses import astuple, fields

import numpy as np
import pytest

from algosel.algorithms import registry
from algosel.model.choice import features
from algosel.problem import Problem
from algosel.selection import resolve_device
from tests.support import toy_gpu


def test_each_column_is_what_its_name_says():
    problem = Problem(n=2, c=12, h=20, w=10, k=40, r=3, s=1, stride=(2, 1), precision="fp16", layout="nhwc")
    with toy_gpu.registered():
        offered = registry.candidates(problem, toy_gpu.DEVICE)[0]
    row = dict(zip(features.NAMES, features.matrix(problem, toy_gpu.DEVICE, offered)[1], strict=True))
    cost = offered[1].cost
    expected = {
        "pixels": 180,
        "stride": 2,
        "nhwc": 1,
        "c_alignment": 8,
        "k_alignment": 16,
        "tiles": 9,
        "time_us": cost.time_us,
        "latency_share": 2 / cost.time_us,
        "extra_flops": 1 / cost.fill,
        "extra_bytes": 1,
        "wave_fill": 9 / 132,
        "config_0": 64,
        "config_1": 16,
        "config_2": 0,
        "tile_aspect": 4,
        "filters_per_tile": 2.5,
        "tiles_per_processor": 9 / 132,
        "detail_0": 0,
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected)


def test_a_volume_and_a_residual_show_in_the_features():
    problem = Problem(n=2, c=4, d=9, h=6, w=5, k=8, t=3, r=3, s=1, stride=(2, 1, 1), residual=True)
    candidates = toy_gpu.Direct().candidates(problem, toy_gpu.DEVICE)
    row = dict(zip(features.NAMES, features.matrix(problem, toy_gpu.DEVICE, candidates)[0], strict=True))
    expected = {"d": 9, "t": 3, "residual": 1, "taps": 9, "plane": 80, "pixels": 160, "stride": 2}
    assert {name: row[name] for name in expected} == expected


@pytest.mark.parametrize("device_name", ["cpu", "h100"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_every_algorithm_gives_the_model_what_it_needs(device_name, precision, layout):
    device = resolve_device(device_name)
    for c, k, taps, groups in ((64, 64, 3, 1), (64, 64, 7, 64), (64, 64, 3, 8), (3, 32, 7, 1), (64, 2, 1, 1)):
        shape = {"n": 4, "c": c, "h": 28, "w": 28, "k": k, "r": taps, "s": taps, "groups": groups}
        problem = Problem(**shape, precision=precision, layout=layout)
        offered = registry.candidates(problem, device)[0]
        assert np.isfinite(features.matrix(problem, device, offered)).all()
        for each in offered:
            assert each.cost.time_us > 0, each.id
            assert len(fields(each.config)) <= features.CONFIG_SLOTS, each.id
            assert all(isinstance(value, int) for value in astuple(each.config)), each.id
            assert len(each.cost.details) == len(each.algorithm.detail_names) <= features.DETAIL_SLOTS, (
                each.id
            )
