"""The convolutions, `prepare` and `explain`: arrays -> Problem -> cached plan -> launch. See docs/api.md."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, TypeVar

from algosel import selection
from algosel.backends.arrays import dlpack
from algosel.backends.arrays.library import Library
from algosel.decision import Decision
from algosel.dispatch.arguments import Arguments
from algosel.dispatch.call import Call
from algosel.dispatch.dispatcher import Dispatcher
from algosel.dispatch.prepared import Prepared
from algosel.dispatch.request import Request, decide, library_for, limited, read_request
from algosel.dispatch.settings import ACTIVE, Algorithms, Settings, options
from algosel.errors import ArgumentError, ArgumentTypeError
from algosel.problem import Problem

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "explain",
    "options",
    "prepare",
]

ArrayT = TypeVar("ArrayT")
Sizes = SupportsIndex | Sequence[SupportsIndex]

_CALLS = 4096  # kinds of call that are remembered

_shared = Dispatcher(_CALLS)
_options = ACTIVE.get


def conv2d(
    input: ArrayT,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: SupportsIndex = 1,
    *,
    residual: Any = None,
    activation: str | None = None,
    precision: str | None = None,
    algorithm: Algorithms = None,
    workspace_limit: int | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """Convolves with the candidate predicted to be fastest.

    The first seven arguments are those of `torch.nn.functional.conv2d`, as NumPy arrays, CuPy arrays,
    torch tensors or other DLPack arrays. The result is of the input's library, dtype and device.

    Args:
        residual: an array of the result's shape, added after the bias.
        activation: "relu", "relu6", "leaky_relu", "hardswish", "silu" or "gelu", applied last.
        precision: "tf32" lets float32 data be multiplied with less accuracy, and "fp32" forbids it.
        algorithm: a family, a candidate id, or a list of them, to choose among.
        workspace_limit: the most scratch memory that a candidate may use, in bytes.
        out: receives the result and is returned. It may have any strides and overlap the other arrays.
            If it is `residual`, that is updated in place.
    """
    arguments = stride, padding, dilation, groups, activation, precision, algorithm, workspace_limit
    if (torch := sys.modules.get("torch")) is not None and torch.compiler.is_dynamo_compiling():
        return _compiled(input, weight, bias, arguments, out, residual)  # type: ignore[no-any-return]
    return _shared.run(input, weight, bias, arguments, _options(), out, residual)  # type: ignore[no-any-return]


def conv_transpose2d(
    input: ArrayT,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: SupportsIndex = 1,
    dilation: Sizes = 1,
    *,
    residual: Any = None,
    activation: str | None = None,
    precision: str | None = None,
    algorithm: Algorithms = None,
    workspace_limit: int | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """A transposed convolution: the arguments of PyTorch's `conv_transpose2d`, then `conv2d`'s keywords."""
    form = "conv_transpose", 2, output_padding
    arguments = stride, padding, dilation, groups, activation, precision, algorithm, workspace_limit, form
    return run(input, weight, bias, arguments, out, residual)  # type: ignore[no-any-return]


def conv1d(
    input: ArrayT,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: SupportsIndex = 1,
    *,
    residual: Any = None,
    activation: str | None = None,
    precision: str | None = None,
    algorithm: Algorithms = None,
    workspace_limit: int | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """A 1-D convolution: the arguments of PyTorch's `conv1d`, then `conv2d`'s keywords."""
    form = "conv", 1
    arguments = stride, padding, dilation, groups, activation, precision, algorithm, workspace_limit, form
    return run(input, weight, bias, arguments, out, residual)  # type: ignore[no-any-return]


def conv_transpose1d(
    input: ArrayT,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: SupportsIndex = 1,
    dilation: Sizes = 1,
    *,
    residual: Any = None,
    activation: str | None = None,
    precision: str | None = None,
    algorithm: Algorithms = None,
    workspace_limit: int | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """`conv_transpose2d` in one dimension, with the arguments of PyTorch's `conv_transpose1d`."""
    form = "conv_transpose", 1, output_padding
    arguments = stride, padding, dilation, groups, activation, precision, algorithm, workspace_limit, form
    return run(input, weight, bias, arguments, out, residual)  # type: ignore[no-any-return]


