import json

import pytest

from algosel import cli
from algosel.algorithms.contract import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_every_launch_is_profiled(family, capsys):
    shapes = ["--input", "8x64x28x28", "--weight", "64x64x3x3", "--padding", "1", "--bias"]
    assert cli.run(["profile", *shapes, "--device", "cuda", "--algorithm", family, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    steps = found["layers"][0]["steps"]
    assert sum(step["flops"] for step in steps) > 0
    for step in steps:
        assert step["time_us"] > 0 and step["bytes"] > 0 and step["kernels"]
        if not step["name"].startswith("cuFFT"):
            assert [kernel["name"] for kernel in step["kernels"]] == [step["name"]]
        assert all(0 < each["registers"] < 256 and 0 < each["occupancy"] <= 1 for each in step["kernels"])
    assert {"context", "copy_in", "copy_out"} <= {each["name"] for each in found["one_off"]}
