"""Batches of FFTs through CuPy's cuFFT plans, on raw pointers.

The plans are ours, outside CuPy's plan cache, and are never destroyed: a captured graph may still run
their kernels. They stay few because their batch sizes are powers of two. None holds a work area; each
call lends it one from the caller's workspace.
"""

import ctypes
import math
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

from algosel.backends.cuda import capture
from algosel.backends.cuda.driver import api, check, require
from algosel.backends.cuda.packages import install_hint
from algosel.backends.cuda.program import Addresses, Pointer, Runner
from algosel.errors import BackendError

COMPLEX_BYTES = 8

_planning = threading.Lock()


@cache
def _cufft() -> tuple[Any, Any]:
    """CuPy's module, and the C library behind it for the two setters that CuPy does not expose."""
    try:
        module = require("cupy").cuda.cufft
    except ImportError as error:
        raise BackendError(f"cuFFT was not found ({error}): {install_hint()}") from error
    library = ctypes.CDLL(module.__file__)  # its symbols include those of the cuFFT that it is linked to
    library.cufftSetStream.argtypes = library.cufftSetWorkArea.argtypes = ctypes.c_int, ctypes.c_void_p
    return module, library


@cache
def _placeholder(context: int) -> Any:
    """CuPy insists on giving a new plan a work area. This stands in until the first call."""
    cuda = require("cupy").cuda
    return cuda.MemoryPointer(cuda.Memory(256), 0)


class _Plan:
    def __init__(self, context: int, shape: tuple[int, ...], batch: int) -> None:
        self._module, self._library = _cufft()
        self._lock = threading.Lock()  # the stream and the work area are state of the plan
        self.work_bytes = 0

        def note_size(size_bytes: int) -> Any:
            self.work_bytes = size_bytes
            return _placeholder(context)

        dense = None, 1, math.prod(shape)
        try:
            # Planning allocates tables, which would otherwise end a graph capture that is under way.
            with capture.relaxed(), require("cupy").cuda.using_allocator(note_size):
                self._plan = self._module.PlanNd(
                    shape, *dense, *dense, self._module.CUFFT_C2C, batch, "C", -1, None
                )
        except RuntimeError as error:
            raise BackendError(f"cuFFT could not plan {batch} transforms of {shape}: {error}") from error

    def run(self, data: int, inverse: bool, work_area: int, stream: int) -> None:
        module, handle = self._module, self._plan.handle
        try:
            with self._lock:
                module.check_result(self._library.cufftSetStream(handle, stream))
                module.check_result(self._library.cufftSetWorkArea(handle, work_area))
                module.execC2C(handle, data, data, module.CUFFT_INVERSE if inverse else module.CUFFT_FORWARD)
        except RuntimeError as error:
            raise BackendError(f"cuFFT failed to run a transform: {error}") from error


_shared_plan = cache(_Plan)


@dataclass(frozen=True, slots=True)
class Transforms:
    """`count` unscaled complex64 transforms in place, in one batch for each set bit of `count`."""

    data: Pointer
    shape: tuple[int, ...]
    count: int
    inverse: bool
    work_area: Pointer
    work_bytes: int

    @property
    def data_bytes(self) -> int:
        return self.count * math.prod(self.shape) * COMPLEX_BYTES

    def load(self) -> Runner:
        context = int(check(api().cuCtxGetCurrent(), "planning an FFT"))
        batches, done, batch = [], 0, self.count
        while done < self.count:
            batch = 1 << min(batch, self.count - done).bit_length() - 1
            with _planning:
                plan = _shared_plan(context, self.shape, batch)
            if plan.work_bytes <= self.work_bytes:
                batches.append((plan, self.data.offset_bytes + done * self.data_bytes // self.count))
                done += batch
            elif batch > 1:  # only cuFFT knows what it needs, and only now
                batch //= 2
            else:
                raise BackendError(
                    f"cuFFT needs {plan.work_bytes:,} bytes for a transform of {self.shape}, "
                    f"more than the {self.work_bytes:,} set aside"
                )

        def run(addresses: Addresses, stream: int) -> None:
            work_area = addresses[self.work_area.slot] + self.work_area.offset_bytes
            for plan, offset_bytes in batches:
                plan.run(addresses[self.data.slot] + offset_bytes, self.inverse, work_area, stream)

        return run
