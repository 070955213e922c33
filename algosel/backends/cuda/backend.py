"""The `Backend` of NVIDIA's GPUs."""

import os

from algosel.backends.cuda import driver, launcher
from algosel.backends.cuda.program import Kernel, Launch, Program
from algosel.backends.interface import Backend
from algosel.backends.timing import Timer
from algosel.device import Device
from algosel.problem import Problem


class CudaBackend(Backend):
    is_host = False
    launch_words = "launch", "launches"
    timing_method = (
        "CUDA graph of 2-16 calls over rotating buffers, between GPU clock readings; median of 1-3 rounds"
    )
    patience_s = 4.0
    queue_depth = 6
    affordable_us = 2000.0
    slow_loading_families = ("fft",)  # cuFFT makes plans

    def describe(self, index: int = 0) -> Device:
        return driver.describe(index)

    def versions(self) -> str:
        return f"CUDA {driver.driver_version()}"

    def load(self, plan: Program, problem: Problem, index: int = 0) -> launcher.Executable:
        return launcher.Executable(plan, index, problem.operands)

    def timer(self) -> Timer:
        from algosel.backends.cuda.timer import GpuTimer  # a call has no use for it

        return GpuTimer()

    def host_bytes(self, problem: Problem) -> int:
        return max(each.size_bytes for each in problem.operands)  # a profile copies one at a time

    def kernels(self, plan: Program, *, prepared: bool = False) -> set[Kernel]:
        steps = (*plan.all_steps, *plan.filter_steps, *plan.steps) if prepared else plan.all_steps
        return {step.kernel.binary for step in steps if isinstance(step, Launch)}

    def worker_environments(self, device: Device) -> list[dict[str, str]]:
        """Hiding the other GPUs also steers libraries that have their own notion of the current one."""
        count = driver.check(driver.api().cuDeviceGetCount(), "counting GPUs")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else map(str, range(count))
        alike = [
            {"CUDA_VISIBLE_DEVICES": name.strip()}
            for name, gpu in zip(names, map(driver.describe, range(count)), strict=False)
            if (gpu.name, gpu.processors) == (device.name, device.processors)
        ]
        return alike if alike and count > 1 else [{}]