def conv3d(
    input: ArrayT,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: SupportsIndex = 1,
    *,
    residual: Any = None,
    activation: str | None = None,
    precision: str | None = None,
    algorithm: Algorithms = None,
    workspace_limit: int | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """A 3-D convolution: the arguments of PyTorch's `conv3d`, then `conv2d`'s keywords."""
    form = "conv", 3
    arguments = stride, padding, dilation, groups, activation, precision, algorithm, workspace_limit, form
    return run(input, weight, bias, arguments, out, residual)  # type: ignore[no-any-return]


def conv_transpose3d(
    input: ArrayT,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: SupportsIndex = 1,
    dilation: Sizes = 1,
    *,
    residual: Any = None,
    activation: str | None = None,
    precision: str | None = None,
    algorithm: Algorithms = None,
    workspace_limit: int | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """`conv_transpose2d` in three dimensions, with the arguments of PyTorch's `conv_transpose3d`."""
    form = "conv_transpose", 3, output_padding
    arguments = stride, padding, dilation, groups, activation, precision, algorithm, workspace_limit, form
    return run(input, weight, bias, arguments, out, residual)  # type: ignore[no-any-return]


def run(
    first: Any, second: Any, bias: Any, arguments: tuple[Any, ...], out: Any = None, residual: Any = None
) -> Any:
    """Any of the functions, from `Arguments.bare()`. `conv2d` repeats this, to spare itself the frame."""
    if (torch := sys.modules.get("torch")) is not None and torch.compiler.is_dynamo_compiling():
        return _compiled(first, second, bias, arguments, out, residual)
    return _shared.run(first, second, bias, arguments, _options(), out, residual)


def run_under(
    settings: Settings, first: Any, second: Any, bias: Any, arguments: Arguments, residual: Any = None
) -> Any:
    """For a backward pass, which may run in another thread, and after the caller's options have changed."""
    return _shared.run(first, second, bias, arguments.bare(), settings, None, residual)


def _compiled(first: Any, second: Any, bias: Any, arguments: tuple[Any, ...], out: Any, residual: Any) -> Any:
    from algosel.dispatch import torch_bridge

    if (
        out is None
        and (result := torch_bridge.in_graph(first, second, bias, arguments, residual)) is not None
    ):
        return result
    return _untraced(_shared.run, first, second, bias, arguments, _options(), out, residual)


def _untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    """A compiler that traced the call would free the arrays whose addresses it passes on."""
    return sys.modules["torch"].compiler.disable(function)(*arguments)


def find_call(
    library: Library, x: Any, w: Any, bias: Any, arguments: Arguments, residual: Any = None
) -> Call:
    """What runs for arrays that the library has admitted, for a caller with a lookup of its own."""
    call = _shared.find(library, x, w, bias, arguments, ACTIVE.get(), residual)
    if not isinstance(call, Call):
        raise _without_kernels(call.request)
    return call


def prepare(
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: SupportsIndex = 1,
    *,
    activation: str | None = None,
    precision: str | None = None,
    algorithm: Algorithms = None,
    workspace_limit: int | None = None,
) -> Callable[..., Any]:
    """Returns `f(input, *, residual=None, out=None)`: `conv2d` with these arguments and copies of the arrays.

    For a weight of three or five dimensions it is `conv1d` or `conv3d`. On a GPU, a candidate that transforms
    its filters does so on the first call only. The options in force now stay with `f`.
    """
    arguments = stride, padding, dilation, groups, activation, precision, algorithm, workspace_limit
    convolve = Prepared(weight, bias, arguments).run

    def prepared(input: Any, *, residual: Any = None, out: Any = None) -> Any:
        if (torch := sys.modules.get("torch")) is not None and torch.compiler.is_dynamo_compiling():
            return _untraced(convolve, input, out, residual)
        return convolve(input, out, residual)

    return prepared


def explain(
    input: Any,
    weight: Any = None,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: SupportsIndex = 1,
    *,
    residual: Any = None,
    activation: str | None = None,
    precision: str | None = None,
    algorithm: Algorithms = None,
    workspace_limit: int | None = None,
    out: Any = None,
    device: str | None = None,
) -> Decision:
    """What `conv2d` runs for the same arguments, or for a `Problem` in place of the arrays. Runs nothing.

    A weight of three or five dimensions asks about `conv1d` or `conv3d`.

    `device` is "cpu", "cuda", or a known GPU such as "h100", which need not be present. It defaults to
    that of the arrays, and for a Problem to the GPU if there is one.
    """
    arguments = Arguments(
        stride, padding, dilation, groups, activation, precision, algorithm, workspace_limit
    )
    if isinstance(input, Problem):
        _check_nothing_repeats_a_problem(arguments, weight=weight, bias=bias, residual=residual, out=out)
        problem, settings = input, arguments.settings().over(ACTIVE.get())
        target = selection.resolve_device(device)
    else:
        request = _request((input, weight, bias, residual), out, arguments)
        problem, settings = request.problem, request.settings
        target = request.device if device is None else selection.resolve_device(device)
    decision = decide(problem, limited(target, settings), settings)
    _shared.forget_other_choices(decision)
    return decision


def _request(given: Sequence[Any], out: Any, arguments: Arguments) -> Request:
    arrays = list(map(dlpack.borrow, arguments.names, given))
    library = library_for(arguments.names, *arrays, out)
    x, w, bias, residual = library.admit(arguments.names, arrays)
    arguments = arguments.for_weight(library.view("weight", w).shape)
    request = read_request(library, x, w, bias, arguments, ACTIVE.get(), residual)
    if out is not None:
        request.check_out(library, out)
    if request.is_empty:
        raise ArgumentError(f"input of shape {request.x.shape} is an empty batch, for which nothing runs")
    if not request.has_kernels:
        raise _without_kernels(request)
    return request


def _without_kernels(request: Request) -> ArgumentTypeError:
    return ArgumentTypeError(
        f"{request.x.dtype} data has no candidates to rank: algosel always computes it slowly, with one "
        "product for each filter tap. The kernels take float32, float16 and bfloat16"
    )


def _check_nothing_repeats_a_problem(arguments: Arguments, **arrays: Any) -> None:
    for name, value in (arrays | arguments._asdict()).items():
        if name not in ("algorithm", "workspace_limit") and value is not Arguments._field_defaults.get(name):
            raise ArgumentError(f"{name} cannot be given beside a Problem, which describes the whole call")
