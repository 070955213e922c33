"""One convolution as plain data: its geometry, its arrays, and its fields as the columns of a table."""

from algosel.problem.activations import ACTIVATIONS
from algosel.problem.checks import LARGEST_SIZE, Sides, as_integer, check_choice
from algosel.problem.geometry import DIRECTIONS, Problem
from algosel.problem.operands import ELEMENT_BYTES, LAYOUTS, PRECISIONS, ROLES, Operand, strides

__all__ = [
    "ACTIVATIONS",
    "DIRECTIONS",
    "ELEMENT_BYTES",
    "LARGEST_SIZE",
    "LAYOUTS",
    "PRECISIONS",
    "ROLES",
    "Operand",
    "Problem",
    "Sides",
    "as_integer",
    "check_choice",
    "strides",
]
