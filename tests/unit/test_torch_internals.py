"""PyTorch's private names are in one module, and the loss of any is survived or explained."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
ROOT = Path(__file__).parents[2]


def test_no_other_module_names_a_private_part_of_pytorch():
    private = re.compile(
        r"\b(torch|forward_ad|profiler)(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]"
    )
    found = [path.name for path in (ROOT / "algosel").rglob("*.py") if private.search(path.read_text())]
    assert set(found) <= {"torch_internals.py", "inductor_internals.py"}


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_each_name_has_a_fallback_or_an_error_that_names_it_and_the_version():
    command = [sys.executable, "-m", "tests.support.without_private_name"]
    outcomes = json.loads(subprocess.check_output(command, cwd=ROOT))
    for path, by_use in outcomes.items():
        for outcome in set(by_use.values()) - {"right"}:
            assert f"torch.{path}, which PyTorch {torch.__version__} does not have" in outcome
    assert set(outcomes["_C._dynamo.guards.TensorGuards"].values()) == {"right"}
    assert outcomes["_C._select_conv_backend"]["routed"] != "right"
    assert sum(by_use["direct"] != "right" for by_use in outcomes.values()) == 3


def test_without_the_layers_method_calls_go_through_the_dispatcher(monkeypatch):
    import algosel.torch

    monkeypatch.setattr("algosel.backends.arrays.torch_internals.CONV_FORWARD", "_renamed")
    stock, layer = dict(vars(torch.nn.Conv2d)), torch.nn.Conv2d(2, 3, 3)
    with algosel.torch.enable() as routing, torch.no_grad():
        layer(torch.ones(1, 2, 5, 5))
        assert dict(vars(torch.nn.Conv2d)) == stock
    assert [route.calls for route in routing.routes] == [1]
