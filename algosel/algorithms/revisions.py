"""Which behaviour of an algorithm a stored time belongs to.

Measurements, winners and models record a fingerprint, which follows `Algorithm.revision` and nothing else.
"""

import re
from collections.abc import Mapping
from typing import Any

from algosel.algorithms.contract import Algorithm
from algosel.algorithms.registry import ALGORITHMS

# The release 0.1.0 stored digests of the source text. They stay the names of revision 1.
_FIRST = {
    "cuda": {
        "direct": "183dcacc",
        "fft": "63a8181a",
        "direct_depthwise": "53660db5",
        "direct_tiled": "103b38ce",
        "unroll_gemm": "b91ad70b",
        "implicit_gemm_wgmma": "f25d68a0",
        "implicit_gemm_mma": "8f48145d",
        "implicit_gemm_thin": "603ba46d",
        "winograd": "1fdeeab9",
    },
    "cpu": {
        "direct": "bc8d098c",
        "direct_depthwise": "978168de",
        "unroll_gemm": "c3b5e2c5",
        "implicit_gemm": "36e36e5f",
        "implicit_gemm_pointwise": "36e36e5f",
        "winograd": "0814c9f7",
        "fft": "4f4ab394",
    },
}
_DIGEST = re.compile("[0-9a-f]{8}")


def fingerprint(algorithm: Algorithm[Any, Any], kind: str) -> str:
    first = _FIRST[kind].get(algorithm.name) if algorithm.revision == 1 else None
    return first or f"r{algorithm.revision}"


def fingerprints(kind: str) -> Mapping[str, str]:
    """Today's, for each algorithm of this kind of device."""
    return {each.name: fingerprint(each, kind) for each in ALGORITHMS[kind]}


def is_current(stored: str, algorithm: Algorithm[Any, Any], kind: str) -> bool:
    """For a dataset's row. On a GPU that release gave each compiled variant a digest of its own."""
    if kind == "cuda" and _DIGEST.fullmatch(stored):
        return algorithm.revision == 1
    return stored == fingerprint(algorithm, kind)
