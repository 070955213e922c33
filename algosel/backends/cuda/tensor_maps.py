"""Encodes TMA descriptors and points them at each call's buffers.

The driver wants a descriptor 64-byte aligned, and CUDA 13 declares it with 128. The encoders of
`cuda.bindings` make it write into a Python object, which has 16, so these call the driver's own.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from algosel.backends.cuda.driver import api, check
from algosel.backends.cuda.program import TensorMap
from algosel.errors import BackendError

_BYTES = _ALIGNMENT = 128
_DATA_TYPES = {"fp32": "FLOAT32", "tf32": "TFLOAT32", "fp16": "FLOAT16", "bf16": "BFLOAT16"}

# The parameters, as CUDA 12.0 introduced them. `_encode` passes them in these groups.
_API_VERSION = 12000
_TENSOR = c_void_p, c_int, c_uint32, c_void_p, c_void_p, c_void_p
_BOX = {"Tiled": (c_void_p,), "Im2col": (c_void_p, c_void_p, c_uint32, c_uint32)}
_ACCESS = c_void_p, c_int, c_int, c_int, c_int


@cache
def _encoder(driver: Any, mode: str) -> Any:
    name = f"cuTensorMapEncode{mode}"
    address, _ = check(driver.cuGetProcAddress(name.encode(), _API_VERSION, 0), f"finding {name}")
    if not address:
        raise BackendError(f"the NVIDIA driver has no {name}; upgrade it")
    return ctypes.CFUNCTYPE(c_int, *_TENSOR, *_BOX[mode], *_ACCESS)(int(address))


def _array(kind: Any, values: Sequence[int]) -> Any:
    return (kind * len(values))(*values)


def _encode(location: int, spec: TensorMap, address: int) -> None:
    driver = api()
    swizzle = f"{spec.swizzle_bytes}B" if spec.swizzle_bytes else "NONE"
    tensor = (
        location,
        int(getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_DATA_TYPES[spec.precision]}")),
        len(spec.dims),
        address,
        _array(c_uint64, spec.dims),
        _array(c_uint64, spec.strides_bytes),
    )
    if spec.corners:
        mode, box = "Im2col", [*(_array(c_int, corner) for corner in spec.corners), *spec.box]
    else:
        mode, box = "Tiled", [_array(c_uint32, spec.box)]
    access = (
        _array(c_uint32, spec.steps or [1] * len(spec.dims)),
        int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    if status := _encoder(driver, mode)(*tensor, *box, *access):
        check((driver.CUresult(status),), f"encoding {spec}")


class EncodedMap:
    """A descriptor in aligned memory of its own."""

    def __init__(self, spec: TensorMap) -> None:
        self._spec: TensorMap | None = spec  # until it is encoded
        self._memory = ctypes.create_string_buffer(_BYTES + _ALIGNMENT)
        self.location = -(-ctypes.addressof(self._memory) // _ALIGNMENT) * _ALIGNMENT
        self._handle = api().CUtensorMap(_ptr=self.location)
        self._replace = api().cuTensorMapReplaceAddress
        self.address: int | None = None

    def point_at(self, address: int) -> None:
        if self._spec is not None:
            _encode(self.location, self._spec, address)
            self._spec = None
        elif (result := self._replace(self._handle, address))[0]:  # the previous address stays in place
            check(result, "setting a tensor map's address")
        self.address = address
