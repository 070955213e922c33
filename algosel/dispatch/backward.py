"""On import, makes PyTorch's backward pass run under the options of the forward pass.

It runs later, and for a GPU in a thread of autograd's. Python code runs there in two ways, and each is made
to remember the options in force when it was recorded:

- the backward method of an `autograd.Function`, as in a direct call, a reentrant checkpoint of any library,
  or a compiled graph;
- the function of a checkpoint that is not reentrant.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from algosel.backends.arrays import torch_internals as internals
from algosel.dispatch.settings import ACTIVE, UNSET
from algosel.errors import BackendError, warn

_OPTIONS = "_algosel_options"  # missing from what was recorded before this import, and so under no options


def _remember(record: Any) -> None:
    vars(record)[_OPTIONS] = ACTIVE.get()


def _replay(record: Any, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    options, started_in = vars(record).get(_OPTIONS, UNSET), internals.context_of_backward()
    token = ACTIVE.set(options)
    if differs := started_in is not None and started_in.get(ACTIVE, UNSET) != options:
        context = started_in.copy()
        context.run(ACTIVE.set, options)
        internals.set_context_of_backward(context)
    try:
        return function(*arguments, **keywords)
    finally:
        if differs:
            internals.set_context_of_backward(started_in)
        ACTIVE.reset(token)


def _replaying(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def replaying(node: Any, *arguments: Any) -> Any:
        return _replay(node, method, node, *arguments)

    internals.hide_from_dynamo(replaying)
    return replaying


def _get_function(frame: Any) -> Callable[..., Any]:
    return partial(_replay, frame, vars(frame)["recompute_fn"])


def _set_function(frame: Any, function: Callable[..., Any]) -> None:
    vars(frame)["recompute_fn"] = function
    _remember(frame)


def _install() -> None:
    node, frame = internals.PythonNode, internals.CheckpointFrame
    internals.require(node, frame)
    for function in (_remember, _get_function, _set_function):
        internals.hide_from_dynamo(function)
    node.__init__ = _remember
    for name in {"apply", "apply_boxed"} & vars(node).keys():
        setattr(node, name, _replaying(vars(node)[name]))
    frame.recompute_fn = property(_get_function, _set_function)


try:
    _install()
except BackendError as error:
    warn(f"options will not reach what a backward pass recomputes: {error}")
