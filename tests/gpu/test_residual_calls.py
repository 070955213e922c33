"""`residual=` and the activations through the public functions, beside float64 on the CPU."""

import pytest

import algosel
from algosel.algorithms.contract import FAMILIES

torch = pytest.importorskip("torch")
calls = pytest.importorskip("tests.support.residual_calls")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of PyTorch")

BOUNDS = {torch.float32: 4e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture(autouse=True)
def strict():
    torch.manual_seed(0)
    with algosel.options(precision="fp32"):
        yield


def block(activation, dtype=torch.float16, layout=torch.channels_last):
    """A 3x3 layer that every family takes."""
    x, w, residual = (torch.randn(shape) for shape in ((2, 32, 14, 14), (32, 32, 3, 3), (2, 32, 14, 14)))
    x, w, residual = (each.to("cuda", dtype, memory_format=layout) for each in (x, w / 8, residual))
    return calls.Case("conv2d", {"padding": 1}, activation, [x, w, torch.randn(32).to(x), residual])


def check_apart_and_in_place(case, **keywords):
    exact, residual = case.exact(), case.arrays[3]
    y = case.ours(*case.arrays, **keywords)
    calls.assert_near(y, exact, BOUNDS[y.dtype])
    assert case.ours(*case.arrays, **keywords, out=residual) is residual
    assert torch.equal(residual, y)


@pytest.mark.parametrize("seed", range(18))
def test_each_function_in_each_dtype(seed):
    check_apart_and_in_place(calls.drawn(seed, list(BOUNDS)[seed // 6], "cuda", widths=(1, 5, 16, 64)))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family):
    check_apart_and_in_place(block("hardswish", torch.float32, torch.contiguous_format), algorithm=family)


def test_a_misaligned_residual_and_an_out_that_overlaps_a_part_of_one():
    case = block("hardswish", torch.float32, torch.contiguous_format)
    exact, (*arrays, values) = case.exact(), case.arrays
    calls.assert_near(case.ours(*arrays, calls.shifted(values)), exact, BOUNDS[values.dtype])
    memory = values.new_empty(values.numel() + 64)
    residual, out = (each.view(values.shape) for each in (memory[:-64], memory[64:]))
    calls.assert_near(case.ours(*arrays, residual.copy_(values), out=out), exact, BOUNDS[values.dtype])


def test_a_prepared_function_accumulates_in_place_in_a_graph():
    x, w, bias, residual = block(None).arrays
    f = algosel.prepare(w, bias, padding=1, activation="leaky_relu")
    expected = f(x, residual=f(x, residual=residual))
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        f(x, residual=residual, out=residual)
    graph.replay()
    graph.replay()
    assert torch.equal(residual, expected)


@pytest.mark.filterwarnings("ignore:algosel has no GPU kernels")
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float16, 4e-3), (torch.float64, 1e-12)])
def test_cupy_arrays(dtype, bound):
    cupy = pytest.importorskip("cupy")
    case = block("leaky_relu", dtype)
    exact, arrays = case.exact(), case.converted(cupy.from_dlpack)
    case.ours(*arrays, out=arrays[3])
    calls.assert_near(torch.from_numpy(cupy.asnumpy(arrays[3])), exact, bound)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("activation", ["leaky_relu", "hardswish"])
def test_gradients(activation, compiled):
    case = block(activation, torch.float32, torch.contiguous_format)
    torch.compiler.reset()
    ours = torch.compile(case.ours, backend="aot_eager", fullgraph=True) if compiled else case.ours
    exact = case.converted(lambda each: each.cpu().double().requires_grad_())
    arrays = case.converted(torch.Tensor.requires_grad_)
    wanted = torch.autograd.grad(case.stock(*exact).sin().sum(), exact)
    for one, other in zip(torch.autograd.grad(ours(*arrays).sin().sum(), arrays), wanted, strict=True):
        calls.assert_near(one, other, 1e-3)
