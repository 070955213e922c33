"""PyTorch's own samples and error inputs for each forward function, from the installed package."""

from functools import partial

import pytest

import algosel

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

BOUNDS = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3, "complex64": 1e-5}


@pytest.fixture(
    scope="module", params=[f"{name}{rank}d" for name in ("conv", "conv_transpose") for rank in (1, 2, 3)]
)
def function(request):
    return getattr(algosel, request.param)


@pytest.fixture(scope="module")
def opinfo(function):
    # PyTorch's test package forbids, from its import on, what other tests do with `torch.backends`.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db

    return next(each for each in op_db if each.name == f"nn.functional.{function.__name__}")


@pytest.mark.filterwarnings("ignore:Using padding=")
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", [*BOUNDS, "float64", "complex128", "int64"])
def test_samples(function, opinfo, name, channels_last):
    dtype = getattr(torch, name)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    samples = list(opinfo.sample_inputs("cpu", dtype))
    assert samples
    for sample in samples:
        x, (w, bias) = sample.input, sample.args
        if channels_last and x.ndim == w.ndim > 3:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        elif channels_last and w.ndim == 3:
            w = w.mT.contiguous().mT
        y = function(x, w, bias, **sample.kwargs)
        expected = opinfo.op(x.to(wide), w.to(wide), None if bias is None else bias.to(wide), **sample.kwargs)
        assert (y.shape, y.dtype) == (expected.shape, dtype)
        assert (y.to(wide) - expected).abs().max() <= 4 * BOUNDS.get(name, 1e-14) * expected.abs().max()
        # In 3-D, PyTorch's float64 kernels for the CPU do not keep the layout.
        for layout in (torch.contiguous_format, torch.channels_last) if w.ndim < 5 else ():
            assert y.is_contiguous(memory_format=layout) == expected.is_contiguous(memory_format=layout)


@pytest.mark.parametrize("function", ["conv1d", "conv2d", "conv3d"], indirect=True)  # the rest have none
def test_error_inputs(function, opinfo):
    cases = list(opinfo.error_inputs("cpu"))
    assert cases
    for case in cases:
        sample = case.sample_input
        with pytest.raises(case.error_type, match=r"bias|weight|stride|padding|dilation|groups") as caught:
            function(sample.input, *sample.args, **sample.kwargs)
        assert isinstance(caught.value, algosel.AlgoselError)


@pytest.mark.parametrize(("name", "activation"), [("float64", "gelu"), ("complex128", None)])
def test_gradients_of_dtypes_without_kernels(name, activation):
    torch.manual_seed(0)
    shapes = (1, 4, 3, 4), (2, 2, 2, 2), (2,)
    operands = [torch.randn(shape, dtype=getattr(torch, name), requires_grad=True) for shape in shapes]
    convolve = partial(algosel.conv2d, padding="same", groups=2, activation=activation)
    assert torch.autograd.gradcheck(convolve, operands, fast_mode=True)
    assert torch.autograd.gradgradcheck(convolve, operands, fast_mode=True)
