"""What `algosel warmup` would compile, compared with what calls then need. Nothing is compiled."""

import json
import random
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

import algosel
from algosel import Problem, selection
from algosel.device import H100
from algosel.dispatch import reach, warmup
from algosel.problem import ranks
from tests.support import fake_compiler

SIZES = 300  # for each layer
LONGEST_SIDES = {1: 500_000, 2: 2000, 3: 200}
IMAGE = {"n": 1, "h": 32, "w": 32, "r": 3, "s": 3, "padding": 1}
SIGNAL, VOLUME = IMAGE | {"h": 1, "r": 1, "padding": (0, 1)}, IMAGE | {"d": 8, "t": 3}
NHWC = {"precision": "fp16", "layout": "nhwc"}
LAYERS = [
    Problem(**IMAGE | {"r": 1, "s": 1, "padding": 0}, c=256, k=1024, precision="tf32"),
    Problem(**IMAGE, c=96, k=96, groups=96, stride=2, precision="bf16", direction="input_grad"),
    Problem(**IMAGE, c=64, k=64, **NHWC, direction="weight_grad"),
    Problem(**SIGNAL, c=96, k=96, groups=96, precision="bf16"),
    Problem(**SIGNAL, c=128, k=128, stride=(1, 2), **NHWC, direction="input_grad"),
    Problem(**SIGNAL, c=96, k=96, groups=96, precision="bf16", direction="weight_grad"),
    Problem(**VOLUME, c=32, k=64, stride=2, **NHWC),
    Problem(**VOLUME, c=32, k=32, groups=32, **NHWC, direction="input_grad"),
    Problem(**VOLUME, c=32, k=64, stride=2, **NHWC, direction="weight_grad"),
]


@pytest.fixture
def warmed(monkeypatch, shell, tmp_path):
    def kernels(arguments):
        found = set()
        monkeypatch.setenv("ALGOSEL_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(warmup, "fill_cache", lambda kernels, device: found.update(kernels) or ())
        shell(f"warmup --device h100 {arguments}")
        return found

    return kernels


def needed(problem, algorithm=None):
    return warmup.kernels_of(
        selection.choose(problem, H100, algorithm=algorithm), problem, H100, prepared=True
    )


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_after_all_no_size_needs_another_kernel(layer, warmed, tmp_path):
    (tmp_path / "layer.json").write_text(json.dumps(layer.to_dict()))
    kernels = warmed(f"--all --workload {tmp_path / 'layer.json'}")
    rng, rank = random.Random(1), ranks.least_rank(layer)

    def size(most):
        return rng.randint(1, most) if rng.random() < 0.3 else int(most ** rng.random())

    for _ in range(SIZES):
        problem = replace(layer, n=size(256), **{side: size(LONGEST_SIDES[rank]) for side in "dhw"[-rank:]})
        assert problem.least_bytes > 40e9 or needed(problem) <= kernels, problem


def test_the_sizes_of_a_layer_are_searched_once():
    others = [replace(each, n=7, w=99) for each in LAYERS]
    assert len(reach.layers_of([*LAYERS, *others])) == len(LAYERS)


def test_a_volume_of_one_plane_is_warmed_as_the_image_that_it_is():
    volume = Problem(**IMAGE | {"d": 8, "padding": (0, 1, 1)}, c=32, k=32, groups=32, **NHWC)
    assert needed(Problem(**IMAGE, c=32, k=32, groups=32, **NHWC)) <= reach.kernels_at_any_size(volume, H100)


def test_the_choice_without_transforms_is_warmed_too(warmed, tmp_path):
    problem = Problem(n=4, c=16, h=128, w=128, k=16, r=31, s=31)
    (tmp_path / "layers.csv").write_text("n,c,h,w,k,r,s\n4,16,128,128,16,31,31")
    direct, routed = needed(problem), needed(problem, selection.WITHOUT_TRANSFORMS)
    assert direct != routed and warmed(f"--workload {tmp_path / 'layers.csv'}") == direct | routed


def test_a_pytorch_model_is_warmed_as_it_will_run(warmed, monkeypatch):
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.up = torch.nn.Conv2d(3, 32, 3, bias=False), torch.nn.ConvTranspose2d(32, 32, 2, 2)
            self.later = torch.nn.Sequential(torch.nn.Conv2d(32, 64, 3), torch.nn.Conv2d(64, 32, 1))
            self.pretrained_cfg = {"input_size": (3, 20, 20)}

        def forward(self, x):
            return self.later(self.up(self.stem(x)).movedim(1, -1).contiguous().movedim(-1, 1))

    timm = SimpleNamespace(list_models=lambda: ["model"], create_model=lambda name, pretrained: Model())
    monkeypatch.setitem(sys.modules, "timm", timm)
    kernels = warmed(
        "--workload timm:model@4 --direction forward --direction input_grad --direction weight_grad"
    )

    fake_compiler.pose_as_gpu(monkeypatch)
    with algosel.torch.enable() as routing, algosel.options(precision="tf32"):
        Model()(torch.empty(4, 3, 20, 20, requires_grad=True)).sum().backward()
    problems = [route.problem for route in routing.routes]
    assert len(problems) == 12 and {each.layout for each in problems} == {"nchw", "nhwc"}
    assert set().union(*(needed(each, selection.WITHOUT_TRANSFORMS) for each in problems)) <= kernels
