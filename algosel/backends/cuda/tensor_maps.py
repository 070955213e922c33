"""Encodes TMA descriptors and points them at each call's buffers."""

import ctypes
from typing import Any

from algosel.backends.cuda.driver import api, check
from algosel.backends.cuda.program import TensorMap

_BYTES = 128
_ALIGNMENT = 64
_DATA_TYPES = {"fp32": "FLOAT32", "tf32": "TFLOAT32", "fp16": "FLOAT16", "bf16": "BFLOAT16"}


def _encode(spec: TensorMap, address: int) -> Any:
    driver = api()
    swizzle = f"{spec.swizzle_bytes}B" if spec.swizzle_bytes else "NONE"
    tensor = (
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_DATA_TYPES[spec.precision]}"),
        len(spec.dims),
        address,
        [driver.cuuint64_t(size) for size in spec.dims],
        [driver.cuuint64_t(stride) for stride in spec.strides_bytes],
    )
    access = (
        [driver.cuuint32_t(step) for step in spec.steps or [1] * len(spec.dims)],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if spec.corners:
        result = driver.cuTensorMapEncodeIm2col(*tensor, *map(list, spec.corners), *spec.box, *access)
    else:
        result = driver.cuTensorMapEncodeTiled(*tensor, [driver.cuuint32_t(b) for b in spec.box], *access)
    return check(result, f"encoding {spec}" if result[0] else "")


class EncodedMap:
    """A descriptor in aligned memory of its own, which `cuda.bindings` does not provide."""

    def __init__(self, spec: TensorMap) -> None:
        self._spec = spec
        self._memory = ctypes.create_string_buffer(_BYTES + _ALIGNMENT)
        self.location = -(-ctypes.addressof(self._memory) // _ALIGNMENT) * _ALIGNMENT
        self._handle = api().CUtensorMap(_ptr=self.location)
        self._replace = api().cuTensorMapReplaceAddress
        self.address: int | None = None

    def point_at(self, address: int) -> None:
        if self.address is None:
            encoded = _encode(self._spec, address)
            ctypes.memmove(self.location, encoded.getPtr(), _BYTES)
        elif (result := self._replace(self._handle, address))[0]:  # the previous address stays in place
            check(result, "setting a tensor map's address")
        self.address = address
