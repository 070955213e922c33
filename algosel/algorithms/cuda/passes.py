"""The cost of the launches that bring operands to a matrix product, and results from it."""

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


def with_passes(product: Cost, chunks: int, passes: Passes) -> Cost:
    """`chunks` times the product, and the passes."""
    launches, moved, busy_us, latency_us, workspace_bytes = passes
    time_us = chunks * product.time_us + busy_us + latency_us
    return Cost(
        flops=chunks * product.flops,
        bytes=chunks * product.bytes + moved,
        workspace_bytes=workspace_bytes,
        launches=chunks + launches,
        tiles=product.tiles,
        waves=product.waves,
        fill=product.fill,
        compute_us=chunks * product.compute_us,
        memory_us=chunks * product.memory_us + busy_us,
        latency_us=chunks * product.latency_us + latency_us,
        time_us=time_us,
        details=((busy_us + latency_us) / time_us, *product.details),
    )
