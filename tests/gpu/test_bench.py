"""`algosel bench` beside the real cuDNN."""

import pytest

from algosel import cli
from algosel.bench import results
from algosel.problem import DIRECTIONS

LAYERS = """name,n,c,h,w,k,r,s,groups,precision,layout
dense,2,64,16,16,64,3,3,1,fp16,nhwc
dense,2,64,16,16,64,3,3,1,fp32,nchw
depthwise,2,32,16,16,32,3,3,32,tf32,nhwc
"""


def test_every_variant_is_checked_and_timed(tmp_path):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    workload, out = tmp_path / "layers.csv", tmp_path / "run.csv"
    workload.write_text(LAYERS)
    status = cli.run(["bench", "--workload", str(workload), "--prepared", "--out", str(out)])
    outcomes = [row.outcome for row in results.read(out)]
    assert [(each.status, each.note) for each in outcomes] == [("ok", "")] * 3
    assert all(
        each.algosel_us and each.prepared_us and each.peer_us and each.autotuned_us for each in outcomes
    )
    assert status == 0


@pytest.mark.parametrize("transposed", [0, 1])
def test_every_direction_is_checked_and_timed(tmp_path, transposed):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    workload, out = tmp_path / "layers.csv", tmp_path / "run.csv"
    header, *lines = LAYERS.splitlines()
    rows = [f"{line},2,{transposed},{direction}" for line in lines for direction in DIRECTIONS]
    workload.write_text("\n".join([f"{header},stride,transposed,direction", *rows]))
    assert cli.run(["bench", "--workload", str(workload), "--out", str(out)]) == 0
    assert [(row.outcome.status, row.outcome.note) for row in results.read(out)] == [("ok", "")] * len(rows)
