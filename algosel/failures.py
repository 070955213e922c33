"""Which stored failures may pass, and so are worth another try. See docs/sweeps.md.

They are told by the note of their row, which is all that the datasets of every release have in common.
"""

import re

LOST_WORKER = "the worker was lost"

# Something was missing, which the next try finds out at once: memory, room on a disk, or a library.
_SHORTAGE = re.compile(
    r"MemoryError|OUT_OF_MEMORY|ALLOC_FAILED|(?i:out of memory)|bad_alloc|Cannot allocate memory"
    r"|No space left|quota exceeded|Too many open files|temporarily unavailable|can't start new thread"
    r"|the GPU back end needs|(cuFFT|compiler library,) was not found"
)
# The machine may be to blame, but so may the candidate, and then each try costs a worker.
_DISTURBANCE = re.compile(
    rf"^({LOST_WORKER}|the worker ended|no answer in)|\bactor\b|low on memory"  # the last two are Ray's
    r"|CUDA_ERROR_(LAUNCH_TIMEOUT|ECC_|DEVICE_UNAVAILABLE|UNKNOWN)"
    r"|CUFFT_INTERNAL_ERROR"  # which it also says when memory is short
)
_SHORTAGE_TRIES, _DISTURBANCE_TRIES = 10, 3


def tries(note: str) -> int:
    """How often a candidate may fail like this on a problem before the failure counts as lasting."""
    if _SHORTAGE.search(note):
        return _SHORTAGE_TRIES
    return _DISTURBANCE_TRIES if _DISTURBANCE.search(note) else 1
