"""With dynamic shapes a graph reads sizes off its intermediate arrays, which would keep those from fusing."""

import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, Node

from algosel.torch.compiler.graphs import aten, value

_OPERATORS = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}  # by SymPy's class


def compute_from_inputs(graph: Graph) -> None:
    """Works each such size out from those that the graph is given, if it is a plain expression of them."""
    inputs = (node for node in graph.find_nodes(op="placeholder") if isinstance(value(node), torch.SymInt))
    given = {value(node).node.expr: node for node in inputs}
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if isinstance(value(node), torch.SymInt):
            with graph.inserting_before(node):
                size = _computed(graph, value(node).node.expr, given)
            if isinstance(size, Node):
                node.replace_all_uses_with(size)
                graph.erase_node(node)


def _computed(graph: Graph, expression: Any, given: Mapping[Any, Node]) -> Node | int | None:
    if expression in given:
        return given[expression]
    if expression.is_Integer:
        return int(expression)
    function, operands = _OPERATORS.get(type(expression).__name__), expression.args
    if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
        function, operands = operator.mul, [expression.base] * int(expression.exp)
    terms = [_computed(graph, each, given) for each in operands]
    if function is None or None in terms:
        return None
    return reduce(lambda left, right: graph.call_function(function, (left, right)), terms)
