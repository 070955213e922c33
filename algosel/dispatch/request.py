"""From arrays and arguments to a Problem, or to an error that names what is wrong with them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from algosel import selection
from algosel.algorithms.contract import Candidate
from algosel.backends import cpu
from algosel.backends.arrays import common_library
from algosel.backends.arrays.library import Array, Library, Shape, View
from algosel.backends.cuda import driver
from algosel.decision import Decision
from algosel.device import Device
from algosel.dispatch import shapes
from algosel.dispatch.arguments import FUNCTIONS, Arguments
from algosel.dispatch.settings import Settings
from algosel.errors import ArgumentError, ArgumentTypeError, RefusedError
from algosel.problem import ACTIVATIONS, LARGEST_SIZE, Problem, as_integer, check_choice, ranks
from algosel.problem.activations import kind_and_slope

_PRECISIONS = {"float32": ("fp32", "tf32"), "float16": ("fp16",), "bfloat16": ("bf16",)}
# The dtypes that have no kernels, and the activations that are defined on each.
_WITHOUT_KERNELS: dict[str, tuple[str | None, ...]] = {
    "float64": ACTIVATIONS,
    **{f"complex{bits}": (None,) for bits in (64, 128)},
    **{f"{kind}{bits}": (None, "relu", "relu6") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True, slots=True)
class Request:
    """A checked call, without its data. For an empty batch, `problem` has one image."""

    problem: Problem
    settings: Settings
    views: tuple[View, ...]  # of the operands that the problem reads, in its order, but for the residual
    function: str = "conv"
    rank: int = 2  # of the call, which need not be the problem's
    residual: View | None = None

    @property
    def x(self) -> View:
        """The first operand, whose dtype and device all the others share."""
        return self.views[0]

    @property
    def names(self) -> tuple[str, ...]:
        """What the caller knows those operands as."""
        return FUNCTIONS[self.function].names

    @property
    def result_shape(self) -> Shape:
        shape = ranks.narrowed(self.problem.operands[-1].shape, self.rank)
        if self.problem.direction == "weight_grad":
            return shape
        return *self.x.shape[: -self.rank - 1], *shape[1:]

    @property
    def is_empty(self) -> bool:
        return 0 in self.x.shape

    @property
    def has_kernels(self) -> bool:
        return self.x.dtype in _PRECISIONS

    @property
    def device(self) -> Device:
        return limited(cpu.describe() if self.x.gpu is None else driver.describe(self.x.gpu), self.settings)

    def choose(self) -> Candidate:
        algorithm, model = self.settings.algorithm, self.settings.model
        return selection.choose(self.problem, self.device, algorithm=algorithm, model=model)

    def decide(self) -> Decision:
        return decide(self.problem, self.device, self.settings)

    def check_like_result(self, name: str, view: View) -> None:
        _check_alike(self.names[0], self.x, name, view)
        if view.shape != self.result_shape:
            raise ArgumentError(
                f"{name} has shape {view.shape}, but the result has shape {self.result_shape}"
            )

    def check_out(self, library: Library, out: Array) -> View:
        view = library.view("out", out)
        self.check_like_result("out", view)
        steps = (stride for size, stride in zip(view.shape, view.strides, strict=True) if size > 1)
        if 0 not in view.shape and 0 in steps:
            raise ArgumentError(f"out, of shape {view.shape}, is broadcast: its elements share memory")
        return view


def limited(device: Device, settings: Settings) -> Device:
    limit = settings.workspace_limit
    return device if limit is None else replace(device, workspace_limit=limit)


def decide(problem: Problem, device: Device, settings: Settings) -> Decision:
    return selection.decide(problem, device, algorithm=settings.algorithm, model=settings.model)


def library_for(names: Sequence[str], *arrays: Array | None) -> Library:
    """Of the two arrays that a function reads, its bias, its residual and `out`."""
    named = list(zip((*names, "out"), arrays, strict=True))
    return common_library(**dict(named[:2]), **{name: each for name, each in named[2:] if each is not None})


def read_request(
    library: Library,
    first: Array,
    second: Array,
    bias: Array | None,
    arguments: Arguments,
    defaults: Settings,
    residual: Array | None = None,
) -> Request:
    """`defaults` fill in the settings that `arguments` leave open."""
    arrays, names, form = (
        (first, second) if bias is None else (first, second, bias),
        arguments.names,
        arguments.form,
    )
    views = tuple(map(library.view, names, arrays))
    _check_dtype(names[1], views[1])
    for index in range(1, len(views)):
        _check_alike(names[index - 1], views[index - 1], names[index], views[index])
    settings = arguments.settings().over(defaults)
    precision = _precision(library, views[0], arguments.precision, settings.precision)
    _check_without_kernels(views[0], arguments.activation, settings)
    problem = shapes.problem_of(views, arguments, precision, residual is not None)
    added = None if residual is None else library.view("residual", residual)
    request = Request(problem, settings, views, form.function, form.rank, added)
    if added is not None:
        request.check_like_result("residual", added)
    if form.layout and settings.algorithm and request.has_kernels:
        names_here = selection.inherited(settings.algorithm, request.problem, request.device)
        return replace(request, settings=settings._replace(algorithm=names_here))
    return request


def read_filters(library: Library, w: Array, bias: Array | None) -> tuple[View, View | None]:
    w_view = library.view("weight", w)
    _check_dtype("weight", w_view)
    shapes.check_filters("weight", w_view.shape, Arguments().for_weight(w_view.shape).form)
    if bias is None:
        return w_view, None
    bias_view = library.view("bias", bias)
    _check_alike("weight", w_view, "bias", bias_view)
    shapes.check_bias(bias_view.shape, w_view.shape[0], w_view.shape)
    return w_view, bias_view


def check_without_input(library: Library, w_view: View, arguments: Arguments) -> None:
    """Raises what any input would, so that `prepare` fails where the mistake is made."""
    _precision(library, w_view, arguments.precision, arguments.settings().precision)
    _check_without_kernels(w_view, arguments.activation, arguments.settings())
    rank = arguments.form.rank
    side = LARGEST_SIZE // 2  # large enough for any filter, and leaves room for padding
    channels = as_integer("groups", arguments.groups, 1)
    sizes = ranks.sizes((1, channels, *[side] * rank), w_view.shape)
    Problem(**ranks.widened(sizes | shapes.geometry(arguments), rank))


def _check_dtype(name: str, view: View) -> None:
    if view.dtype not in _PRECISIONS and view.dtype not in _WITHOUT_KERNELS:
        raise ArgumentTypeError(
            f"{name} has dtype {view.dtype}; algosel takes {', '.join(_PRECISIONS)}, float64, complex64, "
            "complex128 and integers, in the machine's byte order"
        )


def _check_alike(first: str, first_view: View, second: str, second_view: View) -> None:
    if first_view.gpu != second_view.gpu:
        raise ArgumentError(
            f"{first} is on {first_view.place} but {second} is on {second_view.place}; move one of them"
        )
    if first_view.dtype != second_view.dtype:
        raise ArgumentTypeError(
            f"{first} has dtype {first_view.dtype} but {second} has dtype {second_view.dtype}; convert one"
        )


def _check_without_kernels(data: View, activation: Any, settings: Settings) -> None:
    if data.dtype in _WITHOUT_KERNELS:
        kind, _ = kind_and_slope(activation)
        check_choice(f"activation, for {data.dtype} data,", kind, _WITHOUT_KERNELS[data.dtype])
        if settings.algorithm and "direct" not in settings.algorithm:
            raise RefusedError(
                f"algorithm {', '.join(settings.algorithm)} cannot run {data.dtype} data; only 'direct' can"
            )


def _precision(library: Library, data: View, argument: str | None, setting: str | None) -> str:
    possible = _PRECISIONS.get(data.dtype, ())
    if setting is not None and setting in possible:
        return setting
    # One `options` block may well hold float32 layers and others.
    if argument is not None or setting not in (None, *_PRECISIONS["float32"]):
        raise ArgumentError(
            f"precision={setting!r} does not apply to {data.dtype} data, which takes "
            f"{' or '.join(map(repr, possible)) or 'none'}; algosel never converts the data"
        )
    if not possible:
        return "fp32"  # a Problem must have one; nothing reads it
    return possible[-1] if data.gpu is not None and library.allows_tf32() else possible[0]
