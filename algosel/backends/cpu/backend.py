"""The CPU's `Backend`."""

import platform
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from algosel.backends import cpu
from algosel.backends.cpu import storage
from algosel.backends.cpu.timer import CpuTimer
from algosel.backends.interface import Backend, Loaded
from algosel.device import Device
from algosel.problem import Operand, Problem


class CpuBackend(Backend):
    """One device, however many cores: a call uses them all."""

    is_host = True
    launch_words = "step", "steps"
    timing_method = "wall clock of single calls; median of 2-8 in a row, least of up to 6 interleaved passes"
    patience_s = 20.0
    queue_depth = 1
    affordable_us = 8000.0

    def describe(self, index: int = 0) -> Device:
        return cpu.describe()

    def versions(self) -> str:
        return f"Python {platform.python_version()}, NumPy {np.__version__}"

    def load(self, plan: cpu.Plan, problem: Problem, index: int = 0) -> Loaded:
        """Views made from addresses serve every library alike, bfloat16 and unbatched input included."""
        forms = [(each, _array_interface(each)) for each in problem.operands]

        def run(addresses: Sequence[int], workspace: int, stream: int) -> None:
            arrays = {}
            for (operand, form), address in zip(forms, addresses, strict=True):
                interface = form | {"data": (address, not operand.written)}
                arrays[operand.role] = np.asarray(SimpleNamespace(__array_interface__=interface))
            plan(arrays)

        return run

    def timer(self) -> CpuTimer:
        return CpuTimer()

    def host_bytes(self, problem: Problem) -> int:
        return 3 * problem.least_bytes  # the operands, and the copies that the check makes


def _array_interface(operand: Operand) -> dict[str, object]:
    dtype = storage.dtype_of(operand.precision)
    strides = tuple(dtype.itemsize * step for step in operand.strides)
    return {"version": 3, "typestr": dtype.str, "shape": operand.shape, "strides": strides}
