"""Finds the Call for some arrays and arguments: with one lookup if it has been made before."""

import marshal
import operator
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

from algosel.backends.arrays import LIBRARY_BY_TYPE, dlpack
from algosel.backends.arrays.library import Array, Library
from algosel.bounded import Bounded
from algosel.decision import Decision
from algosel.dispatch.arguments import Arguments
from algosel.dispatch.call import Call, WeightGradientCall
from algosel.dispatch.request import library_for, read_request
from algosel.dispatch.runners import FilterStore
from algosel.dispatch.settings import UNSET, Settings
from algosel.dispatch.taps import TapCall
from algosel.errors import ArgumentError

# Arguments enter a key marshalled. That takes lists, and tells 1 from 1.0 and True, which a tuple would let
# past the checks. Version 2 is the last in which the bytes depend on the values alone.
_MARSHAL_VERSION = 2


class Dispatcher:
    def __init__(self, capacity: int, fixed: Settings = UNSET, filters: FilterStore | None = None) -> None:
        """`fixed` overrides the options of each call."""
        self.calls: Bounded[Call | TapCall] = Bounded(capacity)
        self._fixed = fixed
        self._filters = filters

    def run(
        self,
        x: Array,
        w: Array,
        bias: Array | None,
        arguments: tuple[Any, ...],
        active: Settings,
        out: Array | None = None,
        residual: Array | None = None,
    ) -> Array:
        """`x` and `w` are the two arrays that the function reads, whatever their roles.

        `arguments` is `Arguments.bare()`, which is quicker to build.
        """
        call = None
        try:
            if signature := LIBRARY_BY_TYPE[type(x)].plain_signature(x, w, bias):
                if residual is not None:  # apart, as it is often `x`, and a guard takes no tensor twice
                    signature = signature, LIBRARY_BY_TYPE[type(x)].plain_signature(residual, w, None)
                call = self.calls[signature, marshal.dumps(arguments, _MARSHAL_VERSION), active]
        except (KeyError, AttributeError, RuntimeError, TypeError, ValueError):
            pass  # a new call, or a wrong one that the checks will put into words
        if call is None:
            return self._run_checked((x, w, bias, residual), Arguments(*arguments), active, out)
        return call.run(x, w, bias, out, residual)

    def forget_other_choices(self, decision: Decision) -> None:
        """A model can change on disk; after `explain` has read the new one, calls must follow it too."""
        chosen, problem = decision.chosen, decision.problem
        for call in list(dict.values(self.calls)):
            if isinstance(call, Call) and call.chosen != chosen and call.request.problem == problem:
                call.forget_choice()

    def _run_checked(
        self, arrays: Sequence[Array | None], arguments: Arguments, active: Settings, out: Array | None
    ) -> Array:
        names = arguments.names
        if any(map(dlpack.is_foreign, arrays)):
            x, w, bias, residual = map(dlpack.borrow, names, arrays)
            y = self.run(x, w, bias, arguments.bare(), active, out, residual)
            return dlpack.hand_back(y, arrays[0] if out is None else out)
        library = library_for(names, *arrays, out)
        x, w, bias, residual = library.admit(names, arrays)
        call = self.find(library, x, w, bias, arguments, active, residual)
        if not library.wants_gradient(x, w, bias, residual):
            return call.run(x, w, bias, out, residual)
        if out is not None:
            *others, last = names[: 3 if residual is None else 4]
            raise ArgumentError(f"out cannot be used when {', '.join(others)} or {last} requires a gradient")
        if isinstance(call, TapCall):  # made of the library's own operations, which record themselves
            return call.run(x, w, bias, None, residual)
        from algosel.dispatch import torch_bridge

        return torch_bridge.with_gradient(x, w, bias, call, residual)

    def find(
        self,
        library: Library,
        x: Array,
        w: Array,
        bias: Array | None,
        arguments: Arguments,
        active: Settings,
        residual: Array | None = None,
    ) -> Call | TapCall:
        key: Hashable = None
        with suppress(TypeError, ValueError):  # whatever has no plain form fails the checks below
            signature = library.signature(x, w, bias)
            if residual is not None:
                signature = signature, library.signature(residual, w, None)
            key = signature, marshal.dumps(_plain(arguments.bare()), _MARSHAL_VERSION), active
        call = self.calls.get(key)
        if call is None:
            request = read_request(library, x, w, bias, arguments, self._fixed.over(active), residual)
            kind = WeightGradientCall if request.problem.direction == "weight_grad" else Call
            call = kind(library, request, self._filters) if request.has_kernels else TapCall(library, request)
            if key is not None:
                self.calls.put(key, call)
        return call


def _plain(value: Any) -> Any:
    """With built-in types only. Marshal would write a NumPy number as bare bytes, without its type."""
    if value is None or type(value) in (int, bool, float, str):
        return value
    if isinstance(value, str):
        return "".join(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Sequence):
        items = [_plain(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return operator.index(value)
