"""The real torchvision and timm, which are built for a CUDA build of PyTorch."""

from collections import Counter

import pytest

from algosel import workloads


def counts(layers):
    found = Counter()
    for layer in layers:
        found[workloads.layer_key(layer.problem)] += layer.count
    return found


@pytest.mark.parametrize(
    "source",
    [
        "torchvision:lraspp_mobilenet_v3_large",
        "torchvision:ssdlite320_mobilenet_v3_large",
        "timm:mobilenetv4_conv_medium",
    ],
)
def test_a_model_has_the_layers_that_ship_under_its_name(source):
    library, name = source.split(":")
    pytest.importorskip(library)
    shipped = [layer for layer in workloads.load("networks") if layer.name == name]
    assert counts(workloads.load(source)) == counts(shipped)
