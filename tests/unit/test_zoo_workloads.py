"""Models by name, from stand-ins for torchvision and timm. tests/gpu/test_zoo.py reads the real ones."""

import sys
from types import SimpleNamespace

import pytest

from algosel import workloads
from algosel.errors import AlgoselError
from algosel.problem import Problem

torch = pytest.importorskip("torch")
nn = torch.nn


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, 2, bias=False)
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding="same", groups=8), nn.BatchNorm2d(8))
        self.taps = nn.Parameter(torch.ones(2, 8, 5))
        self.unused = nn.Conv2d(8, 8, 7)

    def forward(self, x):
        assert not self.training
        return torch.conv1d(self.block(self.block(self.stem(x))).flatten(2), self.taps, padding=2)


class NeedsValues(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, int(torch.ones(4).sum()), 1), nn.ConvTranspose2d(4, 4, 2))
        self.head, self.last = nn.Conv2d(4, 5, 1), nn.Conv2d(4, 6, 1)

    def forward(self, x):
        x = self[1](self[0](x))[torch.arange(len(x))]
        found = (x.flatten(1).amax(1) > -100).nonzero()
        regions = torch.zeros(len(found), *x.shape[1:])
        regions[found[:, 0]] = x[found[:, 0]]
        return self.head(regions.relu()), self.last(x)


@pytest.fixture
def built(monkeypatch):
    """The devices of the models that were built."""
    devices = []

    def small(*, weights="download", weights_backbone="download"):
        assert weights is weights_backbone is None
        devices.append(torch.get_default_device().type)
        return Small()

    def create_model(name, pretrained=True):
        assert not pretrained
        model = Small() if name.startswith("small") else NeedsValues()
        model.pretrained_cfg = {"input_size": (3, 9, 11)}
        return model

    published = SimpleNamespace(transforms=lambda: SimpleNamespace(crop_size=[33], resize_size=[40]))
    models = SimpleNamespace(
        list_models=lambda: ["small"],
        get_model_builder=lambda name: small,
        get_model_weights=lambda name: SimpleNamespace(DEFAULT=published),
    )
    timm = SimpleNamespace(list_models=lambda: ["small", "detector"], create_model=create_model)
    monkeypatch.setitem(sys.modules, "torchvision.models", models)
    monkeypatch.setitem(sys.modules, "timm", timm)
    return devices


def test_modules_and_functions_are_traced_without_weights(built):
    depthwise = Problem(n=1, c=8, h=16, w=16, k=8, r=3, s=3, padding=1, groups=8, bias=True)
    assert [(each.name, each.count, each.problem) for each in workloads.load("torchvision:small")] == [
        ("stem", 1, Problem(n=1, c=3, h=33, w=33, k=8, r=3, s=3, stride=2)),
        ("block.0", 2, depthwise),
        ("Small", 1, Problem(n=1, c=8, h=1, w=256, k=2, r=1, s=5, padding=(0, 2))),
    ]
    assert built == ["meta"]


@pytest.mark.parametrize(
    ("source", "shape"),
    [
        ("small", (1, 3, 33, 33)),
        ("small@64", (64, 3, 33, 33)),
        ("timm:small.tag", (1, 3, 9, 11)),
        ("timm:small@2x3x20000x30000", (2, 3, 20000, 30000)),
    ],
)
def test_the_input_is_the_models_own_unless_given(built, source, shape):
    assert workloads.load(source)[0].problem.input_shape == shape


def test_a_model_that_needs_values_runs_on_the_cpu(built):
    state = torch.get_rng_state()
    with pytest.warns(RuntimeWarning) as caught:
        assert [each.name for each in workloads.load("detector")] == ["0", "1", "last"]
    assert [str(each.message) for each in caught] == [
        "timm:detector: left out 'head': its size depends on the data",
    ]
    assert torch.equal(state, torch.get_rng_state())


def test_a_model_that_fails_midway_keeps_its_earlier_layers(built):
    with pytest.warns(RuntimeWarning, match="'the rest of the model': it cannot run on an input of 8x3x"):
        assert [each.name for each in workloads.load("detector@8x3x4000x4000")] == ["0", "1"]


def test_a_file_comes_before_a_model(built, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small").write_text("c,h,w,k,r,s\n5,8,8,4,3,3")
    assert workloads.load("small")[0].problem.c == 5


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("torchvision:smal", "no model 'smal'; did you mean small"),
        ("timm:hf-hub:someone/small", "no model"),
        ("timm:small@1x4x8x8", "cannot run on an input of 1x4x8x8"),
        ("timm:small@8x8", "after @"),
        ("scoreboard@8", "only an ONNX, torchvision or timm model"),
        ("large", "no such file"),
    ],
)
def test_a_mistake_is_named(built, source, message):
    with pytest.raises(AlgoselError, match=message):
        workloads.load(source)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(AlgoselError, match="pip install timm"):
        workloads.load("timm:resnet50")
