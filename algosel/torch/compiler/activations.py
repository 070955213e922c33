"""Finds an activation among the operators that Inductor decomposes it into."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from algosel.problem.activations import leaky_relu
from algosel.torch.compiler import graphs

_X, _SLOPE = "x", "slope"
_GATE = ("clamp_max", ("clamp_min", ("add", _X, 3), 0), 6)
# An expression is the argument, the slope, a number, or an operator with its operands.
_FORMS = (
    ("relu", ("relu", _X)),
    ("relu", ("clamp_min", _X, 0)),
    ("relu6", ("clamp_max", ("clamp_min", _X, 0), 6)),
    ("silu", ("mul", _X, ("sigmoid", _X))),
    ("silu", ("div", _X, ("add", ("exp", ("neg", _X)), 1))),
    ("gelu", ("mul", ("mul", _X, 0.5), ("add", ("erf", ("mul", _X, math.sqrt(0.5))), 1))),
    ("hardswish", ("div", ("mul", _X, _GATE), 6)),
    ("hardswish", ("mul", _X, ("div", _GATE, 6))),
    ("leaky_relu", ("where", ("gt", _X, 0), _X, ("mul", _X, _SLOPE))),
)
_COMMUTATIVE = ("add", "mul")
_LONGEST = 10  # path through a form, with the conversions that may lie between its operators


def following(x: Node, dtype: torch.dtype) -> tuple[str, Node] | None:
    """The activation that is the only use of `x`, and its last node. `dtype` is that of the layer."""
    found, nodes = None, [x]
    for _ in range(_LONGEST):
        nodes = list({user: None for node in nodes for user in node.users if _is_pointwise(user)})
        for last in nodes:
            for name, form in _FORMS:
                match = _Match(x, dtype)
                if not graphs.keeps_values(last, dtype) and match.fits(form, last) and match.is_closed(last):
                    found = leaky_relu(match.slope) if name == "leaky_relu" else name, last
    return found


def _is_pointwise(node: Node) -> bool:
    return graphs.calls(node, graphs.CONVERT) or torch.Tag.pointwise in getattr(node.target, "tags", ())


@dataclass
class _Match:
    x: Node
    dtype: torch.dtype
    nodes: list[Node] = field(default_factory=list)
    slope: float = 0.0

    def fits(self, form: Any, operand: Any) -> bool:
        """If so, the operand's nodes are added to `nodes`."""
        if not isinstance(operand, Node):
            return type(operand) in (int, float) and self._fits_number(form, operand)
        if operand is self.x:
            return bool(form == _X)
        before = len(self.nodes)
        self.nodes.append(operand)
        if graphs.keeps_values(operand, self.dtype):
            fits = self.fits(form, operand.args[0])
        else:
            fits = isinstance(form, tuple) and self._fits_call(form, operand)
        if not fits:
            del self.nodes[before:]
        return fits

    def is_closed(self, last: Node) -> bool:
        """Whether nothing else reads what the fused kernel never stores."""
        return all(
            user in self.nodes for node in (self.x, *self.nodes) if node is not last for user in node.users
        )

    def _fits_number(self, form: Any, number: float) -> bool:
        if form == _SLOPE:
            self.slope = number
            return abs(number) <= torch.finfo(torch.float32).max
        return isinstance(form, int | float) and math.isclose(form, number, rel_tol=1e-12)

    def _fits_call(self, form: tuple[Any, ...], node: Node) -> bool:
        name, *operands = form
        is_call = getattr(node.target, "overloadpacket", None) is getattr(graphs.aten, name)
        if not is_call or node.kwargs or len(node.args) != len(operands):
            return False
        before = len(self.nodes)
        for arguments in (node.args, node.args[::-1]) if name in _COMMUTATIVE else (node.args,):
            if all(map(self.fits, operands, arguments)):
                return True
            del self.nodes[before:]
        return False
