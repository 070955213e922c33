"""examples/serving.py, on a small network on the CPU."""

import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(("mode", "counts"), [("stock", ["", "all"]), ("background", ["0", "3"])])
def test_a_row_has_a_cell_for_each_column(mode, counts):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "serving.py")
    shapes = example["Service"](None, (1, 2), (8, 20)).shapes(3)
    cells = example["measure"](torch.nn.Conv2d(3, 4, 3), shapes, mode, torch.device("cpu"))
    assert len(cells) + 2 == len(example["COLUMNS"]) and cells[-2:] == counts
