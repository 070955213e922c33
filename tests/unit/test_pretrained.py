"""A pretrained ResNet-18 classifies photographs alike with and without algosel."""

from collections import Counter

import pytest

import algosel

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BELL_COTE = 442  # the class that the model finds nearest to a pagoda


class Block(nn.Module):
    """The attributes are named as in the checkpoint. timm itself would need torchvision."""

    def __init__(self, c, k):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(c, k, 3, k // c, 1, bias=False), nn.BatchNorm2d(k)
        self.conv2, self.bn2 = nn.Conv2d(k, k, 3, 1, 1, bias=False), nn.BatchNorm2d(k)
        projection = (nn.Conv2d(c, k, 1, 2, bias=False), nn.BatchNorm2d(k)) if c != k else ()
        self.downsample = nn.Sequential(*projection)

    def forward(self, x):
        return F.relu(self.downsample(x) + self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))))


@pytest.fixture(scope="module")
def resnet18():
    import huggingface_hub
    from safetensors.torch import load_file

    try:
        path = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached, and the model is not cached: {error}")
    model = nn.Sequential()
    model.conv1, model.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    model.act1, model.maxpool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    for number, (c, k) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1):
        model.add_module(f"layer{number}", nn.Sequential(Block(c, k), Block(k, k)))
    model.pool, model.flatten, model.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    model.load_state_dict(load_file(path))
    return model.eval()


@pytest.fixture(scope="module")
def photographs():
    """Eight views of a pagoda, then eight of a flower: crops of two sizes, and their mirror images."""
    from sklearn.datasets import load_sample_images

    views = []
    for pixels in load_sample_images().images:
        whole = torch.tensor(pixels).permute(2, 0, 1)[None] / 255
        for top, left, side in ((0, 0, 427), (0, 106, 427), (0, 213, 427), (60, 130, 300)):
            view = F.interpolate(whole[..., top : top + side, left : left + side], 224, mode="area")
            views += [view, view.flip(3)]
    return (torch.cat(views) - torch.tensor(MEAN)[:, None, None]) / torch.tensor(DEVIATION)[:, None, None]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_the_top_classes_are_the_same(resnet18, photographs, layout, no_known_losses):
    model, images = resnet18.to(memory_format=layout), photographs.contiguous(memory_format=layout)
    expected = model(images)
    with algosel.torch.enable() as routing:
        actual = model(images)
    assert str(routing).startswith("20 convolutions ran in algosel and 0 in PyTorch")
    classes = actual.argmax(1).tolist()
    assert classes == expected.argmax(1).tolist()
    assert set(classes[:8]) == {BELL_COTE} and BELL_COTE not in classes[8:]
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)


@torch.no_grad()
def test_the_compiler_fuses_every_layer_and_keeps_the_top_classes(
    resnet18, photographs, no_known_losses, monkeypatch
):
    from tests.support.compiling import without_code_generation

    monkeypatch.setattr(
        "algosel.torch.compiler.rewrite._MOST_SLOWDOWN", 1e4
    )  # whatever this CPU's model says
    images = photographs[::4]
    expected = resnet18(images)
    with without_code_generation() as graphs:
        actual = torch.compile(resnet18, backend="algosel")(images)
    assert Counter(graphs.epilogues) == {("relu", False): 9, ("relu", True): 8, (None, False): 3}
    assert not graphs.others.keys() & {"convolution", "add", "mul", "relu"}
    assert actual.argmax(1).tolist() == expected.argmax(1).tolist()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)
