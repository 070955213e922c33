"""Batches of FFTs through cuFFT's C interface, on raw pointers.

The plans are never destroyed: a captured graph may still run their kernels. They stay few because their
batch sizes are powers of two. None holds a work area; each call lends it one from the caller's workspace.
"""

import ctypes
import math
import threading
from ctypes import POINTER, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

from algosel.backends.cuda import capture
from algosel.backends.cuda.driver import api, check, require
from algosel.backends.cuda.packages import install_hint
from algosel.backends.cuda.program import Addresses, Pointer, Runner
from algosel.errors import BackendError

COMPLEX_BYTES = 8

_C2C, _FORWARD, _INVERSE = 0x29, -1, 1  # as in cufft.h
_ARRAY = POINTER(c_int), c_int, c_int  # its padded shape, its stride, and the distance between transforms
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "cufftCreate": (POINTER(c_int),),
    "cufftDestroy": (c_int,),
    "cufftSetAutoAllocation": (c_int, c_int),
    "cufftMakePlanMany": (c_int, c_int, POINTER(c_int), *_ARRAY, *_ARRAY, c_int, c_int, POINTER(c_size_t)),
    "cufftSetStream": (c_int, c_void_p),
    "cufftSetWorkArea": (c_int, c_void_p),
    "cufftExecC2C": (c_int, c_void_p, c_void_p, c_int),
}

_planning = threading.Lock()


@cache
def _cufft() -> Any:
    """Found as CuPy finds it: the one that the process has loaded, if PyTorch or CuPy came first."""
    pathfinder = require("cuda.pathfinder")
    try:
        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cufft").abs_path)
    except (OSError, RuntimeError) as error:
        raise BackendError(f"cuFFT was not found ({error}): {install_hint()}") from error
    for name, types in _ARGUMENTS.items():
        getattr(library, name).argtypes = types
    return library


class _Plan:
    def __init__(self, context: int, shape: tuple[int, ...], batch: int) -> None:
        """`context` is the current one, to which the plan will belong."""
        self._library = library = _cufft()
        self._lock = threading.Lock()  # the stream and the work area are state of the plan
        if not capture.runs_work(capture.DEFAULT_STREAM):
            raise capture.InTheWayError(
                "cuFFT plans on the default stream, which the graph capture of a blocking stream rules out; "
                "make this call once before the capture, or capture on a non-blocking stream"
            )
        handle, work_bytes = c_int(), c_size_t()
        sizes, dense = (c_int * len(shape))(*shape), (None, 1, math.prod(shape))
        with capture.relaxed():  # planning allocates tables, which a strict capture would not survive
            if not (status := library.cufftCreate(handle)):
                status = library.cufftSetAutoAllocation(handle, 0) or library.cufftMakePlanMany(
                    handle, len(shape), sizes, *dense, *dense, _C2C, batch, work_bytes
                )
                if status:
                    library.cufftDestroy(handle)
        if status:
            raise BackendError(f"cuFFT could not plan {batch} transforms of {shape}: cufftResult {status}")
        self._handle, self.work_bytes = handle.value, work_bytes.value

    def run(self, data: int, inverse: bool, work_area: int, stream: int) -> None:
        library, handle = self._library, self._handle
        with self._lock:
            status = (
                library.cufftSetStream(handle, stream)
                or library.cufftSetWorkArea(handle, work_area)
                or library.cufftExecC2C(handle, data, data, _INVERSE if inverse else _FORWARD)
            )
        if status:
            raise BackendError(f"cuFFT failed to run a transform: cufftResult {status}")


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
