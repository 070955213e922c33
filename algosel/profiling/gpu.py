"""Profiles a candidate on a GPU: its first call stage by stage, then each step between clock readings."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from algosel import backends
from algosel.algorithms.contract import Candidate
from algosel.backends.cuda import compiler, driver, nvtx, probes
from algosel.backends.cuda.driver import check
from algosel.backends.cuda.launcher import Executable
from algosel.backends.cuda.program import Launch, Program, Step, Work, aligned
from algosel.backends.cuda.transforms import Transforms
from algosel.backends.timing import Timer
from algosel.device import Device
from algosel.explanation import roofline
from algosel.problem import Problem
from algosel.profiling.kernel_use import kernels_of
from algosel.profiling.results import KernelUse, OneOffs, StepProfile

_GPU = 0
_ROUNDS = 5
_LOG_WORDS = 16  # as `read_clock` keeps them: a count, then the readings
_MOST_READINGS = 512  # in one graph, unless a single call has more steps
_SHORTEST_US = 0.1


class GpuCall:
    """A candidate, loaded and called once as a short program would, with each stage of that timed."""

    def __init__(self, problem: Problem, candidate: Candidate, device: Device, one_offs: OneOffs) -> None:
        self._problem, self._candidate, self._device, self._one_offs = problem, candidate, device, one_offs
        with one_offs.timing("choice"):
            self._program: Program = candidate.plan(problem, device)
        self._steps = self._program.all_steps
        self._loaded = [self._load(step) for step in self._steps]
        self._repeats: dict[Hashable, list[int]] = {}
        for index, step in enumerate(self._steps):
            self._repeats.setdefault(_repeat_key(step), []).append(index)
        self._kernels: dict[int, tuple[KernelUse, ...]] = {}
        self._first_call()

    def steps(self, timer: Timer, call_us: float) -> tuple[StepProfile, ...]:
        """One for each kind of step, in the order of their first runs."""
        times_us = [call_us] if len(self._steps) == 1 else self._times_us(timer, call_us)
        return tuple(self._summed(indices, times_us) for indices in self._repeats.values())

    def _load(self, step: Step) -> Executable:
        stage = "fft_plans"
        with self._one_offs.timing("load"):  # looking in the cache loads NVRTC, whose version is in the key
            if isinstance(step, Launch):
                stage = "load" if compiler.is_cached(step.kernel, self._device.arch) else "compile"
        with self._one_offs.timing(stage):
            alone = replace(self._program, steps=(step,), filter_steps=(), fused_head=None)
            return Executable(alone, _GPU, self._problem.operands)

    def _first_call(self) -> None:
        api, problem, timing = driver.api(), self._problem, self._one_offs.timing
        loaded = backends.of(self._device).load(self._program, problem)
        whole = nvtx.ranged(f"algosel {self._candidate.id} {problem}", loaded)
        sizes = [each.size_bytes for each in problem.operands if not each.written]
        results = [each.size_bytes for each in problem.operands if each.written]
        sizes_bytes = *sizes, *results, self._program.workspace_bytes
        with ExitStack() as stack:
            stream = stack.enter_context(_stream())
            with timing("allocate", sum(sizes_bytes)):
                addresses = [stack.enter_context(_memory(size)) for size in sizes_bytes]
            # Filled, so that its pages exist. The bytes make a small number in every precision.
            host = np.full(max(*sizes, *results), 0x30, np.uint8)
            with timing("copy_in", sum(sizes)):
                for address, size in zip(addresses, sizes, strict=False):
                    check(
                        api.cuMemcpyHtoDAsync(address, host.ctypes.data, size, stream), "copying to the GPU"
                    )
                check(api.cuStreamSynchronize(stream), "copying to the GPU")
            *operands, workspace = addresses
            with timing("first_call"):
                whole(operands, workspace, stream)
                check(api.cuStreamSynchronize(stream), f"running {self._candidate.id}")
            with timing("copy_out", sum(results)):
                for address, size in zip(operands[len(sizes) :], results, strict=True):
                    check(api.cuMemcpyDtoH(host.ctypes.data, address, size), "copying from the GPU")
            for first, *_ in self._repeats.values():
                enqueue = partial(self._loaded[first], operands, workspace, stream)
                self._kernels[first] = kernels_of(enqueue, stream, self._device)

    def _times_us(self, timer: Timer, call_us: float) -> list[float]:
        """In the timer's graph and on its rotating operands, so that caches are as in a whole call."""
        timer.stage(self._problem, self._program.workspace_bytes)
        calls, _ = timer.repetitions(call_us, call_us)
        calls = max(1, min(calls, _MOST_READINGS // len(self._steps)))
        with closing(_Clocked(self._loaded, calls)) as clocked:
            run = timer.prepare(clocked, calls, _ROUNDS)
            run.start()
            run.finish()
            spans_us = np.diff(clocked.readings_ns(), axis=1) / 1000
        # A mean over calls evens out a coarse clock; a median over rounds drops a disturbed one.
        reading_us, *steps_us = np.median(spans_us.mean(axis=0), axis=1).tolist()
        return [max(span_us - reading_us, _SHORTEST_US) for span_us in steps_us]

    def _summed(self, indices: Sequence[int], times_us: Sequence[float]) -> StepProfile:
        works = [work_of(self._steps[index], self._program, self._candidate) for index in indices]
        known = [each for each in works if each]
        family = "implicit_gemm" if works[0] and works[0].tensor_cores else "direct"
        return StepProfile(
            name=_name_of(self._steps[indices[0]]),
            runs=len(indices),
            time_us=sum(times_us[index] for index in indices),
            flops=sum(each.flops for each in known) if all(works) else None,
            bytes=sum(each.bytes for each in known) if all(works) else None,
            peak_flops_per_us=roofline.peak_flops_per_us(self._device, self._problem.precision, family),
            peak_bytes_per_us=self._device.bytes_per_us,
            kernels=self._kernels[indices[0]],
        )


class _Clocked:
    """Stands in for an Executable. Each call reads the clock twice, and again after every step."""

    def __init__(self, steps: Sequence[Executable], calls: int) -> None:
        self.workspace_bytes = steps[0].workspace_bytes
        self._steps = steps
        self._clock = Executable(probes.clock(), _GPU)
        self._logs = np.zeros((calls, len(steps) + 2, _LOG_WORDS), np.int64)
        self._stack = ExitStack()
        self._address = self._stack.enter_context(_memory(self._logs.nbytes))
        self._free_logs = iter(range(self._address, self._address + self._logs.nbytes, 8 * _LOG_WORDS))
        with _stream() as stream:
            check(driver.api().cuMemsetD8Async(self._address, 0, self._logs.nbytes, stream), "filling")
            check(driver.api().cuStreamSynchronize(stream), "filling")

    def __call__(self, operands: Sequence[int], workspace: int, stream: int) -> None:
        self._read_clock(stream)
        self._read_clock(stream)
        for step in self._steps:
            step(operands, workspace, stream)
            self._read_clock(stream)

    def readings_ns(self) -> NDArray[np.int64]:
        """By call, place in the call, and round."""
        logs = self._logs
        check(driver.api().cuMemcpyDtoH(logs.ctypes.data, self._address, logs.nbytes), "reading the clock")
        return logs[:, :, 1 : 1 + logs[:, :, 0].min()]

    def close(self) -> None:
        self._stack.close()

    def _read_clock(self, stream: int) -> None:
        self._clock((), next(self._free_logs), stream)


@contextmanager
def _memory(size_bytes: int) -> Iterator[int]:
    if not size_bytes:
        yield 0
        return
    address = int(check(driver.api().cuMemAlloc(aligned(size_bytes)), f"allocating {size_bytes:,} bytes"))
    try:
        yield address
    finally:
        driver.api().cuMemFree(address)


@contextmanager
def _stream() -> Iterator[int]:
    api = driver.api()
    stream = check(api.cuStreamCreate(int(api.CUstream_flags.CU_STREAM_NON_BLOCKING)), "creating a stream")
    try:
        yield int(stream)
    finally:
        api.cuStreamDestroy(stream)


def _name_of(step: Step) -> str:
    if isinstance(step, Transforms):
        return "cuFFT inverse" if step.inverse else "cuFFT forward"
    return step.kernel.entry if isinstance(step, Launch) else type(step).__name__


def _repeat_key(step: Step) -> Hashable:
    """The same for the steps that repeat for each chunk of a large problem."""
    if isinstance(step, Launch):
        return step.kernel, step.grid, step.threads, step.shared_bytes
    return (step.shape, step.count, step.inverse) if isinstance(step, Transforms) else _name_of(step)


def work_of(step: Step, program: Program, candidate: Candidate) -> Work | None:
    """None if the plan does not say: a cost is never shared out by guess."""
    if isinstance(step, Transforms):
        # cuFFT tells neither, so these are the customary count and the least traffic.
        points = math.prod(step.shape)
        return Work(5 * step.count * points * math.log2(points), 2 * step.data_bytes)
    if isinstance(step, Launch) and step.work:
        return step.work
    if len(program.all_steps) == 1:
        return Work(candidate.cost.flops, candidate.cost.bytes, candidate.family != "direct")
    return None
