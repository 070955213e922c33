"""What each family does with a problem, in a sentence with its numbers."""

from collections.abc import Callable, Sequence
from math import prod

from algosel import backends
from algosel.algorithms.contract import Candidate, ceil_div
from algosel.algorithms.cpu.fft import Fft as CpuFft
from algosel.algorithms.cuda.fft.tiling import FftTile
from algosel.algorithms.cuda.winograd import Variant
from algosel.device import Device
from algosel.explanation.roofline import FP32_PRODUCTS, uses_tensor_cores
from algosel.problem import Problem
from algosel.units import counted, size

_NOTABLE_PADDING = 0.05


def describe(candidate: Candidate, problem: Problem, device: Device) -> str:
    parts = [_OF_FAMILY[candidate.family](candidate, problem, device)]
    if problem.precision == "fp32" and uses_tensor_cores(device, candidate.family):
        parts.append(f"{FP32_PRODUCTS}xTF32")
    if 1 - candidate.cost.fill >= _NOTABLE_PADDING:
        parts.append(f"{min(1 - candidate.cost.fill, 0.99):.0%} padding")
    return "; ".join(parts)


def _pixels(shape: Sequence[int]) -> int:
    return shape[0] * prod(shape[2:])


def _product(problem: Problem) -> str:
    pixels, taps = _pixels(problem.output_shape), prod(problem.weight_shape[2:])
    # A strided input gradient is counted without the taps that meet no output.
    sizes = {
        "forward": (pixels, problem.group_k, problem.terms),
        "input_grad": (pixels, problem.group_c * taps, problem.group_k)
        if max(problem.stride) > 1
        else (_pixels(problem.input_shape), problem.group_c, problem.terms),
        "weight_grad": (problem.group_k, problem.group_c * taps, pixels),
    }
    shape = " x ".join(f"{each:,}" for each in sizes[problem.direction])
    return f"a product of {shape}" if problem.groups == 1 else f"{problem.groups:,} products of {shape}"


def _direct(candidate: Candidate, problem: Problem, device: Device) -> str:
    units = ", without tensor cores" if device.tensor_flops_per_us else ""
    result = {"forward": "output", "input_grad": "input", "weight_grad": "weight"}[problem.direction]
    bound = "at most " * (problem.direction == "input_grad" and max(problem.stride) > 1)
    return f"{bound}{counted(problem.terms, 'multiplication')} for each {result}{units}"


def _unroll_gemm(candidate: Candidate, problem: Problem, device: Device) -> str:
    element_bytes = 4 if backends.of(device).is_host else problem.element_bytes  # NumPy works in float32
    copy_bytes = _pixels(problem.output_shape) * problem.c * prod(problem.weight_shape[2:]) * element_bytes
    share = copy_bytes / problem.input_bytes
    return f"an unrolled copy of {size(copy_bytes)}, {share:,.1f}x the input, then a product"


def _implicit_gemm(candidate: Candidate, problem: Problem, device: Device) -> str:
    repacks = candidate.cost.workspace_bytes and not backends.of(device).is_host
    return _product(problem) + (", after a repacking pass" if repacks else ", with no unrolled copy")


def _winograd(candidate: Candidate, problem: Problem, device: Device) -> str:
    side = candidate.config.tile if isinstance(candidate.config, Variant) else 2
    own, usual = (side + 2) ** 2, 9 * side**2
    rows, columns = problem.operands[-1].shape[2:]
    patches = ceil_div(rows, side) * ceil_div(columns, side)
    saving = 9 * rows * columns / (patches * own)
    ragged = f" ({saving:.2f} with the edge tiles)" if rows % side or columns % side else ""
    return f"{usual / own:g} times fewer multiplications{ragged}: {own} for {usual} in a {side}x{side} tile"


def _fft(candidate: Candidate, problem: Problem, device: Device) -> str:
    algorithm, config = candidate.algorithm, candidate.config
    if isinstance(config, FftTile):
        height, width = config.height, config.width
    elif isinstance(algorithm, CpuFft):
        height, width = algorithm.schedule(problem, config, device).size  # type: ignore[arg-type]
    else:
        return "products of spectra, between transforms"
    read, (n, channels, rows, columns) = problem.operands[0].shape[1], problem.operands[-1].shape
    tiles = round(n * rows * columns / (candidate.cost.fill * height * width))
    inputs, filters, outputs = tiles * read, problem.k * problem.group_c, tiles * channels
    return f"{height}x{width} transforms: {inputs:,} inputs, {filters:,} filters, {outputs:,} outputs"


_OF_FAMILY: dict[str, Callable[[Candidate, Problem, Device], str]] = {
    "direct": _direct,
    "unroll_gemm": _unroll_gemm,
    "implicit_gemm": _implicit_gemm,
    "winograd": _winograd,
    "fft": _fft,
}
