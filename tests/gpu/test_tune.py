import json

import pytest

import algosel
from algosel import cli

cupy = pytest.importorskip("cupy")


def test_a_measured_winner_runs(tmp_path, capsys):
    layers = tmp_path / "layers.csv"
    layers.write_text("n,c,h,w,k,r,s,groups\n2,32,20,20,32,3,3,32\n")
    for _ in range(5):  # on an empty kernel cache, one short tuning may not finish the workload
        assert cli.run(["tune", "--workload", str(layers), "--budget", "8", "--json"]) == 0
        if json.loads(capsys.readouterr().out)["winners"]:
            break
    x, w = cupy.ones((2, 32, 20, 20), "float32"), cupy.ones((32, 1, 3, 3), "float32")
    assert algosel.explain(x, w, groups=32).source == "measured"
    cupy.testing.assert_allclose(algosel.conv2d(x, w, groups=32), 9, rtol=1e-5)
