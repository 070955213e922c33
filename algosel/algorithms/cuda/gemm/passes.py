"""The cost of the launches that bring operands to a matrix product, and results from it."""

from operator import add
from typing import NamedTuple

from algosel.algorithms.contract import Cost

PASS_DETAILS = ("passes_share",)  # of the time; `with_passes` puts it before the product's own details


class Passes(NamedTuple):
    """All those of one call."""

    launches: int = 0
    bytes: float = 0.0
    busy_us: float = 0.0
    latency_us: float = 0.0
    workspace_bytes: int = 0
    packing_blocks: int = 0

    def and_then(self, other: "Passes") -> "Passes":
        return Passes._make(map(add, self, other))


def with_passes(product: Cost, chunks: int, passes: Passes) -> Cost:
    """Changes `product` to `chunks` times itself plus the passes. A new Cost would take twice as long."""
    launches, moved, busy_us, latency_us, workspace_bytes, product.packing_blocks = passes
    product.workspace_bytes += workspace_bytes
    product.flops *= chunks
    product.bytes = chunks * product.bytes + moved
    product.launches = chunks * product.launches + launches
    product.compute_us *= chunks
    product.memory_us = chunks * product.memory_us + busy_us
    product.latency_us = chunks * product.latency_us + latency_us
    product.time_us = time_us = chunks * product.time_us + busy_us + latency_us
    product.details = ((busy_us + latency_us) / time_us, *product.details)
    return product
