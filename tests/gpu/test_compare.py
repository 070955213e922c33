"""`algosel.torch.compare` on a GPU."""

import copy
from contextlib import nullcontext

import pytest

import algosel

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of PyTorch")


@pytest.mark.parametrize(
    ("mode", "precision"),
    [(nullcontext, "tf32"), (torch.inference_mode, "tf32"), (lambda: torch.autocast("cuda"), "fp16")],
)
def test_both_sides_are_timed_and_nothing_is_changed(mode, precision):
    torch.manual_seed(0)
    twice = nn.Conv2d(32, 32, 3, padding=1)
    layers = twice, nn.BatchNorm2d(32), nn.Dropout(), twice, nn.ConvTranspose2d(32, 32, 2, 2)
    model, x = nn.Sequential(*layers).cuda(), torch.randn(2, 32, 14, 14, device="cuda")
    before, random_state = copy.deepcopy(model.state_dict()), torch.cuda.get_rng_state()
    stream = torch.cuda.current_stream()
    with mode():
        result = algosel.torch.compare(model, x)

    found = [(row.path, row.calls, row.problem.precision) for row in result.rows]
    assert found == [("0", 2, precision), ("4", 1, precision)], result
    assert all(row.chosen and row.algosel_us > 0 and row.pytorch_us > 0 for row in result.rows), result
    assert result.relative_difference < 1e-2 and 0 < result.convolution_share <= 1
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.cuda.get_rng_state(), random_state) and torch.cuda.current_stream() == stream
    assert model(x).isfinite().all()  # dropout fails if a capture has left the generator recording
