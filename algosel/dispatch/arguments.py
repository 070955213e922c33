"""The arguments of a call that are not arrays, as the caller gave them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from algosel.dispatch.settings import Settings


class Function(NamedTuple):
    direction: str
    names: tuple[str, ...]  # of the arrays that it may read, in the order of the problem's operands


_ADDED = "bias", "residual"
# Each is a public function at every rank, as "conv_input" is `grad.conv1d_input` and `grad.conv2d_input`.
FUNCTIONS = {
    "conv": Function("forward", ("input", "weight", *_ADDED)),
    "conv_transpose": Function("input_grad", ("input", "weight", *_ADDED)),
    "conv_input": Function("input_grad", ("grad_output", "weight", *_ADDED)),
    "conv_weight": Function("weight_grad", ("input", "grad_output", *_ADDED)),
}


class Form(NamedTuple):
    """What sets a call apart from a plain `conv2d`."""

    function: str = "conv"
    rank: int = 2  # how many sides its arrays have
    size: Any = None  # that function's `output_padding`, `input_size` or `weight_size`
    # Only the steps of a backward pass have these. They inherit `algorithm`, and use what applies of it.
    layout: str | None = None  # that of the forward pass
    sums_bias: bool = False  # the result is a pair: the weight's gradient, then the bias's


class Arguments(NamedTuple):
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1
    activation: Any = None
    precision: Any = None
    algorithm: Any = None
    workspace_limit: Any = None
    form_fields: tuple[Any, ...] = ()

    @property
    def form(self) -> Form:
        return Form(*self.form_fields)

    @property
    def names(self) -> tuple[str, ...]:
        return FUNCTIONS[self.form.function].names

    def for_weight(self, shape: Sequence[int]) -> "Arguments":
        """Those of the forward function whose rank the weight has."""
        return self._replace(form_fields=("conv", len(shape) - 2)) if len(shape) in (3, 5) else self

    def bare(self) -> tuple[Any, ...]:
        """As the public functions build them: plain tuples, and no form for `conv2d`."""
        return (*self[:-1], tuple(self.form_fields)) if self.form_fields else self[:-1]

    def settings(self) -> Settings:
        return Settings.checked(self.precision, self.algorithm, self.workspace_limit)
