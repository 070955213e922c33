"""Decides, once for each kind of call that reaches a replaced kernel, whether algosel or PyTorch runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from operator import ge
from typing import Any, NamedTuple

import torch

from algosel import dispatch
from algosel.backends.arrays import torch_internals as internals
from algosel.backends.arrays.library import Array
from algosel.backends.arrays.torch_library import LIBRARY
from algosel.dispatch.arguments import Arguments
from algosel.dispatch.call import Call
from algosel.dispatch.request import Request, read_request
from algosel.dispatch.settings import ACTIVE
from algosel.errors import AlgoselError, BackendError, FileError, warn
from algosel.problem import Problem
from algosel.selection import WITHOUT_TRANSFORMS
from algosel.torch import losses, steps

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Policy(NamedTuple):
    """The arguments of `enable`."""

    devices: frozenset[str]
    transforms: bool


@dataclass(frozen=True, slots=True)
class Route:
    """Where one kind of call went: to the candidate `chosen`, or to PyTorch for `reason`."""

    call: str
    calls: int
    problem: Problem | None  # of a call that algosel ran, or left only for speed
    chosen: str | None
    reason: str | None


@dataclass(slots=True)
class Kind:
    """Calls that go the same way, and their count."""

    description: str
    run: Callable[[Array, Array, Array | None], Array] | None = None  # None: by PyTorch's whole way
    problem: Problem | None = None
    call: Call | None = None
    reason: str | None = None
    calls: int = 0

    def route(self) -> Route:
        chosen = self.call.chosen if self.call else None
        return Route(self.description, self.calls, self.problem, chosen, self.reason)


class Backward(NamedTuple):
    """Calls of `convolution_backward` that go the same way, with a Kind for each gradient."""

    kinds: tuple[Kind, ...]
    run: Callable[[Array, Array, Array], tuple[Array | None, ...]] | None = None  # None: by PyTorch


class _Layer:
    """The forward call that either operator describes. `geometry` is the rest of that call's arguments."""

    def __init__(
        self, policy: Policy, x: Array, w: Array, bias: Array | None, geometry: Sequence[Any]
    ) -> None:
        stride, padding, dilation, self.transposed, output_padding, groups = geometry
        shapes = " * ".join("x".join(map(str, each.shape)) for each in (x, w))
        self.description = f"{shapes} {str(x.dtype).removeprefix('torch.')} on {x.device}"
        self.description += " transposed" * self.transposed
        self.function, self.rank = "conv_transpose" if self.transposed else "conv", w.ndim - 2
        self.obstacle = _obstacle(x, w)
        if self.obstacle:
            return
        try:
            self._backend = internals.select_backend(x, w, bias, *geometry)
        except RuntimeError:
            self.obstacle = "invalid"  # PyTorch's kernel raises its own error
            return
        if self.rank == 1:  # as PyTorch passes them on: the input contiguous, and both of height 1
            x, w = (x if x.is_contiguous() else x.new_empty(x.shape)).unsqueeze(2), w.unsqueeze(2)
        is_plain = internals.result_layout(x, w, self._backend) == torch.contiguous_format
        self.layout = "nchw" if is_plain else "nhwc"
        self._left_out = x.device.type not in policy.devices
        families = None if policy.transforms or ACTIVE.get().algorithm else WITHOUT_TRANSFORMS
        self.arguments = Arguments(
            tuple(stride),
            tuple(padding),
            tuple(dilation),
            groups=groups,
            algorithm=families,
            form_fields=(self.function, self.rank, tuple(output_padding) if self.transposed else None),
        )

    def kind(self, what: str, arrays: Sequence[Array], arguments: Arguments, stock: Any = None) -> Kind:
        """Of one of algosel's calls. `stock` runs it if it is valid but better left to PyTorch."""
        description, options, (x, w, bias) = self.description + what, ACTIVE.get(), arrays
        if self._left_out:
            return Kind(description, stock, reason=f"`devices` leaves out {x.device.type}")
        try:
            request = read_request(LIBRARY, x, w, bias, arguments, options)
            # Compiled graphs and `view` rely on the layout, which a few of PyTorch's kernels do not keep.
            if self.layout != request.problem.layout:
                return Kind(description, reason="its result has another layout")
            in_onednn = self._backend.name.startswith("Mkldnn")
            # Naming an algorithm asks for algosel's forward kernels, whatever their speed.
            named = options.algorithm and request.problem.direction == "forward"
            if not named and (reason := losses.reason(request, in_onednn)):
                return Kind(f"{request.problem} on {x.device}", stock, request.problem, reason=reason)
            if not (self._backend.name.startswith("Cudnn") or options.precision) and _rounds_to_tf32(request):
                arguments = arguments._replace(precision="fp32")  # as in PyTorch's own depthwise kernel
            call = dispatch.find_call(LIBRARY, x, w, bias, arguments)
        except AlgoselError as error:
            if isinstance(error, BackendError | FileError):  # unlike a refusal, this needs attention
                warn(f"PyTorch runs the convolutions that algosel cannot: {error}")
            return Kind(description, reason=" ".join(str(error).split()))
        return Kind(f"{call.request.problem} on {x.device}", call.run, call.request.problem, call)


