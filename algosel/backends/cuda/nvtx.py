"""Named ranges for NVIDIA's profilers, under ALGOSEL_NVTX=1."""

import os
from collections.abc import Callable
from typing import Any

from algosel.backends.cuda.driver import require


def ranged(name: str, function: Callable[..., None]) -> Callable[..., None]:
    """`function` inside a range. If none is asked for it is returned as it is, so that calls pay nothing."""
    if os.environ.get("ALGOSEL_NVTX") != "1":
        return function
    nvtx = require("cupy.cuda.nvtx")

    def in_range(*arguments: Any) -> None:
        nvtx.RangePush(name)
        try:
            function(*arguments)
        finally:
            nvtx.RangePop()

    return in_range
