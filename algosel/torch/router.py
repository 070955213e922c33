"""Sends each convolution and each backward pass of one to algosel or back to PyTorch, and counts them."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from algosel.backends.arrays.library import Array
from algosel.backends.arrays.torch_guards import PLAIN_TYPES, Guard, guard_of
from algosel.backends.arrays.torch_internals import (
    context_of_backward,
    cudnn_enabled,
    fp32_precision,
    jit_tracing,
    next_node_number,
    number_of,
    running_node,
)
from algosel.backends.arrays.torch_library import LIBRARY
from algosel.bounded import Bounded, Recent
from algosel.dispatch.dispatcher import MOST_KINDS
from algosel.dispatch.settings import ACTIVE, UNSET, Settings
from algosel.torch import kinds
from algosel.torch.kinds import Backward, Kind, Policy, Route

FORGOTTEN = "kinds of call that are no longer remembered"

_BACKWARDS = MOST_KINDS // 2  # each has two gradients
_MOST_GUARDS = 8  # for tensors of the same counts; each miss costs time
_MOST_ENDINGS = 4096  # pairs of a candidate and a reason; a reason can name a size
_RECORDED = 16384  # forward calls whose options await their backward pass
_FLOAT32 = torch.float32

_options = ACTIVE.get


class Router:
    def __init__(
        self, stock: Callable[..., Array], stock_backward: Callable[..., Any], policy: Policy
    ) -> None:
        self.policy = policy
        self._stock, self._stock_backward = stock, stock_backward
        self.kinds: Recent[Kind] = Recent(MOST_KINDS, self._forget)
        self._backwards: Recent[Backward] = Recent(_BACKWARDS, lambda each: self._forget(*each.kinds))
        self._quick_kinds = self.kinds.quick
        self._guarded: dict[tuple[int, int], tuple[tuple[Guard, tuple[Any, ...], Backward], ...]] = {}
        self._backwards.fronts.append(self._guarded)
        self._forgotten: Counter[tuple[str | None, str | None]] = Counter()  # by candidate and reason
        self._recorded: Bounded[Settings] = Bounded(_RECORDED)
        self._unread = {
            reason: Kind("any convolution", reason=reason) for reason in ("being traced", "tensor subclass")
        }

    def routes(self) -> tuple[Route, ...]:
        gradients = [kind for each in self._backwards.values() for kind in each.kinds]
        seen = *self.kinds.values(), *gradients, *self._unread.values()
        forgotten = (Route(FORGOTTEN, calls, None, *way) for way, calls in dict(self._forgotten).items())
        return *(route for kind in seen for route in kind.routes()), *forgotten

    def _forget(self, *gone: Kind) -> None:
        for route in (route for kind in gone for route in kind.routes()):
            way = route.chosen, route.reason
            if route.reason and len(self._forgotten) >= _MOST_ENDINGS and way not in self._forgotten:
                way = None, "other reasons"
            self._forgotten[way] += route.calls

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
        dtype, (stride, padding, dilation, transposed, extra, groups) = x.dtype, geometry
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
            (*stride, None, *padding, None, *dilation, transposed and (*extra, None), groups),
            dtype is _FLOAT32 and fp32_precision(),
            cudnn_enabled(),  # changes the precision, and the layout that PyTorch gives a result
            _options(),
            policy := self.policy,
        )
        kind = self._quick_kinds.get(key) or self.kinds.get(key)
        if kind is None:
            kind = kinds.of_forward(policy, self._stock, x, w, bias, geometry)
            if kind.run is not None and _options() != UNSET:
                kind.run = partial(self._run_recording, kind.run)
            kind = self.kinds.put(key, kind)
        return kind

    def _run_recording(self, run: Callable[..., Array], x: Array, w: Array, bias: Array | None) -> Array:
        """Autograd has just made this call's node. Threads count theirs alike, so the weight is noted too."""
        if LIBRARY.wants_gradient(x, w, bias):
            self._recorded.put((next_node_number() - 1, w.data_ptr()), _options())
        return run(x, w, bias)

    def _options_of_backward(self, w: Array) -> Settings:
        """Those of the forward call, if it had any, and else those of whoever called `backward`."""
        node = running_node() if self._recorded else None
        if node is not None and (recorded := self._recorded.get((number_of(node), w.data_ptr()))):
            return recorded
        options = _options()
        if options is UNSET and (context := context_of_backward()) is not None:  # in autograd's own thread
            options = context.get(ACTIVE, UNSET)
        return options

    def convolution_backward(self, gradient: Array, x: Array, w: Array, *rest: Any) -> Any:
        """The other kernel. `rest` is the bias's shape, the geometry, and the mask of wanted gradients."""
        if jit_tracing():
            self._unread["being traced"].calls += 1
        elif type(gradient) not in PLAIN_TYPES or type(x) not in PLAIN_TYPES or type(w) not in PLAIN_TYPES:
            self._unread["tensor subclass"].calls += 1
        else:
            tf32 = x.dtype is _FLOAT32 and fp32_precision()
            setting = rest, tf32, cudnn_enabled(), self._options_of_backward(w), self.policy
            # A guard knows the tensors in a third of the time that their key takes.
            for guard, seen, backward in self._guarded.get((x.numel(), w.numel()), ()):  # noqa: B007
                if seen == setting and guard(gradient, x, w):
                    break
            else:
                backward = self._backward(gradient, x, w, setting)
            for kind in backward.kinds:
                kind.calls += 1
            if (run := backward.run) is not None and (gradients := run(gradient, x, w)) is not None:
                return gradients
        return self._stock_backward(gradient, x, w, *rest)

    def _backward(self, gradient: Array, x: Array, w: Array, setting: tuple[Any, ...]) -> Backward:
        (_, *geometry, mask), *flags, options, policy = setting
        stride, padding, dilation, transposed, extra, groups = geometry
        key = (
            *[(each.shape, each.stride(), each.dtype, each.get_device()) for each in (gradient, x, w)],
            (*stride, None, *padding, None, *dilation, None, *extra, transposed, groups, *mask, *flags),
            options,
            policy,
        )
        if (backward := self._backwards.quick.get(key)) is not None:
            return backward  # its guard, if it has one, was made for tensors that differ in some other way
        if (backward := self._backwards.get(key)) is None:
            token = ACTIVE.set(options)
            try:
                backward = self._backwards.put(key, kinds.of_backward(policy, gradient, x, w, geometry, mask))
            finally:
                ACTIVE.reset(token)
        guarded = self._guarded.get(counts := (x.numel(), w.numel()), ())
        if len(guarded) < _MOST_GUARDS and (guard := guard_of(gradient, x, w)):
            self._guarded[counts] = (*guarded, (guard, setting, backward))
        return backward
