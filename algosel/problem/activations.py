"""The activations by name. The compiler pass spells another slope than the default as "leaky_relu(0.2)"."""

import math
from contextlib import suppress
from typing import Any

from algosel.problem.checks import check_choice

# Stored models count on this order, so a new one goes to the end.
ACTIVATIONS = (None, "relu", "relu6", "silu", "gelu", "hardswish", "leaky_relu")
DEFAULT_SLOPE = 0.01  # PyTorch's


def leaky_relu(slope: float) -> str:
    """The one spelling of that activation, so that equal problems compare equal."""
    return "leaky_relu" if slope == DEFAULT_SLOPE else f"leaky_relu({float(slope)!r})"


def kind_and_slope(activation: Any) -> tuple[str | None, float]:
    """A member of `ACTIVATIONS`, and the slope of "leaky_relu" below zero. The others' slope is 0."""
    if isinstance(activation, str) and activation.startswith("leaky_relu(") and activation.endswith(")"):
        with suppress(ValueError):
            if math.isfinite(slope := float(activation[len("leaky_relu(") : -1])):
                return "leaky_relu", slope
    check_choice("activation", activation, ACTIVATIONS)
    return activation, DEFAULT_SLOPE if activation == "leaky_relu" else 0.0
