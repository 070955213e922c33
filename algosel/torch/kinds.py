"""Decides, once for each kind of call that reaches a replaced kernel, whether algosel or PyTorch runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from algosel import dispatch
from algosel.backends.arrays import torch_internals as internals
from algosel.backends.arrays.library import Array
from algosel.backends.arrays.torch_library import LIBRARY
from algosel.dispatch.arguments import Arguments
from algosel.dispatch.call import Call
from algosel.dispatch.readiness import NotCompiledError
from algosel.dispatch.request import Request, read_request
from algosel.dispatch.settings import ACTIVE, Settings
from algosel.errors import AlgoselError, BackendError, FileError, warn
from algosel.problem import Problem
from algosel.selection import WITHOUT_TRANSFORMS
from algosel.torch import losses, steps

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_COMPILING = "its kernels were being compiled"
_NOT_COMPILED = 'not compiled, and compile="never"; run `algosel warmup --all`'


class Policy(NamedTuple):
    """The arguments of `enable`."""

    devices: frozenset[str]
    transforms: bool
    compile: str = "wait"


@dataclass(frozen=True, slots=True)
class Route:
    """Where one kind of call went: to the candidate `chosen`, or to PyTorch for `reason`."""

    call: str
    calls: int
    problem: Problem | None  # of a call that algosel ran, or left only for speed or for want of a kernel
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
    early_calls: int = 0  # those of them that PyTorch ran, as no candidate was ready

    def route(self) -> Route:
        chosen = self.call.chosen if self.call else None
        return Route(self.description, self.calls - self.early_calls, self.problem, chosen, self.reason)

    def routes(self) -> list[Route]:
        early = Route(self.description, self.early_calls, self.problem, None, _COMPILING)
        return [each for each in (early, self.route()) if each.calls]


class Backward(NamedTuple):
    """Calls of `convolution_backward` that go the same way, with a Kind for each gradient."""

    kinds: tuple[Kind, ...]
    # Where it is None, or returns None, PyTorch runs the call.
    run: Callable[[Array, Array, Array], tuple[Array | None, ...] | None] | None = None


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
        self._defaults = Settings(compile=policy.compile)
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
            # Naming an algorithm asks for algosel's forward kernels, whatever their speed, but not for the
            # GPU's 3-D fallback.
            named = options.algorithm and request.problem.direction == "forward"
            named = named and not (request.problem.rank == 3 and request.x.gpu is not None)
            if not named and (reason := losses.reason(request, in_onednn)):
                return Kind(f"{request.problem} on {x.device}", stock, request.problem, reason=reason)
            may_round = self._backend.name.startswith("Cudnn") or options.precision
            if not may_round and _rounds_to_tf32(request, options.over(self._defaults).compile):
                arguments = arguments._replace(precision="fp32")  # as in PyTorch's own depthwise kernel
            call = dispatch.find_call(LIBRARY, x, w, bias, arguments, defaults=self._defaults)
        except NotCompiledError as error:
            return Kind(f"{error.problem} on {x.device}", stock, error.problem, reason=_NOT_COMPILED)
        except AlgoselError as error:
            if isinstance(error, BackendError | FileError):  # unlike a refusal, this needs attention
                _warn_of_failure(error)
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

    def by_pytorch(x: Array, w: Array, bias: Array | None) -> Array:
        return stock(x, w, bias, *geometry)

    kind = layer.kind("", (x, w, bias), layer.arguments, by_pytorch)
    if (call := kind.call) and call.chosen is None:
        kind.run = _once_ready([kind], call.run, by_pytorch)
    return kind


def _once_ready(kinds: Sequence[Kind], run: Callable[..., Any], meanwhile: Callable[..., Any]) -> Any:
    """`run` from when all the kinds have a candidate, which is never if every one fails to compile."""
    is_ready = has_failed = False

    def either(first: Array, second: Array, third: Array | None) -> Any:
        nonlocal is_ready, has_failed
        if not (is_ready or has_failed):
            try:
                is_ready = all(each.call.is_ready() for each in kinds if each.call)
            except AlgoselError as error:
                has_failed = True
                for each in kinds:
                    each.call, each.reason = None, " ".join(str(error).split())
                _warn_of_failure(error)
        if is_ready:
            return run(first, second, third)
        for each in kinds:
            each.early_calls += not has_failed
        return meanwhile(first, second, third)

    return either


def _warn_of_failure(error: AlgoselError) -> None:
    warn(f"PyTorch runs the convolutions that algosel cannot: {error}")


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
    kinds: list[Kind] = []
    plans: list[tuple[Any, int, int]] = [
        (None, 0, 0)
    ] * 2  # what computes each gradient, and from which arrays
    for index, role in enumerate(roles[:2]):
        if mask[index]:
            step = steps.step(role, arrays[role].shape, layer.arguments, layout, fused and index == 1)
            kind = layer.kind(" backward", (arrays[step.first], arrays[step.second], None), step.arguments)
            kinds.append(kind)
            plans[index] = kind.run, roles.index(step.first), roles.index(step.second)
    if reason := next((each.reason for each in kinds if each.reason), None):
        left = (Kind(each.description, problem=each.problem, reason=each.reason or reason) for each in kinds)
        return Backward(tuple(left))
    (of_x, x_first, x_second), (of_w, w_first, w_second) = plans
    is_dense, sums_apart = arrays[roles[2]] is gradient, mask[2] and not fused

    def run(gradient: Array, x: Array, w: Array) -> tuple[Array | None, ...]:
        given = x, w, gradient if is_dense else steps.dense(gradient, layout)  # one copy serves both
        dx = of_x and of_x(given[x_first], given[x_second], None)
        dw = of_w and of_w(given[w_first], given[w_second], None)
        if fused:
            return dx, dw[0], dw[1]
        return dx, dw, steps.channel_sums(given[2], rank) if sums_apart else None

    is_early = any(each.call and each.call.chosen is None for each in kinds)
    return Backward(tuple(kinds), _once_ready(kinds, run, lambda *arrays: None) if is_early else run)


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
        return steps.NONE_WANTED
    return steps.obstacle(stride, transposed, output_padding)


def _rounds_to_tf32(request: Request, mode: str | None) -> bool:
    """The `direct` family computes in float32 whatever is allowed. Without waiting, any candidate may run."""
    if request.problem.precision != "tf32":
        return False
    possible = [request.choose()] if mode == "wait" else request.ranking()
    return any(each.family != "direct" for each in possible)