def of_forward(
    policy: Policy,
    stock: Callable[..., Array],
    x: Array,
    w: Array,
    bias: Array | None,
    geometry: Sequence[Any],
) -> Kind:
    layer = _Layer(policy, x, w, bias, geometry)
    if layer.obstacle:
        return Kind(layer.description, reason=layer.obstacle)
    return layer.kind("", (x, w, bias), layer.arguments, lambda x, w, bias: stock(x, w, bias, *geometry))


def of_backward(
    policy: Policy, gradient: Array, x: Array, w: Array, geometry: Sequence[Any], mask: Sequence[bool]
) -> Backward:
    """The gradients of one call all go the same way."""
    layer = _Layer(policy, x, w, None, geometry)
    obstacle = layer.obstacle or _backward_obstacle(gradient, x, geometry, mask)
    if obstacle:
        return Backward((Kind(f"{layer.description} backward", reason=obstacle),))

    roles, layout, rank = steps.ROLES[layer.function], layer.layout, layer.rank
    fused = mask[1] and mask[2] and not layer.transposed
    arrays = dict(zip(roles, (x, w, steps.dense(gradient, layout)), strict=True))
    kinds, plans = [], []
    for index, role in enumerate(roles[:2]):
        if mask[index]:
            step = steps.step(role, arrays[role].shape, layer.arguments, layout, fused and index == 1)
            kind = layer.kind(" backward", (arrays[step.first], arrays[step.second], None), step.arguments)
            kinds.append(kind)
            plans.append((index, kind.call, roles.index(step.first), roles.index(step.second)))
    if reason := next((each.reason for each in kinds if each.reason), None):
        left = (Kind(each.description, problem=each.problem, reason=each.reason or reason) for each in kinds)
        return Backward(tuple(left))
    calls = [(index, call.run, first, second) for index, call, first, second in plans if call]
    sums_apart = mask[2] and not fused

    def run(gradient: Array, x: Array, w: Array) -> tuple[Array | None, ...]:
        given = x, w, steps.dense(gradient, layout)  # one copy serves both gradients
        results: list[Array] = [None, None, steps.channel_sums(given[2], rank) if sums_apart else None]
        for index, compute, first, second in calls:
            results[index] = compute(given[first], given[second], None)
        return (results[0], *results[1]) if fused else tuple(results)

    return Backward(tuple(kinds), run)


def _obstacle(x: Array, w: Array) -> str | None:
    if x.ndim != w.ndim or x.ndim not in (3, 4, 5):
        return "invalid"
    if x.dtype not in _DTYPES:
        return "no fast kernel for the dtype"
    return None if x.numel() else "empty"


def _backward_obstacle(
    gradient: Array, x: Array, geometry: Sequence[Any], mask: Sequence[bool]
) -> str | None:
    stride, _, _, transposed, output_padding, _ = geometry
    if gradient.ndim != x.ndim:
        return "invalid"
    if not (mask[0] or mask[1]):
        return "neither the input's gradient nor the weight's is wanted"
    if transposed and any(map(ge, output_padding, cycle(stride))):
        return "output_padding is a stride or more"
    return None


def _rounds_to_tf32(request: Request) -> bool:
    """The `direct` family computes in float32 whatever is allowed."""
    return request.problem.precision == "tf32" and request.choose().family != "direct"
