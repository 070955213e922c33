"""The operators that the pass puts into a graph. They come after autograd, and so have no derivatives."""

from ast import literal_eval
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary, finalize

import torch
from torch import Tensor

from algosel import dispatch
from algosel.backends.arrays import inductor_internals as inductor
from algosel.backends.arrays.torch_internals import any_autocast
from algosel.dispatch.arguments import Arguments
from algosel.dispatch.dispatcher import Dispatcher
from algosel.dispatch.settings import ACTIVE, UNSET, Settings
from algosel.selection import WITHOUT_TRANSFORMS
from algosel.torch.compiler import graphs
from algosel.torch.operators import empty_result

_CALLS = 1024  # kinds of call that are remembered for one constant weight


class Recipe(NamedTuple):
    """All of a call but its arrays. It travels as one string, the cheapest argument for an operator."""

    function: str
    stride: Sequence[int]
    padding: Sequence[int] | str
    dilation: Sequence[int]
    groups: int
    output_padding: Sequence[int] | None = None
    activation: str | None = None
    layout: str = "nchw"  # of the result, whatever the operands' strides
    strict: bool = False  # no TF32, whatever PyTorch allows cuDNN
    keeps_filters: bool = False  # the weight never changes, so a transform of it is kept

    @property
    def rank(self) -> int:
        return len(self.stride)

    def text(self) -> str:
        """Has no double quotes, which Inductor's C++ wrapper would not escape."""
        return repr(tuple(self))

    def arguments(self, size: Sequence[int], options: Settings) -> Arguments:
        """`size` is the shape of a gradient, or empty."""
        return Arguments(
            *self[1:5],
            self.activation,
            precision="fp32" if self.strict and not options.precision else None,
            algorithm=None if options.algorithm else WITHOUT_TRANSFORMS,
            form_fields=(self.function, self.rank, tuple(size) or self.output_padding, self.layout),
        )


_by_constant: dict[tuple[int, str], Dispatcher] = {}


@cache
def recipe_of(text: str) -> Recipe:
    return Recipe._make(literal_eval(text))


@lru_cache(maxsize=4096)
def _decoded(text: str, options: Settings, *size: int) -> tuple[tuple[Any, ...], bool]:
    recipe = recipe_of(text)
    return recipe.arguments(size, options).bare(), recipe.keeps_filters


def _run(
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    text: str,
    size: Sequence[int] = (),
    out: Tensor | None = None,
) -> Any:
    if any_autocast() and torch.is_autocast_enabled(first.device.type):
        with torch.autocast(first.device.type, enabled=False):  # the graph holds the casts
            return _run(first, second, bias, residual, text, size, out)
    options = ACTIVE.get()
    arguments, keeps_filters = _decoded(text, options, *size)
    if not keeps_filters:
        return dispatch.run(first, second, bias, arguments, out, residual)
    key = id(second), text
    if (dispatcher := _by_constant.get(key)) is None:
        dispatcher = _by_constant[key] = Dispatcher(_CALLS, filters=WeakValueDictionary())
        finalize(second, _by_constant.pop, key, None)
    return dispatcher.run(first, second, bias, arguments, options, out, residual)


def _run_in_place(first: Tensor, second: Tensor, bias: Tensor | None, residual: Tensor, text: str) -> None:
    _run(first, second, bias, residual, text, (), residual)


def _result(first: Tensor, second: Tensor, bias: Any, residual: Any, text: str, size: Sequence[int]) -> Any:
    return empty_result(first, second, recipe_of(text).arguments(size, UNSET))


def _stored(x: Tensor, axes: Sequence[int]) -> Tensor:
    """A fake that shares `x`'s memory, since Inductor may store `x` itself like that, whatever its strides.

    If it took the two for copies, it would update one in place while the other is still needed.
    """
    if graphs.is_dense(x, axes):
        return x
    if 0 in graphs.hints(x.stride()):  # has too little memory to share
        return graphs.dense_copy(x, axes)
    return x.as_strided(x.shape, graphs.strides_in(x.shape, axes), 0)


_library: Any = torch.library.Library("algosel", "FRAGMENT")  # type: ignore[no-untyped-call]


def _define(name: str, schema: str, kernel: Any, fake: Any) -> Any:
    """`torch.library.custom_op` would add half as much again to the cost of a call."""
    _library.define(name + schema, tags=(torch.Tag.flexible_layout,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"algosel::{name}", fake, lib=_library)
    return getattr(torch.ops.algosel, name).default


_OPERANDS = "Tensor first, Tensor second, Tensor? bias"
LAYER = _define(
    "layer", f"({_OPERANDS}, Tensor? residual, str recipe, SymInt[] size) -> Tensor", _run, _result
)
IN_PLACE = _define(
    "layer_in_place", f"({_OPERANDS}, Tensor(a!) residual, str recipe) -> ()", _run_in_place, lambda *_: None
)
# Never called in compiled code: it tells Inductor how to store `x`, with `axes` from the outermost inwards.
DENSE = _define("dense", "(Tensor x, int[] axes) -> Tensor", graphs.dense_copy, _stored)
inductor.lower_to_strides(DENSE, graphs.strides_in)
