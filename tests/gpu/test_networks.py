"""Four whole networks agree with cuDNN, layer by layer and in their outputs."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import algosel

torch = pytest.importorskip("torch")
example = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "examples" / "networks.py"))


@pytest.mark.parametrize("name", example.NETWORKS)
@torch.no_grad()
def test_a_network_agrees_with_cudnn(name):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    torch.manual_seed(0)
    model = pytest.importorskip("torchvision.models").get_model(example.NETWORKS[name]).cuda()
    images = torch.randn(16, 3, 224, 224, device="cuda")
    expected = example.warm_up(example.make_cases(name, model, images, [1]))
    for case in expected:
        with algosel.torch.enable() as routing:
            result = case.forward()
        layers = sum(isinstance(each, torch.nn.Conv2d) for each in model.modules())
        assert str(routing).startswith(f"{layers} convolutions ran in algosel and 0 in PyTorch"), str(routing)
        assert example.layer_faults(case) + example.output_faults(case.setting, case, result, expected) == []
