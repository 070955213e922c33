"""Every depthwise 3-D candidate against the float64 reference, with NaN-filled results and guard bands."""

from dataclasses import replace

import pytest

import algosel
from algosel.backends.cuda import driver
from algosel.problem import DIRECTIONS, LAYOUTS, Problem
from tests.support import gpu
from tests.support.depthwise_volumes import BY_DIRECTION, PLANE_BY_PLANE, SLIDING, layer, random_volumes

each_direction = pytest.mark.parametrize("direction", DIRECTIONS)


def faults_of(problems, **changes):
    device = replace(driver.describe(0), **changes)
    return gpu.faults_of([(p, device, BY_DIRECTION[p.direction].candidates(p, device)) for p in problems])


@each_direction
def test_the_edges_of_the_depth(direction):
    """With one multiprocessor, the large tiles and long runs of large layers are offered."""
    layers = (SLIDING | PLANE_BY_PLANE).values()
    problems = [Problem(**each, layout=layout, direction=direction) for each in layers for layout in LAYOUTS]
    assert faults_of(problems, processors=1) == []


@each_direction
def test_random_shapes(direction):
    assert faults_of(random_volumes(4, 20, direction, driver.describe(0), most_flops=100e6)) == []


@each_direction
def test_a_layer_that_fills_the_gpu(direction):
    sizes = layer(8, (64, 64, 64), (3, 3, 3), n=1, precision="fp32")
    assert faults_of([Problem(**sizes, layout=layout, direction=direction) for layout in LAYOUTS]) == []


@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last_3d"])
def test_a_volume_of_over_two_billion_elements(layout):
    """Only its last planes are not zero, so their results must be those of these planes alone."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs a CUDA build of PyTorch and 12 GB of free memory")
    options = {"device": "cuda", "dtype": torch.bfloat16, "memory_format": getattr(torch, layout)}
    x, end = (torch.empty((1, 32, planes, 256, 256), **options).zero_() for planes in (1100, 4))
    x[:, :, -2:] = end[:, :, -2:] = torch.randint(-1, 2, (1, 32, 2, 256, 256), device="cuda")
    w, window = torch.randint(-1, 2, (32, 1, 3, 3, 3)).to(x), {"padding": 1, "groups": 32}
    for convolve in (algosel.conv3d, algosel.conv_transpose3d):
        assert torch.equal(convolve(x, w, **window)[:, :, -4:], convolve(end, w, **window))
    whole, part = (algosel.grad.conv3d_weight(each, w.shape, each, **window) for each in (x, end))
    assert torch.equal(whole, part)
