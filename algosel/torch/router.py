"""Sends each call of `aten::convolution` to algosel or back to PyTorch, and counts them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from algosel import dispatch
from algosel.backends.arrays import torch_internals as internals
from algosel.backends.arrays.library import Array
from algosel.backends.arrays.torch_guards import PLAIN_TYPES
from algosel.backends.arrays.torch_internals import cudnn_enabled, fp32_precision, jit_tracing
from algosel.backends.arrays.torch_library import LIBRARY
from algosel.bounded import Bounded
from algosel.dispatch.call import Call
from algosel.dispatch.request import Arguments, Request, read_request
from algosel.dispatch.settings import ACTIVE
from algosel.errors import AlgoselError, BackendError, FileError, warn
from algosel.problem import Problem
from algosel.torch import losses

_KINDS = 4096  # of call that a router remembers
_FLOAT32 = torch.float32
_DTYPES = (_FLOAT32, torch.float16, torch.bfloat16)
# `winograd` and `fft` turn exact zeros into noise of either sign, and spread a NaN over a whole tile.
_WITHOUT_TRANSFORMS = ("direct", "unroll_gemm", "implicit_gemm")

_options = ACTIVE.get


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


class Router:
    def __init__(self, stock: Callable[..., Array], policy: Policy) -> None:
        self.policy = policy
        self._stock = stock
        self._kinds: Bounded[Kind] = Bounded(_KINDS)
        self._unread = {
            reason: Kind("any convolution", reason=reason) for reason in ("being traced", "tensor subclass")
        }

    def routes(self) -> tuple[Route, ...]:
        kinds = *list(dict.values(self._kinds)), *self._unread.values()
        return tuple(kind.route() for kind in kinds if kind.calls)

    def convolution(self, x: Array, w: Array, bias: Array | None, *geometry: Any) -> Array:
        """The kernel. A repeated call costs one lookup."""
        # Merely reading a shape would be recorded by the tracer, or would run a subclass's code.
        if jit_tracing():
            kind = self._unread["being traced"]
        elif (
            type(x) not in PLAIN_TYPES
            or type(w) not in PLAIN_TYPES
            or (bias is not None and type(bias) not in PLAIN_TYPES)
        ):
            kind = self._unread["tensor subclass"]
        else:
            kind = self.kind(x, w, bias, geometry)
        kind.calls += 1
        if (run := kind.run) is not None:
            return run(x, w, bias)
        return self._stock(x, w, bias, *geometry)

    def kind(self, x: Array, w: Array, bias: Array | None, geometry: Sequence[Any]) -> Kind:
        """Of a call on plain tensors. `geometry` is the rest of the operator's arguments."""
        dtype, (stride, padding, dilation, transposed, _, groups) = x.dtype, geometry
        key = (  # flat, and with devices as numbers: this is most of the cost of a call
            x.shape,
            x.stride(),
            dtype,
            x.get_device(),
            w.shape,
            w.stride(),
            w.dtype,
            w.get_device(),
            None if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.get_device()),
            (*stride, None, *padding, None, *dilation, transposed, groups),
            dtype is _FLOAT32 and fp32_precision(),
            cudnn_enabled(),  # changes the precision, and the layout that PyTorch gives a result
            _options(),
            policy := self.policy,
        )
        kind = self._kinds.get(key)
        if kind is None:
            kind = self._classify(policy, x, w, bias, geometry)
            kind = self._kinds.get(key, kind)  # another thread may have been quicker
            self._kinds.put(key, kind)
        return kind

    def _classify(
        self, policy: Policy, x: Array, w: Array, bias: Array | None, geometry: Sequence[Any]
    ) -> Kind:
        stride, padding, dilation, transposed, _, groups = geometry
        shapes = " * ".join("x".join(map(str, each.shape)) for each in (x, w))
        description = f"{shapes} {str(x.dtype).removeprefix('torch.')} on {x.device}"
        if transposed:
            return Kind(description, reason="transposed")
        if x.ndim != 4 or w.ndim != 4:
            return Kind(description, reason="not 2-D")
        if x.dtype not in _DTYPES:
            return Kind(description, reason="no fast kernel for the dtype")
        if not x.numel():
            return Kind(description, reason="empty")
        try:
            backend = internals.select_backend(x, w, bias, *geometry)
        except RuntimeError:
            return Kind(description, reason="invalid")  # PyTorch's kernel raises its own error

        def run_stock(x: Array, w: Array, bias: Array | None) -> Array:
            return self._stock(x, w, bias, *geometry)

        if x.device.type not in policy.devices:
            return Kind(description, run_stock, reason=f"`devices` leaves out {x.device.type}")
        options = _options()
        families = None if policy.transforms or options.algorithm else _WITHOUT_TRANSFORMS
        arguments = Arguments(tuple(stride), tuple(padding), tuple(dilation), groups, algorithm=families)
        try:
            request = read_request(LIBRARY, x, w, bias, arguments, options)
            # Compiled graphs and `view` rely on the layout, which a few of PyTorch's kernels do not keep.
            channels_last = internals.result_layout(x, w, backend) == torch.channels_last
            if channels_last != (request.problem.layout == "nhwc"):
                return Kind(description, reason="its result has another layout")
            if not options.algorithm and (reason := losses.reason(request, backend.name == "Mkldnn")):
                return Kind(f"{request.problem} on {x.device}", run_stock, request.problem, reason=reason)
            if backend.name != "Cudnn" and not options.precision and _rounds_to_tf32(request):
                arguments = arguments._replace(precision="fp32")  # as in PyTorch's own depthwise kernel
            call = dispatch.find_call(LIBRARY, x, w, bias, arguments)
        except AlgoselError as error:
            if isinstance(error, BackendError | FileError):  # unlike a refusal, this needs attention
                warn(f"PyTorch runs the convolutions that algosel cannot: {error}")
            return Kind(description, reason=" ".join(str(error).split()))
        return Kind(f"{call.request.problem} on {x.device}", call.run, call.request.problem, call)


def _rounds_to_tf32(request: Request) -> bool:
    """The `direct` family computes in float32 whatever is allowed."""
    return request.problem.precision == "tf32" and request.choose().family != "direct"
