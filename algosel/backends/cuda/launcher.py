"""Runs a Program on raw pointers. Arguments are packed once; a call only patches addresses."""

import ctypes
import os
import threading
from array import array
from collections.abc import Sequence
from functools import cache, cached_property
from operator import itemgetter
from typing import Any

from algosel.backends.cuda import compiler, nvtx, packages
from algosel.backends.cuda.driver import (
    api,
    check,
    current,
    describe,
    driver_version,
    graphs_overlap_launches,
    primary_context,
)
from algosel.backends.cuda.program import (
    Addresses,
    Int64,
    Kernel,
    Launch,
    Pointer,
    Program,
    Runner,
    Slot,
    Step,
    TensorMap,
    aligned,
)
from algosel.backends.cuda.structs import Struct, words
from algosel.backends.cuda.tensor_maps import EncodedMap
from algosel.errors import BackendError
from algosel.problem import Operand


@cache
def _function(kernel: Kernel, index: int) -> Any:
    """Modules are never unloaded: a captured graph may still launch them."""
    driver, device = api(), describe(index)
    loaded = driver.cuModuleLoadData(compiler.cubin(kernel, device.arch))
    if loaded[0] and (reason := packages.old_driver(driver_version(), compiler.version())):
        raise BackendError(reason)
    module = check(loaded, f"loading {kernel.source}")
    function = check(driver.cuModuleGetFunction(module, kernel.entry.encode()), f"finding {kernel.entry}")
    names = driver.CUfunction_attribute
    static = check(driver.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function), "loading")
    dynamic_limit = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    check(driver.cuFuncSetAttribute(function, dynamic_limit, device.shared_bytes - static), "loading")
    return function


def _overlaps(index: int) -> bool:
    """A launch is packed once, and any later call may be captured."""
    wanted = describe(index).arch >= 90 and os.environ.get("ALGOSEL_OVERLAP") != "0"
    return wanted and graphs_overlap_launches()


@cache
def _attributes(cluster: int, overlap: bool) -> list[Any]:
    driver = api()
    attributes = []
    if cluster > 1:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        attribute.value.clusterDim.x = cluster
        attribute.value.clusterDim.y = attribute.value.clusterDim.z = 1
        attributes.append(attribute)
    if overlap:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    return attributes


def _constant(argument: Int64 | int | float | Struct) -> Any:
    if isinstance(argument, Int64):
        return ctypes.c_int64(argument.value)
    if isinstance(argument, tuple):
        packed = words(argument)
        return (ctypes.c_uint32 * len(packed))(*packed)
    return ctypes.c_float(argument) if isinstance(argument, float) else ctypes.c_int32(argument)


class _PackedLaunch:
    def __init__(self, launch: Launch, index: int) -> None:
        driver = api()
        self._entry = launch.kernel.entry
        self._function = _function(launch.kernel, index)
        self._launch = driver.cuLaunchKernelEx
        self._config = config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes = launch.shared_bytes
        if attributes := _attributes(launch.cluster, _overlaps(index)):
            config.attrs, config.numAttrs = attributes, len(attributes)
        self._stream = 0

        # One array holds all arguments but the maps, and then the table of their locations.
        pointers, maps, packed, starts = [], [], bytearray(), []
        for argument in launch.arguments:
            starts.append(len(packed))
            if isinstance(argument, TensorMap):
                maps.append((EncodedMap(argument), int(argument.pointer.slot), argument.pointer.offset_bytes))
            elif isinstance(argument, Pointer):
                pointers.append((len(packed) // 8, int(argument.slot), argument.offset_bytes))
                packed += bytes(8)
            else:
                packed += bytes(_constant(argument))
                packed += bytes(-len(packed) % 8)
        self._pointers, self._maps, table_at = tuple(pointers), tuple(maps), len(packed) // 8
        self._words = array("Q", packed + bytes(8 * len(starts)))
        base, encoded = self._words.buffer_info()[0], (each for each, _, _ in maps)
        for at, (argument, start) in enumerate(zip(launch.arguments, starts, strict=True), table_at):
            self._words[at] = next(encoded).location if isinstance(argument, TensorMap) else base + start
        self._table_location = base + len(packed)

    def run(self, addresses: Addresses, stream: int) -> None:
        words = self._words
        for at, slot, offset in self._pointers:
            base = addresses[slot]
            words[at] = base and base + offset
        for encoded, slot, offset in self._maps:
            if (address := addresses[slot] + offset) != encoded.address:
                encoded.point_at(address)
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        result = self._launch(self._config, self._function, self._table_location, 0)
        if result[0]:
            check(result, f"launching {self._entry}")


class Executable:
    """A Program loaded on one GPU. Threads may share it, and that GPU need not be their current one."""

    def __init__(self, program: Program, index: int, operands: Sequence[Operand] = ()) -> None:
        """A call gives an address for each of `operands`; all other roles are null."""
        slots = [*(Slot[each.role.upper()] for each in operands), Slot.SCRATCH, Slot.FILTERS]
        self._by_slot = itemgetter(*(slots.index(slot) if slot in slots else -1 for slot in Slot))
        self.program = program
        self.workspace_bytes = program.workspace_bytes
        self._filters_at = aligned(program.scratch_bytes)
        self._index = index
        self._context = int(primary_context(index))
        self._current_context = api().cuCtxGetCurrent
        self._lock = threading.Lock()  # a launch releases the GIL while it reads the packed arguments
        packages.warn_of_two_stacks()
        self._whole = self._load(program.all_steps)

    def __call__(self, operands: Sequence[int], workspace: int, stream: int) -> None:
        """`workspace` holds `workspace_bytes`."""
        self._run(self._whole, self._by_slot((*operands, workspace, workspace + self._filters_at, 0)), stream)

    def transform_filters(self, operands: Sequence[int], scratch: int, filters: int, stream: int) -> None:
        """Fills `filters`, of `program.filter_bytes`, for `run_prepared`."""
        self._run(self._filter_runners, self._by_slot((*operands, scratch, filters, 0)), stream)

    def run_prepared(self, operands: Sequence[int], scratch: int, filters: int, stream: int) -> None:
        self._run(self._prepared_runners, self._by_slot((*operands, scratch, filters, 0)), stream)

    @cached_property
    def _filter_runners(self) -> list[Runner]:
        return self._load(self.program.filter_steps)

    @cached_property
    def _prepared_runners(self) -> list[Runner]:
        return self._load(self.program.steps)

    def _load(self, steps: Sequence[Step]) -> list[Runner]:
        with current(self._index):
            return [
                nvtx.ranged(step.kernel.entry, _PackedLaunch(step, self._index).run)
                if isinstance(step, Launch)
                else nvtx.ranged(type(step).__name__, step.load())
                for step in steps
            ]

    def _run(self, runners: list[Runner], addresses: Addresses, stream: int) -> None:
        with self._lock:
            if int(self._current_context()[1]) == self._context:
                for runner in runners:
                    runner(addresses, stream)
            else:
                with current(self._index):
                    for runner in runners:
                        runner(addresses, stream)
