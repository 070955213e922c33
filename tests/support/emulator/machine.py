"""The emulated GPU's memory, and launches on it."""

import ctypes
import math
import struct

import numpy as np
import scipy.fft

from algosel.backends.cuda.program import Int64, Pointer, Slot, TensorMap
from algosel.backends.cuda.structs import words
from algosel.problem import ELEMENT_BYTES
from tests.support.emulator import build
from tests.support.emulator.build import EmulationError

GUARD_BYTES = 4096
GARBAGE = 0xFF  # NaN in every precision


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("start", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
        ("writable", ctypes.c_int),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("run_thread", ctypes.c_void_p),
        ("static_shared", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        ("buffers", ctypes.POINTER(_Buffer)),
        ("buffer_count", ctypes.c_int),
        ("grid", ctypes.c_uint * 3),
        ("threads", ctypes.c_int),
        ("dynamic_shared_bytes", ctypes.c_int),
        ("has_idle_threads", ctypes.c_int),
        ("first_block", ctypes.c_uint64),
        ("block_count", ctypes.c_uint64),
        ("failure", ctypes.c_char * 512),
        ("failed_at", ctypes.c_size_t),
    )


def allocate(size_bytes):
    """NaN between NaN guard bands, aligned to 16 bytes and no more, which is all that a plan may assume."""
    whole = np.full(size_bytes + 2 * GUARD_BYTES + 32, GARBAGE, np.uint8)
    start = GUARD_BYTES + (16 - whole.ctypes.data) % 32
    return whole[start : start + size_bytes]


def _encoded(spec, address):
    """The `Map` of hopper.cpp."""
    size, spare = ELEMENT_BYTES[spec.precision], 5 - len(spec.dims)
    by_side = (*spec.corners, spec.steps[1:-1]) if spec.corners else ((), (), ())
    wide = address, *spec.dims, *[1] * spare, size, *spec.strides_bytes, *[0] * spare
    narrow = size, spec.precision == "tf32", spec.swizzle_bytes, *(*spec.box, 1)[:3]
    window = [number for each in by_side for number in (*each, 0, 0, 0)[:3]]
    return ctypes.create_string_buffer(struct.pack("11q16h", *wide, *narrow, *window, len(by_side[0])), 128)


def _pack(argument, memory):
    if isinstance(argument, TensorMap):
        return _encoded(argument, _pack(argument.pointer, memory).value)
    if isinstance(argument, Pointer):
        buffer = memory.get(argument.slot)
        return ctypes.c_uint64(0 if buffer is None else buffer.ctypes.data + argument.offset_bytes)
    if isinstance(argument, Int64):
        return ctypes.c_int64(argument.value)
    if isinstance(argument, tuple):
        packed = words(argument)
        return (ctypes.c_uint32 * len(packed))(*packed)
    return ctypes.c_float(argument) if isinstance(argument, float) else ctypes.c_int32(argument)


def execute(library, launch, memory, blocks=None, read_only=(Slot.INPUT, Slot.WEIGHT, Slot.BIAS)):
    """Runs a launch, or a range of its blocks, on `memory`, which maps slots to arrays of bytes."""
    packed = [_pack(argument, memory) for argument in launch.arguments]
    given, expected = [ctypes.sizeof(each) for each in packed], []
    while size := library.parameter_bytes()[len(expected)]:
        expected.append(size)
    if given != expected:
        raise EmulationError(f"{launch.kernel} takes arguments of {expected} bytes, and was given {given}")
    if not 0 < launch.threads <= 1024 or min(launch.grid) < 1 or launch.shared_bytes > 227 << 10:
        raise EmulationError(f"no GPU runs {launch}")
    blocks = blocks or range(math.prod(launch.grid))
    buffers = [
        _Buffer(slot.name.encode(), array.ctypes.data, array.nbytes, slot not in read_only)
        for slot, array in memory.items()
    ]
    request = _Launch(
        run_thread=ctypes.cast(library.run_thread, ctypes.c_void_p),
        static_shared=library.touch_static_shared(),
        arguments=(ctypes.c_void_p * len(packed))(*map(ctypes.addressof, packed)),
        buffers=(_Buffer * len(buffers))(*buffers),
        buffer_count=len(buffers),
        grid=launch.grid,
        threads=launch.threads,
        dynamic_shared_bytes=launch.shared_bytes,
        has_idle_threads=any(isinstance(each, TensorMap) for each in launch.arguments),
        first_block=blocks.start,
        block_count=len(blocks),
    )
    if not build.runtime().run_grid(ctypes.byref(request)):
        where = build.source_lines(library, request.failed_at)
        raise EmulationError(f"{request.failure.decode()}{where}\nin {launch}")


def transform(step, memory):
    """Stands in for cuFFT, in its precision, and leaves garbage in the work area."""

    def region(pointer, size_bytes):
        part = memory[pointer.slot][pointer.offset_bytes : pointer.offset_bytes + size_bytes]
        if part.size != size_bytes:
            raise EmulationError(f"{step} reaches past the end of {pointer.slot.name}")
        return part

    data = region(step.data, step.data_bytes).view(np.complex64).reshape(step.count, *step.shape)
    axes = range(1, data.ndim)
    data[...] = (
        scipy.fft.ifftn(data, axes=axes, norm="forward") if step.inverse else scipy.fft.fftn(data, axes=axes)
    )
    region(step.work_area, step.work_bytes)[:] = GARBAGE
